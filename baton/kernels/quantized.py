"""Quantized weights: the one in-memory format that every file's types map onto, and its plain layout.

A weight is `scale * subscale * level + minimum`. Its code gives the level, the inputs of a *span* share a scale, and
those of a *group* share a subscale. A *block* is 32 inputs of one row. The GPU and the reference read the plain layout.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch

from baton.kernels.interface import DTYPES, Kernels, Matrix

QUANTIZED = ("quantized",)  # the format under which its operations are registered
BLOCK = 32
WHOLE_ROW = 1 << 30  # a span
TABLES = {
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "fp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # E2M1 doubled, so that each is an integer
}
_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
_WEIGHTS_AT_ONCE = 1 << 19  # bounds the temporary copies while loading


@dataclass(frozen=True)
class QuantFormat:
    bits: int
    # A linear level is its code, less half the range if there is no minimum. fp8 is E4M3.
    levels: Literal["linear", "iq4", "fp4", "fp8"] = "linear"
    span: int = BLOCK  # a power of two; a row's last span may be shorter
    scale: str = "float16"  # the dtype of scales and minimums
    # A span's second number: an `added` minimum, or the `zero_point`, which is the code of 0.
    minimum: Literal["", "added", "zero_point"] = ""
    group: int = BLOCK  # or 16
    # With an added minimum, that has a factor for each group too: a second int8, or the high one of the `nibbles`.
    subscale: Literal["", "int8", "nibbles", "fp8"] = ""

    @property
    def planes(self) -> list[tuple[int, int]]:
        """The width of each bit plane and the bits below it.

        In a block, a plane of width w takes w words of four bytes. Input 4q + i is in byte i of word q % w, at bit
        q // w * w. So one shift and one mask give the four bytes that a dot instruction takes.
        """
        widths = _PLANES[self.bits]
        return [(width, sum(widths[:index])) for index, width in enumerate(widths)]

    @property
    def scales_a_span(self) -> int:
        return 2 if self.minimum else 1

    @property
    def subscales_a_group(self) -> int:
        if self.subscale == "int8":
            return self.scales_a_span
        return 1 if self.subscale else 0


class QuantRows(NamedTuple):
    """Rows of a matrix in the plain layout. Inputs are padded to whole blocks."""

    codes: torch.Tensor  # [rows, blocks, bits], int32
    scales: torch.Tensor  # [rows, spans, scales_a_span]
    subscales: torch.Tensor  # [rows, groups, subscales_a_group], uint8

    @staticmethod
    def of(form: QuantFormat, codes: np.ndarray, scales: torch.Tensor, subscales: np.ndarray | None) -> "QuantRows":
        """Packs `codes`, which is [rows, inputs] with a byte for each weight."""
        rows, blocks = len(codes), -(-codes.shape[1] // BLOCK)
        if padding := -codes.shape[1] % BLOCK:
            codes = np.pad(codes, ((0, 0), (0, padding)))
        quads = np.ascontiguousarray(codes).view(np.uint32).reshape(-1, 8).T.copy()  # long rows are fast in NumPy
        words = np.zeros((form.bits, rows * blocks), np.uint32)
        for width, below in form.planes:
            plane = quads >> below & 0x01010101 * ((1 << width) - 1)
            for shift in range(0, 8, width):
                words[below : below + width] |= plane[shift : shift + width] << shift
        factors = np.zeros(0, np.uint8) if subscales is None else np.array(subscales).view(np.uint8)
        return QuantRows(
            torch.from_numpy(words.view(np.int32)).T.reshape(rows, blocks, form.bits),
            scales.to(DTYPES[form.scale]).reshape(rows, -1, form.scales_a_span),
            torch.from_numpy(factors).reshape(rows, blocks * BLOCK // form.group, form.subscales_a_group),
        )

    def is_finite(self, form: QuantFormat) -> bool:
        stored = [(self.codes, form.levels), (self.subscales, form.subscale)]
        floats = (each.contiguous().view(torch.uint8).numpy() for each, kind in stored if kind == "fp8")
        return bool(self.scales.isfinite().all()) and all((each & 127).max() < 127 for each in floats)

    def select(self, rows: slice | torch.Tensor) -> "QuantRows":
        return QuantRows(*(each[rows] for each in self))


def dequantize(form: QuantFormat, rows: QuantRows) -> torch.Tensor:
    """Returns the weights in fp32, with their padding. This defines the format."""
    count, place = len(rows.codes), rows.codes.device
    stored = rows.codes.contiguous().view(torch.uint8)
    codes = stored.new_zeros(count, stored.shape[1], BLOCK)
    for width, below in form.planes:
        plane = stored[:, :, 4 * below : 4 * (below + width)]
        codes |= torch.cat([plane >> shift & (1 << width) - 1 for shift in range(0, 8, width)], 2) << below
    codes = codes.view(count, -1, form.group)
    if form.levels == "fp8":
        levels = codes.view(torch.float8_e4m3fn).float()
    elif form.levels in TABLES:
        levels = torch.tensor(TABLES[form.levels], dtype=torch.float32, device=place)[codes.int()]
    else:
        levels = codes.float() - (0 if form.minimum else 1 << form.bits - 1)
    scales = rows.scales.float()[:, torch.arange(codes.shape[1], device=place) * form.group // form.span]
    if form.subscale == "nibbles":
        scales = scales * torch.cat([rows.subscales & 15, rows.subscales >> 4], 2)
    elif form.subscale:
        scales = scales * rows.subscales.view(torch.int8 if form.subscale == "int8" else torch.float8_e4m3fn).float()
    if form.minimum == "zero_point":
        levels = levels - scales[:, :, 1:]
    weights = levels * scales[:, :, :1]
    return (weights + scales[:, :, 1:] if form.minimum == "added" else weights).flatten(1)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A quantized matrix that is still in its file. It is read a few rows at a time, so that loading needs no copy."""

    form: QuantFormat
    outputs: int
    inputs: int
    read: Callable[[int, int], QuantRows]  # the rows from one number up to another
    order: torch.Tensor | None = None  # the input that each stored column multiplies, if they are reordered (int32)
    skipped: int = 0  # of an embedding table: the stored columns before its own
    label: str = ""  # names it in an error
    digest: Callable[[], str] = str  # hashes it, where it is one tensor of its file
    format = QUANTIZED[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    @property
    def blocks(self) -> int:
        return -(-(self.skipped + self.inputs) // BLOCK)

    def chunks(self, multiple: int = 1) -> Iterator[tuple[int, int]]:
        step = max(1, _WEIGHTS_AT_ONCE // self.inputs // multiple) * multiple
        return ((first, min(first + step, self.outputs)) for first in range(0, self.outputs, step))

    def __getitem__(self, rows: slice) -> "QuantizedWeight":
        own = range(self.outputs)[rows]
        return replace(self, outputs=len(own), read=lambda first, end: self.read(own.start + first, own.start + end))

    def columns(self, own: range) -> "QuantizedWeight":
        """Returns some columns of an embedding table, stored with the rest of their spans."""
        form, unit = self.form, BLOCK if self.form.span == WHOLE_ROW else self.form.span
        begin, stop = own.start // unit * unit, own.stop + -own.stop % BLOCK

        def read(first: int, end: int) -> QuantRows:
            parts = zip(self.read(first, end), (BLOCK, form.span, form.group), strict=True)
            return QuantRows(*(part[:, begin // size : -(-stop // size)] for part, size in parts))

        return replace(self, inputs=len(own), read=read, skipped=own.start - begin)

    def can_join(self, other: "QuantizedWeight") -> bool:
        if self.order is None or other.order is None:
            return self.form == other.form and self.order is other.order
        return self.form == other.form and torch.equal(self.order, other.order)

    def load(self, place: torch.device) -> QuantRows:
        whole = QuantRows(*(each.new_empty(self.outputs, *each.shape[1:], device=place) for each in self.read(0, 1)))
        for first, end in self.chunks():
            for target, source in zip(whole, self.read(first, end), strict=True):
                target[first:end] = source
        return whole

    def dequantized(self) -> torch.Tensor:
        return _in_order(dequantize(self.form, self.read(0, self.outputs)), self)


def stacked(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Returns the rows of matrices that `can_join`, one after another."""

    def read(first: int, end: int) -> QuantRows:
        pieces = []
        for part in parts:
            if max(first, 0) < min(end, part.outputs):
                pieces.append(part.read(max(first, 0), min(end, part.outputs)))
            first, end = first - part.outputs, end - part.outputs
        return pieces[0] if len(pieces) == 1 else QuantRows(*map(torch.cat, zip(*pieces, strict=True)))

    return replace(parts[0], outputs=sum(part.outputs for part in parts), read=read)


@dataclass(frozen=True, eq=False)
class QuantizedMatrix(Matrix):
    form: QuantFormat
    rows: QuantRows
    inputs: int
    order: torch.Tensor | None
    skipped: int
    bias: torch.Tensor | None
    whole_outputs: int = 0  # the height of the whole matrix, if these are one rank's rows

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows.codes), self.inputs

    @property
    def kind(self) -> object:
        return self.form, self.shape, self.order is None

    def dequantized(self, rows: slice | torch.Tensor) -> torch.Tensor:
        """Returns these rows in fp32, with the inputs in their own order."""
        return _in_order(dequantize(self.form, self.rows.select(rows)), self)


def _in_order(stored: torch.Tensor, matrix: QuantizedWeight | QuantizedMatrix) -> torch.Tensor:
    stored = stored[:, matrix.skipped : matrix.skipped + matrix.inputs]
    return stored if matrix.order is None else stored[:, matrix.order.argsort()]


def pack(kernels: Kernels, weight: QuantizedWeight, bias: torch.Tensor | None, whole_outputs: int) -> QuantizedMatrix:
    rows = weight.load(kernels.torch_device)
    order, bias = (None if each is None else kernels.place(each) for each in (weight.order, bias))
    size = weight.outputs * weight.inputs, sum(each.nbytes for each in rows)
    return QuantizedMatrix(
        *QUANTIZED, *size, weight.form, rows, weight.inputs, order, weight.skipped, bias, whole_outputs
    )


def pack_gated(kernels: Kernels, weight: QuantizedWeight, bias: torch.Tensor | None) -> Matrix:
    return kernels.pack(weight, bias)
