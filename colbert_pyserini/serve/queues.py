"""Running blocking work off the event loop: in time slices, or in batches of concurrent requests."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from colbert_pyserini.errors import ClusterError, SearchTimeoutError
from colbert_pyserini.utils.deadline import set_deadline
from colbert_pyserini.utils.parallel import use_private_pool

TIME_SLICE_SECONDS = 0.02
SLOW_BATCH_SECONDS = 0.05
"""Once a batch has run for this long, even a single job may start concurrently with it."""


class AsyncThreadPool(ThreadPoolExecutor):
    """The threads of one type of work. A call that is cancelled while it is queued never runs.

    Args:
        name: The suffix of the threads' names.
        thread_count: The number of threads.
        count_seconds: Receives the running time of each call.
        is_isolated: Whether each thread has a private kernel pool, so that its work never queues ahead of a search's.
    """

    def __init__(
        self,
        name: str,
        thread_count: int,
        count_seconds: Callable[[float], None] | None = None,
        *,
        is_isolated: bool = True,
    ) -> None:
        super().__init__(thread_count, f"colbert-{name}", use_private_pool if is_isolated else None)
        self.thread_count, self._count_seconds = thread_count, count_seconds
        self.pending_count = 0

    async def call[T](self, function: Callable[[], T], timeout: float | None = None) -> T:
        """Return `function()`. After running for `timeout` seconds, it fails at its next deadline check."""
        self.pending_count += 1
        try:
            return await asyncio.wrap_future(self.submit(self._call_timed, function, timeout))
        finally:
            self.pending_count -= 1

    def _call_timed[T](self, function: Callable[[], T], timeout: float | None) -> T:
        start = time.monotonic()
        try:
            with set_deadline(start + timeout if timeout else None):
                return function()
        finally:
            if self._count_seconds:
                self._count_seconds(time.monotonic() - start)

    async def collect[T](self, iterator: Iterator[T]) -> list[T]:
        """Return the items of `iterator`. It rejoins the queue after each time slice, and stops if cancelled."""
        items: list[T] = []

        def run_time_slice() -> bool:
            deadline = time.monotonic() + TIME_SLICE_SECONDS
            for item in iterator:
                items.append(item)
                if time.monotonic() > deadline:
                    return True
            return False

        while await self.call(run_time_slice):
            pass
        return items


class Batcher[Job]:
    """Calls `process` on batches of jobs, on the threads of `pool`. A job that finds it idle starts at once.

    Jobs that arrive meanwhile form the next batch, of up to `max_cost` in total. That starts concurrently with a
    running batch once it is as large, so that the host prepares one while a GPU runs the other, and batches do not
    fragment.

    `process` returns a result or an exception for each job. A job that is cancelled while queued is never run. The
    jobs of a batch that runs for `timeout` seconds fail with `SearchTimeoutError`, and the batch stops at its next
    deadline check.
    """

    def __init__(
        self,
        process: Callable[[list[Job]], Sequence[Any]],
        max_cost: int,
        pool: AsyncThreadPool,
        timeout: float | None = None,
    ) -> None:
        self._process, self.max_cost, self._pool, self._timeout = process, max_cost, pool, timeout
        self._queue: dict[asyncio.Future[Any], tuple[Job, int, float]] = {}  # Each job, its cost and its arrival time.
        self._running: dict[asyncio.Task[None], int] = {}  # The queue length at which another batch may start.
        self._is_scheduled = False

    def get_queue_length(self) -> int:
        """Return the number of jobs that have not started."""
        return len(self._queue)

    def get_wait_seconds(self) -> float:
        """Return the time that the oldest queued job has waited."""
        return time.monotonic() - next(iter(self._queue.values()))[2] if self._queue else 0

    async def submit(self, job: Job, cost: int = 1) -> Any:
        """Return the result of `job`, or raise its exception."""
        future = asyncio.get_running_loop().create_future()
        self._queue[future] = job, cost, time.monotonic()
        if not self._is_scheduled and self._can_start_batch():
            self._is_scheduled = True  # Requests that were read in the same iteration of the loop join the batch.
            future.get_loop().call_soon(self._start_batches)
        try:
            return await future
        finally:
            self._queue.pop(future, None)

    def _can_start_batch(self) -> bool:
        has_idle_thread = len(self._running) < self._pool.thread_count
        return has_idle_thread and len(self._queue) >= max(self._running.values(), default=1)

    def _start_batches(self) -> None:
        self._is_scheduled = False
        while self._can_start_batch():
            futures, total_cost = list[asyncio.Future[Any]](), 0
            for future, (_, cost, _) in self._queue.items():
                if (total_cost := total_cost + cost) > self.max_cost and futures:
                    break
                futures.append(future)
            jobs = [self._queue.pop(future)[0] for future in futures]
            self._running[asyncio.create_task(self._run_batch(futures, jobs))] = len(jobs)

    async def _run_batch(self, futures: list[asyncio.Future[Any]], jobs: list[Job]) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None

        def mark_as_slow() -> None:
            self._running[task] = 1
            self._start_batches()

        def time_out_jobs() -> None:
            _resolve_futures(futures, [SearchTimeoutError() for _ in futures])

        timers = [loop.call_later(SLOW_BATCH_SECONDS, mark_as_slow)]
        timers += [loop.call_later(self._timeout, time_out_jobs)] if self._timeout else []
        try:
            outcomes = await self._pool.call(partial(self._process, jobs), self._timeout)
        except Exception as error:
            outcomes = [error] * len(jobs)
        finally:
            del self._running[task]
            for timer in timers:
                timer.cancel()
        self._start_batches()
        _resolve_futures(futures, outcomes)


def _resolve_futures(futures: list[asyncio.Future[Any]], outcomes: Sequence[Any]) -> None:
    for future, outcome in zip(futures, outcomes, strict=True):
        if not future.done():
            (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)


def map_batch[T](process: Callable[[list[T]], Sequence[Any]], items: list[T]) -> Sequence[Any]:
    """Return `process(items)`. If that raises, retry item by item, and return each one's result or exception."""
    try:
        return process(items)
    except (ClusterError, SearchTimeoutError) as error:  # No single item caused it, and each retry would wait again.
        return [error] * len(items)
    except Exception as error:
        return [error] if len(items) == 1 else [map_batch(process, [item])[0] for item in items]
