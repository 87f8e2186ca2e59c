"""Re-ranking texts, in Python and through Cohere's own client."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cohere
import httpx
import pytest
from corpora import make_passages

from colbert_pyserini import rerank_texts
from colbert_pyserini.errors import InputError
from colbert_pyserini.serve import text_batching

QUERY = "why is the sky blue"
TEXTS = ["a red apple", "the sky is blue", "", "the old road " * 150 + "blue sky"]


@pytest.fixture(scope="module")
def client(run_server):
    with run_server(None, token="sesame") as client:
        client.headers = {"Authorization": "Bearer sesame"}
        yield client


@pytest.fixture
def connect(client):
    with httpx.Client(trust_env=False) as session:
        yield lambda client_class, key="sesame": client_class(api_key=key, base_url=client.url, httpx_client=session)


def test_rerank_texts_keeps_the_order_of_maxsim_with_scores_from_0_to_1(tiny_encoder):
    texts = TEXTS + [text for _, text in make_passages(40)] + TEXTS
    hits, raw_hits = rerank_texts(QUERY, iter(texts), encoder=tiny_encoder), tiny_encoder.rerank(QUERY, texts)
    assert {hit.docid: hit.score for hit in hits} == pytest.approx(
        {hit.docid: (1 + hit.score / 32) / 2 for hit in raw_hits}
    )
    assert hits[0].score <= 1 and hits == sorted(hits, key=lambda hit: -hit.score) and hits[-1].score >= 0


def test_rerank_texts_loads_a_checkpoint_and_rejects_invalid_arguments(tiny_checkpoint, tiny_encoder):
    assert [hit.docid for hit in rerank_texts(QUERY, TEXTS, 1, encoder=tiny_checkpoint)] == ["1"]
    assert rerank_texts(QUERY, [], encoder=tiny_encoder) == []
    for arguments in ((QUERY, "text"), (QUERY, [None]), (None, TEXTS), (None, []), (QUERY, TEXTS, -1), (QUERY, 5)):
        with pytest.raises(InputError):
            rerank_texts(*arguments, encoder=tiny_encoder)


@pytest.mark.parametrize("client_class", [cohere.Client, cohere.ClientV2])
def test_cohere_client_gets_the_scores_of_rerank_texts(connect, tiny_encoder, client_class):
    results = connect(client_class).rerank(model="rerank-v3.5", query=QUERY, documents=TEXTS, top_n=3).results
    expected = rerank_texts(QUERY, TEXTS, 3, encoder=tiny_encoder)
    assert [(item.index, item.relevance_score) for item in results] == [(int(hit.docid), hit.score) for hit in expected]
    assert connect(client_class).rerank(model="any", query=QUERY, documents=[]).results == []
    with pytest.raises(cohere.UnauthorizedError):
        connect(client_class, "wrong").rerank(model="any", query=QUERY, documents=TEXTS)
    with pytest.raises(cohere.UnprocessableEntityError):
        connect(client_class).rerank(model="any", query=QUERY, documents=TEXTS, top_n=0)


def test_request_larger_than_a_batch_gets_the_same_scores_and_usage(client, serve, monkeypatch):
    body = {"query": QUERY, "documents": TEXTS + [text for _, text in make_passages(40)]}
    monkeypatch.setattr(text_batching, "CPU_BATCH_CHARACTERS", 500)
    actual, expected = serve(None).post("/v2/rerank", **body).json(), client.post("/v2/rerank", **body).json()
    assert (actual["results"], actual["usage"]) == (expected["results"], expected["usage"])


def test_documents_may_be_objects_and_are_returned_on_request(connect):
    rerank, records = connect(cohere.Client).rerank, [{"text": "a car", "title": "blue sky"}, {"text": "the sky"}]
    best = rerank(query=QUERY, documents=TEXTS, return_documents=True).results[0]
    assert best.document.text == TEXTS[1] and rerank(query=QUERY, documents=TEXTS).results[0].document is None
    as_texts = rerank(query=QUERY, documents=["blue sky a car", "the sky"]).results
    assert rerank(query=QUERY, documents=records, rank_fields=["title", "text"]).results == as_texts


def test_documents_are_truncated_only_on_request(connect):
    def get_score(client_class, text, **options):
        return (
            connect(client_class)
            .rerank(model="any", query=QUERY, documents=[text], **options)
            .results[0]
            .relevance_score
        )

    full_score = get_score(cohere.ClientV2, TEXTS[3])
    assert (
        get_score(cohere.ClientV2, TEXTS[3], max_tokens_per_doc=3)
        == get_score(cohere.ClientV2, "the old road")
        < full_score
    )
    assert get_score(cohere.Client, TEXTS[3], max_chunks_per_doc=1) < full_score
    assert get_score(cohere.ClientV2, TEXTS[3], max_tokens_per_doc=4096) == full_score


def test_service_without_an_index_only_reranks_texts(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert paths.keys() == {"/rerank", "/v1/rerank", "/v2/rerank", "/health", "/metrics"}
    assert client.get("/search", query="sky").status_code == 404
    assert client.get("/health").json() == {"status": "ok", "commit": None, "modes": []}
    assert client.get("/").url.endswith("/docs")


def test_concurrent_requests_share_one_call_of_the_encoder_and_keep_their_scores(client, tiny_encoder, monkeypatch):
    def rerank(count):
        return client.post("/v2/rerank", query=f"{QUERY} {count}", documents=TEXTS[: count % 4 + 1]).json()["results"]

    def score_after_release(queries, *args, **kwargs):
        batch_sizes.append(len(queries))
        release.wait(30)
        return score_texts(queries, *args, **kwargs)

    expected = [rerank(count) for count in range(8)]
    batch_sizes, release, score_texts = [], threading.Event(), tiny_encoder.score_texts
    monkeypatch.setattr(tiny_encoder, "score_texts", score_after_release)
    with ThreadPoolExecutor(8) as pool:
        results, deadline = pool.map(rerank, range(8)), time.monotonic() + 30
        while f'queue="texts"}} {8 - sum(batch_sizes)}.0' not in client.get("/metrics").text:
            assert time.monotonic() < deadline
        release.set()
        assert list(results) == expected
    assert len(batch_sizes) <= 3
