"""The products of staged inputs and one strip of quantized weights, over one part of the inputs.

Order: a group's integer sum is exact. Each output is then one fp32 chain over the groups, ascending:

    output = fma(sum * weights' scale, inputs' scale, output)
    output = fma(weights' minimum, inputs' total, output)       where the format has a minimum

Levels are centred on zero for this, and the minimum makes up for it. With fp8 weights a group's sum is itself an
ascending chain, and output = fma(sum, scale, output).

Few rows multiply each block as it is decoded. Many rows decode a tile's panels once, into the L1 cache.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from baton.kernels.cpu.quantized.dots import dot_for
from baton.kernels.cpu.quantized.emitter import Emitter
from baton.kernels.cpu.quantized.inputs import StagedRow
from baton.kernels.cpu.quantized.panels import BlockDecoder, PanelLayout, code_offset
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.target import IntegerSet
from baton.kernels.cpu.vectors import F32, I32, I64, LANES
from baton.kernels.quantized import BLOCK, QuantFormat

FEW_ROWS = 4
_LINE_BYTES = 64
_NEAR_BYTES = 1024  # how far ahead few rows prefetch


class Products:
    def __init__(self, form: QuantFormat, target: IntegerSet) -> None:
        self.form, self.layout, self.dot = form, PanelLayout(form), dot_for(form, target)
        self.staged, self.steps = StagedRow.of(self.dot), form.group // self.dot.depths
        self.tile_rows, self.tile_panels = target.tile_rows, target.tile_panels
        # A decoded group is its steps, its scale and any minimum, each for all the tile's outputs.
        self.line_bytes = 4 * LANES * self.tile_panels
        self.decoded_bytes = (self.steps + form.scales_a_span) * self.line_bytes

    def emit_few(self, b: Emitter) -> None:
        """few(rows, strip, panel_stride, first_block, blocks, staged, sums)"""
        height, strip, panel_stride, first, blocks, staged, sums = b.args
        groups, lanes = BLOCK // self.form.group, range(0, LANES, b.lanes)
        for rows in b.cases(height, range(1, FEW_ROWS + 1)):
            with b.loop(blocks) as block:
                offsets = self.layout.offsets(b, b.add(first, block))
                # Unrolled, so that each load follows one stream. In a loop, it would mislead the core's prefetcher.
                for number in range(STRIP // LANES):
                    panel = b.at(strip, number, panel_stride)
                    for line in range(0, self.layout.bytes_of(1), _LINE_BYTES):
                        b.prefetch(b.add(panel, offsets[1]), _NEAR_BYTES + line, level=1)
                    decoders = [BlockDecoder(b, self.layout, panel, offsets, lane) for lane in lanes]
                    for group in range(groups):
                        lines = [partial(self._decode, b, decoder, group) for decoder in decoders]
                        place = b.at(I64(group), block, groups)
                        self._add_group(b, lines, rows, staged, place, b.at(sums, number, 4 * LANES))

    def emit_decode(self, b: Emitter) -> None:
        """decode(first_panel, panel_stride, first_block, blocks, decoded): decodes a tile's panels."""
        first_panel, panel_stride, first, blocks, decoded = b.args
        groups = BLOCK // self.form.group
        with b.loop(blocks) as block:
            offsets = self.layout.offsets(b, b.add(first, block))
            for number in range(self.tile_panels):
                target = b.at(b.at(decoded, block, groups * self.decoded_bytes), number, 4 * LANES)
                for lane in range(0, LANES, b.lanes):
                    decoder = BlockDecoder(b, self.layout, b.at(first_panel, number, panel_stride), offsets, lane)
                    places = [
                        (group, line)
                        for group in range(groups)
                        for line in range(self.decoded_bytes // self.line_bytes)
                    ]
                    for index, place in enumerate(places):
                        b.write(self.line_to_store(b, decoder, *place), target, index * self.line_bytes + 4 * lane)

    def emit_tile(self, b: Emitter) -> None:
        """tile(rows, decoded, blocks, staged, sums, ahead, ahead_step, panel_stride)

        It prefetches each of its panels from `ahead` on, `ahead_step` bytes for each group.
        """
        height, decoded, blocks, staged, sums, ahead, ahead_step, panel_stride = b.args
        for rows in b.cases(height, range(1, self.tile_rows + 1)):
            with b.loop(b.mul(blocks, I64(BLOCK // self.form.group))) as group:
                self.prefetch(b, b.at(ahead, group, ahead_step), ahead_step, panel_stride)
                at = b.at(decoded, group, self.decoded_bytes)
                starts = range(0, self.line_bytes, 4 * b.lanes)
                self._add_group(
                    b, [partial(self.decoded_line, b, at, start) for start in starts], rows, staged, group, sums
                )

    def emit_finish(self, b: Emitter) -> None:
        """finish(): follows a strip's last tile."""

    def line_to_store(self, b: Emitter, block: BlockDecoder, group: int, line: int) -> Any:
        return self._decode(b, block, group, line)

    def prefetch(self, b: Emitter, ahead: Any, size: Any, panel_stride: Any) -> None:
        with b.loop(b.lshr(b.add(size, I64(_LINE_BYTES - 1)), I64(6))) as line:
            for panel in range(self.tile_panels):
                b.prefetch(b.at(b.at(ahead, line, _LINE_BYTES), panel, panel_stride), 0, level=1)

    def emit_look_up(self, b: Emitter) -> None:
        """look_up(panel, lane, blocks, target): writes one output's weights in fp32."""
        panel, lane, blocks, target = b.args
        form = self.form
        with b.loop(blocks) as block:
            decoder = BlockDecoder(b, self.layout, panel, self.layout.offsets(b, block), lane)
            for depth in range(BLOCK):
                if depth % form.group == 0:
                    scale, minimum = decoder.scale_and_minimum(depth // form.group)
                if form.levels == "fp8":
                    level = decoder.fp8(depth)
                else:
                    code = b.and_(b.lshr(decoder.quad(depth // 4), b.words(depth % 4 * 8)), b.words(255))
                    level = b.sitofp(b.sub(code, b.words(0 if form.minimum else code_offset(form))), b.floats)
                weight = b.fadd(b.fmul(level, scale), minimum) if form.minimum else b.fmul(level, scale)
                b.write(b.extract_element(weight, I32(0)), b.at(target, block, 4 * BLOCK), 4 * depth)

    def _decode(self, b: Emitter, block: BlockDecoder, group: int, line: int) -> Any:
        """Returns one line of a decoded group."""
        if line < self.steps:
            return self.dot.weights(b, block, group * self.steps + line)
        scale, minimum = block.scale_and_minimum(group)
        return scale if line == self.steps else b.multiply_add(scale, b.floats(code_offset(self.form)), minimum)

    def decoded_line(self, b: Emitter, decoded: Any, start: int, line: int) -> Any:
        return b.read(b.words if line < self.steps else b.floats, decoded, start + line * self.line_bytes)

    def _add_group(
        self, b: Emitter, registers: Sequence[Callable[[int], Any]], rows: int, staged: Any, group: Any, sums: Any
    ) -> None:
        """Adds a group to `sums`. Each of `registers` gives the lines of one register of outputs."""
        dot, size = self.dot, self.staged.size
        values, lists = b.at(staged, group, 4 * self.steps), b.at(staged, group, 4)
        has_start = dot.is_integer and dot.offset
        starts = (
            b.broadcast(I32, lists, row * size + self.staged.starts) if has_start else b.words(0) for row in range(rows)
        )
        grid = [[start] * len(registers) for start in starts]
        for step in range(self.steps):
            weights = [line(step) for line in registers]
            for row in range(rows):
                inputs = b.broadcast(I32, values, row * size + 4 * step)
                grid[row] = [dot.add(b, *pair, inputs) for pair in zip(grid[row], weights, strict=True)]
        for column, line in enumerate(registers):
            factors = self.factors(line)
            for row in range(rows):
                place = b.at(sums, 4 * (row * STRIP + column * b.lanes))
                self.add_sum(b, grid[row][column], factors, b.at(lists, row * size), place)

    def factors(self, line: Callable[[int], Any]) -> tuple[Any, Any]:
        """Returns a register's scales, and its minimums or None."""
        return line(self.steps), line(self.steps + 1) if self.form.minimum else None

    def add_sum(self, b: Emitter, sums: Any, factors: tuple[Any, Any], lists: Any, place: Any) -> None:
        """Takes the fp32 chains at `place` over one more group. `lists` points at that group's word of a row's."""
        (scale, minimum), total = factors, self.dot.total(b, sums)
        if self.dot.is_integer:
            total, scale = b.fmul(total, scale), b.broadcast(F32, lists, self.staged.scales)
        output = b.multiply_add(total, scale, b.read(b.floats, place))
        if minimum:
            output = b.multiply_add(minimum, b.broadcast(F32, lists, self.staged.totals), output)
        b.write(output, place)
