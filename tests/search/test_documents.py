"""Metadata, `where`, excerpts, and the mode auto."""

import json
from datetime import date

import pytest
from corpora import make_passages

from colbert_pyserini import (
    BM25Searcher,
    ColBERTAutoSearcher,
    ColBERTError,
    ColBERTIndex,
    ColBERTReranker,
    ColBERTSearcher,
    build_index,
    delete_passages,
)
from colbert_pyserini.search.presets import SEARCHERS

QUERY = "red blue sky water"
LONG = "cat dog " * 200 + '"the zebra sky." ' + "cat dog " * 200
RECORDS = [
    {
        "id": docid,
        "text": text,
        "tenant": f"t{position % 3}",
        "year": 2000 + position % 50,
        "tags": ["all", f"tag{position % 100}"],
    }
    for position, (docid, text) in enumerate(make_passages(1200))
] + [{"id": "long", "text": LONG, "day": date(2024, 5, 1)}]


@pytest.fixture(scope="module")
def open_index(tmp_path_factory, tiny_encoder):
    directory = tmp_path_factory.mktemp("documents")
    build_index(RECORDS, directory, encoder=tiny_encoder)
    delete_passages(directory, ["d0"])
    return ColBERTIndex(directory, encoder=tiny_encoder)


def get_docids(hits):
    return [hit.docid for hit in hits]


@pytest.mark.parametrize("searcher_class", SEARCHERS.values())
@pytest.mark.parametrize(
    ("where", "matches"),
    [
        ({"tenant": {"$in": ["t0", "t1"]}}, lambda position: position % 3 < 2),
        ({"tenant": "t0", "year": {"$gte": 2040}}, lambda position: position % 3 == 0 and position % 50 >= 40),
        ({"tags": "tag0"}, lambda position: position % 100 == 0),
        ({"tenant": "t0 OR *:*"}, lambda position: False),
    ],
)
def test_where_equals_filter_of_matching_docids(open_index, searcher_class, where, matches):
    searcher, allowed_docids = (
        searcher_class(open_index),
        [f"d{position}" for position in range(1200) if matches(position)],
    )
    assert searcher.search(QUERY, where=where) == searcher.search(QUERY, filter=allowed_docids)
    even_docids = [f"d{position}" for position in range(0, 1200, 2)]
    expected = searcher.search(QUERY, filter=set(allowed_docids) & set(even_docids))
    assert searcher.search(QUERY, filter=even_docids, where=where) == expected
    assert searcher.search(QUERY, filter=searcher.prepare_filter(even_docids), where=where) == expected


def test_prepared_where_combines_and_transfers_to_another_index(open_index):
    prepared = BM25Searcher(open_index).prepare_filter(where=(reused := {"tenant": "t1"}))
    reused["tenant"] = "t2"
    other = ColBERTSearcher(open_index.store.path, encoder=open_index.encoder)
    hits = other.search(QUERY, filter=prepared, where={"year": 2001})
    assert {(other.metadata(hit.docid)["tenant"], other.metadata(hit.docid)["year"]) for hit in hits} == {("t1", 2001)}


def test_where_applies_with_another_first_stage(open_index):
    for searcher in (open_index.store.path / "lucene", BM25Searcher(open_index)):
        reranker = ColBERTReranker(open_index.store.path, encoder=open_index.encoder, searcher=searcher)
        where = {"tags": "tag7"}
        assert reranker.search(QUERY, where=where) == ColBERTReranker(open_index).search(QUERY, where=where) != []


@pytest.mark.parametrize("searcher_class", SEARCHERS.values())
@pytest.mark.parametrize("where", [{"tenat": "t0"}, {"year": {"$near": 1}}, {}, "tenant", 0])
def test_invalid_where_raises(open_index, searcher_class, where):
    with pytest.raises(ColBERTError):
        searcher_class(open_index).search(QUERY, where=where)


def test_filter_rejects_mapping(open_index):
    with pytest.raises(ColBERTError, match="`where`"):
        ColBERTReranker(open_index).search(QUERY, filter={"tenant": "t0"})


def test_index_without_lucene_rejects_where_and_searches_densely(tmp_path, tiny_encoder):
    build_index(RECORDS[:5], tmp_path, encoder=tiny_encoder, bm25=False)
    searcher = ColBERTAutoSearcher(tmp_path, encoder=tiny_encoder)
    assert len(searcher.search(QUERY)) == 5 and searcher.metadata("d1") == {}
    with pytest.raises(ColBERTError, match="no metadata"):
        searcher.search(QUERY, where={"tenant": "t0"})


@pytest.mark.parametrize("searcher_class", SEARCHERS.values())
def test_excerpt_is_best_window(open_index, searcher_class):
    searcher = searcher_class(open_index)
    hits = searcher.search("zebra sky", filter=["long", "d2"])
    excerpts = {excerpt.docid: excerpt for excerpt in searcher.excerpts("zebra sky", hits)}
    long = excerpts["long"]
    assert long.text == LONG[long.start : long.end] and '"the zebra sky."' in long.text and len(long.text) < 800
    assert (long.metadata, long.score) == ({"day": date(2024, 5, 1)}, hits[get_docids(hits).index("long")].score)


def test_excerpt_of_short_passage_is_whole_text(open_index):
    searcher = ColBERTReranker(open_index)
    (short,) = searcher.excerpts(QUERY, searcher.rerank(QUERY, ["d2"]))
    assert (short.text, short.start, short.end) == (RECORDS[2]["text"], 0, len(RECORDS[2]["text"]))


def test_auto_adds_dense_candidates_only_below_depth(open_index):
    auto, reranker = ColBERTAutoSearcher(open_index, depth=20), ColBERTReranker(open_index, depth=20)
    assert reranker.search("skyy") == [] and len(reranker.search("zebra")) == 1
    results = auto.batch_search(["skyy", QUERY, "zebra"], "abc")
    assert results["a"] == ColBERTSearcher(open_index).search("skyy") and results["b"] == reranker.search(QUERY)
    assert len(results["c"]) == 10 and "long" in get_docids(auto.search("zebra", 500))


def test_search_command_filters_and_prints_best_window(open_index, cli):
    search = ("search", "--index", open_index.store.path, "--query")
    (line,) = cli(*search, "zebra sky", "--where", json.dumps({"day": {"$gte": "2024-01-01"}})).splitlines()
    assert "  ... " in line and "the zebra sky" in line
    assert len(cli(*search, "skyy").splitlines()) == 10
    for invalid_json in ("{tenant: t0}", "null", '{"tenant": "t0", "tenant": "t1"}'):
        with pytest.raises(SystemExit, match=r"JSON object|Duplicate key"):
            cli(*search, "sky", "--where", invalid_json)


def test_where_hides_passage_from_explain_and_rerank(open_index):
    reranker, where = ColBERTReranker(open_index), {"tenant": "t1"}
    assert get_docids(reranker.rerank(QUERY, ["d1", "d2"], where=where)) == [
        reranker.explain(QUERY, "d1", where=where).docid
    ]
    with pytest.raises(ColBERTError, match="allows no passage"):
        reranker.explain(QUERY, "d2", where=where)


@pytest.mark.parametrize("where", [{"tenant": {"$ne": True}}, {"year": {"$nin": ["2001"]}}])
def test_negation_with_wrong_value_type_raises(open_index, where):
    with pytest.raises(ColBERTError, match="would exclude nothing"):
        ColBERTReranker(open_index).search(QUERY, where=where)
