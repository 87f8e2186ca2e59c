"""The CPU's peak rates of arithmetic and memory reads, and how much of each the encoder needs for a query."""

from functools import partial
from typing import Any

import numba
import numpy as np

from colbert_pyserini import ColBERTEncoder
from colbert_pyserini.encoder.backends.quantized import plan
from colbert_pyserini.encoder.backends.quantized.gemm import add_products
from colbert_pyserini.encoder.backends.quantized.vector_math import advance, get_pointer
from colbert_pyserini.utils.parallel import CORE_COUNT, map_parallel
from scripts.benchmarks.timing import Timing, time_repeats, time_warm_calls

ITERATIONS, TILE_ROWS = 100_000, 6
READ_BYTES = 400_000_000  # Far more than the CPU's caches.


@numba.njit(nogil=True)
def _multiply(weight_bytes: int, buffer: np.ndarray) -> None:
    zeros = get_pointer(buffer)
    pointers = zeros, zeros, zeros, zeros, advance(zeros, 2 * plan.TILE + 256), zeros
    for _ in range(ITERATIONS):
        add_products(weight_bytes, TILE_ROWS, pointers, 0)


def time_against_limits(checkpoint: str, queries: list[str]) -> Timing:
    """Time single queries. The figures are the peak rates, and the median query's linear layers at those rates."""
    encoder = ColBERTEncoder(checkpoint)
    backend: Any = encoder.backend
    ops, weight_bytes = backend.ops, backend.item_size
    weight_counts = ops["parts"] * (1 + ops["gated"]) * ops["depth"] * plan.CHUNK**2
    key_value_weights = weight_counts[ops["opcode"] == plan.QUERY_KEY_VALUE].sum() * 2 / 3
    product_counts = [
        len(query.ids) * (weight_counts.sum() - key_value_weights) + query.key_count * key_value_weights
        for query in encoder.tokenizer.tokenize_queries(queries).windows.to_sequences()
    ]
    buffers = [np.zeros(4 * plan.TILE, np.float32) for _ in range(CORE_COUNT)]
    aligned_buffers = [buffer[-buffer.ctypes.data % 64 // 4 :] for buffer in buffers]
    multiply = partial(map_parallel, partial(_multiply, weight_bytes), aligned_buffers)
    product_rate = CORE_COUNT * ITERATIONS * TILE_ROWS * plan.CHUNK**2 / min(time_repeats(multiply, 7).seconds)
    read = partial(map_parallel, np.max, np.array_split(np.ones(READ_BYTES // 8, np.int64), CORE_COUNT))
    read_rate = READ_BYTES / min(time_repeats(read, 7).seconds)
    timing = time_warm_calls(lambda query: encoder.encode_queries([query]), queries)
    timing.figures = {
        "Billion products/s": product_rate / 1e9,
        "Memory GB/s": read_rate / 1e9,
        "Arithmetic, ms": 1000 * float(np.median(product_counts)) / product_rate,
        "Reading weights, ms": 1000 * int(weight_counts.sum()) * weight_bytes / read_rate,
    }
    return timing
