"""Fusing the ranked lists of one query, by Pyserini's formulas."""

from collections.abc import Sequence

import numpy as np

from colbert_pyserini.config import Fusion

type RankedList = tuple[np.ndarray, np.ndarray]
"""Distinct keys (integers or strings) and their scores, best first."""


def fuse(lists: Sequence[RankedList], fusion: Fusion) -> RankedList:
    """Return the union of the lists' keys, in ascending order, and their fused scores."""
    keys, parts = compute_contributions(lists, fusion)
    return keys, combine_contributions(parts, fusion)


def compute_contributions(lists: Sequence[RankedList], fusion: Fusion) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted union of the keys, and each list's unweighted score for each key: [lists, keys]."""
    # An empty list is left out, as its dtype may differ: NumPy would turn integer keys into floats.
    key_arrays = [keys for keys, _ in lists if len(keys)] or [lists[0][0]]
    union, columns = np.unique(np.concatenate(key_arrays), return_inverse=True)
    parts = np.empty((len(lists), len(union)))
    start = 0
    for part, (keys, scores) in zip(parts, lists, strict=True):
        values, missing_score = _transform_scores(np.asarray(scores, dtype=np.float64), fusion)
        part[:] = missing_score
        part[columns[start : start + len(keys)]] = values
        start += len(keys)
    return union, parts


def combine_contributions(parts: np.ndarray, fusion: Fusion) -> np.ndarray:
    """Return the weighted sum of the contributions `parts` [lists, keys]."""
    # No matrix product: its rounding can differ from one column to the next, which would break ties at random.
    return (np.array(fusion.get_weights(len(parts)))[:, None] * parts).sum(axis=0)


def _transform_scores(scores: np.ndarray, fusion: Fusion) -> tuple[np.ndarray, float]:
    """Return one list's contribution to each of its keys, and to a key that is missing from it."""
    if fusion.method == "rrf" or not len(scores):
        return 1 / (fusion.rrf_k + np.arange(1, len(scores) + 1)), 0
    if fusion.normalization:
        low, high = scores.min(), scores.max()
        if fusion.method == "weighted":
            scores = (scores - (low + high) / 2) / ((high - low) or 1)
        else:
            scores = (scores - low) / (high - low) if high > low else np.ones_like(scores)
    # Pyserini's 0 would put a missing passage above all of a list's negative scores, such as log-likelihoods.
    return scores, scores.min() if fusion.method == "weighted" else min(scores.min(), 0)
