"""The one matrix product under the linear layers and attention.

Order: each output is a single chain of fused multiply-adds over the depth, ascending. Tiles only choose which
outputs are in registers together.

The right operand is read in panels of 16 columns. A step of a panel is one depth, but for packed bf16 weights
two: a 32-bit word a column, the even depth in its high half. That is the half which the x86 bf16 dot
instruction adds first, and a product of two bf16 is exact in fp32, so that instruction and FMA give the same bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.target import TARGET
from baton.kernels.cpu.vectors import (
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    Pointer,
    address_of,
    emit_call,
    emit_fma,
    emit_load,
    emit_narrow,
    emit_prefetch,
    emit_splat,
    emit_store,
    emit_widen,
    vector,
)

TILE_ROWS = 6
MAX_DEPTH = 320  # of one call, so that a panel stays in the L1 cache; a longer chain is continued by the next call
# Rows of the left operand are a constant apart, so that a tile addresses all of them from one register.
LEFT_STRIDE = MAX_DEPTH + LANES
_PAIRS = "bfloat16_pairs"
_ACCUMULATORS = TARGET.accumulators


def _tallest_tile(element: str) -> int:
    """Returns the most rows in a tile. Widening 16-bit weights takes the multipliers' ports; more rows amortize it."""
    is_widened = element == "float16" or (element == _PAIRS and not TARGET.bf16_dot)
    if _ACCUMULATORS == TILE_ROWS:  # splitting pairs takes registers
        return TILE_ROWS - (element == _PAIRS)
    return 2 * TILE_ROWS if is_widened else TILE_ROWS


def _shapes(element: str) -> list[tuple[int, int]]:
    heights = range(1, _tallest_tile(element) + 1)
    return [(rows, panels) for rows in heights for panels in (1, 2, 4) if rows * panels <= _ACCUMULATORS]


class _BFloat(ir.Type):
    """LLVM's bfloat type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def emit_bf16_dot(b: Any, sums: Any, left: Any, right: Any) -> Any:
    pairs = ir.VectorType(_BFloat(), 2 * LANES)
    return emit_call(
        b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, b.bitcast(left, pairs), b.bitcast(right, pairs)
    )


def _emit_words(b: Any, panel: Any) -> Any:
    return b.load(b.bitcast(panel, INTS.as_pointer()), align=4)


def _emit_depths(b: Any, element: str, panel: Any) -> list[Any]:
    """Loads the step that `panel` points at, as one fp32 vector for each of its depths."""
    if element != _PAIRS:
        return [emit_load(b, panel, element)]
    words = _emit_words(b, panel)
    return [b.bitcast(half, FLOATS) for half in (b.and_(words, INTS(-65536)), b.shl(words, INTS(16)))]


def emit_step(b: Any, element: str, sums: list[list[Any]], rows: list[Any], panels: list[Any]) -> list[list[Any]]:
    """Adds one step to sums[row][panel]; `rows` and `panels` point at that step."""
    if element == _PAIRS and TARGET.bf16_dot:
        words = [_emit_words(b, panel) for panel in panels]
        pairs = [emit_splat(b, b.load(b.bitcast(row, I32.as_pointer()))) for row in rows]
        return [
            [emit_bf16_dot(b, s, x, word) for s, word in zip(line, words, strict=True)]
            for line, x in zip(sums, pairs, strict=True)
        ]
    for offset, columns in enumerate(zip(*(_emit_depths(b, element, panel) for panel in panels), strict=True)):
        added = []
        for line, row in zip(sums, rows, strict=True):
            x = emit_splat(b, b.load(b.gep(row, [I64(offset)])))
            added.append([emit_fma(b, x, column, s) for s, column in zip(line, columns, strict=True)])
        sums = added
    return sums


def _emit_tile(b: Any, element: str, args: Any, height: int, width: int) -> None:
    left, right, step_stride, panel_stride, steps, start, start_stride, out, out_stride, ahead, ahead_bytes = args
    left_step = 2 if element == _PAIRS and not TARGET.bf16_dot else 1
    rows = [b.gep(left, [I64(row * LEFT_STRIDE)]) for row in range(height)]
    panels = [b.gep(right, [b.mul(panel_stride, I64(panel))]) for panel in range(width)]

    def grid(corner: Any, stride: Any) -> list[list[Any]]:
        lines = [b.gep(corner, [b.mul(stride, I64(row))]) for row in range(height)]
        return [[b.gep(line, [I64(panel * LANES)]) for panel in range(width)] for line in lines]

    initial = [[emit_load(b, address, "float32") for address in line] for line in grid(start, start_stride)]
    entry, loop, done = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(loop)

    b.position_at_end(loop)
    step = b.phi(I64)
    before = [[b.phi(FLOATS) for _ in line] for line in initial]
    upcoming = b.inttoptr(b.add(ahead, b.mul(step, ahead_bytes)), right.type)
    for panel in range(width):
        emit_prefetch(b, b.gep(upcoming, [b.mul(panel_stride, I64(panel))]))
    rows_now = [b.gep(row, [b.mul(step, I64(left_step))]) for row in rows]
    after = emit_step(b, element, before, rows_now, [b.gep(panel, [b.mul(step, step_stride)]) for panel in panels])
    following = b.add(step, I64(1))
    step.add_incoming(I64(0), entry)
    step.add_incoming(following, loop)
    b.cbranch(b.icmp_signed("<", following, steps), loop, done)

    b.position_at_end(done)
    outputs = grid(out, out_stride)
    for row in range(height):
        for panel in range(width):
            before[row][panel].add_incoming(initial[row][panel], entry)
            before[row][panel].add_incoming(after[row][panel], loop)
            emit_store(b, outputs[row][panel], after[row][panel])


def emit_switch(
    b: Any, height: Any, width: Any, shapes: list[tuple[int, int]], emit_tile: Callable[[int, int], None]
) -> None:
    """Emits a tile for each of the shapes, and a jump to the one of this height and width."""
    done = b.append_basic_block()
    switch = b.switch(b.add(b.mul(height, I64(8)), width), done)
    for rows, panels in shapes:
        case = b.append_basic_block()
        switch.add_case(I64(rows * 8 + panels), case)
        b.position_at_end(case)
        emit_tile(rows, panels)
        b.branch(done)
    b.position_at_end(done)


@intrinsic
def _tile(typing_context: Any, height: Any, width: Any, operands: Any) -> Any:
    """Runs the loop generated for this shape."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        values = [b.extract_value(args[2], index) for index in range(len(operands))]
        element = operands[1].element
        emit_switch(b, args[0], args[1], _shapes(element), partial(_emit_tile, b, element, values))

    return types.none(types.int64, types.int64, operands), emit


@intrinsic
def _accumulators(typing_context: Any, right: Any) -> Any:
    """Returns how many sums a tile may hold. Splitting bf16 pairs takes registers, which only AVX-512 can spare."""
    count = _ACCUMULATORS - (right.element == _PAIRS and _ACCUMULATORS == TILE_ROWS)
    return types.int64(right), lambda context, b, _, args: I64(count)


@intrinsic
def _tile_rows(typing_context: Any, right: Any) -> Any:
    return types.int64(right), lambda context, b, _, args: I64(_tallest_tile(right.element))


@kernel
def multiply(left: Any, right: Any, start: Any, out: Any, ahead: Any) -> None:
    """Computes out = start + left @ right. Strides count elements.

    left:  (pointer, rows), written by `store_operand` where `right` is packed weights
    right: (pointer, step stride, panel stride, steps, panels); at least one step
    start: (pointer, row stride), where each chain begins. It may be `out`, or one row with stride 0
    out:   (pointer, row stride)
    ahead: (address, bytes) that the caller reads after the first panel, and so on at the panels' stride for the
           others. They are prefetched evenly while this product runs
    """
    left_at, rows = left
    right_at, step_stride, panel_stride, steps, panels = right
    start_at, start_stride = start
    out_at, out_stride = out
    ahead_start, ahead_total = ahead
    tiles = (rows + _tile_rows(right_at) - 1) // _tile_rows(right_at)
    # Evenly, since a last tile of few rows would wait on its own sums.
    height, width = rows if tiles == 1 else (rows + tiles - 1) // tiles, 4
    taller = rows - tiles * (height - 1)
    while width > 1 and (width * height > _accumulators(right_at) or panels & (width - 1)):
        width //= 2
    steps_on_panel = tiles * steps
    ahead_bytes = (ahead_total + steps_on_panel - 1) // steps_on_panel if ahead_total else 0
    for panel in range(0, panels, width):
        ahead_at = ahead_start + (address_of(right_at + panel * panel_stride) - address_of(right_at))
        row = 0
        for tile in range(tiles):
            own_height = height - (tile >= taller)
            operands = (
                left_at + row * LEFT_STRIDE,
                right_at + panel * panel_stride,
                step_stride,
                panel_stride,
                steps,
                start_at + (row * start_stride + panel * LANES),
                start_stride,
                out_at + (row * out_stride + panel * LANES),
                out_stride,
                ahead_at,
                ahead_bytes,
            )
            _tile(own_height, width, operands)
            row += own_height
            ahead_at += ahead_bytes * steps


@intrinsic
def store_operand(typing_context: Any, row: Any, column: Any, value: Any, weights: Any) -> Any:
    """Writes 16 columns of a left operand, in the form that these weights' tiles read."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        target, index, lanes, _ = args
        if weights.element != _PAIRS:
            emit_store(b, b.gep(target, [index]), lanes)
            return
        rounded = emit_narrow(b, lanes, "bfloat16")
        if TARGET.bf16_dot:
            even_high = b.shuffle_vector(rounded, rounded, INTS([lane ^ 1 for lane in range(LANES)]))
            emit_store(b, b.gep(target, [b.lshr(index, I64(1))]), even_high)
        else:
            emit_store(b, b.gep(target, [index]), emit_widen(b, rounded, "bfloat16"))

    return types.none(Pointer("float32"), types.int64, vector, weights), emit


@intrinsic
def widen_step(typing_context: Any, step: Any, target: Any) -> Any:
    """Copies one step of a panel into an fp32 panel."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        for depth, lanes in enumerate(_emit_depths(b, step.element, args[0])):
            emit_store(b, b.gep(args[1], [I64(depth * LANES)]), lanes)

    return types.none(step, target), emit
