"""How a quantized panel of 16 outputs lies in memory, and the code that decodes it.

Each span is its scales, then its blocks. A block is its subscales, then its words of codes. Every item is stored for
the 16 outputs side by side. fp8 codes lie a byte at a time, since each is widened alone.
"""

from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir

from baton.kernels.cpu.quantized.emitter import Emitter
from baton.kernels.cpu.vectors import F32, FP8_FACTOR, I8, I16, I32, I64, LANES, emit_widen
from baton.kernels.interface import DTYPES
from baton.kernels.quantized import BLOCK, TABLES, QuantFormat, QuantRows


@dataclass(frozen=True)
class PanelLayout:
    form: QuantFormat

    @property
    def span_blocks(self) -> int:
        return self.form.span // BLOCK

    @property
    def scale_bytes(self) -> int:
        return LANES * self.form.scales_a_span * DTYPES[self.form.scale].itemsize

    @property
    def subscale_bytes(self) -> int:
        return LANES * BLOCK // self.form.group * self.form.subscales_a_group

    @property
    def block_bytes(self) -> int:
        return self.subscale_bytes + LANES * 4 * self.form.bits

    def bytes_of(self, blocks: int) -> int:
        return -(-blocks // self.span_blocks) * self.scale_bytes + blocks * self.block_bytes

    def arrange(self, rows: QuantRows) -> torch.Tensor:
        """Returns the bytes of each panel, for a multiple of 16 rows."""
        panels, blocks = len(rows.codes) // LANES, rows.codes.shape[1]

        def side_by_side(items: torch.Tensor, count: int) -> torch.Tensor:
            return items.reshape(panels, LANES, -1).mT.contiguous().view(panels, count, -1).view(torch.uint8)

        body = side_by_side(
            rows.codes.contiguous().view(torch.uint8) if self.form.levels == "fp8" else rows.codes, blocks
        )
        if self.subscale_bytes:
            body = torch.cat([side_by_side(rows.subscales, blocks), body], 2)
        scales, whole = side_by_side(rows.scales, rows.scales.shape[1]), blocks // self.span_blocks
        edge = whole * self.span_blocks
        spans = torch.cat([scales[:, :whole], body[:, :edge].reshape(panels, whole, -1 if whole else 0)], 2)
        return torch.cat([spans.flatten(1), scales[:, whole:].flatten(1), body[:, edge:].flatten(1)], 1)

    def offsets(self, b: Emitter, block: Any) -> tuple[Any, Any]:
        """Returns where a block's scales are in a panel, and where the block is."""
        span = b.udiv(block, I64(self.span_blocks))
        scales = b.mul(span, I64(self.scale_bytes + self.span_blocks * self.block_bytes))
        return scales, b.at(b.at(I64(self.scale_bytes), span, self.scale_bytes), block, self.block_bytes)


def code_offset(form: QuantFormat) -> int:
    """Returns how far the unsigned bytes of `BlockDecoder.quad` lie above the signed levels that are multiplied."""
    return -min(TABLES[form.levels]) if form.levels in TABLES else 1 << form.bits - 1


class BlockDecoder:
    """Decodes one block, for the register of outputs that begins at `lane`."""

    def __init__(self, b: Emitter, layout: PanelLayout, panel: Any, offsets: tuple[Any, Any], lane: Any) -> None:
        self._b, self._layout, self._form, self._lane = b, layout, layout.form, lane
        self._scales, self._block = (b.add(panel, offset) for offset in offsets)

    def _item(self, element: Any, size: int, address: Any, offset: int) -> Any:
        b = self._b
        return b.read(ir.VectorType(element, b.lanes), b.at(address, self._lane, size), offset)

    def quad(self, number: int) -> Any:
        """Returns four inputs' codes in each lane, as unsigned bytes. A table's are looked up."""
        b, codes = self._b, None
        for width, below in self._form.planes:
            offset = self._layout.subscale_bytes + 4 * LANES * (below + number % width)
            bits, shift = self._item(I32, 4, self._block, offset), number // width * width - below
            bits = b.lshr(bits, b.words(shift)) if shift >= 0 else b.shl(bits, b.words(-shift))
            bits = b.and_(bits, b.words(0x01010101 * ((1 << width) - 1) << below))
            codes = bits if codes is None else b.or_(codes, bits)
        if self._form.levels not in TABLES:
            return codes
        table = b.bytes([level + code_offset(self._form) for level in TABLES[self._form.levels]] * (b.lanes // 4))
        args = b.bytes, table, b.bitcast(codes, b.bytes)
        is_arm = b.lanes == 4
        return b.bitcast(b.intrinsic("aarch64.neon.tbl1.v16i8", *args) if is_arm else b.x86("pshuf.b", *args), b.words)

    def fp8(self, depth: int) -> Any:
        """Returns one input's levels, divided by `FP8_FACTOR`."""
        return self._from_fp8(self._item(I8, 1, self._block, LANES * depth))

    def _from_fp8(self, codes: Any) -> Any:
        return emit_widen(self._b, codes, "fp8")

    def scale_and_minimum(self, group: int) -> tuple[Any, Any]:
        """Returns the factor of a group's levels, and the term beside it or None."""
        b, form = self._b, self._form
        scale, *others = (self._number(group, index) for index in range(form.scales_a_span))
        if form.levels == "fp8":
            scale = b.fmul(scale, b.floats(FP8_FACTOR))
        if form.minimum == "zero_point":
            return scale, b.fmul(b.fneg(others[0]), scale)
        return scale, others[0] if others else None

    def _number(self, group: int, index: int) -> Any:
        b, form = self._b, self._form
        if form.scale == "float32":
            value = self._item(F32, 4, self._scales, 4 * LANES * index)
        elif form.scale == "float16":
            value = b.fpext(self._item(ir.HalfType(), 2, self._scales, 2 * LANES * index), b.floats)
        else:
            bits = b.zext(self._item(I16, 2, self._scales, 2 * LANES * index), b.words)
            value = b.bitcast(b.shl(bits, b.words(16)), b.floats)
        if not form.subscale:
            return value
        count = form.subscales_a_group
        stored = self._item(I8, 1, self._block, LANES * (group * count + index % count))
        if form.subscale == "fp8":
            return b.fmul(value, b.fmul(self._from_fp8(stored), b.floats(FP8_FACTOR)))
        factor = b.sext(stored, b.words)
        if form.subscale == "nibbles":
            factor = b.and_(b.lshr(factor, b.words(4 * index)), b.words(15))
        return b.fmul(value, b.sitofp(factor, b.floats))
