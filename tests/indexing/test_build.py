import json
import shutil

import lifecycle
import numpy as np
import pytest
from checkpoints import make_tiny_checkpoint
from corpora import make_passages, make_unit_vectors
from lifecycle import INITIAL, LARGE_BATCH

from colbert_pyserini import (
    BM25Searcher,
    ColBERTReranker,
    ColBERTSearcher,
    add_passages,
    build_index,
    compact_index,
    delete_passages,
    index_info,
    lucene,
)
from colbert_pyserini.errors import InputError, InvalidIndexError, MissingPassageError
from colbert_pyserini.lucene.jvm import load_anserini_class, lock_jvm
from colbert_pyserini.records import Passage
from colbert_pyserini.store.snapshot import Store


def write_jsonl(path, passages):
    path.write_text("".join(json.dumps({"id": docid, "contents": text}) + "\n" for docid, text in passages))
    return path


def write_lucene(directory, passages):
    lucene.update_index(directory, None, add=[Passage(*passage) for passage in passages])
    return directory


def write_with_pyserini(directory, passages, *flags):
    (directory / "input").mkdir()
    write_jsonl(directory / "input" / "c.jsonl", passages)
    paths = "-input", str(directory / "input"), "-index", str(directory / "external")
    with lock_jvm(directory):
        load_anserini_class("index.IndexCollection").main(
            [*paths, "-collection", "JsonCollection", "-storeRaw", "-quiet", *flags]
        )
    return directory / "external"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def measure_vector_error(directory, passages, encoder):
    """Return the mean distance between the encoder's vectors and the stored ones."""
    store = Store(directory)
    stored = [store.decode_passage(row)[0] for row in store.get_rows([docid for docid, _ in passages])]
    expected = encoder.encode_passages([text for _, text in passages])
    return np.linalg.norm(np.concatenate(stored) - np.concatenate(expected), axis=1).mean()


def test_build_with_longer_codes_is_larger_and_more_accurate(tmp_path, tiny_encoder, small_chunks):
    errors = []
    for code_bytes, size in [(8, 12), (16, 20), (32, 36), (0, 64)]:
        info = build_index(INITIAL, tmp_path / str(code_bytes), encoder=tiny_encoder, code_bytes=code_bytes, bm25=False)
        assert info.bytes_per_vector == size
        errors.append(measure_vector_error(info.path, INITIAL, tiny_encoder))
    assert errors[0] > errors[1] > errors[2] > errors[3]
    assert errors[3] < 1e-3


def test_build_draws_the_sample_from_across_the_collection(tmp_path, tiny_encoder, small_chunks, encoded_texts):
    passages = make_passages(200, lengths=(20,))
    build_index(passages, tmp_path, encoder=tiny_encoder, sample_size=40, bm25=False)
    positions = [[text for _, text in passages].index(text) for text in encoded_texts]
    assert sorted(positions) == list(range(200))
    assert {position // 50 for position in positions[:40]} == {0, 1, 2, 3}


@pytest.mark.parametrize("passages", [[("only", "sky")], [(f"d{n}", "the sky is blue") for n in range(500)]])
def test_build_handles_one_word_or_identical_passages(tmp_path, tiny_encoder, small_chunks, passages):
    info = build_index(passages, tmp_path, encoder=tiny_encoder)
    assert bool(info.uncompressed_vectors) == (len(passages) == 1)
    expected = tiny_encoder.rerank("sky", [passages[0][1]])[0].score
    for searcher in (ColBERTReranker, ColBERTSearcher):
        hits = searcher(tmp_path, encoder=tiny_encoder).search("sky", 1000)
        assert sorted(hit.docid for hit in hits) == sorted(dict(passages))
        assert [hit.score for hit in hits] == pytest.approx([expected] * len(hits), rel=0.01)


def test_build_preserves_unusual_ids_and_texts(tmp_path, tiny_encoder):
    passages = [("007", 'sky\n"blue"\tred'), ("7", ""), ("é#1", "cat\r\ndog 'fish' \0 \U0001f600"), ("7.0", "sun")]
    build_index(write_jsonl(tmp_path / "odd.jsonl", passages), tmp_path / "index", encoder=tiny_encoder)
    assert lifecycle.read_state(tmp_path / "index", tiny_encoder)[1] == dict(passages)
    assert measure_vector_error(tmp_path / "index", passages, tiny_encoder) < 1e-3


@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        ('{"id": "d1", "contents": "sky"}', "twice.*line 2 .*line 71"),
        ('{"id": "d 1", "contents": "sky"}', "line 71"),
        ('{"id": "d', "line 71"),
    ],
)
def test_build_rejects_an_invalid_line_before_encoding_and_leaves_no_files(
    tmp_path, tiny_encoder, encoded_texts, last_line, message
):
    file = write_jsonl(tmp_path / "bad.jsonl", INITIAL)
    file.write_text(file.read_text() + last_line)
    with pytest.raises(InputError, match=message):
        build_index(file, tmp_path / "new" / "index", encoder=tiny_encoder)
    assert not encoded_texts and list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    "settings",
    [{"code_bytes": 12}, {"long_passages": "drop"}, {"sample_size": 0}, {"language": "xx"}, {"encoder": None}],
)
def test_build_rejects_an_invalid_setting_and_leaves_no_files(tmp_path, tiny_encoder, settings):
    with pytest.raises(InputError):
        build_index(INITIAL, tmp_path, **{"encoder": tiny_encoder} | settings)
    assert list(tmp_path.iterdir()) == []


def test_build_rejects_an_empty_collection(tmp_path, tiny_encoder):
    with pytest.raises(InputError, match="no passages"):
        build_index([], tmp_path, encoder=tiny_encoder)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "lucene/segments_1", "store/2024-01/sales.csv"])
def test_build_does_not_modify_a_directory_with_other_files(tmp_path, tiny_encoder, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="not a ColBERT index"):
        build_index(INITIAL, tmp_path, encoder=tiny_encoder, overwrite=True)
    assert read_files(tmp_path) == {tmp_path / name: b"{}"}


def test_build_replaces_another_index_only_with_overwrite(small_index, tiny_encoder):
    before = lifecycle.read_state(small_index, tiny_encoder)
    with pytest.raises(InputError, match="--overwrite"):
        build_index(LARGE_BATCH, small_index, encoder=tiny_encoder)
    with pytest.raises(InputError, match="twice"):
        build_index(LARGE_BATCH + LARGE_BATCH, small_index, encoder=tiny_encoder, overwrite=True)
    assert lifecycle.read_state(small_index, tiny_encoder) == before and lifecycle.list_orphan_files(small_index) == []
    build_index(LARGE_BATCH, small_index, encoder=tiny_encoder, overwrite=True, bm25=False)
    assert index_info(small_index).passages == len(LARGE_BATCH) and lifecycle.list_orphan_files(small_index) == []


@pytest.mark.parametrize("pattern", ["manifest.json", "lucene/segments_*", "lucene/*.si", "store/*/codes.bin"])
def test_build_with_overwrite_repairs_a_corrupt_index(small_index, tiny_encoder, pattern):
    before = lifecycle.read_state(small_index, tiny_encoder)
    next(small_index.glob(pattern)).write_bytes(b"corrupt")
    build_index(INITIAL, small_index, encoder=tiny_encoder, overwrite=True)
    assert lifecycle.read_state(small_index, tiny_encoder) == before and lifecycle.list_orphan_files(small_index) == []


def test_build_rejects_an_index_inside_its_input(tmp_path, tiny_encoder):
    write_jsonl(tmp_path / "corpus.jsonl", INITIAL)
    with pytest.raises(InputError, match="is an input"):
        build_index(tmp_path, tmp_path / "index", encoder=tiny_encoder)


def test_index_rejects_a_different_checkpoint(small_index, tmp_path, encoded_texts):
    other_checkpoint = make_tiny_checkpoint(tmp_path / "other", seed=1)
    options = {"encoder": other_checkpoint, "device": "cpu", "precision": "fp32"}
    with pytest.raises(InvalidIndexError, match="not the one"):
        add_passages(small_index, LARGE_BATCH, **options)
    with pytest.raises(InvalidIndexError, match="not the one"):
        ColBERTReranker(small_index, **options)
    with pytest.raises(InputError, match="other passages or settings"):
        build_index(INITIAL, small_index, **options)
    assert not encoded_texts


def test_long_passage_scores_as_its_best_window_unless_cut(tmp_path, tiny_encoder):
    passages = [("long", "the sea " * 300 + "cat dog bird"), ("short", "the sea cat")]
    split = build_index(passages, tmp_path / "split", encoder=tiny_encoder)
    cut = build_index(passages, tmp_path / "cut", encoder=tiny_encoder, long_passages="cut")
    assert (split.cut_passages, cut.cut_passages, cut.windows) == (0, 1, 2) and split.windows >= 5
    hits = ColBERTReranker(split.path, encoder=tiny_encoder).search("cat dog bird")
    expected = tiny_encoder.rerank("cat dog bird", [text for _, text in passages])
    assert [hit.docid for hit in hits] == ["long", "short"]
    assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in expected], abs=0.01)
    assert ColBERTReranker(cut.path, encoder=tiny_encoder).rerank("cat dog bird", ["long"])[0].score < hits[0].score - 1
    assert add_passages(cut.path, [("longer", "sun " * 400)], encoder=tiny_encoder).cut_passages == 2


def test_internal_lucene_supports_pyserini_rm3(small_index):
    actual = BM25Searcher(small_index, bm25={"rm3": True}).search("blue sky", 20)
    from pyserini.search.lucene import LuceneSearcher

    searcher = LuceneSearcher(str(small_index / "lucene"))
    unexpanded = searcher.search("blue sky", 20)
    searcher.set_rm3()
    expanded = searcher.search("blue sky", 20)
    assert [hit.docid for hit in actual] == [hit.docid for hit in expanded] != [hit.docid for hit in unexpanded]


class TestExternalLucene:
    @pytest.fixture
    def external_lucene(self, tmp_path):
        return write_lucene(tmp_path / "external", INITIAL)

    def test_supplies_the_text_and_is_never_modified(self, external_lucene, small_index, tmp_path, tiny_encoder):
        before, directory = read_files(external_lucene), tmp_path / "index"
        build_index(None, directory, lucene_index=external_lucene, encoder=tiny_encoder)
        for change in (lambda: add_passages(directory, LARGE_BATCH), lambda: delete_passages(directory, ["d1"])):
            with pytest.raises(InputError, match="external Lucene index"):
                change()
        compact_index(directory)
        with pytest.raises(InputError, match="is an input"):
            build_index(None, external_lucene / "colbert", lucene_index=external_lucene, encoder=tiny_encoder)
        assert lifecycle.read_state(directory, tiny_encoder) == lifecycle.read_state(small_index, tiny_encoder)
        assert read_files(external_lucene) == before and not (directory / "lucene").exists()

    def test_is_preserved_inside_an_index_without_lucene(self, external_lucene, tmp_path, tiny_encoder):
        directory = tmp_path / "index"
        build_index(INITIAL, directory, encoder=tiny_encoder, bm25=False)
        before = read_files(external_lucene.rename(directory / "lucene"))
        delete_passages(directory, ["d1"])
        with pytest.raises(InputError, match="not written by"):
            build_index(LARGE_BATCH, directory, encoder=tiny_encoder, overwrite=True)
        with pytest.raises(InputError, match="is part of"):
            build_index(None, directory, lucene_index=directory / "lucene", encoder=tiny_encoder, overwrite=True)
        assert read_files(directory / "lucene") == before

    def test_must_match_the_collection(self, external_lucene, tmp_path, tiny_encoder, encoded_texts):
        with pytest.raises(InputError, match="is missing most"):
            build_index(LARGE_BATCH, tmp_path / "index", lucene_index=external_lucene, encoder=tiny_encoder)
        assert not encoded_texts
        assert (
            build_index(INITIAL[:9], tmp_path / "index", lucene_index=external_lucene, encoder=tiny_encoder).passages
            == 9
        )

    @pytest.mark.parametrize("collection", [None, [("d1", "sky"), ("d2", "the sky")]])
    def test_duplicate_ids_are_indexed_once(self, tmp_path, tiny_encoder, collection):
        external_lucene = write_with_pyserini(tmp_path, [("d1", "sky"), ("d2", "the sky"), ("d1", "sky")])
        assert (
            build_index(collection, tmp_path / "index", lucene_index=external_lucene, encoder=tiny_encoder).passages
            == 2
        )
        hits = ColBERTReranker(tmp_path / "index", encoder=tiny_encoder).search("sky")
        assert sorted(hit.docid for hit in hits) == ["d1", "d2"]

    def test_must_match_the_language(self, tmp_path, tiny_encoder, encoded_texts):
        external_lucene = write_with_pyserini(
            tmp_path, [("d1", "北京是中国的首都"), ("d2", "猫喜欢吃鱼")], "-language", "zh"
        )
        with pytest.raises(InputError, match="--language zh"):
            build_index(None, tmp_path / "index", lucene_index=external_lucene, encoder=tiny_encoder)
        assert not encoded_texts and not (tmp_path / "index").exists()

    def test_must_not_change_after_the_build(self, external_lucene, tmp_path, tiny_encoder):
        build_index(None, tmp_path / "index", lucene_index=external_lucene, encoder=tiny_encoder)
        shutil.rmtree(external_lucene)
        write_lucene(external_lucene, make_passages(70, seed=9))
        with pytest.raises(InvalidIndexError, match="not the one"):
            BM25Searcher(tmp_path / "index").search("sky")

    @pytest.mark.parametrize("from_lucene", [True, False])
    def test_only_run_encodes_only_the_passages_of_the_run(
        self, external_lucene, tmp_path, tiny_encoder, encoded_texts, from_lucene
    ):
        source = {"collection": None, "lucene_index": external_lucene} if from_lucene else {"collection": INITIAL}
        run = tmp_path / "run"
        run.write_text("1 Q0 d9 1 2 x\n1 Q0 d3 2 1 x\n2 Q0 d9 1 1 x\n")
        build_index(index=tmp_path / "index", only_run=run, encoder=tiny_encoder, **source)
        assert encoded_texts == [INITIAL[3][1], INITIAL[9][1]]
        reranker = ColBERTReranker(tmp_path / "index", encoder=tiny_encoder)
        assert len(reranker.rerank("sky", ["d3", "d9"])) == 2
        with pytest.raises(MissingPassageError, match="d4"):
            reranker.rerank("sky", ["d3", "d4"])
        run.write_text("1 Q0 absent 1 2 x\n")
        with pytest.raises(InputError, match="absent"):
            build_index(index=tmp_path / "other", only_run=run, encoder=tiny_encoder, **source)
        assert not (tmp_path / "other").exists()


class TestPrecomputedVectors:
    @pytest.fixture
    def vectors(self):
        random = np.random.default_rng(0)
        return [make_unit_vectors(random, random.integers(5, 30), 48) for _ in INITIAL]

    def test_encoder_is_required(self, vectors, tmp_path):
        with pytest.raises(InputError, match="`encoder` is required with `vectors`"):
            build_index(INITIAL, tmp_path, vectors=vectors)

    def test_arrays_are_stored_under_their_passage_ids(self, vectors, tmp_path, small_chunks):
        info = build_index(INITIAL, tmp_path, vectors=vectors, encoder=None, bm25=False)
        assert (info.vectors, info.uncompressed_vectors, info.dim) == (sum(map(len, vectors)), 0, 48)
        searcher = ColBERTSearcher(tmp_path)
        assert [searcher.search(query, 1)[0].docid for query in vectors] == list(dict(INITIAL))

    @pytest.mark.parametrize(
        ("last_arrays", "message"),
        [
            ([], "one for each"),
            ([np.ones((3, 48))], "unit length"),
            ([np.full((3, 48), np.nan)], "unit length"),
            ([np.eye(8)], "shape"),
            ([np.empty((0, 48))], "shape"),
        ],
    )
    def test_invalid_arrays_are_rejected(self, vectors, tmp_path, last_arrays, message):
        with pytest.raises(InputError, match=message):
            build_index(INITIAL, tmp_path, vectors=vectors[:-1] + last_arrays, encoder=None, bm25=False)
        assert list(tmp_path.iterdir()) == []


def test_cli_builds_adds_deletes_compacts_and_verifies(cli, tmp_path, tiny_checkpoint):
    index, encoder = ("--index", tmp_path / "index"), ("--device", "cpu", "--precision", "fp32")
    first = write_jsonl(tmp_path / "first.jsonl", [("a", "sky " * 50), ("b", "sea"), ("c", "sun")])
    truncation_flags = ("--long-passages", "cut", "--passage-length", 20)
    output = cli("index", *index, "--input", first, "--encoder", tiny_checkpoint, *encoder, *truncation_flags)
    assert "contains 3 passages" in output and "1 passages were cut at 20" in output
    (tmp_path / "more.tsv").write_text("b\tcat\nd\tdog\n")
    assert "contains 4 passages" in cli("add", *index, "--input", tmp_path / "more.tsv", *encoder)
    (tmp_path / "ids").write_bytes(b"\xef\xbb\xbfc\r\n\r\n")
    assert "contains 2 passages" in cli("delete", *index, "a", "--input", tmp_path / "ids")
    assert "contains 2 passages: 8 vectors" in cli("compact", *index)
    assert "are intact" in cli("verify", *index)
    with pytest.raises(SystemExit, match="follows no option"):
        cli("index", *index, first)
    with pytest.raises(SystemExit, match="Nothing was deleted"):
        cli("delete", *index, "b", "typo")
    assert index_info(tmp_path / "index").passages == 2
