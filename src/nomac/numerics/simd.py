"""A vector type for Numba kernels whose loops the compiler would not vectorise by itself.

A `Lanes` value holds LANES float32 or uint32 numbers, and takes Python's operators, with scalars too.
LLVM splits it into whatever registers the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray
from torch import Tensor

# Two of the widest registers, so that one's arithmetic hides the other's latency.
LANES = 32

Lanes = Any
Floats = NDArray[np.float32]


class _Vector(types.Type):
    def __init__(self, element: types.Type, lane: ir.Type) -> None:
        super().__init__(f"lanes({element})")
        self.element, self.ir = element, ir.VectorType(lane, LANES)


_floats = _Vector(types.float32, ir.FloatType())
_words = _Vector(types.uint32, ir.IntType(32))
_mask = _Vector(types.boolean, ir.IntType(1))
_INDEX, _HALVES = _words.ir, ir.VectorType(ir.IntType(16), LANES)
_ALIGN = ir.IntType(32)(2)


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, kind.ir)


def _spread(context: Any, builder: Any, value: Any, kind: types.Type, vector: _Vector) -> Any:
    if isinstance(kind, _Vector):
        return value
    lane = context.cast(builder, value, kind, vector.element)
    first = builder.insert_element(vector.ir(None), lane, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INDEX(None))


def _signature(result: _Vector | None, emit: Callable[..., Any], *kinds: types.Type) -> Any:
    """Types an operation whose scalar arguments are spread to its vector's type, or to floats."""
    common = next((kind for kind in kinds if kind in (_floats, _words)), _floats)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(_spread(context, builder, *pair, common) for pair in zip(values, kinds, strict=True)))

    return (result or common)(*kinds), generate


def _unary(emit: Callable[..., Any], result: _Vector | None = None) -> Any:
    return intrinsic(lambda context, a: _signature(result, emit, a))


def _binary(operators: list[Any], emit: Callable[..., Any], result: _Vector | None = None) -> None:
    operation = intrinsic(lambda context, a, b: _signature(result, emit, a, b))
    for function in operators:
        overload(function)(
            lambda a, b: (lambda a, b: operation(a, b)) if isinstance(a, _Vector) or isinstance(b, _Vector) else None
        )


def _arithmetic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        if a.type == _floats.ir:
            return getattr(builder, f"f{name}")(a, b, flags=("contract",))
        return getattr(builder, name)(a, b)

    return emit


def _llvm(name: str) -> Callable[..., Any]:
    kind = ir.FunctionType(_floats.ir, [_floats.ir])
    return lambda b, a: b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}.v{LANES}f32"), [a])


_binary([operator.add, operator.iadd], _arithmetic("add"))
_binary([operator.sub, operator.isub], _arithmetic("sub"))
_binary([operator.mul, operator.imul], _arithmetic("mul"))
_binary([operator.truediv], _arithmetic("div"))
_binary([operator.xor, operator.ixor], lambda b, x, y: b.xor(x, y))
_binary([operator.and_], lambda b, x, y: b.and_(x, y))
_binary([operator.or_], lambda b, x, y: b.or_(x, y))
_binary([operator.rshift], lambda b, x, y: b.lshr(x, y))
_binary([operator.lt], lambda b, x, y: b.fcmp_ordered("<", x, y), _mask)
_binary([operator.gt], lambda b, x, y: b.fcmp_ordered(">", x, y), _mask)

full = _unary(lambda b, a: a)
magnitude, sqrt, rint = (_unary(_llvm(name)) for name in ("fabs", "sqrt", "rint"))
bits_of = _unary(lambda b, a: b.bitcast(a, _words.ir), _words)
from_bits = _unary(lambda b, a: b.bitcast(a, _floats.ir), _floats)
to_float = _unary(lambda b, a: b.sitofp(a, _floats.ir), _floats)  # reads the words as signed


@intrinsic
def where(context: Any, mask: Any, a: Any, b: Any) -> Any:
    return _signature(None, lambda builder, *values: builder.select(*values), mask, a, b)


@intrinsic
def total(context: Any, lanes: Any) -> Any:
    """The sum of the lanes, in any order."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _floats.ir])
        add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{LANES}f32")
        return builder.call(add, [ir.FloatType()(-0.0), values[0]], fastmath=("reassoc",))

    return types.float32(lanes), generate


@intrinsic
def counting(context: Any, start: Any) -> Any:
    """The words start, start + 1, ..."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.add(_spread(context, builder, values[0], start, _words), _INDEX(list(range(LANES))))

    return _words(start), generate


def _access(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any]:
    """The address of array[row, start], and which lanes from there lie before the end of the row."""
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, values[0])
    row, start = (context.cast(builder, values[k], signature.args[k], types.intp) for k in (1, 2))
    address = cgutils.get_item_pointer(context, builder, kind, array, [row, start], wraparound=False)
    left = _spread(context, builder, builder.sub(builder.extract_value(array.shape, 1), start), types.intp, _words)
    return address, builder.icmp_signed("<", _INDEX(list(range(LANES))), left)


def _masked(builder: Any, name: str, result: ir.Type, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.masked.{name}.p0"), args)


@intrinsic
def load(context: Any, array: Any, row: Any, start: Any) -> Any:
    """array[row, start : start + LANES] of a matrix with contiguous rows, with zeros past the row's end.

    The matrix holds float32, or bf16 as int16 (see `as_array`).
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, inside = _access(context, builder, signature, values)
        if array.dtype == types.float32:
            return _masked(builder, f"load.v{LANES}f32", _floats.ir, address, _ALIGN, inside, _floats.ir(None))
        halves = _masked(builder, f"load.v{LANES}i16", _HALVES, address, _ALIGN, inside, _HALVES(None))
        return builder.bitcast(builder.shl(builder.zext(halves, _INDEX), _INDEX([16] * LANES)), _floats.ir)

    return _floats(array, row, start), generate


@intrinsic
def store(context: Any, array: Any, row: Any, start: Any, value: Any) -> Any:
    """The reverse of `load`. Lanes past the row's end are dropped."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, inside = _access(context, builder, signature, values)
        name, lanes = f"store.v{LANES}f32", values[3]
        if array.dtype != types.float32:
            rounded = builder.add(builder.bitcast(lanes, _INDEX), _INDEX([0x8000] * LANES))
            name, lanes = (
                f"store.v{LANES}i16",
                builder.trunc(builder.lshr(rounded, _INDEX([16] * LANES)), _HALVES),
            )
        _masked(builder, name, ir.VoidType(), lanes, address, _ALIGN, inside)

    return types.void(array, row, start, value), generate


@intrinsic
def prefetch(context: Any, array: Any, row: Any, start: Any) -> Any:
    """Ask for what `load` would read, even past the array's end. Processors do not foresee masked loads."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, word = (
            builder.bitcast(_access(context, builder, signature, values)[0], cgutils.voidptr_t),
            ir.IntType(32),
        )
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(0, LANES * array.dtype.bitwidth // 8, 64):
            builder.call(fetch, [builder.gep(address, [word(line)]), word(0), word(2), word(1)])

    return types.void(array, row, start), generate


def as_array(tensor: Tensor) -> NDArray:
    """The same memory, for `load` and `store`. NumPy has no bf16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
