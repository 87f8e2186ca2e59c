"""Run-time self-checks: a fast path is used only after it has matched the reference, on this GPU and on real input."""

import logging
import time
from collections.abc import Callable

import numpy as np

from colbert_pyserini.errors import InvalidIndexError, SetupError

log = logging.getLogger(__name__)


def run_check(component: str, check: Callable[[], object], *, fallback: str | None) -> bool:
    """Return whether `check` runs without raising. On failure, log a warning that names `component` and the fallback.

    Raises:
        SetupError: The check failed, and the fallback is None.
    """
    start = time.perf_counter()
    try:
        check()
    except InvalidIndexError:
        raise  # A corrupt index is not a GPU failure, and would affect the fallback too.
    except Exception as error:
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        if fallback is None:
            raise SetupError(
                f"{component} failed its check: {reason}. Set device and kernel to auto to allow a fallback. "
                "`colbert-pyserini doctor` shows details."
            ) from error
        log.warning("%s failed its check: %s. Using %s instead.", component, reason, fallback)
        return False
    log.debug("%s passed its check in %.0f ms.", component, 1000 * (time.perf_counter() - start))
    return True


def assert_within_tolerance(errors: np.ndarray, tolerance: float | np.ndarray) -> None:
    """Raise ArithmeticError unless all `errors` are at most `tolerance`."""
    if not (errors <= tolerance).all():  # Written so that NaN fails.
        raise ArithmeticError(f"its error is up to {errors.max():.2g}, and the tolerance is {np.min(tolerance):.2g}")
