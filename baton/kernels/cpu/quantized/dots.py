"""The dot instructions that sum one group's products. All the integer ones give the same exact sum.

A *step* multiplies a 32-bit word of each output's weights by one word of a row's inputs.
"""

from abc import ABC, abstractmethod
from typing import Any

from llvmlite import ir

from baton.kernels.cpu import matmul
from baton.kernels.cpu.quantized.emitter import Emitter
from baton.kernels.cpu.quantized.panels import BlockDecoder, code_offset
from baton.kernels.cpu.target import IntegerSet
from baton.kernels.cpu.vectors import I8, I16, INTS, LANES, emit_narrow, emit_widen
from baton.kernels.quantized import QuantFormat


class Dot(ABC):
    depths = 4  # inputs in a step
    is_integer = True
    sums_halves = False  # a word holds two 16-bit sums: of its first two inputs, and of its last two

    def __init__(self, form: QuantFormat) -> None:
        self.offset = code_offset(form)  # of the weights that a step takes; a sum's start takes it out again

    def weights(self, b: Emitter, block: BlockDecoder, step: int) -> Any:
        return block.quad(step)

    def inputs(self, b: Emitter, values: Any) -> Any:
        """Returns 16 inputs as the steps read them."""
        return b.trunc(values, ir.VectorType(I8, LANES))

    @abstractmethod
    def add(self, b: Emitter, sums: Any, weights: Any, inputs: Any) -> Any: ...

    def total(self, b: Emitter, sums: Any) -> Any:
        return b.sitofp(sums, b.floats)


class Vnni(Dot):
    def add(self, b: Emitter, sums: Any, weights: Any, inputs: Any) -> Any:
        operands = (b.bitcast(each, b.bytes) for each in (weights, inputs))
        return b.intrinsic(f"x86.avx512.vpdpbusd.{32 * b.lanes}", b.words, sums, *operands)


class BytePairs(Dot):
    """`vpmaddubsw`, for codes of up to 6 bits. The 16-bit sums may wrap on the way, but a group's totals fit."""

    sums_halves = True

    def add(self, b: Emitter, sums: Any, weights: Any, inputs: Any) -> Any:
        products = b.x86(
            "pmaddubs.w" if b.lanes == 16 else "pmadd.ub.sw",
            b.shorts,
            b.bitcast(weights, b.bytes),
            b.bitcast(inputs, b.bytes),
        )
        return b.pinned(b.bitcast(b.add(b.bitcast(sums, b.shorts), products), b.words))

    def total(self, b: Emitter, sums: Any) -> Any:
        return b.sitofp(_add_pairs(b, sums, b.shorts(1)), b.floats)


class ShortPairs(Dot):
    """`vpmaddwd`, for 8-bit levels, with which `vpmaddubsw` would saturate. A quad's even inputs are a step."""

    depths = 2

    def weights(self, b: Emitter, block: BlockDecoder, step: int) -> Any:
        quad = b.bitcast(block.quad(step // 2), b.shorts)
        return b.bitcast(b.lshr(quad, b.shorts(8)) if step % 2 else b.and_(quad, b.shorts(255)), b.words)

    def inputs(self, b: Emitter, values: Any) -> Any:
        shorts = b.trunc(values, ir.VectorType(I16, LANES))
        return b.pick(shorts, shorts, [quad + lane for quad in range(0, LANES, 4) for lane in (0, 2, 1, 3)])

    def add(self, b: Emitter, sums: Any, weights: Any, inputs: Any) -> Any:
        return b.pinned(b.add(sums, _add_pairs(b, weights, inputs)))


def _add_pairs(b: Emitter, left: Any, right: Any) -> Any:
    name = "pmaddw.d" if b.lanes == 16 else "pmadd.wd"
    return b.x86(name, b.words, b.bitcast(left, b.shorts), b.bitcast(right, b.shorts))


class SignedDot(Dot):
    """NEON's `sdot`, or widening multiplies on a core that lacks it."""

    def __init__(self, form: QuantFormat) -> None:
        self._stored_offset, self.offset = code_offset(form), 0

    def weights(self, b: Emitter, block: BlockDecoder, step: int) -> Any:
        return b.bitcast(b.sub(b.bitcast(block.quad(step), b.bytes), b.bytes(self._stored_offset)), b.words)

    def add(self, b: Emitter, sums: Any, weights: Any, inputs: Any) -> Any:
        operands = [b.bitcast(each, b.bytes) for each in (weights, inputs)]
        if b.target.has_byte_dot:
            return b.intrinsic("aarch64.neon.sdot.v4i32.v16i8", b.words, sums, *operands)
        products = b.mul(*(b.sext(each, ir.VectorType(I16, 16)) for each in operands))
        pairs = b.add(*(b.pick(products, products, range(first, 16, 2)) for first in (0, 1)))
        return b.add(sums, b.intrinsic("aarch64.neon.saddlp.v4i32.v8i16", b.words, pairs))


class FloatChain(Dot):
    """For fp8 weights, which are no integers: a chain of FMAs over inputs that are rounded to bf16."""

    depths = 1
    is_integer = False

    def weights(self, b: Emitter, block: BlockDecoder, step: int) -> Any:
        return b.bitcast(block.fp8(step), b.words)

    def inputs(self, b: Emitter, values: Any) -> Any:
        return emit_widen(b, emit_narrow(b, values, "bfloat16"), "bfloat16")

    def add(self, b: Emitter, sums: Any, weights: Any, inputs: Any) -> Any:
        return b.bitcast(b.multiply_add(*(b.bitcast(each, b.floats) for each in (weights, inputs, sums))), b.words)

    def total(self, b: Emitter, sums: Any) -> Any:
        return b.bitcast(sums, b.floats)


class Bf16Chain(FloatChain):
    """The same chain by the bf16 dot instruction, which adds a word's high half first."""

    depths = 2

    def weights(self, b: Emitter, block: BlockDecoder, step: int) -> Any:
        high, low = (b.bitcast(block.fp8(2 * step + half), b.words) for half in (0, 1))
        return b.or_(high, b.lshr(low, b.words(16)))

    def inputs(self, b: Emitter, values: Any) -> Any:
        rounded = emit_narrow(b, values, "bfloat16")
        return b.pick(rounded, rounded, [lane ^ 1 for lane in range(LANES)])

    def add(self, b: Emitter, sums: Any, weights: Any, inputs: Any) -> Any:
        return b.bitcast(matmul.emit_bf16_dot(b, b.bitcast(sums, b.floats), inputs, weights), INTS)


def dot_for(form: QuantFormat, target: IntegerSet) -> Dot:
    if form.levels == "fp8":
        return Bf16Chain(form) if target.has_bf16_dot else FloatChain(form)
    if target.lanes == 4:
        return SignedDot(form)
    if target.has_byte_dot:
        return Vnni(form)
    return BytePairs(form) if code_offset(form) * form.group // 2 * 127 < 1 << 15 else ShortPairs(form)
