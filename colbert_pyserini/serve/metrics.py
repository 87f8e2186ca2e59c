"""Prometheus metrics. Labels are routes, statuses and stages, so nothing that a client sent can reach them."""

import functools
from collections.abc import Callable

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from colbert_pyserini.search.timings import Timings

CLIENT_CLOSED_STATUS = 499
"""The status that nginx logs for a request whose client closed the connection."""
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    """The metrics of one service, in their own registry."""

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        labels = ["route", "status"]
        self._requests = Counter("colbert_requests", "Requests that have ended.", labels, registry=registry)
        self._errors = Counter("colbert_errors", "Requests with a status of 400 or more.", labels, registry=registry)
        self._seconds = Histogram(
            "colbert_request_seconds",
            "From arrival to response.",
            ["route"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.stages = Counter("colbert_stage_seconds", "Time spent in each stage.", ["stage"], registry=registry)
        self._queues = Gauge("colbert_queue_length", "Requests in each queue.", ["queue"], registry=registry)
        self.passages = Gauge("colbert_passages", "Passages in the commit that is served.", registry=registry)
        # Looking up a child by its labels takes longer than updating it.
        self._get_request_counter = functools.cache(self._requests.labels)
        self._get_histogram = functools.cache(self._seconds.labels)

    def watch_queue(self, name: str, get_length: Callable[[], int]) -> None:
        """Report `get_length()` as the length of the queue `name`."""
        self._queues.labels(name).set_function(get_length)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        """Record a request that has ended."""
        self._get_request_counter(route, status).inc()
        self._get_histogram(route).observe(seconds)
        if status >= 400:
            self._errors.labels(route, status).inc()

    def collect_timings(self, timings: Timings) -> None:
        """Add a searcher's stage times to the counters, and reset them."""
        for stage, seconds in timings.drain_seconds().items():
            self.stages.labels(stage).inc(seconds)

    def render_text(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        return prometheus_client.generate_latest(self._registry)
