"""The encoder's innermost loop, in LLVM IR: one input chunk of a few tokens times a 64 x 64 tile of weights.

Inputs and weights are stored in groups of 4 bytes: two int16, or two int8 from each half of the chunk. A group of
inputs is broadcast across a register, and multiplied with that group of the weights of 4, 8 or 16 outputs. Every
instruction set computes the same integers.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from colbert_pyserini.encoder.backends.quantized.plan import CHUNK, INT8_MAX_VALUE
from colbert_pyserini.utils.cpu import get_cpu_features
from colbert_pyserini.utils.simd import LANES, IntrinsicDefinition

_I8, _I16, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_GROUPS_PER_ITERATION = 2
PREFETCHES = 32
"""The number of prefetches in one call of `add_products` in int8. In int16 there are twice as many."""


@dataclass(frozen=True)
class InstructionSet:
    """How the matrix product is emitted for one family of CPUs."""

    name: str
    outputs: int
    """The number of outputs in a register."""
    registers: int
    """The number of registers of weights that are live at a time."""
    dot_product: str | None = None
    """The LLVM intrinsic that adds four int8 products, if there is one."""


AVX2 = InstructionSet("AVX2", 8, 2)
GENERIC = InstructionSet("generic arithmetic", 4, 2)
ARM = InstructionSet("Arm's dot product", 4, 4, "llvm.aarch64.neon.sdot.v4i32.v16i8")
X86 = {
    "avx512vnni": InstructionSet("AVX-512 VNNI", 16, 4, "llvm.x86.avx512.vpdpbusd.512"),
    "avxvnni": InstructionSet("AVX-VNNI", 8, 2, "llvm.x86.avx512.vpdpbusd.256"),
    "avx2": AVX2,
}


def detect_instruction_set() -> InstructionSet:
    """Return the best instruction set that Numba compiles for, which its settings can restrict."""
    if "dotprod" in get_cpu_features():
        return ARM
    features = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
    return next((isa for feature, isa in X86.items() if f"+{feature}" in features), GENERIC)


def bind_emitter(signature: Any, emit: Callable[..., Any]) -> IntrinsicDefinition:
    """Return an intrinsic's `signature` with a code generator that calls `emit(builder, *arguments)`."""
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to the function or intrinsic `name`, whose return type is `result`."""
    llvm_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, llvm_type, name), arguments)


def emit_shuffle(builder: Any, left: Any, right: Any, positions: list[int]) -> Any:
    """Emit a vector of the lanes at `positions` in the concatenation of `left` and `right`."""
    return builder.shuffle_vector(left, right, ir.VectorType(_I32, len(positions))(positions))


def emit_broadcast(builder: Any, value: Any, count: int) -> Any:
    """Emit a vector of `count` copies of `value`."""
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _I32(0))
    return emit_shuffle(builder, single, single, [0] * count)


def _add_group(builder: Any, isa: InstructionSet, sums: Any, weights: Any, inputs: Any) -> Any:
    """Add four products to each of the sums. All three are vectors of int32; with AVX2 a sum is two of int16."""
    count = isa.outputs
    if isa.dot_product and isa != ARM:
        return emit_call(builder, isa.dot_product, sums.type, sums, weights, inputs)
    weights, inputs = (builder.bitcast(operand, ir.VectorType(_I8, 4 * count)) for operand in (weights, inputs))
    if isa.dot_product:  # Arm's takes signed bytes, so 128 is subtracted from each weight. The correction undoes it.
        return emit_call(builder, isa.dot_product, sums.type, sums, builder.xor(weights, weights.type(-128)), inputs)
    if isa == AVX2:
        pairs = emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(_I16, 2 * count), weights, inputs)
        return builder.bitcast(builder.add(builder.bitcast(sums, pairs.type), pairs), sums.type)
    wide = ir.VectorType(_I32, 4 * count)
    products = builder.mul(builder.zext(weights, wide), builder.sext(inputs, wide))
    for first in range(4):
        sums = builder.add(sums, emit_shuffle(builder, products, products, list(range(first, 4 * count, 4))))
    return sums


def _add_pair(builder: Any, isa: InstructionSet, sums: Any, weights: Any, inputs: Any) -> Any:
    """Add two products of int16 to each of the sums. LLVM knows the instructions for this pattern."""
    count = 2 * isa.outputs
    narrow, wide = ir.VectorType(_I16, count), ir.VectorType(_I32, count)
    products = builder.mul(*(builder.sext(builder.bitcast(operand, narrow), wide) for operand in (weights, inputs)))
    even, odd = (emit_shuffle(builder, products, products, [*range(first, count, 2)]) for first in (0, 1))
    return builder.add(sums, builder.add(even, odd))


def _convert_to_floats(builder: Any, isa: InstructionSet, item_size: int, sums: Any) -> Any:
    if isa == AVX2 and item_size == 1:
        pairs = builder.bitcast(sums, ir.VectorType(_I16, 16))
        sums = emit_call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, pairs.type([1] * 16))
    return builder.sitofp(sums, ir.VectorType(_F32, isa.outputs))


def emit_product(
    builder: Any, isa: InstructionSet, item_size: int, tokens: int, pointers: list[Any], stride: Any
) -> None:
    """Emit the body of `add_products` for one `item_size` (the bytes of a weight) and number of `tokens`."""
    weights, inputs, corrections, scales, totals, prefetch_start = pointers
    if isa == ARM:  # LLVM does not always know that the CPU has it. llvmlite's `add` rejects such attributes.
        set.add(builder.function.attributes, '"target-features"="+neon,+dotprod"')
    integers, floats = ir.VectorType(_I32, isa.outputs), ir.VectorType(_F32, isa.outputs)
    width = isa.outputs * isa.registers
    groups, add_group = item_size * CHUNK // 4, _add_group if item_size == 1 else _add_pair
    prefetches = max(item_size * PREFETCHES * width * _GROUPS_PER_ITERATION // (groups * CHUNK), 1)
    cells = [(token, register) for token in range(tokens) for register in range(isa.registers)]

    def get_address(pointer: Any, llvm_type: Any, *words: Any) -> Any:
        """Return `pointer` plus the sum of `words`, in units of 4 bytes."""
        for count in words:
            pointer = builder.gep(builder.bitcast(pointer, _I32.as_pointer()), [count], inbounds=True)
        return builder.bitcast(pointer, llvm_type.as_pointer())

    def load_broadcast(pointer: Any, llvm_type: Any, *words: Any) -> Any:
        return emit_broadcast(builder, builder.load(get_address(pointer, llvm_type, *words), align=4), isa.outputs)

    sums = {cell: cgutils.alloca_once(builder, integers) for cell in cells}
    next_line = cgutils.alloca_once_value(builder, builder.bitcast(prefetch_start, _I8.as_pointer()))
    with cgutils.for_range_slice(builder, _I64(0), _I64(CHUNK), _I64(width)) as (output, _):
        for token, register in cells:
            initial = load_broadcast(corrections, _I32, _I64(token)) if item_size == 1 else integers(0)
            builder.store(initial, sums[token, register])
        with cgutils.for_range_slice(builder, _I64(0), _I64(groups), _I64(_GROUPS_PER_ITERATION)) as (first, _):
            for _ in range(prefetches):
                line = builder.load(next_line)
                emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))
                builder.store(builder.gep(line, [stride]), next_line)
            for group in range(_GROUPS_PER_ITERATION):
                row = get_address(weights, _I32, output, builder.mul(first, _I64(CHUNK)), _I64(group * CHUNK))
                weight_vectors = [
                    builder.load(get_address(row, integers, _I64(n)), align=4) for n in range(0, width, isa.outputs)
                ]
                for token in range(tokens):
                    input_group = load_broadcast(inputs, _I32, first, _I64(token * groups + group))
                    for register, weight_vector in enumerate(weight_vectors):
                        cell = sums[token, register]
                        builder.store(add_group(builder, isa, builder.load(cell), weight_vector, input_group), cell)
        for token, register in cells:
            total = get_address(totals, floats, output, _I64(token * CHUNK + register * isa.outputs))
            values = _convert_to_floats(builder, isa, item_size, builder.load(sums[token, register]))
            scaled = builder.fmul(values, load_broadcast(scales, _F32, _I64(token)), flags=["contract"])
            builder.store(builder.fadd(builder.load(total, align=4), scaled, flags=["contract"]), total, align=4)


@intrinsic
def add_products(_: Any, item_size: Any, tokens: Any, pointers: Any, stride: Any) -> IntrinsicDefinition:
    """Compute `totals[t] += scales[t] * (corrections[t] + inputs[t] @ weights)` for each of 2, 4 or 6 tokens t.

    `pointers` are to the weights, inputs, corrections, scales, totals, and the data to prefetch at `stride` bytes.
    """

    def emit(builder: Any, size_value: Any, tokens_value: Any, pointers_value: Any, stride_value: Any) -> None:
        for item_size, token_count in itertools.product((1, 2), (2, 4, 6)):
            size_matches = builder.icmp_signed("==", size_value, _I64(item_size))
            tokens_match = builder.icmp_signed("==", tokens_value, _I64(token_count))
            with builder.if_then(builder.and_(size_matches, tokens_match)):
                addresses = cgutils.unpack_tuple(builder, pointers_value)
                emit_product(builder, detect_instruction_set(), item_size, token_count, addresses, stride_value)

    return bind_emitter(types.void(types.int64, types.int64, pointers, types.int64), emit)


def _round_to_integers(builder: Any, lanes: Any) -> Any:
    return builder.fptosi(emit_call(builder, f"llvm.rint.v{LANES}f32", lanes.type, lanes), ir.VectorType(_I32, LANES))


@intrinsic
def store_int16(_: Any, inputs: Any, first: Any, second: Any) -> IntrinsicDefinition:
    """Round and store the two halves of a token's chunk."""

    def emit(builder: Any, address: Any, *half_chunks: Any) -> None:
        low, high = (_round_to_integers(builder, half) for half in half_chunks)
        integers = emit_shuffle(builder, low, high, [*range(CHUNK)])
        narrow = builder.trunc(integers, ir.VectorType(_I16, CHUNK))
        builder.store(narrow, builder.bitcast(address, narrow.type.as_pointer()), align=1)

    return bind_emitter(types.void(inputs, first, second), emit)


@intrinsic
def store_int8(_: Any, inputs: Any, first: Any, second: Any) -> IntrinsicDefinition:
    """Round and store the two halves of a token's chunk. Return the correction that undoes the weights' offset."""

    def emit(builder: Any, address: Any, *half_chunks: Any) -> Any:
        integers = [_round_to_integers(builder, half) for half in half_chunks]
        order = [half + pair + item for pair in range(0, LANES, 2) for half in (0, LANES) for item in (0, 1)]
        first_bytes, second_bytes = (builder.trunc(half, ir.VectorType(_I8, LANES)) for half in integers)
        groups = emit_shuffle(builder, first_bytes, second_bytes, order)
        builder.store(groups, builder.bitcast(address, groups.type.as_pointer()), align=1)
        sums = (emit_call(builder, f"llvm.vector.reduce.add.v{LANES}i32", _I32, half) for half in integers)
        isa = detect_instruction_set()
        factor = _I32(128 - INT8_MAX_VALUE if isa == ARM else -INT8_MAX_VALUE)
        low, high = (builder.mul(total, factor) for total in sums)
        if isa == AVX2:  # Two int16 accumulators, which may wrap around and still end at the exact sum.
            return builder.or_(builder.and_(low, _I32(0xFFFF)), builder.shl(high, _I32(16)))
        return builder.add(low, high)

    return bind_emitter(types.int32(inputs, first, second), emit)
