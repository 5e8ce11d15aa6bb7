"""The tile of many rows on Intel's AMX. The matrix unit gives a group's exact sums, and the fp32 chain is unchanged."""

import struct
from functools import partial
from typing import Any

from llvmlite import ir

from baton.kernels.cpu.quantized.emitter import Emitter
from baton.kernels.cpu.quantized.panels import BlockDecoder
from baton.kernels.cpu.quantized.products import Products
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.target import IntegerSet
from baton.kernels.cpu.vectors import I8, I64, LANES
from baton.kernels.quantized import BLOCK, QuantFormat

_ROWS = 16
_SUMS, _INPUTS, _WEIGHTS = range(4), 4, (5, 6, 7)  # the tile registers
# The bytes in a row of each register, and its rows.
_SHAPES = [(4 * LANES, _ROWS)] * len(_SUMS) + [(BLOCK, _ROWS)] + [(4 * LANES, BLOCK // 4)] * len(_WEIGHTS)
_CONFIG = struct.pack("<B15x8H16x8B8x", 1, *(width for width, _ in _SHAPES), *(rows for _, rows in _SHAPES))
_SUMS_BYTES = 4 * _ROWS * STRIP


def emit_instruction(b: Emitter, name: str, *args: Any) -> None:
    b.intrinsic(f"x86.{name}", ir.VoidType(), *args)


class AmxProducts(Products):
    """Few rows still use VNNI. A tile always multiplies 16 staged rows, and keeps those that it was asked for."""

    def __init__(self, form: QuantFormat, target: IntegerSet) -> None:
        super().__init__(form, target)
        self.tile_rows = _ROWS

    def emit_decode(self, b: Emitter) -> None:
        config = b.alloca(kind := ir.ArrayType(I8, len(_CONFIG)))
        b.store(kind(bytearray(_CONFIG)), config)
        emit_instruction(b, "ldtilecfg", b.bitcast(config, I8.as_pointer()))
        super().emit_decode(b)

    def emit_finish(self, b: Emitter) -> None:
        emit_instruction(b, "tilerelease")  # or every context switch would save the tiles

    def line_to_store(self, b: Emitter, block: BlockDecoder, group: int, line: int) -> Any:
        stored = super().line_to_store(b, block, group, line)
        return b.sub(b.bitcast(stored, b.bytes), b.bytes(self.dot.offset)) if line < self.steps else stored

    def emit_tile(self, b: Emitter) -> None:
        rows, decoded, groups, staged, sums, ahead, ahead_step, panel_stride = b.args
        (space := b.alloca(ir.ArrayType(I8, 2 * _SUMS_BYTES))).align = 64

        def sums_of(group: Any) -> Any:
            return b.at(b.ptrtoint(space, I64), b.and_(group, I64(1)), _SUMS_BYTES)

        def multiply(group: Any) -> None:
            inputs, weights = b.at(staged, group, BLOCK), b.at(decoded, group, self.decoded_bytes)
            emit_instruction(b, "tileloadd64", I8(_INPUTS), b.pointer(inputs, 0), I64(self.staged.size))
            for panel in _SUMS:
                own = I8(_WEIGHTS[panel % len(_WEIGHTS)])
                emit_instruction(b, "tilezero", I8(panel))
                emit_instruction(b, "tileloadd64", own, b.pointer(weights, 4 * LANES * panel), I64(self.line_bytes))
                emit_instruction(b, "tdpbssd", I8(panel), I8(_INPUTS), own)
            for panel in _SUMS:
                emit_instruction(
                    b, "tilestored64", I8(panel), b.pointer(sums_of(group), 4 * LANES * panel), I64(4 * STRIP)
                )

        multiply(I64(0))
        with b.loop(groups) as group:
            # The next group's sums are under way while this one's are scaled.
            with b.if_then(b.icmp_signed("<", following := b.add(group, I64(1)), groups)):
                multiply(following)
            self.prefetch(b, b.at(ahead, group, ahead_step), ahead_step, panel_stride)
            at, starts = b.at(decoded, group, self.decoded_bytes), range(0, 4 * STRIP, 4 * LANES)
            factors = [self.factors(partial(self.decoded_line, b, at, start)) for start in starts]
            with b.loop(rows) as row:
                exact, lists = b.at(sums_of(group), row, 4 * STRIP), b.at(b.at(staged, group, 4), row, self.staged.size)
                for start, own in zip(starts, factors, strict=True):
                    self.add_sum(b, b.read(b.words, exact, start), own, lists, b.at(b.at(sums, row, 4 * STRIP), start))
