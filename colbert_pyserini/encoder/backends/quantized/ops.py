"""What each op of a plan computes. A task is one part of one op, for one block of tokens.

Tokens are processed in pairs, so a block with an odd number computes one padding token, which nothing reads.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from colbert_pyserini.encoder.backends.quantized import plan
from colbert_pyserini.encoder.backends.quantized.gemm import PREFETCHES, add_products, store_int8, store_int16
from colbert_pyserini.encoder.backends.quantized.plan import BLOCK, CHUNK, TILE, TOKENS_PER_TASK
from colbert_pyserini.encoder.backends.quantized.vector_math import (
    absolute,
    advance,
    arange_from,
    broadcast,
    exp2,
    gelu,
    hadamard,
    load_floats,
    maximum,
    reduce_max,
    reduce_sum,
    store_floats,
    swap_adjacent,
)

HALF = CHUNK // 2
SCRATCH_SIZE = 3 * TILE
_MASKED_SCORE = np.float32(-1e30)
_ONE = np.float32(1)

jit_helper = register_jitable(_nrt=False, error_model="numpy", fastmath={"contract"})


class KernelBuffers(NamedTuple):
    """Pointers to the weights and to a batch's arrays, and their sizes."""

    weights: Any
    constants: Any
    """The weights file, as floats."""
    ids: Any
    """[block, token]"""
    residual: Any
    """[block, token, width]"""
    attention: Any
    """Queries, keys and values: [block, chunk, 3, token, 64]"""
    inputs: Any
    """[block, chunks, token, 64]. The first chunks contain a norm's or attention's output, the rest GELU's."""
    scales: Any
    """[block, chunks, token]"""
    corrections: Any
    """[block, chunks, token]"""
    vectors: Any
    """[block, token, dim]"""
    scratch: Any
    """Private to this thread."""
    width: int
    chunks: int
    dim: int
    item_size: int
    """The bytes of a weight or an input."""


@jit_helper
def run_task(buffers: KernelBuffers, op: Any, span: Any, block: int, part: int) -> None:
    """Compute one `part` of `op` for the tokens of `block`, which `span` describes."""
    tokens = _round_up_to_even(span.tokens)
    first, end = part * TOKENS_PER_TASK, min((part + 1) * TOKENS_PER_TASK, tokens)
    if op.opcode == plan.EMBED:
        _embed(buffers, op, span, block, first, end)
    elif op.opcode == plan.NORMALIZE:
        _normalize(buffers, op, block, first, end)
    elif op.opcode == plan.QUERY_KEY_VALUE:
        _compute_qkv(buffers, op, span, block, part)
    elif op.opcode == plan.ATTEND:
        _compute_attention(buffers, op, span, block, part)
    elif op.opcode == plan.EXPAND:
        _expand(buffers, op, block, part, tokens)
    elif op.opcode == plan.ADD_RESIDUAL:
        _add_residual(buffers, op, block, part, tokens)
    else:
        _project(buffers, op, block, first, end)


@jit_helper
def _round_up_to_even(count: int) -> int:
    return count + (count & 1)


@jit_helper
def _embed(buffers: KernelBuffers, op: Any, span: Any, block: int, first: int, end: int) -> None:
    for token in range(first, end):
        source_token = min(token, span.tokens - 1)
        word = op.weights + buffers.ids[block * BLOCK + source_token] * buffers.width
        position = op.positions + (span.position + source_token) * buffers.width
        for channel in range(0, buffers.width, HALF):
            values = load_floats(buffers.constants, word + channel)
            if op.positions != plan.ABSENT:
                values = values + load_floats(buffers.constants, position + channel)
            store_floats(buffers.residual, (block * BLOCK + token) * buffers.width + channel, values)


@jit_helper
def _normalize(buffers: KernelBuffers, op: Any, block: int, first: int, end: int) -> None:
    residual, width = advance(buffers.residual, block * BLOCK * buffers.width), buffers.width
    tile, means, factors = buffers.scratch, advance(buffers.scratch, TILE), advance(buffers.scratch, TILE + BLOCK)
    for token in range(first, end):
        sums = squares = broadcast(0)
        for channel in range(0, width, HALF):
            sums = sums + load_floats(residual, token * width + channel)
        means[token] = reduce_sum(sums) / np.float32(width)
        for channel in range(0, width, HALF):
            centered = load_floats(residual, token * width + channel) - means[token]
            squares = squares + centered * centered
        factors[token] = _ONE / np.sqrt(reduce_sum(squares) / np.float32(width) + np.float32(op.epsilon))
    for chunk in range(width // CHUNK):
        for half in range(0, CHUNK, HALF):
            channel = chunk * CHUNK + half
            gains, biases = (
                load_floats(buffers.constants, op.gains + channel),
                load_floats(buffers.constants, op.biases + channel),
            )
            for token in range(first, end):
                values = (load_floats(residual, token * width + channel) - means[token]) * factors[
                    token
                ] * gains + biases
                store_floats(tile, token * CHUNK + half, values)
                if op.replaces_residual:
                    store_floats(residual, token * width + channel, values)
        if op.smoothing_gains != plan.ABSENT:
            _quantize(buffers, op, tile, block, chunk, 0, first, end)


@jit_helper
def _quantize(
    buffers: KernelBuffers, op: Any, tile: Any, block: int, chunk: int, chunk_offset: int, first: int, end: int
) -> None:
    """Smooth, rotate and round a tile, which becomes chunk `chunk_offset + chunk` of the inputs."""
    gains = advance(buffers.constants, op.smoothing_gains + chunk * CHUNK)
    biases = advance(buffers.constants, op.smoothing_biases + chunk * CHUNK)
    row = (block * buffers.chunks + chunk_offset + chunk) * BLOCK
    value_factor = np.float32(1 / plan.INT8_MAX_VALUE if buffers.item_size == 1 else 1 / plan.INT16_MAX_VALUE)
    norm_factor = np.float32(1 / plan.INT8_MAX_NORM if buffers.item_size == 1 else 1 / plan.INT16_MAX_NORM)
    # Three short loops, so that the CPU can overlap one token's work with the next one's.
    for token in range(first, end):
        low = hadamard(load_floats(tile, token * CHUNK) * load_floats(gains, 0) + load_floats(biases, 0))
        high = hadamard(load_floats(tile, token * CHUNK + HALF) * load_floats(gains, HALF) + load_floats(biases, HALF))
        store_floats(tile, token * CHUNK, low + high)
        store_floats(tile, token * CHUNK + HALF, low - high)
    for token in range(first, end):
        low, high = load_floats(tile, token * CHUNK), load_floats(tile, token * CHUNK + HALF)
        norm = np.sqrt(max(reduce_sum(low * low), reduce_sum(high * high), np.float32(1e-30)))
        peak = reduce_max(maximum(absolute(low), absolute(high)))
        buffers.scales[row + token] = max(norm * norm_factor, peak * value_factor)
    for token in range(first, end):
        factor = _ONE / buffers.scales[row + token]
        low, high = load_floats(tile, token * CHUNK) * factor, load_floats(tile, token * CHUNK + HALF) * factor
        inputs = advance(buffers.inputs, (row + token) * CHUNK * buffers.item_size)
        if buffers.item_size == 1:
            buffers.corrections[row + token] = store_int8(inputs, low, high)
        else:
            store_int16(inputs, low, high)


@jit_helper
def _multiply(buffers: KernelBuffers, op: Any, block: int, part: int, tokens: int, tile: Any) -> None:
    """Fill a tile with one chunk of a linear layer's outputs. The weights are read once, in the order of the file."""
    for position in range(0, tokens * CHUNK, HALF):
        store_floats(tile, position, broadcast(0))
    # Together, the calls for one chunk prefetch the next chunk's weights.
    item_size, stride = buffers.item_size, min(CHUNK * CHUNK // (PREFETCHES * ((tokens + 5) // 6)) + 1, 64)
    for chunk in range(op.depth):
        weights = advance(buffers.weights, op.weights + (part * op.depth + chunk) * CHUNK * CHUNK * item_size)
        prefetch, token = advance(weights, CHUNK * CHUNK * item_size), 0
        while token < tokens:
            row = (block * buffers.chunks + op.source + chunk) * BLOCK + token
            inputs, totals = advance(buffers.inputs, row * CHUNK * item_size), advance(tile, token * CHUNK)
            count = 4 if tokens - token == 8 else min(tokens - token, 6)  # 4 + 4 is faster than 6 + 2.
            pointers = (
                weights,
                inputs,
                advance(buffers.corrections, row),
                advance(buffers.scales, row),
                totals,
                prefetch,
            )
            add_products(item_size, count, pointers, stride)
            prefetch, token = advance(prefetch, PREFETCHES * item_size * stride), token + count
    for half in range(0, CHUNK, HALF):
        gains = load_floats(buffers.constants, op.gains + part * CHUNK + half)
        biases = load_floats(buffers.constants, op.biases + part * CHUNK + half)
        for token in range(tokens):
            store_floats(tile, token * CHUNK + half, load_floats(tile, token * CHUNK + half) * gains + biases)


@jit_helper
def _compute_qkv(buffers: KernelBuffers, op: Any, span: Any, block: int, part: int) -> None:
    tile = advance(buffers.attention, (block * op.parts + part) * TILE)
    matrix = part % 3  # 0: queries, 1: keys, 2: values.
    # Nothing attends to a query's expansion, so it needs no keys or values.
    tokens = _round_up_to_even(span.tokens if matrix == 0 else min(span.tokens, span.key_count - span.position))
    if tokens > 0:
        _multiply(buffers, op, block, part, tokens, tile)
    if matrix < 2 and op.positions != plan.ABSENT:
        for token in range(tokens):
            cosines = advance(buffers.constants, op.positions + (span.position + token) * 2 * CHUNK)
            for half in range(0, CHUNK, HALF):
                values = load_floats(tile, token * CHUNK + half)
                rotated = values * load_floats(cosines, half) + swap_adjacent(values) * load_floats(
                    cosines, CHUNK + half
                )
                store_floats(tile, token * CHUNK + half, rotated)


@jit_helper
def _compute_attention(buffers: KernelBuffers, op: Any, span: Any, block: int, part: int) -> None:
    """Attend as FlashAttention does: one block of keys at a time, rescaling the sums when the maximum score rises."""
    tokens, head_size, parts = _round_up_to_even(span.tokens), op.head_size, op.parts
    tile, queries, scores = buffers.scratch, advance(buffers.scratch, TILE), advance(buffers.scratch, 2 * TILE)
    factors = advance(scores, BLOCK * BLOCK)
    # Transposed, so that each lane is a query, and the softmax needs no sums across lanes.
    source = advance(buffers.attention, (block * parts + part) * 3 * TILE)
    for channel in range(CHUNK):
        store_floats(queries, channel * BLOCK, broadcast(0))
    for token in range(tokens):
        for channel in range(CHUNK):
            queries[channel * BLOCK + token] = source[token * CHUNK + channel]
        store_floats(tile, token * CHUNK, broadcast(0))
        store_floats(tile, token * CHUNK + HALF, broadcast(0))
    start = max(span.position - op.radius, 0) // BLOCK * BLOCK
    stop = min(span.position + tokens + op.radius, span.key_count)
    for head in range(0, CHUNK, head_size):
        max_scores, sums = broadcast(_MASKED_SCORE / 2), broadcast(0)
        for position in range(start, stop, BLOCK):
            count, distance = min(stop - position, BLOCK), span.position - position
            keys = advance(buffers.attention, (((block - distance // BLOCK) * parts + part) * 3 + 1) * TILE + head)
            for key in range(0, count, 2):
                pair = _sum_weighted_rows(
                    advance(keys, key * CHUNK), CHUNK, 1, advance(queries, head * BLOCK), BLOCK, head_size
                )
                store_floats(scores, key * BLOCK, pair[0])
                store_floats(scores, (key + 1) * BLOCK, pair[1])
            if abs(distance) + BLOCK > op.radius:
                for key in range(count):
                    excess = maximum(absolute(arange_from(distance - key)) - op.radius, 0)
                    store_floats(scores, key * BLOCK, load_floats(scores, key * BLOCK) + excess * _MASKED_SCORE)
            previous_max = max_scores
            for key in range(count):
                max_scores = maximum(max_scores, load_floats(scores, key * BLOCK))
            rescale = exp2(previous_max - max_scores)
            store_floats(factors, 0, rescale)
            sums = sums * rescale
            for key in range(count):
                weights = exp2(load_floats(scores, key * BLOCK) - max_scores)
                store_floats(scores, key * BLOCK, weights)
                sums = sums + weights
            for half in range(0, head_size, HALF):
                for token in range(0, tokens, 2):
                    pair = _sum_weighted_rows(
                        advance(scores, token), 1, BLOCK, advance(keys, TILE + half), CHUNK, count
                    )
                    offset = token * CHUNK + head + half
                    store_floats(tile, offset, load_floats(tile, offset) * factors[token] + pair[0])
                    store_floats(tile, offset + CHUNK, load_floats(tile, offset + CHUNK) * factors[token + 1] + pair[1])
        store_floats(factors, 0, maximum(sums, 1))  # A query with no key in range yields zeros, as in torch.
        for token in range(tokens):
            for offset in range(token * CHUNK + head, token * CHUNK + head + head_size, HALF):
                store_floats(tile, offset, load_floats(tile, offset) * (_ONE / factors[token]))
    _quantize(buffers, op, tile, block, part, 0, 0, tokens)


@jit_helper
def _sum_weighted_rows(
    factors: Any, second_offset: int, factor_stride: int, rows: Any, row_stride: int, count: int
) -> tuple[Any, Any]:
    """Return two weighted sums of the same `count` rows of 32 floats. The second's factors are at `second_offset`."""
    first = second = broadcast(0)
    for row in range(count):
        values = load_floats(rows, row * row_stride)
        first = first + values * factors[row * factor_stride]
        second = second + values * factors[row * factor_stride + second_offset]
    return first, second


@jit_helper
def _expand(buffers: KernelBuffers, op: Any, block: int, part: int, tokens: int) -> None:
    """Compute the first half of a feed-forward block. A gate's chunks of weights alternate with those that it gates."""
    tile, gates = buffers.scratch, advance(buffers.scratch, TILE)
    for index in range(op.gated + 1):
        _multiply(buffers, op, block, part * (op.gated + 1) + index, tokens, advance(tile, index * TILE))
    for position in range(0, tokens * CHUNK, HALF):
        values = gelu(load_floats(tile, position))
        store_floats(tile, position, values * load_floats(gates, position) if op.gated else values)
    _quantize(buffers, op, tile, block, part, buffers.width // CHUNK, 0, tokens)


@jit_helper
def _add_residual(buffers: KernelBuffers, op: Any, block: int, part: int, tokens: int) -> None:
    _multiply(buffers, op, block, part, tokens, buffers.scratch)
    for token in range(tokens):
        for half in range(0, CHUNK, HALF):
            offset = (block * BLOCK + token) * buffers.width + part * CHUNK + half
            store_floats(
                buffers.residual,
                offset,
                load_floats(buffers.residual, offset) + load_floats(buffers.scratch, token * CHUNK + half),
            )


@jit_helper
def _project(buffers: KernelBuffers, op: Any, block: int, first: int, end: int) -> None:
    """Project to unit vectors, in fp32."""
    width, dim = buffers.width, buffers.dim
    for channel in range(0, dim, HALF):
        weights, biases = (
            advance(buffers.constants, op.weights + channel * width),
            load_floats(buffers.constants, op.biases + channel),
        )
        for row in range(block * BLOCK + first, block * BLOCK + end, 2):
            pair = _sum_weighted_rows(advance(buffers.residual, row * width), width, 1, weights, HALF, width)
            store_floats(buffers.vectors, row * dim + channel, pair[0] + biases)
            store_floats(buffers.vectors, (row + 1) * dim + channel, pair[1] + biases)
    for row in range(block * BLOCK + first, block * BLOCK + end):
        squares = broadcast(0)
        for offset in range(row * dim, (row + 1) * dim, HALF):
            squares = squares + load_floats(buffers.vectors, offset) * load_floats(buffers.vectors, offset)
        factor = _ONE / np.sqrt(reduce_sum(squares) + np.float32(1e-24))
        for offset in range(row * dim, (row + 1) * dim, HALF):
            store_floats(buffers.vectors, offset, load_floats(buffers.vectors, offset) * factor)
