import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import lifecycle
import numpy as np
import pytest
from checkpoints import WORDS
from corpora import make_passages
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from lifecycle import INITIAL, LARGE_BATCH, SMALL_BATCH

from colbert_pyserini import (
    BM25Searcher,
    ColBERTHybridSearcher,
    ColBERTIndex,
    ColBERTReranker,
    ColBERTSearcher,
    add_passages,
    build_index,
    compact_index,
    delete_passages,
    index_info,
    lucene,
)
from colbert_pyserini.errors import IndexBusyError, InvalidIndexError, MissingPassageError
from colbert_pyserini.lucene.commits import list_generations
from colbert_pyserini.records import Passage


def test_any_sequence_of_changes_matches_a_dictionary(tmp_path_factory, tiny_encoder, small_chunks):
    covered_cases = set()

    class IndexMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.directory, self.texts = tmp_path_factory.mktemp("changes"), {"first": "apple"}
            build_index(self.texts, self.directory, encoder=tiny_encoder)
            self.reopen()

        def open(self):
            return ColBERTIndex(self.directory, encoder=tiny_encoder)

        @rule(count=st.sampled_from([1, 4, 20]), seed=st.integers(0, 999))
        def add(self, count, seed):
            rng = random.Random(seed)
            texts = [f"apple {text}" for _, text in make_passages(count, seed, lengths=(3, 20, 20, 20, 20, 200))]
            added = dict(zip(map(str, rng.sample(range(40), count)), texts, strict=True))
            info = add_passages(self.directory, added, encoder=tiny_encoder)
            self.texts |= added
            covered_cases.update({("segments", min(info.segments, 3)), ("fp16", info.uncompressed_vectors > 0)})

        @precondition(lambda self: self.texts)
        @rule(fraction=st.sampled_from([0, 0.5, 1]), seed=st.integers(0, 999))
        def delete(self, fraction, seed):
            docids = random.Random(seed).sample(sorted(self.texts), max(1, int(fraction * len(self.texts))))
            covered_cases.add(("empty", not delete_passages(self.directory, docids).passages))
            self.texts = {docid: text for docid, text in self.texts.items() if docid not in docids}

        @rule()
        def compact(self):
            assert compact_index(self.directory).deleted_passages == 0
            fresh = tmp_path_factory.mktemp("fresh")
            lucene.update_index(fresh, None, add=[Passage(*item) for item in self.texts.items()])
            actual, expected = BM25Searcher(self.directory), BM25Searcher(self.directory, searcher=fresh)
            assert actual.search("apple blue sky", 100) == expected.search("apple blue sky", 100)

        @rule()
        def reopen(self):
            self.earlier = self.open(), dict(self.texts)

        @invariant()
        def check_matches_dictionary(self):
            assert_contains(self.open(), self.texts)

        def teardown(self):
            assert_contains(*self.earlier)

    def assert_contains(index, texts):
        for searcher in (BM25Searcher, ColBERTReranker, ColBERTSearcher, ColBERTHybridSearcher):
            assert sorted(hit.docid for hit in searcher(index).search("apple", 100)) == sorted(texts)
        reader = BM25Searcher(index)
        assert {docid: reader.text(docid) for docid in texts} == texts
        expected = tiny_encoder.encode_passages(texts.values())
        for row, vectors in zip(index.store.get_rows(list(texts)), expected, strict=True):
            assert (np.concatenate(index.store.decode_passage(row)) * vectors).sum(axis=1).min() > 0.9
        index.close()

    run_state_machine_as_test(IndexMachine, settings=settings(max_examples=8, stateful_step_count=14))
    assert covered_cases >= {("segments", 3), ("fp16", True), ("fp16", False), ("empty", True)}


def test_compact_preserves_maxsim_scores_and_frees_space(small_index, tiny_encoder):
    add_passages(small_index, LARGE_BATCH, encoder=tiny_encoder)
    before = delete_passages(small_index, [f"d{n}" for n in range(20, 70)])
    hits = ColBERTSearcher(small_index, encoder=tiny_encoder).search("blue sky", 1000)
    after = compact_index(small_index)
    assert ColBERTSearcher(small_index, encoder=tiny_encoder).search("blue sky", 1000) == hits
    assert (before.deleted_passages, after.deleted_passages, after.segments) == (55, 0, 1)
    assert after.store_bytes < before.store_bytes and after.centroids < before.centroids
    assert not any(b"d42\n" in path.read_bytes() for path in small_index.glob("store/*/id_bytes.bin"))


def test_deleted_passage_is_invisible_to_pyserini_and_reranking(small_index, tiny_encoder):
    docid = BM25Searcher(small_index).search("sky")[0].docid
    delete_passages(small_index, [docid])
    from pyserini.search.lucene import LuceneSearcher

    assert docid not in [hit.docid for hit in LuceneSearcher(str(small_index / "lucene")).search("sky", 100)]
    reranker = ColBERTReranker(small_index, encoder=tiny_encoder)
    assert reranker.doc(docid) is None
    with pytest.raises(MissingPassageError):
        reranker.rerank("sky", [docid])


@pytest.mark.parametrize("is_used", [False, True])
def test_open_searcher_keeps_its_snapshot(small_index, tiny_encoder, is_used):
    """An unused searcher has not opened its Lucene side yet."""
    before, index = (
        lifecycle.read_state(small_index, tiny_encoder),
        ColBERTIndex(small_index, encoder=tiny_encoder, device="cpu"),
    )
    if is_used:
        lifecycle.search_all(index)
    for name in ("add", "delete", "compact", "overwrite"):
        lifecycle.CHANGES[name](small_index, tiny_encoder)
    assert len(list_generations(small_index / "lucene")) == (1 if is_used else 2)
    assert lifecycle.search_all(index) == before
    index.close()
    compact_index(small_index)
    assert lifecycle.list_orphan_files(small_index) == []


def test_searchers_open_while_a_writer_commits(small_index, tiny_encoder):
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(
            lambda: [(delete_passages(small_index, [f"d{n}"]), compact_index(small_index)) for n in range(6)]
        )
        while not future.done():
            assert set(lifecycle.read_state(small_index, tiny_encoder)[1]) in [
                {f"d{n}" for n in range(k, 70)} for k in range(7)
            ]
        future.result()


def test_second_writer_is_rejected(small_index, tiny_encoder):
    def iter_passages():
        yield from SMALL_BATCH
        for change in lifecycle.CHANGES.values():
            with pytest.raises(IndexBusyError):
                change(small_index, tiny_encoder)
        command = [sys.executable, "-m", "colbert_pyserini", "compact", "--index", small_index]
        assert "Another process is writing" in subprocess.run(command, capture_output=True, text=True).stderr

    add_passages(small_index, iter_passages(), encoder=tiny_encoder)
    assert lifecycle.read_state(small_index, tiny_encoder)[1] == dict(INITIAL + SMALL_BATCH)


def test_moved_index_can_be_searched_and_changed(small_index, tiny_encoder):
    before, new_directory = (
        lifecycle.read_state(small_index, tiny_encoder),
        small_index.rename(small_index.with_name("moved [é] *")),
    )
    assert lifecycle.read_state(new_directory, tiny_encoder) == before
    assert add_passages(new_directory, SMALL_BATCH, encoder=tiny_encoder).passages == 73


def test_search_writes_nothing(small_index, tiny_encoder):
    def read_mtimes():
        return {path: path.stat().st_mtime_ns for path in (small_index, *small_index.rglob("*"))}

    before, writes = read_mtimes(), []
    with lifecycle.watch_writes(small_index, lambda *write: writes.append(write)):
        lifecycle.read_state(small_index, tiny_encoder)
    assert writes == [] and read_mtimes() == before


def test_new_searcher_is_thread_safe(small_index, tiny_encoder):
    before, index = (
        lifecycle.read_state(small_index, tiny_encoder),
        ColBERTIndex(small_index, device="cpu", precision="fp32"),
    )
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lifecycle.search_all, [index] * 8)) == [before] * 8


def test_mismatched_lucene_index_is_neither_searched_nor_changed(small_index, tiny_encoder, encoded_texts):
    shutil.rmtree(small_index / "lucene")
    lucene.update_index(small_index / "lucene", None, add=[Passage(*item) for item in make_passages(70, seed=9)])
    lucene.update_index(small_index / "lucene", 1, delete=["d1"])
    with pytest.raises(InvalidIndexError, match="not the one"):
        BM25Searcher(small_index).search("sky")
    with pytest.raises(InvalidIndexError, match="segments_1"):
        add_passages(small_index, SMALL_BATCH, encoder=tiny_encoder)
    assert not encoded_texts and list_generations(small_index / "lucene") == [1, 2]


def test_many_additions_leave_few_segments(small_index, tiny_encoder):
    added = make_passages(9 * 16, 4, prefix="more", lengths=(20,))
    for start in range(0, len(added), 16):
        info = add_passages(small_index, added[start : start + 16], encoder=tiny_encoder)
        assert info.segments <= 6 and not info.uncompressed_vectors
    assert lifecycle.read_state(small_index, tiny_encoder)[1] == dict(INITIAL + added)


def test_small_addition_is_compressed_immediately_and_keeps_its_scores(small_index, tiny_encoder):
    assert not add_passages(small_index, SMALL_BATCH, encoder=tiny_encoder).uncompressed_vectors
    hits = ColBERTReranker(small_index, encoder=tiny_encoder).rerank("blue sky", dict(SMALL_BATCH))
    add_passages(small_index, LARGE_BATCH, encoder=tiny_encoder)
    compact_index(small_index)
    assert ColBERTReranker(small_index, encoder=tiny_encoder).rerank("blue sky", dict(SMALL_BATCH)) == hits


def test_addition_rejects_a_corrupt_centroid(small_index, tiny_encoder, monkeypatch):
    (path,) = small_index.glob("store/*/centroids.bin")
    path.write_bytes(bytes(path.stat().st_size))
    monkeypatch.setattr("colbert_pyserini.store.snapshot._MAX_BYTES_VERIFIED_ON_OPEN", 0)
    with pytest.raises(InvalidIndexError, match=r"centroids\.bin is corrupt"):
        add_passages(small_index, SMALL_BATCH, encoder=tiny_encoder)


def test_grown_index_compacts_to_about_the_size_of_a_new_one(tmp_path, tiny_encoder, small_chunks):
    """Each addition has most of the words, so with separate centroids it would add one for every 4 vectors."""
    passages, options = make_passages(22 * 25, lengths=(20,)), {"encoder": tiny_encoder, "bm25": False}
    fresh = build_index(passages, tmp_path / "fresh", sample_size=len(passages), **options)
    build_index(passages[:25], tmp_path / "grown", **options)
    for start in range(25, len(passages), 25):
        add_passages(tmp_path / "grown", passages[start : start + 25], encoder=tiny_encoder)
    grown = compact_index(tmp_path / "grown")
    assert grown.segments == 1 and fresh.centroids < grown.centroids < 2 * fresh.centroids
    assert grown.store_bytes < 1.25 * fresh.store_bytes


def test_grown_index_with_another_vocabulary_scores_as_well_as_a_new_one(tmp_path, tiny_encoder):
    seed = make_passages(10, prefix="seed", words=WORDS[:40])
    added_passages = make_passages(10_000, 1, words=WORDS[40:], lengths=(5, 8))
    candidates = added_passages[::25]
    queries = tiny_encoder.encode_queries([text for _, text in make_passages(20, 2, words=WORDS[40:], lengths=(6,))])
    vectors = tiny_encoder.encode_passages([text for _, text in candidates])
    expected = np.array([[(query @ passage.T).max(axis=1).sum() for passage in vectors] for query in queries])

    def measure_score_error(directory):
        info = index_info(directory)
        assert info.passages == 10_010 and info.uncompressed_vectors < info.vectors / 3
        reranker = ColBERTReranker(directory)
        query_scores = [{hit.docid: hit.score for hit in reranker.rerank(query, dict(candidates))} for query in queries]
        return (
            (np.array([[scores[docid] for docid, _ in candidates] for scores in query_scores]) - expected)
            .std(axis=1)
            .mean()
        )

    fresh = measure_score_error(
        build_index(seed + added_passages, tmp_path / "fresh", encoder=tiny_encoder, bm25=False).path
    )
    for step in (10_000, 500):
        directory = build_index(seed, tmp_path / str(step), encoder=tiny_encoder, bm25=False).path
        for start in range(0, len(added_passages), step):
            add_passages(directory, added_passages[start : start + step], encoder=tiny_encoder)
        assert measure_score_error(directory) <= 1.25 * fresh
