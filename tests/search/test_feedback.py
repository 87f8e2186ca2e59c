"""Pseudo-relevance feedback, against its definition and with each other feature."""

import json
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from corpora import make_passages, make_unit_vectors

from colbert_pyserini import (
    BM25Searcher,
    ColBERTError,
    ColBERTHybridSearcher,
    ColBERTIndex,
    ColBERTReranker,
    ColBERTSearcher,
    Query,
    add_passages,
    build_index,
)
from colbert_pyserini.search.presets import SEARCHERS
from colbert_pyserini.search.terms import TermStatistics
from colbert_pyserini.store.codec import CENTROID_SHIFT

QUERY = "why is the sky blue"
MAXSIM_SEARCHERS = [searcher_class for searcher_class in SEARCHERS.values() if searcher_class is not BM25Searcher]


@pytest.fixture(scope="module")
def open_index(index, tiny_encoder):
    return ColBERTIndex(index, encoder=tiny_encoder)


def expand_query(searcher, query=QUERY, doc_filter=None):
    return searcher.pipeline.expand_query(Query(query) if isinstance(query, str) else query, doc_filter)


def expand_by_definition(searcher, query, docids):
    """Compute PLAID-PRF's expansion in plain loops, for an index of one segment and passages of one window."""
    (segment,) = searcher.store.segments
    terms = (segment["heads"] >> CENTROID_SHIFT if segment.compressed else segment["token_ids"]).tolist()
    windows = [terms[start:end] for start, end in zip(segment["window_starts"], segment["window_starts"][1:])]  # noqa: B905
    df = Counter(term for window in windows for term in set(window))
    feedback_terms = [
        term for row in searcher.store.get_rows(docids) for term in windows[segment["passage_starts"][row]]
    ]
    weights = [
        feedback_terms.count(term) * (math.log((len(windows) + 1) / (df[term] + 1)) + 1) for term in feedback_terms
    ]
    relevance = [(weight - min(weights)) / (max(weights) - min(weights)) for weight in weights]
    vectors = [vector / np.linalg.norm(vector) for docid in docids for vector in searcher.vectors(docid)]
    remaining, selected = list(range(len(vectors))), []
    for _ in range(14):
        compared_vectors = np.array([*query, *selected])
        remaining.remove(
            best := max(
                remaining,
                key=lambda position: 0.7 * relevance[position] - 0.3 * max(0, *(compared_vectors @ vectors[position])),
            )
        )
        selected.append(vectors[best])
    return np.concatenate([query, 0.7 * np.array(selected)])


@pytest.mark.parametrize("compressed", [True, False])
def test_feedback_equals_plaid_prf_definition(open_index, compressed, tmp_path, tiny_encoder):
    if not compressed:
        build_index(make_passages(40), tmp_path / "few", encoder=tiny_encoder, bm25=False)
        open_index = ColBERTIndex(tmp_path / "few", encoder=tiny_encoder)
    assert open_index.store.segments[0].compressed == compressed
    baseline, short_docids = ColBERTSearcher(open_index, exhaustive=True), [f"d{n}" for n in range(40)]
    (query,) = tiny_encoder.encode_queries([QUERY])
    expected = expand_by_definition(
        baseline, query, [hit.docid for hit in baseline.search(QUERY, 3, filter=short_docids)]
    )
    hits = ColBERTSearcher(open_index, exhaustive=True, prf=True).search(QUERY, filter=short_docids)
    expected = {hit.docid: hit.score for hit in baseline.search(expected, filter=short_docids)}
    assert {hit.docid: hit.score for hit in hits} == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("searcher_class", MAXSIM_SEARCHERS)
def test_every_mode_searches_again_with_its_top_passages(open_index, searcher_class):
    baseline, searcher = searcher_class(open_index), searcher_class(open_index, prf=True, prf_depth=2, prf_vectors=5)
    query, hits = expand_query(searcher), searcher.search(QUERY)
    assert len(query.vectors) == 32 + 5 and set(query.feedback) <= {hit.docid for hit in baseline.search(QUERY, 2)}
    assert hits == baseline.search(query) != baseline.search(QUERY)
    assert searcher.batch_search(["red apple", QUERY], ["a", "b"])["b"] == hits
    assert searcher.explain(QUERY, hits[1].docid).score == pytest.approx(hits[1].score, abs=0.03)
    assert (
        searcher_class(open_index.store.path, **searcher.settings() | {"encoder": open_index.encoder}).search(QUERY)
        == hits
    )


@pytest.mark.parametrize("searcher_class", MAXSIM_SEARCHERS)
def test_feedback_respects_filters_and_exclusions(open_index, searcher_class):
    searcher = searcher_class(open_index, prf=True)
    best = list(set(expand_query(searcher).feedback))
    assert not set(expand_query(searcher, Query(QUERY, excluded=best)).feedback) & set(best)
    other_docids = [f"d{n}" for n in range(100) if f"d{n}" not in best]
    assert set(expand_query(searcher, doc_filter=searcher.prepare_filter(other_docids)).feedback) <= set(other_docids)
    assert searcher.search(QUERY, filter=[]) == []


def test_feedback_reuses_candidates_and_runs_bm25_once(open_index):
    depths, bm25 = [], BM25Searcher(open_index)
    searcher = SimpleNamespace(search=lambda text, k: depths.append(k) or bm25.search(text, k))
    reranker = ColBERTReranker(open_index.store.path, encoder=open_index.encoder, searcher=searcher, prf=True, depth=50)
    hits = reranker.search(QUERY, 50)
    assert depths == [50] and reranker.rerank(QUERY, [hit.docid for hit in hits]) == hits
    assert reranker.rerank(QUERY, []) == []


def test_feedback_uses_best_window_of_long_passage(open_index):
    searcher = ColBERTSearcher(open_index, prf=True, prf_beta=1)
    windows = open_index.store.decode_passage(open_index.store.get_rows(["long3"])[0])
    query = Query(vectors=windows[1][:32])
    added = expand_query(searcher, query, searcher.prepare_filter(["long3"])).vectors[32:]
    cosines = added @ (windows[1] / np.linalg.norm(windows[1], axis=1, keepdims=True)).T
    assert len(windows) > 1 and cosines.max(axis=1) == pytest.approx(1, abs=1e-5)


def test_term_statistics_merge_shared_centroids(open_index):
    (segment,) = open_index.store.segments
    once, twice = TermStatistics([segment]), TermStatistics([segment, segment])
    assert (twice.get_window_terms(0, 7) == twice.get_window_terms(1, 7)).all()
    assert twice.compute_tf_idf(twice.get_window_terms(1, 7)) == pytest.approx(
        once.compute_tf_idf(once.get_window_terms(0, 7)), rel=0.1
    )


def test_feedback_includes_added_passages(index_copy, tiny_encoder):
    add_passages(index_copy, [("new", QUERY)], encoder=tiny_encoder)
    searcher = ColBERTSearcher(index_copy, encoder=tiny_encoder, prf=True, prf_depth=8, prf_vectors=1000)
    assert "new" in (sources := set(expand_query(searcher).feedback)) and len(sources) == 8


def test_feedback_uses_pooled_vectors(tmp_path, tiny_encoder):
    build_index(make_passages(30), tmp_path / "pooled", encoder=tiny_encoder, pool_factor=2)
    searcher = ColBERTSearcher(tmp_path / "pooled", encoder=tiny_encoder, prf=True)
    (query,), baseline = tiny_encoder.encode_queries([QUERY]), ColBERTSearcher(searcher.index)
    expected = expand_by_definition(baseline, query, [hit.docid for hit in baseline.search(QUERY, 3)])
    assert expand_query(searcher).vectors == pytest.approx(expected, abs=1e-5)
    (hit,) = searcher.search(QUERY, 1)
    assert searcher.explain(QUERY, hit.docid).score == pytest.approx(hit.score, abs=0.03)


def test_invalid_feedback_settings_are_rejected(open_index, tmp_path):
    for create_searcher, message in [
        (lambda: BM25Searcher(open_index, prf=True), "no setting prf"),
        (lambda: ColBERTHybridSearcher(open_index, prf_depth=5), "no effect without prf"),
        (lambda: ColBERTSearcher(open_index, prf=True, prf_vectors=0), "prf_vectors is 0"),
    ]:
        with pytest.raises(ColBERTError, match=message):
            create_searcher()
    vectors = make_unit_vectors(np.random.default_rng(0), 4, 32)
    build_index([("a", "text")], tmp_path / "vectors", vectors=[vectors], encoder=None, bm25=False)
    with pytest.raises(ColBERTError, match="no tokens"):
        ColBERTSearcher(tmp_path / "vectors", prf=True).search(vectors)


def test_search_command_records_feedback_settings(cli, index, open_index, tmp_path):
    (tmp_path / "topics.tsv").write_text(f"q\t{QUERY}\n")
    files = ["--topics", tmp_path / "topics.tsv", "--output", tmp_path / "run.txt"]
    cli("search", "--index", index, *files, "--precision", "fp32", "--hits", 5, "--prf", "--prf-beta", 0.5)
    hits = ColBERTReranker(open_index, prf=True, prf_beta=0.5).search(QUERY, 5)
    assert [line.split()[2] for line in (tmp_path / "run.txt").read_text().splitlines()] == [hit.docid for hit in hits]
    settings = json.loads(next(tmp_path.glob("run*.json")).read_text())["settings"]
    assert (settings["prf"], settings["prf_beta"], settings["prf_vectors"]) == (True, 0.5, 14)
