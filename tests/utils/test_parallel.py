import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from colbert_pyserini.errors import SearchTimeoutError
from colbert_pyserini.utils import deadline, parallel


def test_map_parallel_starts_no_item_after_the_deadline_on_any_thread(monkeypatch):
    started = []
    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: len(started)))
    with deadline.set_deadline(5), pytest.raises(SearchTimeoutError):
        parallel.map_parallel(started.append, range(1000))
    assert 5 < len(started) <= 5 + parallel.CORE_COUNT
    assert parallel.map_parallel(abs, range(-100, 0)) == list(range(100, 0, -1))


def test_use_private_pool_keeps_slow_work_out_of_the_shared_pool():
    started, release = threading.Semaphore(0), threading.Event()

    def wait_for_release(_):
        started.release()
        return release.wait(30)

    with ThreadPoolExecutor(1, initializer=parallel.use_private_pool) as executor:
        slow = executor.submit(parallel.map_parallel, wait_for_release, range(parallel.CORE_COUNT + 1))
        assert all(started.acquire(timeout=30) for _ in range(parallel.CORE_COUNT))
        assert parallel.map_parallel(abs, [-1, -2, -3]) == [1, 2, 3]
        release.set()
        assert all(slow.result())
