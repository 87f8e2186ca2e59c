import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ir_measures
import numpy as np
import pytest

from colbert_pyserini.config import BM25Settings
from colbert_pyserini.errors import ColBERTError, InputError
from colbert_pyserini.lucene import LuceneIndex, update_index
from colbert_pyserini.lucene.jvm import load_java_class
from colbert_pyserini.records import Passage
from colbert_pyserini.text.fields import get_passage_text


def search_index(index, query, k, doc_filter=None):
    numbers, scores = index.search(query, k, doc_filter, ordered=True)
    return list(zip(index.get_docids(numbers), scores.tolist(), strict=True))


def search_pyserini(searcher, query, k, **options):
    return [(hit.docid, hit.score) for hit in searcher.search(query, k, **options)]


def make_records(passages):
    return [{"id": passage.docid, "contents": passage.text} for passage in passages]


@pytest.mark.parametrize("k", [1, 7, 100, 5000])
def test_search_equals_pyserini_with_ties_at_rank_k(index, index_directory, open_lucene_searcher, queries, k):
    searcher = open_lucene_searcher(index_directory)
    for query in queries:
        expected = search_pyserini(searcher, query, k)
        assert search_index(index, query, k) == expected
        numbers, scores = index.search(query, k)
        assert sorted(index.get_docids(numbers)) == sorted(docid for docid, _ in expected)
        assert (numbers.dtype, scores.dtype) == (np.int32, np.float32)
        assert (np.diff(scores) <= 0).all()


@pytest.mark.parametrize("k", [0, 3, 100])
def test_batch_search_equals_pyserini_per_query(index, index_directory, open_lucene_searcher, queries, k, monkeypatch):
    monkeypatch.setattr("colbert_pyserini.lucene.index.MAX_HITS_PER_CALL", 500)
    searcher, texts = open_lucene_searcher(index_directory), [*queries, "", "the", f"{queries[0]} caf\u00e9 \U0001f600"]
    results = index.batch_search(texts, k, ordered=True)
    actual = [list(zip(index.get_docids(numbers), scores.tolist(), strict=True)) for numbers, scores in results]
    assert actual == [search_pyserini(searcher, text, k) if k else [] for text in texts]


def test_search_is_independent_of_writer_thread_count(tmp_path, corpus, queries, monkeypatch):
    monkeypatch.setattr("colbert_pyserini.lucene.writer.BATCH_BYTES", 2_000)
    for threads in (1, 3):
        update_index(tmp_path / str(threads), None, add=corpus, threads=threads)
    with LuceneIndex(tmp_path / "1") as index, LuceneIndex(tmp_path / "3") as parallel:
        assert parallel.num_docs == len(corpus)
        assert [search_index(parallel, query, 50) for query in queries] == [
            search_index(index, query, 50) for query in queries
        ]


def test_search_breaks_ties_by_docid(tmp_path):
    update_index(tmp_path, None, add=(Passage(f"{number:03}", "same") for number in reversed(range(500))))
    index = LuceneIndex(tmp_path)
    assert index.get_docids(index.search("same", 3)[0]) == ["000", "001", "002"]


@pytest.mark.parametrize("method", ["rm3", "rocchio"])
@pytest.mark.parametrize("flag", ["-storeDocvectors", "-storeRaw"])
def test_feedback_equals_pyserini(build_pyserini_index, open_lucene_searcher, corpus, queries, method, flag):
    path = build_pyserini_index(make_records(corpus), flag)
    searcher = open_lucene_searcher(path)
    searcher.prebuilt_index_name = "msmarco-v1-passage"  # Lets Pyserini expand from stored text, as it does there.
    searcher.set_bm25(1.2, 0.75)
    getattr(searcher, f"set_{method}")()
    index = LuceneIndex(path, None, BM25Settings(1.2, 0.75, **{method: True}))
    for query in queries:
        for k in (3, 50):
            assert search_index(index, query, k) == search_pyserini(searcher, query, k)


def test_written_index_scores_as_one_that_pyserini_built(
    tmp_path, build_pyserini_index, open_lucene_searcher, corpus, queries
):
    passages = [*corpus, Passage("stop", "the of")]
    update_index(tmp_path, None, add=[*passages, Passage("empty", "")])
    built = build_pyserini_index(make_records(passages), "-storePositions", "-storeDocvectors", "-storeRaw")
    assert LuceneIndex(tmp_path).contents_id == LuceneIndex(built).contents_id
    actual_searcher, reference_searcher = open_lucene_searcher(tmp_path), open_lucene_searcher(built)
    for _ in ("BM25", "RM3"):
        for query in queries:
            assert search_pyserini(actual_searcher, query, 50) == search_pyserini(reference_searcher, query, 50)
        actual_searcher.set_rm3()
        reference_searcher.set_rm3()


NEGATIVE = {"use_negative": True, "gamma": 0.15}


@pytest.mark.parametrize(
    "calls",
    [
        {"qld": {}},
        {"qld": {"mu": 5}, "rm3": {}},
        {"rm3": {"fb_terms": 3, "fb_docs": 4, "original_query_weight": 0.2}},
        {"rm3": {"fb_terms": 30, "fb_docs": 80}},
        {"rocchio": {"top_fb_terms": 3, "top_fb_docs": 20, "alpha": 0.5, "beta": 2}},
        {"rocchio": NEGATIVE},
        {"rocchio": NEGATIVE | {"bottom_fb_terms": 4, "bottom_fb_docs": 2, "gamma": 0.6}},
    ],
    ids=str,
)
def test_search_parameters_equal_pyserini(index_directory, open_lucene_searcher, queries, calls):
    searcher, settings = open_lucene_searcher(index_directory), {}
    for method, parameters in calls.items():
        getattr(searcher, f"set_{method}")(**parameters)
        settings |= {method: True} | {f"{method}_{name}": value for name, value in parameters.items()}
    index = LuceneIndex(index_directory, None, BM25Settings(**settings))
    for query in queries:
        for k in (3, 100):
            assert search_index(index, query, k) == search_pyserini(searcher, query, k)


@pytest.mark.parametrize(
    "settings",
    [{"qld_mu": 9}, {"qld": True, "b": 0}, {"rm3_original_query_weight": 0}, {"rocchio": True, "rocchio_gamma": 1}],
)
def test_bm25_settings_reject_a_parameter_without_effect(settings):
    with pytest.raises(InputError, match=list(settings)[-1]):
        BM25Settings(**settings)


def test_feedback_requires_term_vectors_or_raw_text(build_pyserini_index, corpus):
    with pytest.raises(InputError, match="--storeDocvectors"):
        LuceneIndex(build_pyserini_index(make_records(corpus[:3])), None, BM25Settings(rm3=True))


def test_field_boosts_equal_pyserini(build_pyserini_index, open_lucene_searcher, corpus, queries):
    titled = [{**record, "title": other.text} for record, other in zip(make_records(corpus), corpus[::-1], strict=True)]
    path = build_pyserini_index(titled, "-fields", "title")
    boosts = {"contents": 1.0, "title": 2.5}
    index, searcher = LuceneIndex(path, None, BM25Settings(fields=tuple(boosts.items()))), open_lucene_searcher(path)
    for query in queries:
        assert search_index(index, query, 50) == search_pyserini(searcher, query, 50, fields=boosts)
    with pytest.raises(InputError, match=r"no field 'titel'.*contents, id, title"):
        LuceneIndex(path, None, BM25Settings(fields=(("titel", 1.0),)))


def test_language_applies_to_writing_and_searching(tmp_path):
    update_index(tmp_path, None, add=[Passage("a", "die Häuser"), Passage("b", "die Bäume")], language="de")
    index = LuceneIndex(tmp_path, None, BM25Settings(language="de"))
    assert [docid for docid, _ in search_index(index, "die Haus", 5)] == ["a"]


@pytest.mark.parametrize("settings", [BM25Settings(), BM25Settings(rm3=True)])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 1])
def test_filter_is_applied_before_top_k(index_directory, queries, settings, fraction):
    index = LuceneIndex(index_directory, None, settings)
    allowed_numbers = np.flatnonzero(
        np.random.default_rng(0).random(index.max_doc) < fraction
    )  # Includes deleted documents.
    doc_filter = index.prepare_filter(allowed_numbers)
    for query in queries:
        all_numbers = index.search(query, index.max_doc, ordered=True)[0]
        expected = all_numbers[np.isin(all_numbers, allowed_numbers)][:10].tolist()
        assert index.search(query, 10, doc_filter, ordered=True)[0].tolist() == expected
        assert sorted(index.search(query, 10, doc_filter)[0].tolist()) == sorted(expected)


def test_filter_rejects_another_commit_and_invalid_numbers(index, index_directory):
    with pytest.raises(InputError, match="another commit"):
        index.search("ka0", 5, LuceneIndex(index_directory, 1).prepare_filter([0]))
    for numbers in ([-1], [index.max_doc], [0.5]):
        with pytest.raises(InputError, match="integers from 0"):
            index.prepare_filter(numbers)


def test_search_accepts_thousands_of_terms(index):
    padding = " ".join(f"absent{number}" for number in range(5000))
    assert search_index(index, f"{padding} lo3", 20) == search_index(index, "lo3", 20) != []


def test_search_finds_supplementary_characters(tmp_path):
    update_index(tmp_path, None, add=[Passage("😀", "𠮷 😀"), Passage("other", "𠮸 😁")])
    index = LuceneIndex(tmp_path)
    assert [[docid for docid, _ in search_index(index, query, 5)] for query in ("𠮷", "😁")] == [["😀"], ["other"]]
    with pytest.raises(InputError, match="surrogate"):
        index.search("half \ud83d", 5)


def test_empty_index_returns_nothing(tmp_path):
    update_index(tmp_path, None)
    index = LuceneIndex(tmp_path, None, BM25Settings(rm3=True))
    assert (search_index(index, "word", 5), list(index.iter_passages()), index.doc("a")) == ([], [], None)


def test_searcher_view_follows_the_searchers_settings(index_directory, open_lucene_searcher, index):
    searcher = open_lucene_searcher(index_directory)
    view = LuceneIndex.from_native_searcher(searcher)
    assert (view.commit_id, view.contents_id) == (index.commit_id, index.contents_id)
    results = []
    for change in (view.close, lambda: searcher.set_bm25(2, 1), searcher.set_qld, lambda: searcher.set_language("sw")):
        change()
        results.append(search_index(view, "KA1 lo2 lo2", 30))
        assert results[-1] == search_pyserini(searcher, "KA1 lo2 lo2", 30)
    assert len(set(map(tuple, results))) == 4
    assert LuceneIndex.from_native_searcher(searcher) is view


def test_searcher_view_requires_an_unmodified_searcher(index_directory, open_lucene_searcher):
    class CustomSearcher(type(open_lucene_searcher(index_directory))):
        def search(self, query, k=10):
            return []

    assert (
        LuceneIndex.from_native_searcher(CustomSearcher(str(index_directory)))
        is LuceneIndex.from_native_searcher(object())
        is None
    )
    for method in ("set_rm3", "set_rocchio"):
        for use_python in (False, True):
            searcher = open_lucene_searcher(index_directory)
            assert LuceneIndex.from_native_searcher(searcher) is not None
            getattr(searcher, method)(use_python=use_python)
            assert LuceneIndex.from_native_searcher(searcher) is None


def test_concurrent_searches_equal_sequential_ones(index_directory, corpus, queries):
    def open_all():
        return [
            LuceneIndex(index_directory, 1),
            LuceneIndex(index_directory, 2, BM25Settings(rm3=True)),
            LuceneIndex(index_directory, 3),
        ]

    def run_job(job):
        index, query = job
        return (
            search_index(index, query, 20),
            search_index(index, query, 5, index.prepare_filter(range(0, 700, 3))),
            index.doc(corpus[len(query)].docid).raw(),
        )

    expected = [run_job((index, query)) for query in queries for index in open_all()] * 5
    fresh, interval = open_all(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(run_job, [(index, query) for query in queries for index in fresh] * 5)) == expected
    finally:
        sys.setswitchinterval(interval)


def test_finished_thread_is_detached_from_the_jvm(index):
    before = load_java_class("java.lang.Thread").activeCount()
    for _ in range(20):
        thread = threading.Thread(target=index.search, args=("ka0", 5))
        thread.start()
        thread.join()
    assert load_java_class("java.lang.Thread").activeCount() <= before + 1


def test_search_raises_after_close(index_directory):
    index = LuceneIndex(index_directory)
    index.close()
    with pytest.raises(ColBERTError, match="closed"):
        index.search("ka0", 5)


def test_scifact_ndcg_equals_the_published_figure(data_directory, tmp_path):
    def read(name):
        return map(json.loads, (data_directory / "collections/scifact" / name).read_text().splitlines())

    update_index(tmp_path, None, add=(Passage(row["_id"], get_passage_text(row)) for row in read("corpus.jsonl")))
    index = LuceneIndex(tmp_path)
    run = {row["_id"]: dict(search_index(index, row["text"], 10)) for row in read("queries.jsonl")}
    judgments = ir_measures.read_trec_qrels(str(data_directory / "collections/scifact/qrels.txt"))
    assert round((ir_measures.nDCG @ 10).calc_aggregate(judgments, run), 4) == 0.6789
