"""Spherical k-means on a GPU, for thousands of groups at once. The result is deterministic."""

import math
from collections.abc import Callable

import numpy as np
import torch

from colbert_pyserini.gpu.nearest_kernel import find_nearest_centres
from colbert_pyserini.store.backend import VectorGroups
from colbert_pyserini.store.segment import compute_starts

_LLOYD_ROUNDS = 6
_SEEDING_GROWTH = 1.25
# Sums are in fixed point, because a floating-point sum depends on the order in which the GPU adds its terms.
_FIXED_POINT_UNIT = 1 << 30


def sum_by_index(values: torch.Tensor, indexes: torch.Tensor, count: int) -> torch.Tensor:
    """Return [count, width] sums of the rows of `values`, which are at most 1 in magnitude."""
    sums = values.new_zeros(count, values.shape[1], dtype=torch.int64)
    return sums.index_add_(0, indexes, (values * _FIXED_POINT_UNIT).long()) / _FIXED_POINT_UNIT


def cluster_groups(
    points: torch.Tensor, groups: VectorGroups, upload: Callable[[np.ndarray], torch.Tensor]
) -> torch.Tensor:
    """Return the concatenated unit-length centres of all groups. `points` are the vectors of `groups.members`."""
    centre_starts = upload(compute_starts(groups.centre_counts))
    group_indexes = upload(np.repeat(np.arange(len(groups.centre_counts), dtype=np.int32), np.diff(groups.starts)))
    firsts = centre_starts[group_indexes]
    ends = centre_starts[group_indexes + 1]
    distances = upload(groups.distances).float()
    centres = _seed_centres(points, firsts, ends, distances, groups, upload)
    for _ in range(_LLOYD_ROUNDS):
        nearest = find_nearest_centres(points, centres, firsts, ends)
        is_nearer = 1 - (points * centres[nearest]).sum(1) <= distances
        sums = sum_by_index(points * is_nearer[:, None], nearest, len(centres))
        lengths = sums.norm(dim=1, keepdim=True)
        centres = torch.where(lengths > 0, sums / lengths, centres)
    return centres


def _seed_centres(
    points: torch.Tensor,
    firsts: torch.Tensor,
    ends: torch.Tensor,
    distances: torch.Tensor,
    groups: VectorGroups,
    upload: Callable[[np.ndarray], torch.Tensor],
) -> torch.Tensor:
    """Run k-means++ in rounds: each adds a quarter more centres to every group, where the CPU adds one at a time."""
    counts, random = groups.centre_counts, np.random.default_rng(0)
    group_indexes = np.repeat(np.arange(len(counts)), counts)
    ranks = np.arange(len(group_indexes)) - compute_starts(counts)[group_indexes]
    centres, seeded_count = points.new_zeros(len(group_indexes), points.shape[1]), 0
    while seeded_count < counts.max():
        stop = math.ceil(max(seeded_count * _SEEDING_GROWTH, seeded_count + 1))
        new_centres = np.flatnonzero((ranks >= seeded_count) & (ranks < stop))
        # The draws are stratified over a group's total distance, so that a round seldom picks a point twice.
        draws = (ranks[new_centres] - seeded_count + random.random(len(new_centres))) / (
            np.minimum(counts[group_indexes[new_centres]], stop) - seeded_count
        )
        slots, starts, stops = upload(
            np.stack(
                [new_centres, groups.starts[group_indexes[new_centres]], groups.starts[group_indexes[new_centres] + 1]]
            )
        )
        totals = torch.nn.functional.pad((distances * _FIXED_POINT_UNIT).long().cumsum(0), (1, 0))
        targets = totals[starts] + (upload(draws) * (totals[stops] - totals[starts])).long()
        centres[slots] = points[(torch.searchsorted(totals, targets, right=True) - 1).clamp(starts, stops - 1)]
        # A group that has all its centres is compared with its last one again, which changes nothing.
        nearest = find_nearest_centres(
            points, centres, (firsts + seeded_count).minimum(ends - 1), (firsts + stop).minimum(ends)
        )
        distances = distances.minimum(1 - (points * centres[nearest]).sum(1)).clamp(min=0)
        seeded_count = stop
    return centres
