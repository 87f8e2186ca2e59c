from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from corpora import make_unit_vectors
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from colbert_pyserini.errors import InvalidIndexError
from colbert_pyserini.gpu import segment
from colbert_pyserini.gpu.scorer import GPUScorer
from colbert_pyserini.kernels.scorer import StoreScorer
from colbert_pyserini.store import codec
from colbert_pyserini.store.backend import pad_vectors
from colbert_pyserini.store.segment import Segment, compute_starts
from colbert_pyserini.store.snapshot import SegmentSet

TOLERANCE = 0.02


def make_store(random, dim, code_bytes, *segments, centroid_count=50):
    """Return a store of random heads and codes. A segment is (compressed, each passage's window lengths)."""
    codewords = pad_vectors(make_unit_vectors(random, codec.CODEWORDS, dim), code_bytes)
    codewords = np.ascontiguousarray(codewords.reshape(codec.CODEWORDS, code_bytes, -1).swapaxes(0, 1))
    store_segments = []
    for compressed, passages in segments:
        starts = compute_starts(np.concatenate(passages))
        arrays = {"passage_starts": compute_starts(list(map(len, passages))), "window_starts": starts}
        if compressed:
            centroids = pad_vectors(make_unit_vectors(random, centroid_count, dim), code_bytes) * codec.CENTROID_UNIT
            arrays["heads"] = random.integers(0, centroid_count << codec.CENTROID_SHIFT, starts[-1], np.uint32)
            arrays["codes"] = random.integers(0, codec.CODEWORDS, (starts[-1], code_bytes), np.uint8)
            arrays |= {"centroids": np.rint(centroids).astype(np.int8), "codewords": codewords}
            arrays["scale"] = np.array([0.5 if store_segments else 1], np.float32)
        else:
            arrays["vectors"] = make_unit_vectors(random, starts[-1], dim).astype(np.float16)
        store_segments.append(Segment(arrays))
    store = SegmentSet(store_segments, np.zeros(sum(map(len, store_segments)), bool))
    store.manifest = SimpleNamespace(encoding=SimpleNamespace(dim=dim))
    store.manifest.segments = [SimpleNamespace(arrays={0: SimpleNamespace(checksum=object())}) for _ in store_segments]
    store.get_segment_path = lambda index: Path(f"segment{index}")
    return store


def open_scorer(store, kernel, device):
    return GPUScorer(store, kernel, device, None)


@pytest.fixture(autouse=True)
def disable_self_check(monkeypatch):
    """The self-check would turn a wrong score into a SetupError, and doubles the interpreter's time."""
    monkeypatch.setattr(GPUScorer, "_check_scores", lambda scorer, query_count: None)


def assert_matches_reference(scorer, queries, candidates, **tolerance):
    for scores, expected in zip(
        scorer.score(queries, candidates), StoreScorer(scorer.store).score(queries, candidates), strict=True
    ):
        np.testing.assert_allclose(scores, expected, strict=True, **tolerance or {"atol": TOLERANCE})


windows = st.lists(st.sampled_from([1, 2, 15, 31, 32, 33, 70]), min_size=1, max_size=3)
segments = st.lists(st.tuples(st.booleans(), st.lists(windows, min_size=1, max_size=3)), min_size=1, max_size=3)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(segments=segments, lengths=st.lists(st.integers(1, 70), min_size=1, max_size=3), seed=st.integers(0, 2**32))
def test_kernel_matches_the_reference_for_any_batch(kernel, placement, device, segments, lengths, seed):
    random = np.random.default_rng(seed)
    dim = int(random.choice([48, 64, 96, 128]))
    scorer = open_scorer(make_store(random, dim, int(random.choice(codec.CODE_SIZES)), *segments), kernel, device)
    candidates = [random.integers(0, scorer.store.num_docs, random.integers(0, 4)) for _ in lengths]
    assert_matches_reference(scorer, [make_unit_vectors(random, length, dim) for length in lengths], candidates)
    assert scorer.name == f"{kernel}, {placement}"


@pytest.mark.parametrize("dim", [7, 48, 64, 96, 100, 128, 300])
@pytest.mark.parametrize("code_bytes", codec.CODE_SIZES)
def test_kernel_supports_every_dimension_and_code_size(kernel, device, dim, code_bytes):
    random = np.random.default_rng(dim)
    scorer = open_scorer(make_store(random, dim, code_bytes, (True, [[40]]), (False, [[5]])), kernel, device)
    assert_matches_reference(scorer, [make_unit_vectors(random, 9, dim)], [np.arange(2)], atol=2e-3)


@pytest.mark.parametrize("compressed", [True, False])
def test_kernel_scores_a_long_query_with_only_negative_similarities(kernel, device, compressed):
    random = np.random.default_rng(0)
    store = make_store(random, 128, 16, (compressed, [[1]]))
    vector, query = store.segments[0].decode_window(0), make_unit_vectors(random, 330, 128)
    query *= -np.sign(query @ vector.T)
    scorer = open_scorer(store, kernel, device)
    assert_matches_reference(scorer, [query], [np.array([0])])
    # A repeated token is the worst case, because its fp16 rounding error accumulates.
    assert_matches_reference(
        scorer, [-vector.repeat(330, 0) / np.linalg.norm(vector)], [np.array([0])], atol=330 * 2e-4
    )


@pytest.mark.parametrize("length", [0, 1e-9, 0.01, 1e6, 1e25])
def test_kernel_accepts_query_vectors_of_any_norm(kernel, device, length):
    random = np.random.default_rng(1)
    scorer = open_scorer(make_store(random, 128, 16, (True, [[40]])), kernel, device)
    query = make_unit_vectors(random, 3, 128) * np.array([[0], [length], [length / 7]], np.float32)
    assert_matches_reference(scorer, [query], [np.array([0])], rtol=2e-3)


def test_scorer_scores_every_pair_when_work_is_split_into_blocks(kernel, placement, device, monkeypatch):
    monkeypatch.setattr(segment, "_BYTES_PER_COPY", 200)
    monkeypatch.setattr("colbert_pyserini.gpu.torch_kernel._MAX_VALUES_PER_STEP", 1)
    random = np.random.default_rng(2)
    scorer = open_scorer(make_store(random, 64, 16, (True, [[3], [4], [30, 2], [1]]), (False, [[2]])), kernel, device)
    assert_matches_reference(
        scorer, [make_unit_vectors(random, count, 64) for count in (4, 2)], [np.arange(5)[1:], np.arange(5)]
    )


def test_scorer_rejects_an_out_of_range_centroid_number(placement, device):
    store = make_store(np.random.default_rng(3), 64, 8, (True, [[5]]))
    store.segments[0]["heads"][3] = 50 << codec.CENTROID_SHIFT
    with pytest.raises(InvalidIndexError, match=r"heads\.bin is corrupt"):
        list(open_scorer(store, "torch", device).score([np.ones((1, 64), np.float32)], [np.array([0])]))


def score_with_changed_tensors(scorer, query, change):
    """Return the first row's score after `change` alters the uploaded tensors, bypassing the store's validation."""
    scorer.prepare()
    with scorer.stream.acquire():
        scorer.resident_segments[0] = change(scorer.resident_segments[0])
    return next(scorer.score([query], [np.array([0])]))[0]


def test_kernel_clamps_an_out_of_range_centroid_number(kernel, device):
    random = np.random.default_rng(4)
    store, query = make_store(random, 64, 8, (True, [[5]])), make_unit_vectors(random, 4, 64)
    store.segments[0]["heads"][:] = (50 << codec.CENTROID_SHIFT) - 1
    score = score_with_changed_tensors(
        open_scorer(store, kernel, device), query, lambda passages: replace(passages, heads=passages.heads | -1)
    )
    assert score == pytest.approx(StoreScorer(store).score([query], [np.array([0])])[0][0], abs=TOLERANCE)


def test_kernel_reads_a_centroid_number_that_uses_the_sign_bit(kernel, device):
    random = np.random.default_rng(5)
    store = make_store(random, 8, 8, (True, [[5]]), centroid_count=codec.MAX_CENTROIDS)
    store.segments[0]["heads"][:] |= np.uint32(1 << 31)
    assert_matches_reference(open_scorer(store, kernel, device), [make_unit_vectors(random, 4, 8)], [np.array([0])])


@pytest.mark.parametrize("compressed", [True, False])
def test_triton_kernel_uses_64_bit_positions(triton_kernel, device, compressed):
    random, skipped = np.random.default_rng(6), 1 << 33
    store, query = make_store(random, 64, 16, (compressed, [[40]])), make_unit_vectors(random, 4, 64)

    def shift_positions(passages):
        """Add `skipped` to the positions, and subtract it from the arrays' pointers."""
        arrays = {name: getattr(passages, name) for name in (("heads", "codes") if compressed else ("vectors",))}
        live_tensors.append(passages)
        moved = {name: move_pointer_back(array, skipped * array[:1].nbytes) for name, array in arrays.items()}
        return replace(passages, window_starts=passages.window_starts + skipped, **moved)

    def move_pointer_back(array, distance):
        storage = torch._C._construct_storage_from_data_pointer(array.data_ptr() - distance, array.device, array.nbytes)
        return array.new_empty(0).set_(storage, 0, array.shape)

    if device != "cpu":
        pytest.skip("the launcher refuses such pointers; test_on_a_gpu.py has a store of this size")
    live_tensors = []
    score = score_with_changed_tensors(open_scorer(store, "triton", device), query, shift_positions)
    assert score == pytest.approx(StoreScorer(store).score([query], [np.array([0])])[0][0], abs=TOLERANCE)


@pytest.mark.parametrize(("code_bytes", "layout_count"), [(16, 1), (8, 2)])
def test_triton_kernel_converts_queries_once_per_layout(triton_kernel, device, monkeypatch, code_bytes, layout_count):
    random, prepare_operands = np.random.default_rng(7), Mock(wraps=triton_kernel._prepare_operands)
    monkeypatch.setattr(triton_kernel, "_prepare_operands", prepare_operands)
    store = make_store(random, 128, code_bytes, (True, [[9]]), (False, [[5]]), (True, [[3]]))
    assert_matches_reference(open_scorer(store, "triton", device), [make_unit_vectors(random, 4, 128)], [np.arange(3)])
    assert prepare_operands.call_count == layout_count
