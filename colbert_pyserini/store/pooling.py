"""Token pooling (arXiv 2409.14683): similar vectors of a window are replaced by their mean.

The clusters are those of sentence-transformers' `HierarchicalTokenPooling`, which is Ward's method on 1 - cosine.
"""

import numpy as np

from colbert_pyserini.errors import InputError
from colbert_pyserini.store.kmeans import compute_dot
from colbert_pyserini.store.manifest import Pooling
from colbert_pyserini.store.segment import NO_TOKEN, compute_starts
from colbert_pyserini.utils import simd
from colbert_pyserini.utils.jit import kernel
from colbert_pyserini.utils.parallel import map_blocks
from colbert_pyserini.utils.simd import LANES

MAX_WINDOW_LENGTH = 8_192
"""Clustering needs a float32 for each pair of a window's vectors: 268 MB at this length."""
_WINDOWS_PER_BLOCK = 128

type _Windows = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Vectors, their token ids, and the offset of each window."""


def pool_windows(
    lengths: np.ndarray, vectors: np.ndarray, token_ids: np.ndarray, pooling: Pooling
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pool each window of unit vectors separately. Return the new window lengths, vectors and token ids.

    A mean gets the highest token id in its cluster. The same tokens therefore always use the same centroids, which are
    usually those of the rarest token.
    """
    if (longest := lengths.max(initial=0)) > MAX_WINDOW_LENGTH:
        raise InputError(
            f"A window of {longest:,} vectors is too long to pool: the limit is {MAX_WINDOW_LENGTH:,}. "
            "Use a shorter --passage-length, or --pool-factor 1."
        )
    starts, min_lengths = compute_starts(lengths), pooling.get_min_lengths(lengths)
    capacities = min_lengths if pooling.threshold is None else lengths
    output_starts = compute_starts(capacities)
    max_cost = np.float32(np.inf if pooling.threshold is None else pooling.threshold**2)
    means = np.zeros((output_starts[-1], vectors.shape[1]), np.float32)
    tokens = np.full(output_starts[-1], NO_TOKEN, np.int32)

    def pool_block(block: slice) -> np.ndarray:
        bounds = starts[block.start : block.stop + 1]
        span = slice(bounds[0], bounds[-1])
        block_vectors = np.ascontiguousarray(vectors[span], np.float32)
        inputs = block_vectors, np.array(token_ids[span], np.int32), bounds - bounds[0]
        settings = min_lengths[block], pooling.protected, max_cost, pooling.normalised
        return _pool_windows(inputs, (means, tokens, output_starts[block.start : block.stop + 1]), *settings)

    counts = np.concatenate(map_blocks(pool_block, len(lengths), _WINDOWS_PER_BLOCK))
    if (counts < capacities).any():
        is_filled = np.arange(len(means)) < np.repeat(output_starts[:-1] + counts, capacities)
        means, tokens = means[is_filled], tokens[is_filled]
    return counts, means, tokens


@kernel
def _pool_windows(
    inputs: _Windows, outputs: _Windows, min_lengths: np.ndarray, protected: int, max_cost: float, normalised: bool
) -> np.ndarray:
    """Write each window's means and token ids to `outputs`, and return the number of means of each window."""
    (vectors, token_ids, starts), (means, tokens, output_starts) = inputs, outputs
    counts = np.empty(len(min_lengths), np.int32)
    for window in range(len(min_lengths)):
        points, first = vectors[starts[window] : starts[window + 1]], output_starts[window]
        clusters, protected_count = np.arange(len(points)), min(protected, len(points))
        if min_lengths[window] < len(points):
            costs, target_count = _compute_costs(points[protected_count:]), min_lengths[window] - protected_count
            labels = _cluster_ward(costs, len(points) - protected_count, target_count, max_cost)
            clusters[protected_count:] = protected_count + labels
        # Non-finite vectors leave extra clusters. They go into the last mean, where the caller detects them.
        clusters = np.minimum(clusters, output_starts[window + 1] - first - 1)
        counts[window] = clusters.max() + 1
        _compute_means(points, clusters, means[first : first + counts[window]], normalised)
        for point, cluster in enumerate(clusters):
            tokens[first + cluster] = max(tokens[first + cluster], token_ids[starts[window] + point])
    return counts


@kernel
def _compute_costs(points: np.ndarray) -> np.ndarray:
    """Return (1 - cosine)^2 for each pair of points. The diagonal is infinity, as is the padding to whole SIMD rows.

    A tile of points is transposed so that each has one SIMD lane, and is multiplied by two other points at a time.
    """
    count, width = points.shape
    stride = -(-count // LANES) * LANES
    costs, columns = np.empty((count + 1, stride), np.float32), np.zeros((width, LANES), np.float32)
    for first in range(0, count, LANES):
        end = min(first + LANES, count)
        for lane in range(end - first):
            for d in range(width):
                columns[d, lane] = points[first + lane, d]
        for row in range(0, end, 2):  # Two rows share each load. The lower triangle is mirrored afterwards.
            upper, lower = points[row], points[min(row + 1, count - 1)]
            upper_sums = lower_sums = simd.broadcast(np.float32(-1))
            for d in range(width):
                column = simd.load(columns, d * LANES)
                upper_sums = simd.multiply_add(upper_sums, column, upper[d])
                lower_sums = simd.multiply_add(lower_sums, column, lower[d])
            simd.store(costs, row * stride + first, upper_sums)
            simd.store(costs, (row + 1) * stride + first, lower_sums)
    for row in range(count):
        row_costs = costs[row]
        for other in range(row):
            row_costs[other] = costs[other, row]
        upper_triangle = row_costs[row:]
        for other in range(len(upper_triangle)):
            upper_triangle[other] *= upper_triangle[other]
        row_costs[row] = np.inf
        row_costs[count:] = np.inf
    return costs


@kernel
def _find_argmin(costs: np.ndarray) -> int:
    """Return the first index of the minimum. Non-negative floats order like their bits, whose minimum vectorises."""
    bits, minimum = costs.view(np.uint32), np.uint32(0xFFFFFFFF)
    for index in range(len(bits)):
        minimum = min(minimum, bits[index])
    index = 0
    while bits[index] != minimum:
        index += 1
    return index


@kernel
def _cluster_ward(costs: np.ndarray, count: int, target_count: int, max_cost: float) -> np.ndarray:
    """Merge the cheapest pair of clusters until `target_count` remain, or the cost exceeds `max_cost`.

    Returns each point's cluster, numbered in order of first occurrence. Merging never reduces a cluster's cost to the
    others, so its cached minimum cost is a lower bound, which is recomputed only when it is the lowest of all.
    """
    sizes, parents = np.ones(costs.shape[1], np.float32), np.arange(count)
    bounds, cluster_count = np.zeros(count, np.float32), count
    for row in range(count):
        bounds[row] = costs[row, _find_argmin(costs[row])]
    while cluster_count > target_count:
        first = _find_argmin(bounds)
        other = _find_argmin(costs[first])
        cost = costs[first, other]
        if cost > bounds[first]:
            bounds[first] = cost
            continue
        if not cost <= max_cost or cost == np.inf:
            break
        first, other = min(first, other), max(first, other)
        merged_costs, removed_costs, size, other_size = costs[first], costs[other], sizes[first], sizes[other]
        for third in range(len(merged_costs)):  # The Lance-Williams update.
            weighted = (size + sizes[third]) * merged_costs[third] + (other_size + sizes[third]) * removed_costs[third]
            merged_costs[third] = abs(weighted - sizes[third] * cost) / (size + other_size + sizes[third])
        for third in range(count):
            costs[third, first], costs[third, other] = merged_costs[third], np.inf
        sizes[first], parents[other] = size + other_size, first
        bounds[first], bounds[other] = merged_costs[_find_argmin(merged_costs)], np.inf
        cluster_count -= 1
    clusters, next_cluster = np.empty(count, np.int64), 0
    for point, parent in enumerate(parents):
        clusters[point] = next_cluster if parent == point else clusters[parent]
        next_cluster += parent == point
    return clusters


@kernel
def _compute_means(points: np.ndarray, clusters: np.ndarray, means: np.ndarray, normalised: bool) -> None:
    """Write each cluster's mean to `means`, which must be zeros."""
    sizes, width = np.zeros(len(means), np.float32), points.shape[1]
    for point, cluster in enumerate(clusters):
        sizes[cluster] += 1
        mean, vector = means[cluster], points[point]
        for d in range(width):
            mean[d] += vector[d]
    for cluster in range(len(means)):
        length = np.sqrt(compute_dot(means, cluster, means, cluster)) if normalised else sizes[cluster]
        mean, factor = means[cluster], np.float32(1) / max(length, np.float32(1e-12))
        for d in range(width):
            mean[d] *= factor
