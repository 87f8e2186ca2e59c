"""Sharing a connection, with a fake Ray."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from colbert_pyserini.distributed import session


def test_closing_connection_is_not_mistaken_for_the_callers(monkeypatch):
    is_closing, is_reconnected, is_closed = (threading.Event() for _ in range(3))

    class FakeRay:
        is_running = False

        def is_initialized(self):
            return self.is_running

        def init(self, *_, **__):
            self.is_running = True

        def shutdown(self):
            is_closing.set()
            is_reconnected.wait(0.3)  # Time for the other thread to connect, if it can.
            self.is_running = False
            is_closed.set()

    def reconnect():
        assert is_closing.wait(10)
        with session.connect_to_ray("fake"):
            is_reconnected.set()
            return is_closed.wait(10) and ray.is_running

    ray = FakeRay()
    monkeypatch.setattr(session, "import_ray", lambda: ray)
    monkeypatch.setattr(session, "disable_crash_handlers", nullcontext)
    with ThreadPoolExecutor(1) as executor:
        with session.connect_to_ray("fake"):
            future = executor.submit(reconnect)
        assert future.result() and not ray.is_running
