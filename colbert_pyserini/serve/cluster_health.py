"""A background health check of Ray's workers, whose result is read without blocking."""

import logging
import threading
import time
from collections.abc import Callable

PROBE_INTERVAL_SECONDS = 1
PROBE_TIMEOUT_SECONDS = 10

log = logging.getLogger(__name__)


class ClusterHealth:
    """Calls `probe` repeatedly on a daemon thread, since a call to a dead cluster may block for a long time."""

    def __init__(self, probe: Callable[[], None]) -> None:
        self._probe, self._closed = probe, threading.Event()
        self._has_failed, self._last_probe_time = False, time.monotonic()
        self._thread = threading.Thread(target=self._run_probes, name="colbert-health", daemon=True)
        self._thread.start()

    @property
    def is_healthy(self) -> bool:
        """False if the last probe raised, or the current one has been running for `PROBE_TIMEOUT_SECONDS`."""
        is_overdue = time.monotonic() > self._last_probe_time + PROBE_INTERVAL_SECONDS + PROBE_TIMEOUT_SECONDS
        return not (self._has_failed or is_overdue)

    def _run_probes(self) -> None:
        while not self._closed.wait(PROBE_INTERVAL_SECONDS):
            try:
                self._probe()
            except Exception as error:
                if not self._has_failed:
                    log.error("The Ray cluster failed its health check: %s", error)
                self._has_failed = True
            else:
                self._has_failed = False
            self._last_probe_time = time.monotonic()

    def close(self) -> None:
        """Stop probing."""
        self._closed.set()
        self._thread.join(PROBE_INTERVAL_SECONDS)
