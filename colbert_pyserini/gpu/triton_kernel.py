"""MaxSim on a GPU, computed directly from the codes, in Triton.

One warp scores one passage for one query. It decodes 8 vectors at a time from an int8 centroid and one fp16 codeword
per code byte, and multiplies them by 32 query tokens on the tensor cores, with fp32 sums.

The tensor cores expect each vector to be spread over four threads. So each of the four loads whole codewords, for every
fourth subspace, and the dimensions of the query are permuted to match. The decoded values then never leave the
registers. The CPU kernel's tables of similarities would be slower here: they take 256 KB for each query, while the
codewords take 64 KB for all, and so stay in the first-level cache.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from colbert_pyserini.gpu.segment import PairTensors, PassageTensors, QueryTensors, get_slot_size
from colbert_pyserini.gpu.tiles import LAUNCH_OPTIONS, get_rows_per_program, is_interpreted
from colbert_pyserini.store import codec

_CODEWORDS = tl.constexpr(codec.CODEWORDS)
_CENTROID_SHIFT = tl.constexpr(codec.CENTROID_SHIFT)
_CENTROID_MASK = tl.constexpr(codec.MAX_CENTROIDS - 1)
_CENTROID_WEIGHT_SHIFT = tl.constexpr(codec.CENTROID_WEIGHT_SHIFT)
_CENTROID_WEIGHT_MASK = tl.constexpr(codec.CENTROID_WEIGHT_MASK)
_DIRECTION_WEIGHT_MASK = tl.constexpr(codec.DIRECTION_WEIGHT_MASK)
_THREADS_PER_VECTOR = tl.constexpr(4)
# Vectors are decoded at this length, which keeps the low part of a weight out of fp16's subnormal range.
_GAIN = tl.constexpr(128.0)
_FP16_SUBSPACES = 16  # An uncompressed vector is read as if it had this many subspaces.


@triton.jit
def _to_operand_order(values: tl.tensor, ROWS: tl.constexpr, SLOT: tl.constexpr) -> tl.tensor:
    """Interleave four slots in pairs of dimensions, which is the order in which four threads hold an MMA operand."""
    pairs = tl.reshape(values, (ROWS, _THREADS_PER_VECTOR, SLOT // 2, 2))
    return tl.reshape(tl.permute(pairs, (0, 2, 1, 3)), (ROWS, _THREADS_PER_VECTOR * SLOT))


@triton.jit(do_not_specialize=["token_count"])
def convert_queries(
    vectors: tl.tensor,
    operands: tl.tensor,
    scales: tl.tensor,
    token_count: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    SLOT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write `ROWS` query vectors as fp16 in the codec's slot layout, each divided by its scale, and the scales."""
    tokens, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    dims, valid = columns // SLOT * SIZE + columns % SLOT, tokens < token_count
    values = tl.load(vectors + tokens * DIM + dims, valid & (dims < DIM) & (columns % SLOT < SIZE), 0.0)
    largest = tl.max(tl.abs(values), 1)[:, None]
    tl.store(operands + tokens * WIDTH + columns, values * (1 / tl.maximum(largest, 1e-30)), valid)
    tl.store(scales + tokens, largest, valid)


@triton.jit
def _convert_int8_to_fp16(values: tl.tensor) -> tl.tensor:
    """Write the byte into the mantissa of 1152. The GPU's conversion instruction has an eighth of the throughput."""
    return (values.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480).to(tl.float16, bitcast=True) - 1152


@triton.jit(
    do_not_specialize=["first_row", "row_count", "last_centroid"],
    do_not_specialize_on_alignment=["query_starts", "query_indexes", "rows", "scores"],
)
def maxsim(
    queries: tl.tensor,
    query_scales: tl.tensor,
    query_starts: tl.tensor,
    query_indexes: tl.tensor,
    rows: tl.tensor,
    scores: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    passage_starts: tl.tensor,
    window_starts: tl.tensor,
    vectors: tl.tensor,
    heads: tl.tensor,
    codes: tl.tensor,
    centroids: tl.tensor,
    codewords: tl.tensor,
    centroid_weights: tl.tensor,
    direction_weights: tl.tensor,
    last_centroid: tl.tensor,
    COMPRESSED: tl.constexpr,
    DIM: tl.constexpr,
    SUBSPACES: tl.constexpr,
    SLOT: tl.constexpr,
    VECTORS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Score one (query, passage) pair, if its row is in this segment."""
    pair = tl.program_id(0)
    row = tl.load(rows + pair) - first_row
    if (row >= 0) & (row < row_count):
        query_index = tl.load(query_indexes + pair)
        first_token, end_token = tl.load(query_starts + query_index), tl.load(query_starts + query_index + 1)
        indexes, slots = tl.arange(0, VECTORS * _THREADS_PER_VECTOR)[:, None], tl.arange(0, SLOT)[None, :]
        steps, threads = indexes // _THREADS_PER_VECTOR, indexes % _THREADS_PER_VECTOR
        score = tl.full((), float("-inf"), tl.float32)
        for window in range(tl.load(passage_starts + row), tl.load(passage_starts + row + 1)):
            start = tl.load(window_starts + window)  # int64, as is every position derived from it.
            last = (tl.load(window_starts + window + 1) - start).to(tl.int32) - 1
            total = tl.full((), 0, tl.float32)
            for token in range(first_token, end_token, TOKENS):
                # Repeating the last vector past the end does not change a maximum.
                positions = start + tl.minimum(steps, last)
                if COMPRESSED:
                    head = tl.load(heads + positions)
                tokens, query = token + tl.arange(0, TOKENS), ()  # Triton has tuples, but no lists.
                pointers = queries + tl.minimum(tokens, end_token - 1)[:, None] * (SUBSPACES * SLOT)
                for group in tl.static_range(SUBSPACES // _THREADS_PER_VECTOR):
                    columns = group * _THREADS_PER_VECTOR * SLOT + tl.arange(0, _THREADS_PER_VECTOR * SLOT)[None, :]
                    query += (_to_operand_order(tl.load(pointers + columns), TOKENS, SLOT),)  # type: ignore[assignment]
                best = tl.full((TOKENS, VECTORS), float("-inf"), tl.float32)
                for offset in range(VECTORS, last + VECTORS + 1, VECTORS):
                    next_positions = start + tl.minimum(offset + steps, last)
                    if COMPRESSED:
                        number = tl.minimum((head >> _CENTROID_SHIFT) & _CENTROID_MASK, last_centroid).to(tl.int64)
                        a_level = (head >> _CENTROID_WEIGHT_SHIFT) & _CENTROID_WEIGHT_MASK
                        a = tl.load(centroid_weights + a_level) * _GAIN
                        b = (tl.load(direction_weights + (head & _DIRECTION_WEIGHT_MASK)) * _GAIN).to(tl.float16)
                        # In a narrow cone, rounding `a` to fp16 would shift a similarity by more than the codec does.
                        a_high = a.to(tl.float16)
                        a_low = (a - a_high.to(tl.float32)).to(tl.float16)
                        head = tl.load(heads + next_positions)  # Loaded a step ahead, to hide its latency.
                    similarities = tl.full((TOKENS, VECTORS), 0, tl.float32)
                    for group in tl.static_range(SUBSPACES // _THREADS_PER_VECTOR):
                        subspaces = group * _THREADS_PER_VECTOR + threads
                        if COMPRESSED:
                            code = tl.load(codes + positions * SUBSPACES + subspaces).to(tl.int32)
                            centroid = _convert_int8_to_fp16(
                                tl.load(centroids + (number * SUBSPACES + subspaces) * SLOT + slots)
                            )
                            direction = tl.load(codewords + (subspaces * _CODEWORDS + code) * SLOT + slots)
                            # With `+` in place of the join, Triton would move all the inputs through shared memory.
                            tile = tl.sum(tl.join(a_high * centroid, a_low * centroid + b * direction), 2).to(
                                tl.float16
                            )
                        else:
                            dims = subspaces * SLOT + slots
                            tile = tl.load(vectors + positions * DIM + dims, dims < DIM, 0.0)
                        operand = tl.trans(_to_operand_order(tile, VECTORS, SLOT))
                        similarities = tl.dot(query[group], operand, similarities)
                    best, positions = tl.maximum(best, similarities), next_positions
                total += tl.sum(tl.max(best, 1) * tl.load(query_scales + tokens, tokens < end_token, 0.0))
            score = tl.maximum(score, total)
        tl.store(scores + pair, score / _GAIN if COMPRESSED else score)


def score_pairs(
    queries: QueryTensors, pairs: PairTensors, segments: Sequence[PassageTensors], scores: torch.Tensor
) -> None:
    """Write to `scores` the MaxSim of each pair whose row is in one of `segments`, without waiting for the GPU."""
    dim = queries.vectors.shape[1]
    operands_by_layout: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
    for passages in segments:
        tables = passages.tables
        subspaces = len(tables.codewords) if tables else _FP16_SUBSPACES
        size = tables.size if tables else get_slot_size(triton.cdiv(dim, subspaces))
        slot = get_slot_size(size)
        if (subspaces, size) not in operands_by_layout:
            operands_by_layout[subspaces, size] = _prepare_operands(queries.vectors, subspaces, size)
        maxsim[(len(scores),)](
            *operands_by_layout[subspaces, size],
            queries.starts,
            *pairs,
            scores,
            passages.first_row,
            len(passages),
            passages.passage_starts,
            passages.window_starts,
            passages.vectors,
            passages.heads,
            passages.codes,
            *(tables[:4] if tables else [None] * 4),
            len(tables.centroids) - 1 if tables else 0,
            COMPRESSED=tables is not None,
            DIM=dim,
            SUBSPACES=subspaces,
            SLOT=slot,
            VECTORS=64 if is_interpreted() else 8,
            TOKENS=32 if subspaces * slot <= 128 else 16,
            num_warps=1,
            num_stages=1,  # Pipelined loads would bypass the L1 cache, which contains the codewords.
            **LAUNCH_OPTIONS,
        )


def _prepare_operands(vectors: torch.Tensor, subspaces: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the query `vectors` as fp16 operands for `subspaces` of `size` dimensions, and their scales."""
    (token_count, dim), slot, rows = vectors.shape, get_slot_size(size), get_rows_per_program(4)
    operands = vectors.new_empty(token_count, subspaces * slot, dtype=torch.float16)
    scales = vectors.new_empty(token_count)
    convert_queries[(triton.cdiv(token_count, rows),)](
        vectors, operands, scales, token_count, dim, subspaces * slot, size, slot, rows, **LAUNCH_OPTIONS
    )
    return operands, scales
