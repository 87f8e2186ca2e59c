import asyncio
import threading

import pytest

from colbert_pyserini.serve.queues import AsyncThreadPool, Batcher


class BlockingProcess:
    """Records each batch, and blocks until `release` is set."""

    def __init__(self):
        self.batches, self.started, self.release = [], threading.Semaphore(0), threading.Event()

    def __call__(self, jobs):
        self.batches.append(jobs)
        self.started.release()
        self.release.wait(30)
        return [-job for job in jobs]

    async def wait_until_started(self):
        assert await asyncio.to_thread(self.started.acquire, timeout=30)


def submit_jobs(batcher, *jobs):
    return [asyncio.create_task(batcher.submit(job)) for job in jobs]


def test_batcher_starts_a_single_job_at_once_and_batches_those_that_arrive_meanwhile():
    process = BlockingProcess()

    async def run_clients():
        batcher = Batcher(process, 3, AsyncThreadPool("test", 1))
        tasks = submit_jobs(batcher, 1)
        await process.wait_until_started()
        tasks += submit_jobs(batcher, 2, 3, 4, 5, 6)
        await asyncio.sleep(0)
        tasks.pop(1).cancel()
        await asyncio.sleep(0)
        process.release.set()
        return await asyncio.gather(*tasks)

    assert asyncio.run(run_clients()) == [-1, -3, -4, -5, -6]
    assert process.batches == [[1], [3, 4, 5], [6]]


@pytest.mark.parametrize(("slow_batch_seconds", "second_batch"), [(60, [4, 5, 6]), (0.01, [4])])
def test_batcher_starts_a_second_batch_once_it_is_as_large_or_the_first_is_slow(
    monkeypatch, slow_batch_seconds, second_batch
):
    monkeypatch.setattr("colbert_pyserini.serve.queues.SLOW_BATCH_SECONDS", slow_batch_seconds)
    process = BlockingProcess()

    async def run_clients():
        batcher = Batcher(process, 64, AsyncThreadPool("test", 2))
        tasks = submit_jobs(batcher, 1, 2, 3)
        await process.wait_until_started()
        for job in second_batch:
            tasks += submit_jobs(batcher, job)
            await asyncio.sleep(0.005)
        await process.wait_until_started()
        process.release.set()
        await asyncio.gather(*tasks)

    asyncio.run(run_clients())
    assert process.batches == [[1, 2, 3], second_batch]
