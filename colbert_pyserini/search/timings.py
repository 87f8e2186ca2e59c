"""Timing the stages of a search."""

import threading
import time
from collections import defaultdict

from colbert_pyserini.utils.deadline import check_deadline


class Timings:
    """Wall-clock time by stage, since the searcher was opened or `reset` was called."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Set all times and the query count to 0."""
        with self._lock:
            self.queries = 0
            self._seconds: dict[str, float] = defaultdict(float)

    def drain_seconds(self) -> dict[str, float]:
        """Return each stage's total time and reset, atomically."""
        with self._lock:
            seconds, self._seconds, self.queries = self._seconds, defaultdict(float), 0
        return seconds

    def count_queries(self, queries: int) -> None:
        """Add to the number of queries that the means are over."""
        with self._lock:
            self.queries += queries

    def measure_stage(self, name: str) -> "_StageTimer":
        """Return a context manager that adds its block's time to the stage `name`."""
        check_deadline()
        return _StageTimer(self, name)

    def add_seconds(self, name: str, seconds: float) -> None:
        """Add `seconds` to the stage `name`."""
        with self._lock:
            self._seconds[name] += seconds

    def milliseconds(self) -> dict[str, float]:
        """Return each stage's mean time per query."""
        with self._lock:
            return {name: 1000 * seconds / max(self.queries, 1) for name, seconds in self._seconds.items()}

    def __repr__(self) -> str:
        return ", ".join(f"{name} {mean:.2f} ms" for name, mean in self.milliseconds().items())


class _StageTimer:
    """Several times cheaper than a generator's context manager."""

    def __init__(self, timings: Timings, name: str) -> None:
        self._timings, self._name = timings, name

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._timings.add_seconds(self._name, time.perf_counter() - self._start)
