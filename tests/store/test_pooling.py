import numpy as np
import pytest
import torch
from corpora import make_unit_vectors
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling

from colbert_pyserini.errors import InputError
from colbert_pyserini.store import pooling
from colbert_pyserini.store.manifest import Pooling
from colbert_pyserini.store.pooling import pool_windows

AMOUNTS = [(2, None, None), (1.5, None, None), (3, None, None), (500, None, None), (1, 9, None), (1, None, 0.6)]


@given(
    seed=st.integers(0, 999),
    lengths=st.lists(st.integers(1, 100), min_size=1, max_size=4),
    amount=st.sampled_from(AMOUNTS),
    protected=st.integers(0, 3),
    normalised=st.booleans(),
)
def test_pool_windows_matches_sentence_transformers(seed, lengths, amount, protected, normalised):
    vectors, settings = (
        make_unit_vectors(np.random.default_rng(seed), sum(lengths), 7),
        Pooling(*amount, protected, normalised),
    )
    options = dict(zip(("pool_factor", "max_tokens", "distance_threshold"), amount, strict=True))
    reference = HierarchicalTokenPooling(**options, num_protected_tokens=protected, normalize_embeddings=normalised)
    counts, means, _ = pool_windows(np.array(lengths), vectors, np.zeros(len(vectors)), settings)
    expected = [reference.pool_one(window).numpy() for window in torch.from_numpy(vectors).split(lengths)]
    assert counts.tolist() == list(map(len, expected)) and settings.can_produce(counts, np.array(lengths))
    for window, other in zip(np.split(means, np.cumsum(counts)[:-1]), expected, strict=True):
        differences = np.abs(window[:, None] - other).max(axis=2)  # The clusters may be in any order.
        assert differences.min(axis=0).max() < 1e-5 and differences.min(axis=1).max() < 1e-5


def test_pool_windows_keeps_the_highest_token_id_of_a_cluster():
    vectors = np.eye(3, dtype=np.float16)[[0, 1, 2, 1, 2]]
    _, means, token_ids = pool_windows(np.array([5]), vectors, np.array([1, 7, 9, 8, 2]), Pooling(2))
    assert means.tolist() == np.eye(3).tolist() and token_ids.tolist() == [1, 8, 9]


def test_pool_windows_is_independent_of_the_other_windows():
    random = np.random.default_rng(0)
    lengths = random.integers(1, 9, 3 * pooling._WINDOWS_PER_BLOCK)
    vectors, token_ids = make_unit_vectors(random, lengths.sum(), 8), random.integers(0, 99, lengths.sum())
    windows = np.split(np.arange(len(vectors)), np.cumsum(lengths)[:-1])
    separate_results = [
        pool_windows(np.array([len(rows)]), vectors[rows], token_ids[rows], Pooling(2)) for rows in windows
    ]
    for batched, separate in zip(
        pool_windows(lengths, vectors, token_ids, Pooling(2)), zip(*separate_results, strict=True), strict=True
    ):
        assert np.array_equal(batched, np.concatenate(separate))


def test_pool_windows_returns_the_requested_count_for_identical_vectors():
    vectors = make_unit_vectors(np.random.default_rng(0), 1, 16).repeat(501, axis=0)
    counts, means, _ = pool_windows(np.array([501]), vectors, np.zeros(501), Pooling(2))
    assert counts.tolist() == [251] and np.allclose(means, vectors[0], atol=1e-5)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("rows", [slice(5, 6), slice(None)])
def test_pool_windows_propagates_non_finite_values(fault, rows):
    vectors = make_unit_vectors(np.random.default_rng(0), 40, 8)
    vectors[rows, 2] = fault
    assert not np.isfinite(pool_windows(np.array([40]), vectors, np.zeros(40), Pooling(4))[1]).all()


def test_pool_windows_rejects_a_window_above_the_length_limit():
    count = pooling.MAX_WINDOW_LENGTH + 1
    with pytest.raises(InputError, match="too long to pool"):
        pool_windows(np.array([count]), np.ones((count, 1)), np.zeros(count), Pooling(2))
