"""Threads divide a plan by claiming its tasks in order, each as soon as the previous op is finished.

Any number of threads may therefore join at any time, and a single one can finish the plan. No thread waits for one that
has yet to wake up, only for a task that another has started.
"""

import inspect
import os
import platform
from pathlib import Path
from typing import Any

import xxhash
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from colbert_pyserini.encoder.backends.quantized.gemm import bind_emitter, detect_instruction_set, emit_call
from colbert_pyserini.encoder.backends.quantized.ops import KernelBuffers, run_task
from colbert_pyserini.encoder.backends.quantized.vector_math import advance, get_pointer
from colbert_pyserini.utils.jit import kernel
from colbert_pyserini.utils.simd import IntrinsicDefinition, SIMDVector

COUNTERS_SIZE = 32
_CLAIMED, _FINISHED = 0, 16  # In different cache lines.
_MAX_SPINS = 6_000  # A tenth of a millisecond or more. After that, the other thread has probably been preempted.


@register_jitable
def _run_tasks(
    ops: Any, block_spans: Any, counters: Any, weights: Any, constants: Any, arrays: Any, scratch: Any, sizes: Any
) -> None:
    """Return when the plan is finished. `counters` start as zeros. `sizes` are `KernelBuffers`'s, then the threads."""
    ids, residual, attention, inputs, scales, corrections, vectors = arrays
    buffers = KernelBuffers(
        get_pointer(weights),
        get_pointer(constants),
        get_pointer(ids),
        get_pointer(residual),
        get_pointer(attention),
        get_pointer(inputs),
        get_pointer(scales),
        get_pointer(corrections),
        get_pointer(vectors),
        get_pointer(scratch),
        sizes[0],
        sizes[1],
        sizes[2],
        sizes[3],
    )
    claimed, finished = advance(get_pointer(counters), _CLAIMED), advance(get_pointer(counters), _FINISHED)
    start, threads = 0, sizes[4]
    for op in ops:
        stop, done_count = start + op.parts * len(block_spans), 0
        while True:
            task = _load_atomic(claimed)
            if task >= stop:
                break
            # Claim several tasks, so that each prefetches for the next, but ever fewer, so that threads end together.
            end = task + (stop - task + threads) // (threads + 1)
            if _compare_and_swap(claimed, task, end):
                for index in range(task - start, end - start):
                    part, block = divmod(index, len(block_spans))  # Blocks vary fastest, so the weights stay cached.
                    run_task(buffers, op, block_spans[block], block, part)
                done_count += end - task
        if done_count:
            _add_atomic(finished, done_count)
        spins = 0
        while _load_atomic(finished) < stop:
            spins += 1
            if spins < _MAX_SPINS:
                _pause_cpu()
            else:
                _yield_cpu()
        start = stop


@intrinsic
def _load_atomic(_: Any, counter: Any) -> IntrinsicDefinition:
    return bind_emitter(types.int64(counter), lambda builder, address: builder.load_atomic(address, "acquire", 8))


@intrinsic
def _compare_and_swap(_: Any, counter: Any, expected: Any, value: Any) -> IntrinsicDefinition:
    signature = types.boolean(counter, types.int64, types.int64)
    return bind_emitter(signature, lambda builder, *args: builder.extract_value(builder.cmpxchg(*args, "monotonic"), 1))


@intrinsic
def _add_atomic(_: Any, counter: Any, count: Any) -> IntrinsicDefinition:
    signature = types.int64(counter, types.int64)
    return bind_emitter(signature, lambda builder, *args: builder.atomic_rmw("add", *args, "release"))


@intrinsic
def _pause_cpu(_: Any) -> IntrinsicDefinition:
    def emit(builder: Any) -> None:
        if platform.machine().lower() in ("x86_64", "amd64"):
            emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return bind_emitter(types.void(), emit)


@intrinsic
def _yield_cpu(_: Any) -> IntrinsicDefinition:
    """Sleep briefly, so that the OS can move a preempted thread to this core."""
    name, duration = ("Sleep", 0) if os.name == "nt" else ("usleep", 20)
    int32 = ir.IntType(32)
    return bind_emitter(types.int32(), lambda builder: emit_call(builder, name, int32, int32(duration)))


def _create_kernel(source_hash: int) -> Any:
    """Close over `source_hash`, since Numba's cache key covers only a kernel's own file and its closure."""

    def run(*arguments: Any) -> int:
        _run_tasks(*arguments)
        return source_hash

    return kernel(run)


_SOURCES = [
    *sorted(Path(__file__).parent.glob("*.py")),
    *(Path(inspect.getfile(name)) for name in (kernel, SIMDVector)),
]
KERNEL_HASH = xxhash.xxh32_intdigest(
    b"".join([*map(Path.read_bytes, _SOURCES), detect_instruction_set().name.encode()])
)
"""A hash of everything that determines what the kernels compute."""
run_plan = _create_kernel(KERNEL_HASH)
