"""Whatever is passed to a public call, it works or raises a ColBERTError."""

import shutil
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import colbert_pyserini as package
from colbert_pyserini import ColBERTError, ColBERTIndex, ColBERTReranker, Hit, Query
from colbert_pyserini.config import get_mode_keywords
from colbert_pyserini.search.presets import SEARCHERS

SCALARS = [
    None,
    True,
    0,
    -1,
    3,
    10**30,
    0.5,
    np.nan,
    np.inf,
    "",
    "x",
    "d1",
    "\ud800",
    "a\0b",
    b"x",
    object(),
    np.int8(2),
]
SHAPES = [
    [],
    {},
    [None],
    [[]],
    [["d1"]],
    ("a", 1),
    {"k1": "x"},
    {1: 2},
    {"a"},
    np.ones(3),
    np.ones((2, 32)),
    Hit(1, "x"),
]
UNUSUAL_VALUES = [*SCALARS, *SHAPES]
VALUES = st.recursive(
    st.sampled_from(UNUSUAL_VALUES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
)


@pytest.fixture(scope="module")
def calls(tmp_path_factory, tiny_encoder, tiny_checkpoint):
    """Each public call, with valid arguments."""
    directory = tmp_path_factory.mktemp("bad-input")
    passages = [{"id": "d1", "text": "blue sky", "year": 1}, {"id": "d2", "text": "red apple"}]
    package.build_index(passages, directory / "index", encoder=tiny_encoder)
    index, path = ColBERTIndex(directory / "index", encoder=tiny_encoder), directory / "index"
    (directory / "topics.tsv").write_text("1\tsky\n")
    (directory / "qrels.txt").write_text("1 0 d1 1\n")
    (directory / "run.trec").write_text("1 Q0 d1 1 1 x\n")
    reranker, hybrid, hits = ColBERTReranker(index), SEARCHERS["hybrid"](index), [Hit("d1", 1.0)]
    search_options = {"k": 2, "filter": ["d1"], "where": {"year": 1}}

    def run_on_copy(update):
        def call(**arguments):
            shutil.rmtree(directory / "copy", ignore_errors=True)
            return update(shutil.copytree(path, directory / "copy"), **arguments)

        return call

    def make_search_call(searcher_class):
        return lambda **options: searcher_class(**options).search("sky")

    stages = dict.fromkeys(["scorer", "fusion", "candidates", "searcher", "bm25"])
    return {
        **{
            mode: (
                make_search_call(searcher_class),
                {"index": path, "encoder": tiny_encoder, **stages, **dict.fromkeys(get_mode_keywords(mode))},
            )
            for mode, searcher_class in SEARCHERS.items()
        },
        "search": (hybrid.search, {"query": "sky", **search_options}),
        "batch_search": (reranker.batch_search, {"queries": ["sky"], "qids": ["1"], **search_options}),
        "stream": (SEARCHERS["bm25"](index).stream, {"queries": ["sky"], "batch_size": 1, **search_options}),
        "rerank_one": (reranker.rerank, {"query": "sky", "candidates": ["d1"], "k": 1}),
        "batch_rerank": (reranker.batch_rerank, {"queries": ["sky"], "qids": ["1"], "candidate_lists": [["d1"]]}),
        "rerank_stream": (reranker.rerank_stream, {"queries": ["sky"], "candidate_lists": [["d1"]], "batch_size": 1}),
        "Query": (lambda **fields: hybrid.search(Query(**fields)), {"text": "sky", "vectors": None, "excluded": []}),
        "explain": (hybrid.explain, {"query": "sky", "docid": "d1", **search_options}),
        "excerpts": (reranker.excerpts, {"query": "sky", "hits": hits}),
        "prepare_filter": (reranker.prepare_filter, {"docids": ["d1"], "where": None}),
        **{name: (getattr(reranker, name), {"docid": "d1"}) for name in ("doc", "text", "metadata", "vectors")},
        "Fusion": (package.Fusion, {"method": "convex", "alpha": 0.5, "normalization": True, "rrf_k": 1}),
        "encoder": (
            package.ColBERTEncoder,
            {"checkpoint": tiny_checkpoint, "precision": "fp32", "threads": 1, "passage_length": 9},
        ),
        "encode_queries": (tiny_encoder.encode_queries, {"texts": ["sky"]}),
        "encode_passages": (tiny_encoder.encode_passages, {"texts": ["sky"], "long_passages": "cut"}),
        "encoder.rerank": (tiny_encoder.rerank, {"query": "sky", "texts": ["sky"]}),
        "rerank_texts": (package.rerank_texts, {"query": "sky", "texts": ["sky"], "k": 1, "encoder": tiny_encoder}),
        "build_index": (
            lambda **arguments: package.build_index(index=directory / "built", overwrite=True, bm25=False, **arguments),
            {
                "collection": passages,
                "encoder": tiny_encoder,
                "code_bytes": 8,
                "sample_size": 1,
                "vectors": None,
                "id_field": None,
                "text_fields": None,
                "only_run": None,
            },
        ),
        "add_passages": (run_on_copy(package.add_passages), {"passages": passages[:1], "encoder": tiny_encoder}),
        "delete_passages": (run_on_copy(package.delete_passages), {"docids": ["d1"]}),
        **{name: (getattr(package, name), {"index": path}) for name in ("index_info", "verify_index", "compact_index")},
        "read_topics": (lambda path: package.read_topics(path), {"path": directory / "topics.tsv"}),
        "read_qrels": (lambda path: package.read_qrels(path), {"path": directory / "qrels.txt"}),
        "read_run": (lambda path: package.read_run(path), {"path": directory / "run.trec"}),
        "write_run": (
            lambda run, **options: package.write_run(directory / "out", run, **options),
            {"run": {"1": hits}, "tag": "x", "format": "trec"},
        ),
        "compare_runs": (
            package.compare_runs,
            {"qrels": directory / "qrels.txt", "runs": {"a": {"1": hits}}, "measures": "RR"},
        ),
    }


def call_and_consume(call, arguments):
    result = call(**arguments)
    return list(result) if isinstance(result, Iterator) else result


@pytest.fixture(autouse=True)
def isolate_directory_and_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("colbert_pyserini.lucene.topics.read_named_topics", lambda *_: [])


def test_public_calls_accept_valid_arguments(calls):
    assert [name for name, call in calls.items() if call_and_consume(*call) is None] == ["write_run"]


@settings(max_examples=600, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), value=VALUES)
def test_public_calls_succeed_or_raise_colbert_error(calls, data, value):
    name = data.draw(st.sampled_from(sorted(calls)))
    call, arguments = calls[name]
    with suppress(ColBERTError):
        call_and_consume(call, arguments | {data.draw(st.sampled_from(sorted(arguments))): value})


@pytest.mark.parametrize(
    "call",
    [
        lambda reranker: reranker.stream(["sky"], batch_size=0),
        lambda reranker: reranker.rerank("sky", None),
        lambda reranker: package.rerank_texts("sky", ["sky"], encoder=None),
        lambda reranker: reranker.search(query="sky", q="sun"),
        lambda reranker: ColBERTReranker(reranker.store.path, bm25={"k1": "x"}),
        lambda reranker: list(reranker.rerank_stream(["sky", "sun"], [["d1"]])),
        lambda reranker: list(reranker.rerank_stream(["sky"], iter([["d1"], ["d1"]]))),
    ],
)
def test_reranker_rejects_invalid_arguments(index, call):
    with pytest.raises(ColBERTError):
        call(ColBERTReranker(index))
