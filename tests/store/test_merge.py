import itertools
import tracemalloc

import numpy as np
import pytest
from corpora import make_unit_vectors
from hypothesis import given
from hypothesis import strategies as st

from colbert_pyserini import ColBERTReranker, build_index
from colbert_pyserini.indexing.plan import Chunks, Plan
from colbert_pyserini.kernels.maxsim_reference import maxsim
from colbert_pyserini.store import codec, ids, merge
from colbert_pyserini.store.arrays import ArrayDirectory, ArrayDirectoryWriter, ArrayFile
from colbert_pyserini.store.manifest import Encoding, Manifest, write_manifest
from colbert_pyserini.store.merge import MergeInput
from colbert_pyserini.store.segment import Segment
from colbert_pyserini.store.snapshot import Store, open_segment
from colbert_pyserini.store.training import train_codec

CODEWORDS = np.random.default_rng(0).standard_normal((8, 256, 1), np.float32) / 3
ENCODING = Encoding(None, None, "fp32", 8, None, "split", 8)


def make_merge_input(random, name, count, compressed):
    windows = random.integers(1, 3, count)
    lengths = random.integers(1, 6, windows.sum())
    total = lengths.sum()
    docids = [f"{name}-{row}" for row in range(count)]
    segment = Segment.from_vectors(docids, windows, lengths, make_unit_vectors(random, total, 8), np.zeros(total))
    if compressed:
        heads = random.integers(0, 5 << codec.CENTROID_SHIFT, total, np.uint32)
        codes, centroids = random.integers(0, 256, (total, 8), np.uint8), random.integers(-50, 50, (5, 8), np.int8)
        centroid_tokens = np.arange(5, dtype=np.int32)
        segment = segment.with_codes(heads, codes, centroids, centroid_tokens=centroid_tokens, codewords=CODEWORDS)
    return MergeInput(segment, random.random(count) < random.choice([0, 0.5, 1]))


def read_passages(segment, rows):
    windows = [segment.get_windows(np.array([row]))[0] for row in rows]
    vectors = [[segment.decode_window(window).tolist() for window in row_windows] for row_windows in windows]
    return list(zip(segment.get_docids(rows), vectors, strict=True))


@given(
    seed=st.integers(0, 999), compressed=st.booleans(), limit=st.sampled_from(["MAX_CENTROIDS", "MAX_SEGMENT_VECTORS"])
)
def test_merge_preserves_live_docids_and_vectors_across_segment_limits(tmp_path_factory, seed, compressed, limit):
    random, root = np.random.default_rng(seed), tmp_path_factory.mktemp("merge")
    inputs = [make_merge_input(random, name, random.integers(1, 9), compressed) for name in range(5)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merge, limit, {"MAX_CENTROIDS": 12, "MAX_SEGMENT_VECTORS": 80}[limit])
        patch.setattr(merge, "_VECTORS_PER_BLOCK", 10)
        directories = merge.merge_segments(
            inputs, (root / str(n) for n in itertools.count()), CODEWORDS if compressed else None
        )
    merged = [open_segment(directory, root) for directory in directories]
    expected = [
        passage
        for merge_input in inputs
        for passage in read_passages(merge_input.segment, np.flatnonzero(~merge_input.deleted))
    ]
    assert [passage for segment in merged for passage in read_passages(segment, np.arange(len(segment)))] == expected
    for segment in merged:
        rows = np.arange(len(segment))
        assert segment.find_rows(*ids.pack_docids(segment.get_docids(rows))).tolist() == rows.tolist()
        assert (
            segment.vector_count <= 80
            if limit == "MAX_SEGMENT_VECTORS"
            else len(segment.arrays.get("centroids", ())) <= 12
        )


def test_store_of_more_than_2_to_the_32_vectors_is_scored_and_merged(tmp_path):
    """The first passage, which is deleted, is a hole in sparse files."""
    random, hole = np.random.default_rng(0), 2**32 + 5
    real = make_merge_input(random, "far", 4, compressed=True).segment
    id_bytes, id_starts = ids.pack_docids(["hole", *real.get_docids(np.arange(4))])
    writer = ArrayDirectoryWriter(tmp_path / "store" / "000001-0")
    writer.append(
        id_bytes=id_bytes,
        id_starts=id_starts,
        id_table=ids.build_hash_table(id_bytes, id_starts),
        passage_starts=np.append(0, real["passage_starts"] + 1),
        window_starts=np.append(0, real["window_starts"] + hole),
        centroids=real["centroids"],
        codewords=CODEWORDS,
    )
    files = dict(writer.finish().arrays)
    for name in ("heads", "codes"):
        with (tmp_path / "store" / "000001-0" / f"{name}.bin").open("wb") as stream:
            stream.seek(hole * real[name][0].nbytes)
            stream.write(real[name].tobytes())
        files[name] = ArrayFile(real[name].dtype.str, (hole + len(real[name]), *real[name].shape[1:]), "")
    snapshot = ArrayDirectoryWriter(tmp_path / "store" / "000001-snapshot")
    snapshot.append(deleted=np.uint8([1, 0, 0, 0, 0]), lucene_numbers=np.full(5, -1, np.int32))
    parts = {"segments": (ArrayDirectory("000001-0", files),), "snapshot": snapshot.finish(), "lucene": None}
    write_manifest(tmp_path, Manifest(generation=1, last_input="", encoding=ENCODING, cut_passages=0, **parts))

    expected, query = read_passages(real, np.arange(4)), make_unit_vectors(random, 3, 8)
    exact = {docid: max(maxsim(query, np.float32(window)) for window in windows) for docid, windows in expected}
    hits = ColBERTReranker(tmp_path, device="cpu").rerank(query, list(exact))
    assert {hit.docid: hit.score for hit in hits} == pytest.approx(exact, abs=0.01)
    store = Store(tmp_path)
    (directory,) = merge.merge_segments(
        [MergeInput(store.segments[0], store.deleted)], iter([tmp_path / "merged"]), CODEWORDS
    )
    assert read_passages(open_segment(directory, tmp_path), np.arange(4)) == expected


def test_train_codec_uses_all_of_more_than_2_to_the_24_vectors():
    """A float32 counter would drop the vectors past 2^24."""
    count = 2**24 + 3
    vectors, token_ids = np.zeros((count, 2), np.float16), np.zeros(count, np.int32)
    vectors[:-1, 0], vectors[-1, 1], token_ids[-1] = 1, 1, 7
    trained = train_codec(vectors, token_ids, 8, total_vectors=160)
    assert trained.centroids[trained.centroid_groups == 7, :2].tolist() == [[0, 127]]
    assert (trained.centroids[trained.centroid_groups == 0, :2] == [127, 0]).all()
    assert np.isfinite(trained.codewords).all()


def test_chunk_planning_uses_few_bytes_per_passage_for_terabytes_of_text():
    rows, characters = np.arange(4_000_000, dtype=np.int32), np.full(4_000_000, 300_000, np.int32)
    tracemalloc.start()
    chunks = Chunks.from_plan(Plan("", ENCODING, None, 10**9, None), rows, characters)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(rows)
    assert np.array_equal(np.sort(np.concatenate([*chunks.sample, *chunks.remainder])), rows)
    assert max(map(len, chunks.remainder)) <= 10**9 / 300_000 + 1


def test_build_streams_the_collection_in_bounded_memory(tmp_path):
    text, vectors = "sky " * 25_000, [np.eye(1, 8)] * 1_000

    def build(name, count):
        passages = ((str(row), f"{row} {text}") for row in range(count))
        return build_index(passages, tmp_path / name, vectors=vectors[:count], encoder=None, bm25=False)

    build("warm-up", 2)
    tracemalloc.start()
    assert build("index", 1_000).passages == 1_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000 * len(text) / 10
