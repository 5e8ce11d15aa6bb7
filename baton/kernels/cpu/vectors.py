"""Two Numba types that the kernels are written in: a 16-lane fp32 vector, and a pointer that converts to and from it.

A vector has 16 lanes on every CPU. LLVM maps it to one AVX-512 register, two of AVX2 or four of NEON, so the
register width cannot reach the order of any sum.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from baton.kernels.cpu.jit import inline_kernel

LANES = 16

F32, I8, I16, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_STORED_AS = {"float32": F32, "bfloat16": I16, "bfloat16_pairs": I16, "float16": ir.HalfType(), "int8": I8, "fp8": I8}
FP8_FACTOR = 256.0  # E4M3's bits, moved into an fp16, mean this much less


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


class Pointer(types.Type):
    """A typed pointer: `p + n` moves by elements, and `p[i]` reads and writes one element as fp32."""

    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Pointer({element})")


vector = Vector()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        super().__init__(manager, numba_type, FLOATS)


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Pointer) -> None:
        super().__init__(manager, numba_type, _STORED_AS[numba_type.element].as_pointer())


# Emitters: Python functions that write LLVM instructions.


def emit_call(b: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def emit_splat(b: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    return b.shuffle_vector(b.insert_element(empty, value, I32(0)), empty, INTS([0] * LANES))


def emit_fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return emit_call(b, f"llvm.fma.v{LANES}f32", FLOATS, x, y, z)


def emit_prefetch(b: Any, address: Any) -> None:
    emit_call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(address, I8.as_pointer()), I32(0), I32(2), I32(1))


def _shaped_like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def emit_widen(b: Any, stored: Any, element: str) -> Any:
    """Converts to fp32. An fp8 comes out divided by `FP8_FACTOR`, which its scale makes up for."""
    floats, ints, shorts = (_shaped_like(stored, each) for each in (F32, I32, I16))
    if element == "int8":
        return b.sitofp(stored, floats)
    if element == "fp8":
        bits = b.and_(b.shl(b.sext(stored, shorts), shorts(7)), shorts(0xBF80))
        return b.fpext(b.bitcast(bits, _shaped_like(stored, ir.HalfType())), floats)
    if element.startswith("bfloat16"):
        return b.bitcast(b.shl(b.zext(stored, ints), ints(16)), floats)
    return b.fpext(stored, floats) if element == "float16" else stored


def _emit_to_fp8(b: Any, value: Any) -> Any:
    floats, ints = value.type, _shaped_like(value, I32)
    bits = b.bitcast(value, ints)
    size = b.and_(bits, ints(0x7FFFFFFF))
    half_step = b.add(b.and_(b.lshr(size, ints(20)), ints(1)), ints(0x7FFFF))
    normal = b.sub(b.lshr(b.add(size, half_step), ints(20)), ints(120 << 3))
    subnormal = b.bitcast(b.fadd(b.bitcast(size, floats), floats(2.0**14)), ints)  # whose last bit is worth 2**-9
    code = b.select(b.icmp_signed("<", size, ints(121 << 23)), subnormal, normal)
    return b.trunc(b.or_(code, b.and_(b.lshr(bits, ints(24)), ints(0x80))), _shaped_like(value, I8))


def emit_narrow(b: Any, value: Any, element: str) -> Any:
    """Rounds to nearest, ties to even. For 8 bits, the value must be within the format's range."""
    if element == "int8":  # the sum has the whole number in its low bits
        rounded = b.bitcast(b.fadd(value, value.type(1.5 * 2**23)), _shaped_like(value, I32))
        return b.trunc(rounded, _shaped_like(value, I8))
    if element == "fp8":
        return _emit_to_fp8(b, value)
    if element == "bfloat16":
        ints = _shaped_like(value, I32)
        bits = b.bitcast(value, ints)
        half_step = b.add(b.and_(b.lshr(bits, ints(16)), ints(1)), ints(0x7FFF))
        return b.trunc(b.lshr(b.add(bits, half_step), ints(16)), _shaped_like(value, I16))
    return b.fptrunc(value, _shaped_like(value, ir.HalfType())) if element == "float16" else value


def _emit_stored(b: Any, address: Any, element: str) -> Any:
    return b.load(b.bitcast(address, ir.VectorType(_STORED_AS[element], LANES).as_pointer()), align=1)


def emit_load(b: Any, address: Any, element: str) -> Any:
    return emit_widen(b, _emit_stored(b, address, element), element)


def emit_store(b: Any, address: Any, stored: Any) -> None:
    b.store(stored, b.bitcast(address, stored.type.as_pointer()), align=2)


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turns `emit(builder, *values)` into a function that kernels can call, with these Numba types."""

    def define(emit: Callable[..., Any]) -> Any:
        def name_only(*args: Any) -> Any:
            raise NotImplementedError(f"{emit.__name__} exists only in compiled code")

        def lower(context: Any, b: Any, signature: Any, args: Any) -> Any:
            casts = zip(args, signature.args, parameters, strict=True)
            value = emit(b, *(context.cast(b, arg, given, wanted) for arg, given, wanted in casts))
            return context.get_dummy_value() if value is None else value

        typers = [lambda: result, lambda p: result, lambda p, q: result, lambda p, q, r: result]
        name_only.__name__ = emit.__name__
        type_callable(name_only)(lambda context: typers[len(parameters)])
        lower_builtin(name_only, *[types.Any] * len(parameters))(lower)
        return name_only

    return define


# Pointers.


def pointer_cast(result: Any, element: Any) -> Any:
    """Returns an instruction that turns an address into a pointer of type `result`."""
    return instruction(result, types.int64)(lambda b, address: b.inttoptr(address, element.as_pointer()))


floats_at = pointer_cast(Pointer("float32"), F32)
integers_at = pointer_cast(types.CPointer(types.int64), I64)
words_at = pointer_cast(types.CPointer(types.int32), I32)


@intrinsic
def address_of(typing_context: Any, source: Any) -> Any:
    return types.int64(source), lambda context, b, _, args: b.ptrtoint(args[0], I64)


def _on_pointers(function: Any, result: Callable[[Pointer], Any], *rest: Any) -> Any:
    """Registers an operator of (pointer, index) or (pointer, index, value)."""

    def typer(p: Any, index: Any) -> Any:
        return result(p) if isinstance(p, Pointer) and isinstance(index, types.Integer) else None

    type_callable(function)(lambda context: (lambda p, index, value: typer(p, index)) if rest else typer)
    return lower_builtin(function, Pointer, types.Integer, *rest)


@_on_pointers(operator.add, lambda p: p)
def _advance(context: Any, b: Any, signature: Any, args: Any) -> Any:
    return b.gep(args[0], [args[1]])


@_on_pointers(operator.getitem, lambda p: types.float32)
def _read(context: Any, b: Any, signature: Any, args: Any) -> Any:
    return emit_widen(b, b.load(b.gep(args[0], [args[1]])), signature.args[0].element)


@_on_pointers(operator.setitem, lambda p: types.none, types.Float)
def _write(context: Any, b: Any, signature: Any, args: Any) -> Any:
    value = context.cast(b, args[2], signature.args[2], types.float32)
    b.store(emit_narrow(b, value, signature.args[0].element), b.gep(args[0], [args[1]]))
    return context.get_dummy_value()


@intrinsic
def load(typing_context: Any, source: Any) -> Any:
    return vector(source), lambda context, b, _, args: emit_load(b, args[0], source.element)


@intrinsic
def transpose(typing_context: Any, source: Any, stride: Any, target: Any, factors: Any) -> Any:
    """Writes the 16 by 16 elements at `source`, whose rows are `stride` apart, column by column as fp32.

    `factors` is None, or a vector with a factor for each row.
    """

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        rows = [_emit_stored(b, b.gep(args[0], [b.mul(args[1], I64(row))]), source.element) for row in range(LANES)]
        for size in 1, 2, 4, 8:  # squares of this size change places across the diagonal
            low = INTS([LANES + lane - size if lane & size else lane for lane in range(LANES)])
            high = INTS([LANES + lane if lane & size else lane + size for lane in range(LANES)])
            pairs = [(rows[row & ~size], rows[row | size], high if row & size else low) for row in range(LANES)]
            rows = [b.shuffle_vector(*each) for each in pairs]
        for index, row in enumerate(rows):
            column = emit_widen(b, row, source.element)
            emit_store(
                b, b.gep(args[2], [I64(index * LANES)]), b.fmul(column, args[3]) if factors == vector else column
            )

    return types.none(source, types.int64, target, factors), emit


@instruction(types.none, Pointer("float32"), vector)
def store(b: Any, target: Any, value: Any) -> None:
    emit_store(b, target, value)


@instruction(types.none, types.int64)
def prefetch(b: Any, address: Any) -> None:
    emit_prefetch(b, b.inttoptr(address, I8.as_pointer()))


# Vectors.


def _define_arithmetic(function: Any, opcode: str) -> None:
    type_callable(function)(lambda context: lambda x, y: vector if x == y == vector else None)
    lower_builtin(function, Vector, Vector)(lambda context, b, _, args: getattr(b, opcode)(*args))


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")

splat = instruction(vector, types.float32)(emit_splat)
fma = instruction(vector, vector, vector, vector)(emit_fma)


def _emit_larger(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


larger = instruction(vector, vector, vector)(_emit_larger)  # the second, where either is NaN


@instruction(vector, vector, types.int64, types.float32)
def first_lanes(b: Any, value: Any, count: Any, filler: Any) -> Any:
    """Selects `filler` into the lanes from `count` on, whatever they held."""
    kept = b.icmp_signed("<", INTS(list(range(LANES))), emit_splat(b, b.trunc(count, I32)))
    return b.select(kept, value, emit_splat(b, filler))


@instruction(vector, vector, types.int32, types.float32)
def chosen_lanes(b: Any, value: Any, bits: Any, filler: Any) -> Any:
    """Selects `filler` into the lanes whose bit is clear."""
    lane_bits = b.and_(emit_splat(b, bits), INTS([1 << lane for lane in range(LANES)]))
    return b.select(b.icmp_unsigned("!=", lane_bits, INTS(0)), value, emit_splat(b, filler))


def _emit_fold(b: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Reduces the lanes in a fixed tree: lane i meets lane i + 8, then i + 4, i + 2 and i + 1."""
    width = LANES
    while width > 1:
        width //= 2
        low, high = (ir.VectorType(I32, width)(list(range(start, start + width))) for start in (0, width))
        value = combine(b.shuffle_vector(value, value, low), b.shuffle_vector(value, value, high))
    return b.extract_element(value, I32(0))


@instruction(types.float32, vector)
def lane_sum(b: Any, value: Any) -> Any:
    return _emit_fold(b, value, b.fadd)


@instruction(types.float32, vector)
def lane_max(b: Any, value: Any) -> Any:
    return _emit_fold(b, value, lambda x, y: _emit_larger(b, x, y))


@inline_kernel
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
