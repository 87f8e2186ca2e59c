"""MaxSim in torch operations, for a GPU without Triton: decode the candidates, multiply, and reduce.

Windows are padded to the longest one, as [window, vector, dim], and processed in steps of bounded memory.
"""

import itertools
from collections.abc import Sequence

import torch

from colbert_pyserini.gpu.segment import PairTensors, PassageTensors, QueryTensors
from colbert_pyserini.store import codec

_MAX_VALUES_PER_STEP = 1 << 25


def score_pairs(
    queries: QueryTensors, pairs: PairTensors, segments: Sequence[PassageTensors], scores: torch.Tensor
) -> None:
    """Write to `scores` the MaxSim of each pair whose row is in one of `segments`."""
    query_spans = list(itertools.pairwise(queries.starts.tolist()))
    for passages in segments:
        rows = pairs.rows - passages.first_row
        is_in_segment = (rows >= 0) & (rows < len(passages))
        for query_index, (first, end) in enumerate(query_spans):
            indexes = torch.nonzero(is_in_segment & (pairs.query_indexes == query_index))[:, 0]
            if len(indexes):
                scores[indexes] = _score_rows(queries.vectors[first:end], rows[indexes], passages)


def _score_rows(query: torch.Tensor, rows: torch.Tensor, passages: PassageTensors) -> torch.Tensor:
    firsts = passages.passage_starts[rows]
    counts = passages.passage_starts[rows + 1] - firsts
    window_rows = torch.repeat_interleave(counts)
    windows = (firsts - counts.cumsum(0) + counts)[window_rows] + torch.arange(len(window_rows), device=rows.device)
    starts, lasts = passages.window_starts[windows, None], passages.window_starts[windows + 1, None] - 1
    offsets = torch.arange(int((lasts - starts).max()) + 1, device=rows.device)
    step = max(1, _MAX_VALUES_PER_STEP // (len(offsets) * max(query.shape)))
    totals = []
    for step_starts, step_lasts in zip(starts.split(step), lasts.split(step), strict=True):
        # Repeating the last vector past the end does not change a maximum.
        vectors = _decode_vectors(passages, torch.minimum(step_starts + offsets, step_lasts))
        totals.append((vectors[..., : query.shape[1]] @ query.T).amax(1).sum(1))
    return query.new_full(rows.shape, -torch.inf).scatter_reduce_(0, window_rows, torch.cat(totals), "amax")


def _decode_vectors(passages: PassageTensors, positions: torch.Tensor) -> torch.Tensor:
    if passages.vectors is not None:
        return passages.vectors[positions].float()
    tables = passages.tables
    assert tables is not None and passages.heads is not None and passages.codes is not None
    heads, codes = passages.heads[positions].long(), passages.codes[positions].long()
    numbers = ((heads >> codec.CENTROID_SHIFT) & (codec.MAX_CENTROIDS - 1)).clamp(max=len(tables.centroids) - 1)
    a = tables.centroid_weights[(heads >> codec.CENTROID_WEIGHT_SHIFT) & codec.CENTROID_WEIGHT_MASK]
    b = tables.direction_weights[heads & codec.DIRECTION_WEIGHT_MASK]
    directions = tables.codewords[torch.arange(len(tables.codewords), device=codes.device), codes]
    vectors = a[..., None, None] * tables.centroids[numbers] + b[..., None, None] * directions
    return vectors[..., : tables.size].flatten(-2)
