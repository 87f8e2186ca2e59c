import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from colbert_pyserini.kernels.scorer import NumbaScorer
from colbert_pyserini.serve import limits
from colbert_pyserini.utils.parallel import CORE_COUNT, map_parallel

LONG_QUERY = "red apple " * 400


@pytest.fixture
def block_encoder(tiny_encoder, monkeypatch):
    """Make encoding `LONG_QUERY` or `slow` wait until the second event is set."""
    started, release, encode = threading.Event(), threading.Event(), tiny_encoder.encode_queries

    def encode_slowly(texts):
        if {LONG_QUERY, "slow"} & set(texts):
            started.set()
            release.wait(30)
        return encode(texts)

    monkeypatch.setattr(tiny_encoder, "encode_queries", encode_slowly)
    yield started, release
    release.set()


@pytest.mark.parametrize(("query", "count"), [(LONG_QUERY, 4), ("slow", 1)], ids=["long", "short"])
def test_expensive_searches_do_not_block_cheap_ones(client, block_encoder, query, count):
    started, release = block_encoder
    with ThreadPoolExecutor(count) as pool:
        expensive = [pool.submit(client.search_docids, query) for _ in range(count)]
        assert started.wait(30)
        assert len(client.search_docids("blue sky")) == 10 and not any(future.done() for future in expensive)
        release.set()
        assert [len(future.result()) for future in expensive] == [10] * count


def test_search_does_not_queue_behind_the_kernels_of_text_reranking(client, tiny_encoder, monkeypatch):
    started, release = threading.Event(), threading.Event()
    encode, score_texts = tiny_encoder.encode_queries, tiny_encoder.score_texts

    def score_on_all_cores(*args, **kwargs):
        map_parallel(lambda _: (started.set(), release.wait(30)), range(2 * CORE_COUNT))
        return score_texts(*args, **kwargs)

    def encode_on_all_cores(texts):
        return map_parallel(encode, [texts] * 2 * CORE_COUNT)[0]

    monkeypatch.setattr(tiny_encoder, "score_texts", score_on_all_cores)
    monkeypatch.setattr(tiny_encoder, "encode_queries", encode_on_all_cores)
    with ThreadPoolExecutor(2) as pool:
        reranking = pool.submit(client.post, "/rerank", query="sky", texts=["sky"])
        assert started.wait(30)
        try:
            assert len(pool.submit(client.search_docids, "blue sky", mode="dense").result(20)) == 10
        finally:
            release.set()
        assert reranking.result().ok


@pytest.mark.parametrize(("limit", "value"), [("MAX_QUEUED_LONG_QUERIES", 1), ("MAX_WAIT_SECONDS", 0)])
def test_full_queue_of_long_queries_rejects_only_long_queries(client, block_encoder, monkeypatch, limit, value):
    started, release = block_encoder
    monkeypatch.setattr(limits, limit, value)
    with ThreadPoolExecutor(3) as pool:
        running = pool.submit(client.get, "/search", query=LONG_QUERY)
        assert started.wait(30)
        later = as_completed([pool.submit(client.get, "/search", query=LONG_QUERY) for _ in range(2)])
        assert next(later).result().status_code == 503 and len(client.search_docids("blue sky")) == 10
        release.set()
        assert running.result().status_code == next(later).result().status_code == 200


def test_search_past_its_deadline_returns_504_and_stops_working(run_server, index, block_encoder, monkeypatch):
    scored_batches = []
    with run_server(index, search_timeout=0.1) as client:
        monkeypatch.setattr(NumbaScorer, "score", lambda *arguments: scored_batches.append(arguments))
        response = client.get("/search", query="slow")
        time.sleep(0.1)  # The thread's deadline began slightly after the response's.
        block_encoder[1].set()
    assert response.status_code == 504 and "--search-timeout" in response.json()["error"]
    assert scored_batches == []
