"""Re-ranking the top of a first run, and keeping the rest below it."""

from types import SimpleNamespace

import numpy as np
import pytest

from colbert_pyserini import BM25Searcher, ColBERTReranker, Hit, Query, build_index, read_run, write_run
from colbert_pyserini.errors import MissingPassageError

QUERY = "why is the sky blue"


def get_docids(hits):
    return [hit.docid for hit in hits]


@pytest.fixture(scope="module")
def bm25_hits(index):
    return BM25Searcher(index).search(QUERY, 200)


@pytest.fixture(scope="module")
def partial_index(tmp_path_factory, passages, tiny_encoder, bm25_hits):
    """An index that has vectors for only the first 20 hits."""
    directory = tmp_path_factory.mktemp("top")
    write_run(directory / "run", {"q": bm25_hits[:20]})
    records = [{"id": docid, "text": text, "even": docid[-1] in "02468"} for docid, text in passages]
    build_index(records, directory / "index", encoder=tiny_encoder, only_run=directory / "run")
    return directory / "index"


@pytest.mark.parametrize("weight", [0, 0.5, 1e9])
def test_rest_follows_in_order_without_vectors(partial_index, bm25_hits, tmp_path, weight):
    reranker = ColBERTReranker(partial_index, depth=20, keep_rest=True, bm25_weight=weight)
    hits = reranker.search(QUERY, 200)
    assert hits[:20] == ColBERTReranker(partial_index, depth=20, bm25_weight=weight).search(QUERY, 200)
    assert get_docids(hits[20:]) == get_docids(bm25_hits[20:])
    assert (np.diff(np.float32([hit.score for hit in hits[19:]])) < 0).all()
    assert reranker.rerank(QUERY, bm25_hits + bm25_hits[:30]) == hits
    assert reranker.search(QUERY, 5) == hits[:5] and reranker.rerank(QUERY, bm25_hits, 30) == hits[:30]
    write_run(tmp_path / "run", {"q": hits})
    assert get_docids(read_run(tmp_path / "run").sort_like_trec_eval()["q"]) == get_docids(hits)


def test_filters_and_exclusions_apply_to_rest(partial_index, bm25_hits):
    reranker = ColBERTReranker(partial_index, depth=3, keep_rest=True)
    even = [docid for docid in get_docids(bm25_hits) if docid[-1] in "02468"]
    odd = Query(QUERY, excluded=set(get_docids(bm25_hits)) - set(even))
    for query, filters in [(QUERY, {"filter": even}), (QUERY, {"where": {"even": True}}), (odd, {})]:
        assert get_docids(reranker.search(query, 50, **filters))[3:] == even[3:50]
        assert reranker.rerank(query, bm25_hits, **filters) == reranker.search(query, len(even), **filters)
        assert sorted(get_docids(reranker.rerank(query, bm25_hits, **filters))) == sorted(even)


def test_top_requires_vectors(partial_index):
    with pytest.raises(MissingPassageError):
        ColBERTReranker(partial_index, depth=21, keep_rest=True).search(QUERY, 100)


def test_keep_rest_works_with_custom_first_stages(index):
    class CustomStage:
        def search(self, query, k):
            return [Hit(docid, 0) for docid in ("d2", "d1", "unknown", "d0")[:k]]

        def find(self, queries, depth, doc_filter):
            return [self.search(query, depth) for query in queries]

    for stage in ("searcher", "candidates"):
        reranker = ColBERTReranker(index, depth=2, keep_rest=True, **{stage: CustomStage()})
        hits = reranker.search(QUERY)
        assert hits[:2] == reranker.rerank(QUERY, ["d1", "d2"]) and get_docids(hits[2:]) == ["unknown", "d0"]


def test_search_and_rerank_commands_preserve_recall(cli, partial_index, bm25_hits, tmp_path):
    (tmp_path / "topics.tsv").write_text(f"q\t{QUERY}\n")
    write_run(tmp_path / "first", {"q": bm25_hits})
    flags = ["--index", partial_index, "--topics", tmp_path / "topics.tsv", "--depth", 20, "--keep-rest"]
    cli("search", *flags, "--hits", 200, "--output", tmp_path / "searched")
    cli("rerank", *flags, "--run", tmp_path / "first", "--output", tmp_path / "reranked")
    assert (tmp_path / "searched").read_text() == (tmp_path / "reranked").read_text()
    assert sorted(get_docids(read_run(tmp_path / "searched")["q"])) == sorted(get_docids(bm25_hits))


def test_filtered_candidates_do_not_count_towards_depth(index):
    reranker, scored = ColBERTReranker(index, depth=1, keep_rest=True), ColBERTReranker(index).rerank(QUERY, ["d2"])
    assert reranker.rerank(QUERY, ["d1", "d2"], filter=["d2"]) == scored
    assert reranker.rerank(Query(QUERY, excluded=["d1"]), ["d1", "d2"]) == scored


def test_rerank_command_requires_vectors_only_for_allowed_top(cli, partial_index, bm25_hits, tmp_path):
    even = next(hit for hit in bm25_hits[:20] if hit.docid[-1] in "02468")
    odd_and_unstored = next(hit for hit in bm25_hits[20:] if hit.docid[-1] not in "02468")
    (tmp_path / "topics.tsv").write_text(f"q\t{QUERY}\n")
    write_run(tmp_path / "first", {"q": [Hit(odd_and_unstored.docid, 2), Hit(even.docid, 1)]})
    flags = ["--index", partial_index, "--topics", tmp_path / "topics.tsv", "--depth", 1, "--keep-rest"]
    cli("rerank", *flags, "--run", tmp_path / "first", "--where", '{"even": true}', "--output", tmp_path / "run")
    (scored,) = ColBERTReranker(partial_index).rerank(QUERY, [even])
    assert read_run(tmp_path / "run")["q"] == [Hit(even.docid, pytest.approx(scored.score, abs=1e-3))]


def test_feedback_without_depth_is_independent_of_k(index):
    depths, bm25 = [], BM25Searcher(index)
    searcher = SimpleNamespace(search=lambda text, k: depths.append(k) or bm25.search(text, k))
    hits = ColBERTReranker(index, prf=True, keep_rest=True, searcher=searcher).search(QUERY, 1200)
    assert hits == ColBERTReranker(index, prf=True).search(QUERY, 1200)
    assert depths == [1000, 1200]


def test_query_is_encoded_once_with_custom_candidates(index, tiny_encoder):
    encoded_texts = []

    class CustomStage:
        def encode_queries(self, texts):
            encoded_texts.extend(texts)
            return tiny_encoder.encode_queries(texts)

        def find(self, queries, depth, doc_filter):
            return [["d1", "d2"] for _ in queries]

    reranker = ColBERTReranker(index, depth=1, keep_rest=True, candidates=CustomStage(), encoder=CustomStage())
    encoded_texts.clear()
    assert [get_docids(hits) for hits in reranker.stream(["sky", "sea", "sun"], batch_size=2)] == [["d1", "d2"]] * 3
    assert encoded_texts == ["sky", "sea", "sun"]


@pytest.mark.parametrize("flags", ["--method convex", "--method convex --normalization", "--method weighted"])
@pytest.mark.parametrize(("hit_count", "has_record"), [(11, True), (50, False)])
def test_fuse_omits_the_placeholder_scores(cli, index, tmp_path, monkeypatch, flags, hit_count, has_record):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "topics.tsv").write_text(f"1\t{QUERY}\n")
    search = ["search", "--index", index, "--topics", "topics.tsv", "--output"]
    cli(*search, "bm25", "--mode", "bm25")
    cli(*search, "top", "--depth", 10, "--hits", 10)
    cli(*search, "rest", "--depth", 10, "--hits", hit_count, "--keep-rest")
    if not has_record:
        (tmp_path / "rest.provenance.json").unlink()

    def fuse_with_bm25(name, *arguments):
        cli("fuse", "bm25", name, "--output", "fused", *arguments)
        return read_run("fused")["1"]

    assert fuse_with_bm25("rest", *flags.split()) == fuse_with_bm25("top", *flags.split())
    assert fuse_with_bm25("rest", "--method", "rrf") != fuse_with_bm25("top", "--method", "rrf")
    rerank = ["rerank", "--index", index, "--topics", "topics.tsv", "--run", "rest", "--bm25-weight", 1]
    with pytest.raises(SystemExit, match=r"placeholder scores.*--depth 10"):
        cli(*rerank, "--output", "mixed")
    cli(*rerank, "--output", "mixed", "--depth", 10)
    assert len(read_run("mixed")["1"]) == 10


def test_exclusions_do_not_count_towards_depth_of_custom_candidates(index):
    stage = SimpleNamespace(find=lambda queries, depth, doc_filter: [["d1", "d2", "d3"][:depth] for _ in queries])
    hits = ColBERTReranker(index, depth=1, keep_rest=True, candidates=stage).search(Query(QUERY, excluded=["d1"]), 2)
    assert get_docids(hits) == ["d2", "d3"]
