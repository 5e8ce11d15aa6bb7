"""Quantizes one row's inputs to 8 bits, with a scale for each group, so that no other row has a say in them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton.kernels.cpu.quantized.dots import Dot
from baton.kernels.cpu.quantized.emitter import Emitter
from baton.kernels.cpu.vectors import F32, FLOATS, INTS, LANES, emit_splat

PART = 256  # inputs that are staged and multiplied together
_LEAST_PEAK_BITS = 27 << 23  # of 2**-100, whose inverse is finite
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # a sum with this has an integer, to nearest, in its low bits


@dataclass(frozen=True)
class StagedRow:
    """The offsets of a part's staged inputs. After the values come three lists, with a word for each group."""

    starts: int  # what a group's sum begins with
    scales: int
    totals: int  # the sum of the group's values, times their scale
    size: int

    @staticmethod
    def of(dot: Dot) -> "StagedRow":
        return StagedRow(*(4 * (PART // dot.depths + LANES * index) for index in range(4)))


def emit_stage(b: Emitter, dot: Dot, group: int) -> None:
    """stage(source, staged): stages `PART` fp32 inputs."""
    (source, staged), layout = b.args, StagedRow.of(dot)
    count, each = PART // LANES, group // LANES
    if not dot.is_integer:
        with b.loop(count) as index:
            values = b.read(FLOATS, b.at(source, index, 4 * LANES))
            b.write(dot.inputs(b, values), b.at(staged, index, 4 * LANES // dot.depths))
        return

    def larger(x: Any, y: Any) -> Any:
        return b.intrinsic(f"smax.v{LANES}i32", INTS, x, y)  # as integers, so that a NaN wins and spoils the result

    sizes = [b.and_(b.read(INTS, source, 4 * LANES * index), INTS(0x7FFFFFFF)) for index in range(count)]
    peaks = b.bitcast(larger(_by_group(b, sizes, each, larger), INTS(_LEAST_PEAK_BITS)), FLOATS)
    scales = b.fdiv(peaks, FLOATS(127.0))
    b.write(scales, staged, layout.scales)
    b.write(b.fdiv(FLOATS(127.0), peaks), staged, layout.totals)  # until the totals are known
    terms = []
    for index in range(count):
        inverse = emit_splat(b, b.read(F32, staged, layout.totals + index // each * 4))
        rounded = b.multiply_add(b.read(FLOATS, source, 4 * LANES * index), inverse, FLOATS(_ROUNDER))
        values = b.sub(b.bitcast(rounded, INTS), INTS(_ROUNDER_BITS))
        b.write(dot.inputs(b, values), staged, 4 * LANES // dot.depths * index)
        terms.append(b.shl(values, INTS([0, 0, 16, 16] * 4)) if dot.sums_halves else values)
    sums = _by_group(b, terms, each, b.add)
    starts = b.mul(sums, INTS(-dot.offset))
    if dot.sums_halves:
        low = b.ashr(b.shl(sums, INTS(16)), INTS(16))
        high = b.sub(sums, low)
        starts = b.or_(b.and_(starts, INTS(0xFFFF)), b.mul(high, INTS(-dot.offset)))
        sums = b.add(low, b.ashr(high, INTS(16)))
    b.write(starts, staged, layout.starts)
    b.write(b.fmul(b.sitofp(sums, FLOATS), scales), staged, layout.totals)


def _by_group(b: Emitter, vectors: list[Any], each: int, combine: Callable[[Any, Any], Any]) -> Any:
    """Reduces all the groups at once, from `each` vectors apiece to one lane."""
    if each == 2:
        vectors = list(map(combine, vectors[::2], vectors[1::2]))
    for _ in range(4):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [combine(*(b.pick(x, y, range(first, 2 * LANES, 2)) for first in (0, 1))) for x, y in pairs]
    return vectors[0]
