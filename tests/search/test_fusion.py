import ast
import importlib.util
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyserini import fusion as pyserini_fusion
from pyserini.trectools import TrecRun

from colbert_pyserini.errors import InputError
from colbert_pyserini.search.fusion import Fusion, fuse

Result = namedtuple("Result", "docid score")
EMPTY_LIST = (np.array([]), np.array([]))


def generate_rankings(min_score=-50, **options):
    lists = st.dictionaries(st.sampled_from("abcdefgh"), st.floats(min_score, 50, width=16), **options)
    return lists.map(lambda scores: sorted(scores.items(), key=lambda hit: -hit[1]))


def fuse_to_dict(lists, fusion):
    arrays = [(np.array([key for key, _ in hits]), np.array([score for _, score in hits])) for hits in lists]
    keys, scores = fuse(arrays, fusion)
    return dict(zip(keys.tolist(), scores.tolist(), strict=True))


def fuse_with_pyserini(function, lists, **options):
    run = function([TrecRun.from_search_results(hits) for hits in lists], **options).run_data
    return pytest.approx(dict(zip(run["docid"], run["score"], strict=True)), abs=1e-12)


@pytest.fixture(scope="module")
def hybrid_searcher():
    """Pyserini's installed class, loaded without its module's imports: they start Java."""
    path = Path(importlib.util.find_spec("pyserini").origin).parent / "search" / "hybrid" / "_searcher.py"
    module = ast.parse(path.read_text("utf-8"))
    module.body = [node for node in module.body if "pyserini" not in getattr(node, "module", "")]
    namespace = {"DenseSearchResult": Result}
    exec(compile(module, path, "exec"), namespace)
    return namespace["HybridSearcher"]


@given(
    lists=st.tuples(generate_rankings(), generate_rankings()),
    alpha=st.floats(0, 3),
    scale=st.booleans(),
    on_dense=st.booleans(),
)
def test_weighted_fusion_equals_hybrid_searcher(hybrid_searcher, lists, alpha, scale, on_dense):
    # Pyserini divides by a range of zero, and gives an empty list a range from 0 to 1.
    scale &= all(len({score for _, score in hits}) > 1 for hits in lists)
    sparse, dense = ([Result(*hit) for hit in hits] for hits in lists)
    expected = hybrid_searcher._hybrid_results(dense, sparse, alpha, 99, scale, on_dense)
    assert fuse_to_dict(lists, Fusion("weighted", alpha, scale, on_dense)) == pytest.approx(dict(expected), abs=1e-12)


@given(lists=st.tuples(generate_rankings(0, min_size=1), generate_rankings(0, min_size=1)), alpha=st.floats(0, 1))
def test_convex_fusion_equals_interpolation(lists, alpha):
    assert fuse_to_dict(lists, Fusion("convex", alpha)) == fuse_with_pyserini(
        pyserini_fusion.interpolation, lists, alpha=alpha
    )


@given(lists=st.tuples(generate_rankings(min_size=1), generate_rankings(min_size=1)))
def test_normalized_convex_fusion_is_half_of_normalize(lists):
    doubled = {key: 2 * score for key, score in fuse_to_dict(lists, Fusion("convex", normalization=True)).items()}
    assert doubled == fuse_with_pyserini(pyserini_fusion.normalize, lists)


@given(lists=st.lists(generate_rankings(min_size=1), min_size=2, max_size=4), k=st.integers(0, 100))
def test_reciprocal_rank_fusion_equals_pyserini(lists, k):
    assert fuse_to_dict(lists, Fusion("rrf", rrf_k=k)) == fuse_with_pyserini(
        pyserini_fusion.reciprocal_rank_fusion, lists, rrf_k=k
    )


@pytest.mark.parametrize("normalization", [False, True])
@pytest.mark.parametrize("method", ["weighted", "convex", "rrf"])
def test_empty_list_preserves_order_and_keys_of_the_other(method, normalization):
    fusion = Fusion(method, normalization=normalization)
    keys, scores = fuse([EMPTY_LIST, (np.array([7, 2**62 + 1, 3]), np.array([3, 2, -1], np.float32))], fusion)
    assert keys[np.argsort(-scores)].tolist() == [7, 2**62 + 1, 3]
    assert [len(column) for column in fuse([EMPTY_LIST, EMPTY_LIST], fusion)] == [0, 0]


@given(first=generate_rankings(min_size=1), method=st.sampled_from(["weighted", "convex", "rrf"]), scale=st.booleans())
def test_absent_key_never_outscores_present_key(first, method, scale):
    fusion = Fusion(method, normalization=scale)
    second = [(first[-1][0], -1.0), ("absent", -1.0)]
    scores = fuse_to_dict([first, second], fusion)
    assert scores[first[-1][0]] >= scores["absent"]


def test_equal_scores_normalize_without_nan():
    lists = [[("a", 4), ("b", 4)], [("b", 9), ("c", 5)]]
    assert fuse_to_dict(lists, Fusion("weighted", normalization=True)) == {"a": -0.5, "b": 0.5, "c": -0.5}
    assert fuse_to_dict(lists, Fusion("convex", normalization=True)) == {"a": 0.5, "b": 1, "c": 0}


@pytest.mark.parametrize(
    "settings",
    [{"method": "sum"}, {"rrf_k": -1}, {"alpha": 0.5}]
    + [
        {"method": method, "alpha": alpha}
        for method, alpha in [("convex", 1.5), ("weighted", -1), ("weighted", np.nan)]
    ],
)
def test_invalid_fusion_settings_are_rejected(settings):
    with pytest.raises(InputError):
        Fusion(**settings)
