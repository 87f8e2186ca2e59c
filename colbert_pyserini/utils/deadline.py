"""A per-thread deadline. Long computations check it before each stage and each item of a parallel map."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from colbert_pyserini.errors import SearchTimeoutError


class _DeadlineState(threading.local):
    deadline: float | None = None


_state = _DeadlineState()


@contextmanager
def set_deadline(deadline: float | None) -> Iterator[None]:
    """Make `check_deadline` raise in this block once `time.monotonic()` passes `deadline`. None means never."""
    previous, _state.deadline = _state.deadline, deadline
    try:
        yield
    finally:
        _state.deadline = previous


def check_deadline() -> None:
    """Raise `SearchTimeoutError` if this thread has a deadline that has passed."""
    if (deadline := _state.deadline) is not None and time.monotonic() > deadline:
        raise SearchTimeoutError


def bind_deadline[T, R](function: Callable[[T], R]) -> Callable[[T], R]:
    """Return `function` wrapped to run under the calling thread's deadline, on whichever thread calls it."""
    if (deadline := _state.deadline) is None:
        return function

    def call_with_deadline(item: T) -> R:
        previous, _state.deadline = _state.deadline, deadline  # `set_deadline` is too slow to call for each item.
        try:
            check_deadline()
            return function(item)
        finally:
            _state.deadline = previous

    return call_with_deadline
