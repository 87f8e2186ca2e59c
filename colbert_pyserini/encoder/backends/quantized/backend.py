"""Allocate the buffers for a batch, and run a plan on them."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from colbert_pyserini.encoder.backends.cpu import ThreadedBackend
from colbert_pyserini.encoder.backends.quantized.gemm import detect_instruction_set
from colbert_pyserini.encoder.backends.quantized.ops import HALF, SCRATCH_SIZE
from colbert_pyserini.encoder.backends.quantized.plan import BLOCK, CHUNK, SPAN
from colbert_pyserini.encoder.backends.quantized.scheduler import COUNTERS_SIZE, run_plan
from colbert_pyserini.encoder.sequences import TokenSequence, Vectors

_CACHE_LINE_BYTES = 64


class QuantizedBackend(ThreadedBackend):
    """Runs the plan at `path`, with its weights file mapped into memory."""

    def __init__(self, path: Path, threads: int) -> None:
        super().__init__(threads)
        with np.load(path) as plan:
            self.ops = plan["ops"]
            self._width, self._chunks, self._dim, self.item_size = plan["sizes"].tolist()
        self.precision = f"int{8 * self.item_size}"
        self.description = f"{self.precision} kernels with {detect_instruction_set().name}"
        self._weights = np.asarray(np.memmap(path.with_suffix(".weights"), np.uint8, "r"))
        self._pools: dict[int, ThreadPoolExecutor] = {}

    @override
    def get_batch_key(self, sequence: TokenSequence) -> None:
        """Return the same key for all sequences, since each starts in a new block."""

    @override
    def run_batch(self, batch: Sequence[TokenSequence], threads: int) -> list[Vectors]:
        block_spans = np.array(
            [
                (min(len(sequence.ids) - position, BLOCK), position, sequence.key_count)
                for sequence in batch
                for position in range(0, len(sequence.ids), BLOCK)
            ],
            SPAN,
        )
        row_count, padded_dim = len(block_spans) * BLOCK, self._dim + -self._dim % HALF
        ids, row_slices, start = np.empty(row_count, np.int32), [], 0
        for sequence in batch:
            row_slices.append(slice(start, start + len(sequence.ids)))
            ids[row_slices[-1]] = sequence.ids
            start += math.ceil(len(sequence.ids) / BLOCK) * BLOCK
        residual, attention, inputs, scales, corrections, scratch = _allocate_aligned(
            row_count * self._width,
            row_count * self._width * 3,
            row_count * self._chunks * CHUNK * self.item_size // 4,
            row_count * self._chunks,
            row_count * self._chunks,
            threads * SCRATCH_SIZE,
        )
        vectors = np.empty((row_count, padded_dim), np.float32)
        arrays = ids, residual, attention, inputs.view(np.int8), scales, corrections.view(np.int32), vectors
        counters = np.zeros(COUNTERS_SIZE, np.int64)
        shared = self.ops, block_spans, counters, self._weights, self._weights.view(np.float32), arrays
        sizes = self._width, self._chunks, padded_dim, self.item_size, threads
        caller_scratch, *worker_scratches = scratch.reshape(threads, SCRATCH_SIZE)
        for worker_scratch in worker_scratches:
            self._submit_worker(*shared, worker_scratch, sizes)
        run_plan(*shared, caller_scratch, sizes)
        return [vectors[rows, : self._dim] for rows in row_slices]

    def _submit_worker(self, *arguments: Any) -> None:
        if (pid := os.getpid()) not in self._pools:  # A forked process has none of its parent's threads.
            self._pools[pid] = ThreadPoolExecutor(self.threads - 1, "colbert-encoder")
        with suppress(RuntimeError):  # Python closes pools when the main thread ends.
            self._pools[pid].submit(run_plan, *arguments)


def _allocate_aligned(*lengths: int) -> list[NDArray[np.float32]]:
    """Return arrays that start on cache lines. Each of `lengths` must be a multiple of a cache line."""
    memory = np.empty(sum(lengths) + _CACHE_LINE_BYTES, np.float32)
    start = -memory.__array_interface__["data"][0] % _CACHE_LINE_BYTES // memory.itemsize
    return [memory[start : (start := start + length)] for length in lengths]
