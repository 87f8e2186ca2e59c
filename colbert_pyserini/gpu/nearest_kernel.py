"""The nearest-neighbour search of codec training and compression, as one Triton kernel.

Points are [point, subspace, size] and the table is [subspace, entry, size]; a centroid search is the case of one
subspace. A tile of points is multiplied by `STEP` table entries at a time, and only the running argmax is kept, so no
distance matrix is written. Products are in tf32x3, which is nearly as accurate as fp32: in a narrow cone, fp16 could
not distinguish centroids.
"""

import torch
import triton
import triton.language as tl

from colbert_pyserini.gpu.tiles import LAUNCH_OPTIONS, MIN_DOT_SIZE, get_rows_per_program

_CANDIDATES_PER_STEP = 64
_MAX_DIMS_PER_STEP = 32


@triton.jit(do_not_specialize=["point_count", "table_length"])
def nearest_kernel(
    points: tl.tensor,
    order: tl.tensor,
    firsts: tl.tensor,
    ends: tl.tensor,
    table: tl.tensor,
    biases: tl.tensor,
    nearest: tl.tensor,
    point_count: tl.tensor,
    table_length: tl.tensor,
    SUBSPACES: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Search one subspace for `ROWS` points, over the union of their ranges of the table."""
    subspace = tl.program_id(1)
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), point_count - 1)
    if order is not None:
        rows = tl.load(order + rows)
        first, end = tl.load(firsts + rows).to(tl.int32), tl.load(ends + rows).to(tl.int32)
    else:
        first = tl.full((ROWS,), 0, tl.int32)
        end = first + table_length
    last = tl.max(end) - 1
    best_score, best_id = tl.full((ROWS,), float("-inf"), tl.float32), first
    for start in range(tl.min(first), last + 1, STEP):
        ids, scores = start + tl.arange(0, STEP), tl.full((ROWS, STEP), 0, tl.float32)
        entries = (subspace * table_length + tl.minimum(ids, last)).to(tl.int64)
        for offset in range(0, SIZE, DIMS):
            dims = offset + tl.arange(0, DIMS)[None, :]
            left = tl.load(points + (rows[:, None] * SUBSPACES + subspace) * SIZE + dims, dims < SIZE, 0.0)
            right = tl.load(table + entries[:, None] * SIZE + dims, dims < SIZE, 0.0)
            scores = tl.dot(left, tl.trans(right), scores, "tf32x3")
        if biases is not None:
            scores += tl.load(biases + entries)[None, :]
        scores = tl.where((ids[None, :] >= first[:, None]) & (ids[None, :] < end[:, None]), scores, float("-inf"))
        score, index = tl.max(scores, 1, return_indices=True)
        best_id, best_score = tl.where(score > best_score, start + index, best_id), tl.maximum(score, best_score)
    tl.store(nearest + rows * SUBSPACES + subspace, best_id)


def find_nearest_centres(
    points: torch.Tensor, centres: torch.Tensor, firsts: torch.Tensor, ends: torch.Tensor
) -> torch.Tensor:
    """Return, for each point, the index of the most similar of `centres[first:end]`. No range may be empty."""
    # Sorted by range, the points of a tile need only a short run of the centres.
    return _find_nearest(points, firsts.argsort(), firsts, ends, centres[None], None)[:, 0]


def find_nearest_codewords(points: torch.Tensor, codewords: torch.Tensor) -> torch.Tensor:
    """Return, for each point and subspace, the index of the nearest of `codewords[subspace]`."""
    return _find_nearest(points, None, None, None, codewords, codewords.square().sum(2) / -2)


def _find_nearest(
    points: torch.Tensor,
    order: torch.Tensor | None,
    firsts: torch.Tensor | None,
    ends: torch.Tensor | None,
    table: torch.Tensor,
    biases: torch.Tensor | None,
) -> torch.Tensor:
    (subspaces, table_length, size), rows = table.shape, get_rows_per_program(64)
    nearest = points.new_empty(len(points), subspaces, dtype=torch.int64)
    nearest_kernel[(triton.cdiv(len(points), rows), subspaces)](
        points.contiguous(),
        order,
        firsts,
        ends,
        table.contiguous(),
        biases,
        nearest,
        len(points),
        table_length,
        SUBSPACES=subspaces,
        SIZE=size,
        DIMS=min(max(triton.next_power_of_2(size), MIN_DOT_SIZE), _MAX_DIMS_PER_STEP),
        ROWS=rows,
        STEP=_CANDIDATES_PER_STEP,
        num_stages=2,
        **LAUNCH_OPTIONS,
    )
    return nearest
