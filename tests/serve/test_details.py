import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from colbert_pyserini import ColBERTIndex, build_index
from colbert_pyserini.lucene.analysis import find_best_span
from colbert_pyserini.search.presets import SEARCHERS
from colbert_pyserini.serve import details, limits

QUERY = "green leaf rain"


@pytest.fixture(scope="module")
def client(run_server, metadata_index):
    with run_server(metadata_index) as client:
        yield client


@pytest.mark.parametrize("mode", SEARCHERS)
def test_search_returns_the_excerpts_and_metadata_of_the_library(client, metadata_index, tiny_encoder, mode):
    searcher, where = (
        SEARCHERS[mode](ColBERTIndex(metadata_index, encoder=tiny_encoder, device="cpu")),
        {"tenant": "acme"},
    )
    expected = searcher.excerpts(QUERY, searcher.search(QUERY, where=where))
    assert sorted(excerpt.docid for excerpt in expected) == ["manual", "memo"]
    assert client.search_docids(QUERY, mode=mode, where=json.dumps(where)) == [excerpt.docid for excerpt in expected]
    for marks in (False, True):
        hits = client.post("/search", query=QUERY, mode=mode, where=where, excerpts=True, marks=marks).json()["hits"]
        for hit, excerpt in zip(hits, expected, strict=True):
            assert (hit["score"], hit["excerpt"]) == (
                excerpt.score,
                {"text": excerpt.text, "start": excerpt.start, "end": excerpt.end},
            )
            assert hit["metadata"] == json.loads(json.dumps(excerpt.metadata, default=str)) and "text" not in hit
            assert all(excerpt.start <= mark["start"] < mark["end"] <= excerpt.end for mark in hit.get("marks", []))


def test_where_combines_with_filter_and_restricts_candidates(client):
    parameters = {"query": QUERY, "where": {"day": {"$gte": "2024-01-01"}}, "metadata": True}
    (hit,) = client.post("/rerank", **parameters, docids=["secret", "memo"]).json()["hits"]
    assert hit["metadata"] == {"day": "2024-05-01", "tenant": "acme", "year": 2024}
    assert client.post("/search", **parameters, filter=["secret"]).json() == {"hits": []}


def test_details_are_limited_in_examined_and_read_characters(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_EXAMINED_CHARACTERS", 1_000)
    hits = {hit["docid"]: hit for hit in client.post("/search", query=QUERY, marks=True, excerpts=True).json()["hits"]}
    assert {docid for docid, hit in hits.items() if hit.get("too_long")} == {"manual"} and hits["memo"]["marks"]
    assert (hits["manual"]["marks"], hits["manual"]["excerpt"]["start"]) == ([], 0)
    assert "explains up to 1,000" in client.get("/explain", query=QUERY, docid="manual").json()["error"]
    monkeypatch.setattr(limits, "MAX_READ_CHARACTERS", 1_000)
    assert "Ask for fewer" in client.get("/search", query=QUERY, text=True).json()["error"]


def test_marks_are_empty_for_a_hit_of_keep_rest_that_has_no_vectors(serve, tmp_path, tiny_encoder):
    (run := tmp_path / "run.trec").write_text("1 Q0 encoded 1 1 bm25\n")
    passages = [("encoded", "blue sky"), ("unencoded", "the sky over the old road")]
    build_index(passages, tmp_path / "index", encoder=tiny_encoder, only_run=[run])
    client = serve(tmp_path / "index", modes={"rerank": {"keep_rest": True, "depth": 1}})
    first, second = client.get("/search", query="blue sky", marks=True, excerpts=True).json()["hits"]
    assert first["marks"] and (second["marks"], second["excerpt"]["text"]) == ([], passages[1][1])


def test_metadata_counts_towards_the_response_limit(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_READ_CHARACTERS", 100)
    assert len(client.search_docids(QUERY, metadata=True, k=1)) == 1
    response = client.get("/search", query=QUERY, metadata=True)
    assert response.status_code == 422 and "100 characters of text and metadata" in response.json()["error"]


@pytest.mark.parametrize(
    ("text", "language", "query", "term"),
    [
        ("the sky " * 5000 + "zebras under a sky. " + "the sky " * 500, "en", "zebra sky", "zebras"),
        ("🐈 " * 900 + "zebra", "en", "zebra", "zebra"),
        ("今天天气很好" * 500 + "斑马" + "今天天气很好" * 500, "zh", "斑马", "斑马"),
    ],
    ids=["rare term", "last word", "no white space"],
)
def test_find_best_span_maximizes_query_terms(text, language, query, term):
    start, end = find_best_span(query, text, language)
    assert term in text[start:end] and end - start <= 800
    assert find_best_span(query, text[:300], language) == (0, 300)


@pytest.fixture
def block_details(monkeypatch):
    """Make examining a passage for the query `slow` wait until `release` is set."""
    started, release, calls, match = threading.Event(), threading.Event(), [], details._match_by_maxsim

    def match_slowly(job, *args):
        if job.request.query == "slow":
            calls.append(job)
            started.set()
            release.wait(30)
            time.sleep(0.03)
        return match(job, *args)

    monkeypatch.setattr(details, "_match_by_maxsim", match_slowly)
    yield started, release, calls
    release.set()


def test_slow_marks_block_no_other_request(client, block_details):
    started, release, calls = block_details
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(client.search_docids, "slow", marks=True)
        assert started.wait(30)
        assert len(client.search_docids(QUERY, marks=True)) == 3 and len(calls) == 1
        release.set()
        assert len(slow.result()) == 3


def test_details_stop_when_the_client_disconnects(client, block_details):
    started, release, calls = block_details
    with client.connect() as connection:
        connection.sendall(b"GET /search?query=slow&marks=true HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert started.wait(30)
    deadline = time.monotonic() + 20
    while 'route="/search",status="499"' not in client.get("/metrics").text:
        assert time.monotonic() < deadline
    release.set()
    time.sleep(0.2)
    assert len(calls) == 1
