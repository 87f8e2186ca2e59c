import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from corpora import make_unit_vectors
from hypothesis import given
from hypothesis import strategies as st

from colbert_pyserini.kernels import maxsim_cpu
from colbert_pyserini.kernels.maxsim_reference import maxsim
from colbert_pyserini.store import codec
from colbert_pyserini.store.backend import pad_vectors
from colbert_pyserini.store.segment import compute_starts

ERROR_PER_TOKEN = 6e-4

shapes = {
    "seed": st.integers(0, 2**32),
    "dim": st.sampled_from([7, 48, 64, 96, 128]),
    "query_length": st.sampled_from([1, 8, 31, 32, 33, 48, 300]),
    "lengths": st.lists(st.integers(1, 70), min_size=1, max_size=12),
}


def make_random_codes(random, lengths, dim, code_bytes, centroid_count=300):
    """Return arbitrary heads and codes, not only those that compression would produce, and their codec."""
    count = sum(lengths)
    centroids = pad_vectors(make_unit_vectors(random, centroid_count, dim), code_bytes)
    codewords = pad_vectors(make_unit_vectors(random, codec.CODEWORDS, dim), code_bytes)
    return (
        random.integers(0, centroid_count << codec.CENTROID_SHIFT, count, np.uint32),
        random.integers(0, codec.CODEWORDS, (count, code_bytes), np.uint8),
        np.rint(centroids * codec.CENTROID_UNIT).astype(np.int8),
        np.ascontiguousarray(codewords.reshape(codec.CODEWORDS, code_bytes, -1).swapaxes(0, 1)),
    )


def score_codes(query, windows, starts, arrays, scale=1):
    return maxsim_cpu.score_codes(
        query,
        np.array(windows, np.int64),
        starts,
        *arrays,
        maxsim_cpu.compute_table_unit(arrays[-1]),
        maxsim_cpu.quantize_weights(scale),
    )


def score_with_reference(query, windows, starts, vectors):
    return [maxsim(query, vectors[starts[w] : starts[w + 1], : query.shape[1]]) for w in windows]


def test_maxsim_sums_the_maximum_similarity_of_every_query_token():
    assert maxsim(np.array([[1, 0], [0, 1]]), np.array([[0.5, -0.25], [0.25, -0.125]])) == 0.375


@given(code_bytes=st.sampled_from(codec.CODE_SIZES), scale=st.sampled_from([1, 0.25]), **shapes)
def test_score_codes_matches_the_reference(code_bytes, scale, seed, dim, query_length, lengths):
    random, starts = np.random.default_rng(seed), compute_starts(lengths)
    arrays, query = make_random_codes(random, lengths, dim, code_bytes), make_unit_vectors(random, query_length, dim)
    windows = random.integers(0, len(lengths), 20)
    expected = score_with_reference(query, windows, starts, codec.decode_vectors(*arrays, scale))
    np.testing.assert_allclose(
        score_codes(query, windows, starts, arrays, scale), expected, atol=ERROR_PER_TOKEN * query_length
    )


@given(**shapes)
def test_score_fp16_matches_the_reference(seed, dim, query_length, lengths):
    random, starts = np.random.default_rng(seed), compute_starts(lengths)
    vectors, query = (
        make_unit_vectors(random, starts[-1], dim).astype(np.float16),
        make_unit_vectors(random, query_length, dim),
    )
    windows = random.permutation(len(lengths))
    scores = maxsim_cpu.score_fp16(query, windows, starts, vectors.view(np.uint16))
    np.testing.assert_allclose(scores, score_with_reference(query, windows, starts, vectors), atol=1e-6 * query_length)


@given(**shapes)
def test_score_codes_is_independent_of_the_other_candidates(seed, dim, query_length, lengths):
    random, starts = np.random.default_rng(seed), compute_starts(lengths)
    arrays, query = make_random_codes(random, lengths, dim, 16), make_unit_vectors(random, query_length, dim)
    batch_scores = score_codes(query, range(len(lengths)), starts, arrays)
    assert batch_scores.tolist() == [score_codes(query, [window], starts, arrays)[0] for window in range(len(lengths))]


def test_kernels_handle_a_negative_maximum():
    arrays, starts = make_random_codes(np.random.default_rng(0), [1], 64, 16), compute_starts([1])
    vector = codec.decode_vectors(*arrays)
    query = -vector / np.linalg.norm(vector)
    assert score_codes(query, [0], starts, arrays)[0] == pytest.approx(-np.linalg.norm(vector), abs=ERROR_PER_TOKEN)
    fp16_bits = vector.astype(np.float16).view(np.uint16)
    assert maxsim_cpu.score_fp16(query, np.array([0]), starts, fp16_bits)[0] == pytest.approx(
        -np.linalg.norm(vector), abs=1e-3
    )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("code_bytes", codec.CODE_SIZES)
def test_score_codes_does_not_overflow_at_the_largest_similarity(code_bytes, sign):
    codewords = np.full((code_bytes, codec.CODEWORDS, 128 // code_bytes), 0.25, np.float32)
    heads = np.array([(1 << codec.CENTROID_SHIFT) - 1], np.uint32)
    arrays = heads, np.zeros((1, code_bytes), np.uint8), np.full((1, 128), 12, np.int8), codewords
    query = np.full((1, 128), sign * 128**-0.5, np.float32)
    expected = maxsim(query, codec.decode_vectors(*arrays))
    assert score_codes(query, [0], compute_starts([1]), arrays)[0] == pytest.approx(expected, abs=3e-3)


def test_score_codes_accepts_query_vectors_of_any_norm():
    random, starts = np.random.default_rng(1), compute_starts([40])
    arrays = make_random_codes(random, [40], 128, 16)
    query = make_unit_vectors(random, 3, 128) * np.array([[0], [0.01], [500]], np.float32)
    assert score_codes(query, [0], starts, arrays)[0] == pytest.approx(
        maxsim(query, codec.decode_vectors(*arrays)), rel=2e-3
    )


def test_score_codes_rejects_an_out_of_range_centroid_number():
    heads, *other_arrays = make_random_codes(np.random.default_rng(2), [5], 64, 8)
    heads[3] = 0xFFFF_FFFF
    with pytest.raises(IndexError, match="centroid"):
        score_codes(np.ones((1, 64), np.float32), [0], compute_starts([5]), (heads, *other_arrays))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_kernels_are_correct_with_only_avx2(tmp_path):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-k", "matches_the_reference", "-p", "no:cacheprovider"]
    result = subprocess.run(command, env=os.environ | avx2, capture_output=True, text=True)
    assert "2 passed" in result.stdout, result.stdout
