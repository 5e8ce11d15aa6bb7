"""The integer instructions of other CPUs, as their manuals define them, in code that any CPU runs."""

import ctypes
import re
import struct

import numpy as np
from llvmlite import ir

from baton.kernels.cpu.quantized.emitter import Emitter
from baton.kernels.cpu.vectors import I16, I32, I64


def _products(b, left, right, run, is_left_signed=True):
    """Multiplies lane by lane in 32 bits, and adds each `run` of neighbours."""
    wide = ir.VectorType(I32, left.type.count)
    return _runs(b, b.mul((b.sext if is_left_signed else b.zext)(left, wide), b.sext(right, wide)), run)


def _runs(b, terms, run):
    total, *others = (b.pick(terms, terms, range(first, terms.type.count, run)) for first in range(run))
    for other in others:
        total = b.add(total, other)
    return total


def _saturated_pairs(b, left, right):
    sums = _products(b, left, right, 2, is_left_signed=False)
    for relation, limit in (">", sums.type(32767)), ("<", sums.type(-32768)):
        sums = b.select(b.icmp_signed(relation, sums, limit), limit, sums)
    return b.trunc(sums, ir.VectorType(I16, sums.type.count))


def _look_up(b, table, indices):
    """Each 16 bytes have a table of their own, and no index is above 15."""
    found = table
    for index in range(16):
        entry = b.pick(table, table, [lane // 16 * 16 + index for lane in range(table.type.count)])
        found = b.select(b.icmp_unsigned("==", indices, indices.type(index)), entry, found)
    return found


_INSTRUCTIONS = {
    "vpdpbusd": lambda b, sums, left, right: b.add(sums, _products(b, left, right, 4, is_left_signed=False)),
    "sdot": lambda b, sums, left, right: b.add(sums, _products(b, left, right, 4)),
    r"pmaddubs|pmadd\.ub": _saturated_pairs,
    r"pmaddw|pmadd\.wd": lambda b, left, right: _products(b, left, right, 2),
    "saddlp": lambda b, shorts: _runs(b, b.sext(shorts, ir.VectorType(I32, shorts.type.count)), 2),
    "pshuf|tbl1": _look_up,
}


class PortableEmitter(Emitter):
    def intrinsic(self, name, result, *args):
        for pattern, emit in _INSTRUCTIONS.items():
            if re.search(pattern, name):
                return self.call(self.module.globals.get(name) or self._define(name, emit, result, args), args)
        return super().intrinsic(name, result, *args)

    def pinned(self, value):
        return value

    def _define(self, name, emit, result, args):
        """Writes an instruction as a function. In line, its thousands of uses would take a minute to compile."""
        function = ir.Function(self.module, ir.FunctionType(result, [each.type for each in args]), name)
        function.linkage = "internal"
        with self.goto_block(function.append_basic_block()):
            self.ret(emit(self, *function.args))
        return function


class MatrixUnit:
    """One thread's AMX registers. It notes each use that the real unit would fault on."""

    _NAMES = "ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tilestored64", "tdpbssd"

    def __init__(self):
        self.tiles, self.faults, self.products = None, [], 0
        self._entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self._run)

    def emit_instruction(self, b, name, *args):
        numbers = [b.ptrtoint(each, I64) if each.type.is_pointer else b.zext(each, I64) for each in args]
        kind = ir.FunctionType(ir.VoidType(), [I64] * 4).as_pointer()
        entry = b.inttoptr(I64(ctypes.cast(self._entry, ctypes.c_void_p).value), kind)
        b.call(entry, [I64(self._NAMES.index(name)), *numbers, *[I64(0)] * (3 - len(args))])

    def _run(self, number, *args):
        try:
            getattr(self, f"_{self._NAMES[number]}")(*args)
        except Exception as error:
            self.faults.append(error)

    def _ldtilecfg(self, address, *_):
        config = ctypes.string_at(address, 64)
        widths, heights = struct.unpack_from("<16H", config, 16), config[48:]
        assert config[:16] == b"\1".ljust(16, b"\0") and not any(widths[8:]) and not any(heights[8:])
        assert max(widths) <= 64 and max(heights) <= 16
        self.tiles = [np.zeros(shape, np.int8) for shape in zip(heights, widths, strict=True)]

    def _tilerelease(self, *_):
        self.tiles = None

    def _tilezero(self, tile, *_):
        self.tiles[tile][:] = 0

    def _tileloadd64(self, tile, address, stride):
        for number, row in enumerate(self.tiles[tile]):
            ctypes.memmove(row.ctypes.data, address + number * stride, len(row))

    def _tilestored64(self, tile, address, stride):
        for number, row in enumerate(self.tiles[tile]):
            ctypes.memmove(address + number * stride, row.ctypes.data, len(row))

    def _tdpbssd(self, *numbers):
        assert len(set(numbers)) == 3
        sums, left, right = (self.tiles[number] for number in numbers)
        quads = left.reshape(len(left), -1, 4).astype(np.int32), right.reshape(len(right), -1, 4).astype(np.int32)
        sums.view(np.int32)[:] += np.einsum("mki,kni->mn", *quads)
        self.products += 1
