import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from colbert_pyserini import BM25Searcher, ColBERTError, ColBERTReranker, Hit, build_index
from colbert_pyserini.errors import MissingPassageError
from colbert_pyserini.search.queries import Query

QUERIES = ["why is the sky blue", "cat food", "blood flow in the heart", "python file search index"]


@pytest.fixture(scope="module")
def reranker(index):
    return ColBERTReranker(index, precision="fp32")


def get_scores(hits):
    return {hit.docid: hit.score for hit in hits}


def test_search_orders_bm25_candidates_like_the_reference_kernel(index):
    fast = ColBERTReranker(index, depth=50).search(QUERIES[0], 100)
    reference = ColBERTReranker(index, depth=50, kernel="reference").search(QUERIES[0], 100)
    assert set(get_scores(fast)) == set(get_scores(BM25Searcher(index).search(QUERIES[0], 50)))
    assert get_scores(fast) == pytest.approx(get_scores(reference), abs=0.005)
    assert [hit.score for hit in fast] == sorted(get_scores(fast).values(), reverse=True)


@pytest.mark.parametrize(("code_bytes", "error"), [(0, 0.005), (8, 0.9), (16, 0.3), (32, 0.1)])
def test_stored_scores_are_within_codec_error(tmp_path, passages, tiny_encoder, code_bytes, error):
    sample = passages[-1000:]
    info = build_index(sample, tmp_path, encoder=tiny_encoder, code_bytes=code_bytes, bm25=False)
    assert info.bytes_per_vector == (code_bytes + 4 if code_bytes else 2 * tiny_encoder.dim)
    docids, texts = zip(*sample[-60:], strict=True)
    exact = {docids[int(hit.docid)]: hit.score for hit in tiny_encoder.rerank(QUERIES[0], texts)}
    stored = ColBERTReranker(tmp_path, encoder=tiny_encoder).rerank(QUERIES[0], docids)
    assert get_scores(stored) == pytest.approx(exact, abs=error)


def test_batch_results_equal_single_query_results(reranker):
    qids = ["007", "7", "a", "b"]
    assert reranker.batch_search(QUERIES, qids, 20, 4) == {
        qid: reranker.search(query, 20) for qid, query in zip(qids, QUERIES, strict=True)
    }
    lists = [["d1", "long3"], [], ["d9"], ["d5", "d1"]]
    expected = dict(zip(qids, map(reranker.rerank, QUERIES, lists, strict=True), strict=True))
    assert reranker.batch_rerank(QUERIES, qids, lists) == expected
    assert reranker.batch_rerank(QUERIES, qids, dict(zip(qids[::-1], lists[::-1], strict=True))) == expected


def test_rerank_accepts_hits_ids_and_vectors_and_deduplicates(reranker):
    hits = reranker.rerank(QUERIES[0], ["d3", "d1", "long0", "d3"])
    assert sorted(get_scores(hits)) == ["d1", "d3", "long0"] and len(hits) == 3
    assert reranker.rerank(QUERIES[0], (Hit(hit.docid, 0) for hit in reversed(hits))) == hits
    (vectors,) = reranker.encoder.encode_queries(QUERIES[:1])
    assert reranker.rerank(vectors.astype(np.float64), hits) == hits
    assert reranker.rerank(QUERIES[0], hits, k=1) == hits[:1]


@pytest.mark.parametrize("unknown_docid", ["nobody", "D1", "d1\nd2", "", "\ud800"])
def test_rerank_raises_for_missing_candidate(reranker, unknown_docid):
    with pytest.raises(MissingPassageError, match="missing 1 of 2") as error_info:
        reranker.rerank("sky", ["d1", unknown_docid])
    assert repr(unknown_docid) in str(error_info.value)


@pytest.mark.parametrize("query", ["", "the of and", "zzzzqqq"])
def test_search_returns_nothing_without_bm25_matches(reranker, query):
    assert reranker.search(query) == []


def test_search_returns_distinct_matches_when_fewer_than_k(reranker, passages):
    matching = {docid for docid, text in passages if "horse" in text.split()}
    assert sorted(hit.docid for hit in reranker.search("horse", 5000)) == sorted(matching)
    assert reranker.search("horse", 0) == []


def test_ties_rank_by_ascending_docid(tmp_path, tiny_encoder):
    docids = [f"p{number}" for number in range(500)]
    build_index([(docid, "blue sky") for docid in reversed(docids)], tmp_path, encoder=tiny_encoder)
    reranker = ColBERTReranker(tmp_path, encoder=tiny_encoder)
    assert [hit.docid for hit in reranker.search("sky", 7)] == sorted(docids)[:7]
    assert [hit.docid for hit in reranker.rerank("sky", docids)] == sorted(docids)


def test_bm25_weight_adds_weighted_bm25_score(index, reranker):
    mixed = ColBERTReranker(reranker.index, bm25_weight=0.5)
    bm25_hits = BM25Searcher(reranker.index).search(QUERIES[1], 1000)
    maxsim = get_scores(reranker.search(QUERIES[1], 1000))
    expected = pytest.approx({hit.docid: maxsim[hit.docid] + 0.5 * hit.score for hit in bm25_hits})
    assert get_scores(mixed.search(QUERIES[1], 1000)) == expected
    assert get_scores(mixed.rerank(QUERIES[1], bm25_hits)) == expected
    with pytest.raises(ColBERTError, match="must be hits"):
        mixed.rerank("sky", ["d1"])


def test_long_query_is_truncated_only_with_query_length(index, reranker):
    query = "cat " * 40 + "sky " * 260
    assert reranker.rerank(query, ["long0"])[0].score > 100
    assert ColBERTReranker(index, query_length=8).rerank(query, ["long0"])[0].score < 8.5


def test_new_searcher_is_thread_safe(index, reranker):
    new_reranker = ColBERTReranker(index, precision="fp32")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(new_reranker.search, QUERIES * 8)) == list(map(reranker.search, QUERIES)) * 8


def test_timings_cover_all_stages(reranker):
    reranker.timings.reset()
    reranker.batch_search(QUERIES, list("abcd"))
    stages = reranker.timings.milliseconds()
    assert list(stages) == ["bm25", "encode", "maxsim", "rank"] and min(stages.values()) > 0
    assert reranker.timings.queries == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda reranker: reranker.search("sky", -1), "k is -1"),
        (lambda reranker: reranker.search("sky", 10**9), "limit"),
        (lambda reranker: reranker.search("sky " * 10**6), "limit"),
        (lambda reranker: reranker.search(None), "must be text"),
        (lambda reranker: reranker.search(np.ones((2, 32))), "BM25 needs a query's text"),
        (lambda reranker: reranker.rerank(np.ones((2, 5)), ["d1"]), "32 dimensions"),
        (lambda reranker: reranker.rerank(np.full((2, 32), np.nan), ["d1"]), "NaN"),
        (lambda reranker: reranker.rerank("sky", "d1"), "list of ids"),
        (lambda reranker: reranker.search("sky", filter=[("d1", 1.0)]), "An id must be"),
        (lambda reranker: reranker.search("sky", filter=np.array([1.0])), "An id must be"),
        (lambda reranker: reranker.batch_rerank(["a"], [1], {"1": []}), "query id 1"),
        (
            lambda reranker: ColBERTReranker(reranker.index, bm25_weight=1).rerank("sky", [Hit("d1", np.nan)]),
            "must be hits",
        ),
        (lambda reranker: ColBERTReranker(reranker.store.path, bm25={"fields": ["contents"]}), "names with boosts"),
        (lambda reranker: reranker.batch_search(["a", "b"], ["1"]), "one for each"),
        (lambda reranker: reranker.batch_search(["a", "b"], ["1", "1"]), "twice"),
        (lambda reranker: reranker.batch_rerank(["a"], ["1"], []), "one for each"),
        (lambda reranker: ColBERTReranker(reranker.store.path, kernel="fast"), "kernel is .fast"),
        (lambda reranker: ColBERTReranker(reranker.store.path, bm25={"k": 1}), "no setting k"),
    ],
)
def test_invalid_argument_error_names_the_cause(reranker, call, message):
    with pytest.raises(ColBERTError, match=message):
        call(reranker)


def test_rerank_needs_no_pyserini_java_faiss_or_torch(index, reranker):
    expected = reranker.rerank("sky", ["d1", "d2"])
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["pyserini", "jnius", "jnius_config", "faiss", "torch", "transformers"]))
from colbert_pyserini import ColBERTReranker
print(ColBERTReranker({str(index)!r}, precision="fp32", device="cpu").rerank("sky", ["d1", "d2"]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == f"{expected}\n", result.stderr


def test_search_accepts_pyserini_keywords_and_generators(reranker):
    hits = reranker.search("sky", 3)
    assert reranker.search(q="sky", k=3) == hits
    assert reranker.batch_search(iter(["sky"]), q_ids=iter(["a"]), k=3) == {"a": hits}
    assert reranker.batch_rerank(iter(["sky"]), iter(["a"]), iter([hits])) == {"a": hits}


def test_index_path_expands_tilde(tmp_path, monkeypatch, tiny_encoder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    build_index([("a", "sky")], "~/index", encoder=tiny_encoder, bm25=False)
    assert ColBERTReranker("~/index").num_docs == 1 and [path.name for path in tmp_path.iterdir()] == ["home"]


def test_rerank_works_after_main_thread_exits(index, reranker):
    program = f"""
import threading
from colbert_pyserini import ColBERTReranker
reranker = ColBERTReranker({str(index)!r}, precision="fp32")
reranker.rerank("sky", ["d1"])
def search():
    threading.main_thread().join()
    print(len(reranker.batch_rerank(["sky", "cat", "sun"], "abc", [["d1"]] * 3)))
threading.Thread(target=search).start()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "3\n", result.stderr


def test_absent_filter_id_does_not_count_towards_searcher_depth(index):
    class CustomStage:
        def search(self, query, k):
            return ["gone", "d1", "d2", "d3"][:k]

    reranker = ColBERTReranker(index, searcher=CustomStage(), depth=1)
    assert reranker.search("sky", filter=["gone", "d3"]) == reranker.rerank("sky", ["d3"])
    assert reranker.search("sky", filter=["gone"]) == []


@pytest.mark.parametrize("doc_filter", [{"d1"}, ["d1"], [], "7", {"year": 2024}])
def test_filter_passed_as_threads_is_rejected(reranker, doc_filter):
    with pytest.raises(ColBERTError, match="filter="):
        reranker.search("sky", 10, doc_filter)
    with pytest.raises(ColBERTError, match="filter="):
        reranker.batch_search(["sky"], ["q"], 10, doc_filter)
    assert reranker.search("sky", 0, np.int64(4)) == []


@pytest.mark.parametrize("searcher_class", [ColBERTReranker, BM25Searcher])
def test_prefetching_does_not_change_hits(index, tiny_encoder, passages, monkeypatch, searcher_class):
    queries = [Query(text, excluded=[docid] if docid.endswith("3") else []) for docid, text in passages[:23]]
    with searcher_class(index, encoder=tiny_encoder) as searcher:
        expected = list(map(searcher.search, queries))
        monkeypatch.setattr("colbert_pyserini.search.searcher.CORE_COUNT", 64)
        for batch_size in (1, 4):
            assert list(searcher_class(searcher.index).stream(queries, batch_size=batch_size)) == expected


@pytest.mark.parametrize(("query_count", "list_count"), [(0, 1), (2, 1), (2, 3)])
def test_rerank_stream_rejects_iterator_of_another_length(reranker, query_count, list_count):
    with pytest.raises(ColBERTError, match="one for each"):
        list(reranker.rerank_stream(["sky"] * query_count, iter([["d1"]] * list_count), batch_size=1))
