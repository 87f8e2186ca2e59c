"""SIMD arithmetic on vectors of 32 floats, and the pointers through which they are loaded and stored.

Kernels take pointers, because Numba counts references to an array at every call. Nothing is bounds-checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from colbert_pyserini.encoder.backends.quantized.gemm import bind_emitter, emit_broadcast, emit_call, emit_shuffle
from colbert_pyserini.utils.simd import LANES, IntrinsicDefinition, SIMDVector

_LANES = SIMDVector(types.float32)
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)

# Chebyshev interpolants, highest power first: 2^x for |x| < 1/2, to 4e-6, and (Φ(x) - 1/2) / x as a function of x²
# for |x| < 4, which approximates GELU to 3e-5 there.
_EXP2 = (0.00966637, 0.05592198, 0.24022349, 0.69312105, 1.0)
_GAUSS: tuple[float, ...] = (9.26824375e-11, -7.83297548e-9, 2.95175639e-7, -6.65088957e-6, 1.01978877e-4)
_GAUSS += (-1.14901053e-3, 9.91699387e-3, -6.64573931e-2, 0.398939041)


@intrinsic
def get_pointer(_: Any, array: Any) -> IntrinsicDefinition:
    """Return a pointer to the data of `array`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def advance(_: Any, pointer: Any, position: Any) -> IntrinsicDefinition:
    """Return `pointer` plus `position` items."""
    return bind_emitter(pointer(pointer, types.intp), lambda builder, base, offset: builder.gep(base, [offset]))


def _emit_address(builder: Any, pointer: Any, position: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [position]), _FLOATS.as_pointer())


@intrinsic
def load_floats(_: Any, pointer: Any, position: Any) -> IntrinsicDefinition:
    """Load the 32 floats at `position`."""

    def emit(builder: Any, base: Any, offset: Any) -> Any:
        return builder.load(_emit_address(builder, base, offset), align=4)

    return bind_emitter(_LANES(pointer, types.intp), emit)


@intrinsic
def store_floats(_: Any, pointer: Any, position: Any, lanes: Any) -> IntrinsicDefinition:
    """Store `lanes` at `position`."""

    def emit(builder: Any, base: Any, offset: Any, value: Any) -> None:
        builder.store(value, _emit_address(builder, base, offset), align=4)

    return bind_emitter(types.void(pointer, types.intp, _LANES), emit)


def _define_unary(emit: Callable[..., Any], result: Any = _LANES) -> Any:
    @intrinsic
    def apply(_: Any, value: Any) -> IntrinsicDefinition:
        return _bind_vector_emitter(emit, result, value)

    return apply


def _define_binary(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> IntrinsicDefinition:
        return _bind_vector_emitter(emit, _LANES, left, right)

    return apply


def _bind_vector_emitter(emit: Callable[..., Any], result: Any, *operand_types: Any) -> IntrinsicDefinition:
    """Bind `emit`, whose operands are vectors. A scalar operand is cast to float32 and broadcast."""

    def broadcast_and_emit(builder: Any, *operands: Any) -> Any:
        return emit(builder, *(x if x.type == _FLOATS else emit_broadcast(builder, x, LANES) for x in operands))

    signature = result(*(_LANES if numba_type == _LANES else types.float32 for numba_type in operand_types))
    return bind_emitter(signature, broadcast_and_emit)


def _define_operator(python_operator: Any, instruction: str) -> None:
    apply = _define_binary(lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"]))

    def select_implementation(left, right):  # type: ignore[no-untyped-def]  # It must match the lambda.
        return (lambda left, right: apply(left, right)) if _LANES in (left, right) else None

    overload(python_operator)(select_implementation)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _emit_minimum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _emit_swap(builder: Any, lanes: Any, distance: int) -> Any:
    return emit_shuffle(builder, lanes, lanes, [lane ^ distance for lane in range(LANES)])


def _emit_reduction(builder: Any, lanes: Any, combine: Callable[..., Any]) -> Any:
    while half := lanes.type.count // 2:
        lanes = combine(builder, *(emit_shuffle(builder, lanes, lanes, [*range(n, n + half)]) for n in (0, half)))
    return builder.extract_element(lanes, ir.IntType(32)(0))


def _emit_multiply_add(builder: Any, total: Any, left: Any, right: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, left, right, total)


def _emit_polynomial(builder: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    total = _FLOATS(coefficients[0])
    for coefficient in coefficients[1:]:
        total = _emit_multiply_add(builder, _FLOATS(coefficient), total, x)
    return total


def _emit_exp2(builder: Any, x: Any) -> Any:
    x = _emit_maximum(builder, _FLOATS(-60.0), x)  # Smaller results would lead to subnormal numbers, which are slow.
    exponent = emit_call(builder, f"llvm.rint.v{LANES}f32", _FLOATS, x)
    bits = builder.bitcast(_emit_polynomial(builder, builder.fsub(x, exponent), _EXP2), _INTEGERS)
    return builder.bitcast(builder.add(bits, builder.shl(builder.fptosi(exponent, _INTEGERS), _INTEGERS(23))), _FLOATS)


def _emit_gelu(builder: Any, x: Any) -> Any:
    x = _emit_maximum(builder, _FLOATS(-4.0), x)
    clamped = _emit_minimum(builder, _FLOATS(4.0), x)
    ratio = _emit_polynomial(builder, builder.fmul(clamped, clamped), _GAUSS)
    return builder.fmul(x, _emit_multiply_add(builder, _FLOATS(0.5), clamped, ratio))


def _emit_hadamard(builder: Any, lanes: Any) -> Any:
    for distance in (1, 2, 4, 8, 16):
        signs = _FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        lanes = _emit_multiply_add(builder, _emit_swap(builder, lanes, distance), lanes, signs)
    return lanes


broadcast = _define_unary(lambda builder, lanes: lanes)
arange_from = _define_unary(lambda builder, lanes: builder.fadd(lanes, _FLOATS([*map(float, range(LANES))])))
absolute = _define_unary(lambda builder, lanes: emit_call(builder, f"llvm.fabs.v{LANES}f32", _FLOATS, lanes))
swap_adjacent = _define_unary(lambda builder, lanes: _emit_swap(builder, lanes, 1))
hadamard = _define_unary(_emit_hadamard)
exp2 = _define_unary(_emit_exp2)
gelu = _define_unary(_emit_gelu)
reduce_sum = _define_unary(lambda builder, lanes: _emit_reduction(builder, lanes, ir.IRBuilder.fadd), types.float32)
reduce_max = _define_unary(lambda builder, lanes: _emit_reduction(builder, lanes, _emit_maximum), types.float32)
maximum = _define_binary(_emit_maximum)
