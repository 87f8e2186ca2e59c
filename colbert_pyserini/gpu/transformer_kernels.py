"""The Triton kernels of a transformer over packed sequences: everything except the matrix products.

A packed batch has no padding. Sequence i has the tokens from `starts[i]` to `starts[i + 1]`, and only its first
`key_counts[i]` tokens are attention keys, which hides a query's `[MASK]` expansion. No launcher waits for the GPU, so
a CUDA graph can capture them all. Reductions are in fp32 whatever the type of the tensors.
"""

import math

import torch
import triton
import triton.language as tl

from colbert_pyserini.gpu.tiles import LAUNCH_OPTIONS, MIN_DOT_SIZE, get_rows_per_program

_MASKED_LOGIT = tl.constexpr(-1e30)  # Finite, so that a row with no visible key yields no NaN.
_ATTENTION_KEYS = 32


@triton.jit(do_not_specialize=["row_count"])
def add_layer_norm_kernel(
    update: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    normalized: tl.tensor,
    total: tl.tensor,
    epsilon: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Add and normalise `ROWS` rows. `residual` and `total`, the output for the sum, may be None."""
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    offsets, mask = rows * WIDTH + columns, (rows < row_count) & (columns < WIDTH)
    values = tl.load(update + offsets, mask, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + offsets, mask, 0.0).to(tl.float32)
    if total is not None:
        tl.store(total + offsets, values, mask)
    centered = tl.where(mask, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    scaled = centered * tl.rsqrt(tl.sum(centered * centered, 1)[:, None] / WIDTH + epsilon)
    affine = scaled * tl.load(gain + columns, columns < WIDTH) + tl.load(shift + columns, columns < WIDTH)
    tl.store(normalized + offsets, affine, mask)


def add_layer_norm(
    update: torch.Tensor,
    residual: torch.Tensor | None,
    gain: torch.Tensor,
    shift: torch.Tensor,
    epsilon: float,
    replaces_stream: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `layer_norm(update + residual)` and the new residual stream.

    With `replaces_stream` the stream is the normalised tensor. Otherwise it is the sum, in fp32, because a stream that
    is never normalised grows too large for fp16's precision.
    """
    (row_count, width), normalized = update.shape, torch.empty_like(update)
    total = None if replaces_stream else torch.empty_like(update, dtype=torch.float32)
    columns = triton.next_power_of_2(width)
    rows = get_rows_per_program(1)
    add_layer_norm_kernel[(triton.cdiv(row_count, rows),)](
        update,
        residual,
        gain,
        shift,
        normalized,
        total,
        epsilon,
        row_count,
        width,
        columns,
        rows,
        num_warps=2,
        **LAUNCH_OPTIONS,
    )
    return normalized, normalized if total is None else total


@triton.jit
def _load_head(
    pointers: tl.tensor,
    positions: tl.tensor,
    valid: tl.tensor,
    rotary: tl.tensor,
    HEAD: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """Load one head of each position. `rotary` is [position, (cosines, signed sines), HEAD], or None."""
    dims = tl.arange(0, DIMS)[None, :]
    mask = valid[:, None] & (dims < HEAD)
    values = tl.load(pointers[:, None] + dims, mask, 0.0)
    if rotary is not None:
        partners = tl.load(pointers[:, None] + (dims + HEAD // 2) % HEAD, mask, 0.0)
        angles = rotary + positions[:, None] * (2 * HEAD) + dims
        values = (values * tl.load(angles, mask, 0.0) + partners * tl.load(angles + HEAD, mask, 0.0)).to(values.dtype)
    return values


@triton.jit(do_not_specialize_on_alignment=["starts", "key_counts"])
def attention_kernel(
    qkv: tl.tensor,
    starts: tl.tensor,
    key_counts: tl.tensor,
    rotary: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    REACH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Compute `ROWS` tokens of one head of one sequence, with an online softmax."""
    sequence, head, first_row = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.program_id(1) * ROWS
    start = tl.load(starts + sequence)
    length = tl.load(starts + sequence + 1) - start
    if first_row < length:
        width, rows = HEADS * HEAD, first_row + tl.arange(0, ROWS)
        base = qkv + start.to(tl.int64) * (3 * width) + head * HEAD
        queries = _load_head(base + rows * (3 * width), rows, rows < length, rotary, HEAD, DIMS)
        first_key, end_key = 0, tl.load(key_counts + sequence)
        if REACH is not None:
            first_key, end_key = tl.maximum(first_row - REACH, 0), tl.minimum(end_key, first_row + ROWS + REACH)
        maximum, total = tl.full((ROWS,), _MASKED_LOGIT, tl.float32), tl.full((ROWS,), 0, tl.float32)
        accumulator = tl.full((ROWS, DIMS), 0, tl.float32)
        for offset in range(first_key, end_key, KEYS):
            positions = offset + tl.arange(0, KEYS)
            pointers, valid = base + positions * (3 * width), positions < end_key
            keys = _load_head(pointers + width, positions, valid, rotary, HEAD, DIMS)
            visible = valid[None, :]
            if REACH is not None:
                visible = visible & (tl.abs(rows[:, None] - positions[None, :]) <= REACH)
            logits = tl.where(
                visible, tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * scale, float("-inf")
            )
            new_maximum = tl.maximum(maximum, tl.max(logits, 1))
            weights, decay = tl.exp2(logits - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
            values = _load_head(pointers + 2 * width, positions, valid, None, HEAD, DIMS)
            accumulator = tl.dot(weights.to(values.dtype), values, accumulator * decay[:, None], PRECISION)
            total, maximum = total * decay + tl.sum(weights, 1), new_maximum
        dims = tl.arange(0, DIMS)[None, :]
        pointers = output + (start.to(tl.int64) + rows)[:, None] * width + head * HEAD + dims
        tl.store(pointers, accumulator / tl.maximum(total, 1e-30)[:, None], (rows < length)[:, None] & (dims < HEAD))


def compute_attention(
    qkv: torch.Tensor,
    starts: torch.Tensor,
    key_counts: torch.Tensor,
    max_length: int,
    heads: int,
    rotary: torch.Tensor | None,
    reach: int | None,
) -> torch.Tensor:
    """Return self-attention [token, width] for `qkv` [token, 3 * width].

    `reach` limits a token to the keys within that distance. A token with no visible key gets zeros, and the output of
    a token that belongs to no sequence is undefined.
    """
    output = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
    head = output.shape[1] // heads
    rows, warps = (32, 2) if max_length <= 32 else (64, 4)
    attention_kernel[(len(key_counts) * heads, triton.cdiv(max_length, rows))](
        qkv,
        starts,
        key_counts,
        rotary,
        output,
        math.log2(math.e) / math.sqrt(head),
        REACH=reach,
        HEADS=heads,
        HEAD=head,
        DIMS=max(triton.next_power_of_2(head), MIN_DOT_SIZE),
        ROWS=rows,
        KEYS=_ATTENTION_KEYS,
        PRECISION="ieee" if qkv.dtype == torch.float32 else None,
        num_warps=warps,
        num_stages=2,
        **LAUNCH_OPTIONS,
    )
    return output


@triton.jit(do_not_specialize=["row_count"])
def gelu_kernel(
    inputs: tl.tensor,
    output: tl.tensor,
    row_count: tl.tensor,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Compute the GELU or GeGLU of one tile of `ROWS` by `COLUMNS`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pointers, mask = inputs + rows * (WIDTH * (1 + GATED)) + columns, (rows < row_count) & (columns < WIDTH)
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    values = 0.5 * values * (1 + tl.erf(values * 0.7071067811865476))
    if GATED:
        values *= tl.load(pointers + WIDTH, mask, 0.0).to(tl.float32)
    tl.store(output + rows * WIDTH + columns, values, mask)


def apply_gelu(inputs: torch.Tensor, gated: bool) -> torch.Tensor:
    """Return the exact GELU of `inputs`, or if `gated` (GeGLU), that of its left half times its right half."""
    output = inputs.new_empty(len(inputs), inputs.shape[1] // (1 + gated))
    (row_count, width), rows, columns = output.shape, get_rows_per_program(8), 128
    grid = triton.cdiv(row_count, rows), triton.cdiv(width, columns)
    gelu_kernel[grid](inputs, output, row_count, gated, width, columns, rows, num_warps=4, **LAUNCH_OPTIONS)
    return output


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["indexes"])
def normalize_kernel(
    inputs: tl.tensor,
    indexes: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Gather `ROWS` rows, add `bias`, and scale them to unit length."""
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    mask = (rows < row_count) & (columns < WIDTH)
    sources = tl.load(indexes + rows, rows < row_count, 0).to(tl.int64)
    values = tl.load(inputs + sources * WIDTH + columns, mask, 0.0) + tl.load(bias + columns, columns < WIDTH, 0.0)
    squares = tl.sum(values * values, 1)[:, None]
    # An overflow makes the whole vector NaN, so that no later stage can mistake it for a valid one.
    scales = tl.where(squares < float("inf"), tl.rsqrt(tl.maximum(squares, 1e-24)), float("nan"))
    tl.store(output + rows * WIDTH + columns, values * scales, mask)


def normalize_rows(inputs: torch.Tensor, indexes: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Return `inputs[indexes] + bias` scaled to unit length, in fp32."""
    output = inputs.new_empty(len(indexes), inputs.shape[1], dtype=torch.float32)
    (row_count, width), rows = output.shape, get_rows_per_program(4)
    columns = triton.next_power_of_2(width)
    normalize_kernel[(triton.cdiv(row_count, rows),)](
        inputs, indexes, bias, output, row_count, width, columns, rows, **LAUNCH_OPTIONS
    )
    return output
