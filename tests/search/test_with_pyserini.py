"""The searchers compared with Pyserini's, and combined with them."""

import json
import subprocess
import sys

import pytest

from colbert_pyserini import BM25Searcher, ColBERTError, ColBERTHybridSearcher, ColBERTReranker, ColBERTSearcher
from colbert_pyserini.errors import MissingPassageError

QUERY = "why is the sky blue"


@pytest.fixture
def lucene(index):
    BM25Searcher(index).search("sky")  # Starts the JVM with the Java that the package locates.
    from pyserini.search.lucene import LuceneSearcher

    return LuceneSearcher(str(index / "lucene"))


def to_pairs(hits):
    return [(hit.docid, hit.score) for hit in hits]


def test_bm25_searcher_equals_lucene_searcher(index, lucene):
    assert to_pairs(BM25Searcher(index).search(QUERY, 100)) == to_pairs(lucene.search(QUERY, 100))
    lucene.set_bm25(2.0, 0.9)
    lucene.set_rm3()
    actual = BM25Searcher(index, bm25={"k1": 2.0, "b": 0.9, "rm3": True})
    assert to_pairs(actual.search(QUERY, 100)) == to_pairs(lucene.search(QUERY, 100))


@pytest.mark.parametrize(
    "change", [lambda searcher: None, lambda searcher: searcher.set_bm25(3, 1), lambda searcher: searcher.set_rm3()]
)
def test_custom_searcher_keeps_its_settings(index, lucene, passages, change):
    reranker = ColBERTReranker(index, searcher=lucene, depth=30)
    reranker.search(QUERY)
    change(lucene)
    assert reranker.search(QUERY, 30) == reranker.rerank(QUERY, lucene.search(QUERY, 30))
    allowed_docids = {docid for docid, _ in passages[::9]}
    hits = reranker.search(QUERY, 30, filter=allowed_docids)
    assert len(hits) == 30 and {hit.docid for hit in hits} <= allowed_docids


def test_impact_searcher_as_first_stage(index, lucene, passages, tmp_path):
    from pyserini.search.lucene import LuceneImpactSearcher

    (tmp_path / "input").mkdir()
    records = (
        {"id": docid, "contents": "", "vector": dict.fromkeys(text.split(), 3)} for docid, text in passages[:200]
    )
    (tmp_path / "input/docs.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = ["-collection", "JsonVectorCollection", "-impact", "-pretokenized", "-threads", "1", "-quiet"]
    from pyserini.pyclass import autoclass

    autoclass("io.anserini.index.IndexCollection").main(
        [*flags, "-input", f"{tmp_path}/input", "-index", f"{tmp_path}/impact"]
    )

    class WordEncoder:
        def encode(self, text):
            return dict.fromkeys(text.split(), 1)

    impact = LuceneImpactSearcher(str(tmp_path / "impact"), WordEncoder())
    reranker = ColBERTReranker(index, searcher=impact, depth=15)
    assert len(hits := reranker.search(QUERY, 15)) == 15
    assert hits == reranker.rerank(QUERY, impact.search(QUERY, 15))


def test_other_lucene_index_is_joined_by_docid(index, passages, tmp_path):
    from colbert_pyserini.lucene import update_index
    from colbert_pyserini.records import Passage

    update_index(tmp_path, None, add=[Passage(*pair) for pair in [*reversed(passages), ("unknown", "zebra")]])
    other = ColBERTReranker(index, searcher=tmp_path)
    assert other.search("horse", 50) == ColBERTReranker(index).search("horse", 50)
    assert [hit.docid for hit in other.search("zebra horse", filter=["long1"])] == ["long1"]
    with pytest.raises(MissingPassageError, match="unknown"):
        other.search("zebra")


def test_bm25_settings_are_rejected_with_open_searcher(index, lucene):
    with pytest.raises(ColBERTError, match="keeps its own settings"):
        ColBERTReranker(index, searcher=lucene, bm25={"k1": 1})


@pytest.mark.parametrize("options", [{}, {"alpha": 0.4, "normalization": True}, {"alpha": 2, "weight_on_dense": True}])
def test_hybrid_searcher_equals_pyserini_hybrid_searcher(index, lucene, options):
    from pyserini.search.hybrid import HybridSearcher

    reference = HybridSearcher(ColBERTSearcher(index), lucene)
    actual = ColBERTHybridSearcher(index, fusion="weighted", depth=50, **options).search(QUERY, 20)
    assert dict(to_pairs(reference.search(QUERY, 50, 20, **options))) == pytest.approx(dict(to_pairs(actual)))
    assert dict(to_pairs(reference.batch_search([QUERY], ["q"], 50, 20, **options)["q"])) == pytest.approx(
        dict(to_pairs(actual))
    )


def test_pyserini_hybrid_searcher_as_first_stage(index, lucene):
    from pyserini.search.hybrid import HybridSearcher

    first_stage = HybridSearcher(ColBERTSearcher(index), lucene)
    reranker = ColBERTReranker(index, searcher=first_stage, depth=40)
    assert reranker.search(QUERY, 40) == reranker.rerank(QUERY, first_stage.search(QUERY, 40, 40))


def test_pyserini_module_runs_search_command(index, cli):
    arguments = ["--index", str(index), "--query", QUERY, "--bm25", "--hits", "3"]
    result = subprocess.run(
        [sys.executable, "-m", "pyserini.search.colbert", *arguments], capture_output=True, text=True
    )
    assert result.stdout == cli("search", *arguments) != "", result.stderr
