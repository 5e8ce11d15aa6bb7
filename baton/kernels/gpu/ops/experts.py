"""The grouped product of a layer's experts, which is the plain product's kernel with other rows, and their sum."""

import triton
import triton.language as tl

from baton.kernels.activation import Activation
from baton.kernels.dense import DENSE_FORMATS
from baton.kernels.experts import ExpertMatrices, stack_plain
from baton.kernels.gpu.launcher import OPERATIONS, Choices, Launcher, LazySum
from baton.kernels.gpu.matmul import Grouping
from baton.kernels.gpu.rowwise import cover, own_tile
from baton.kernels.gpu.tiles import multiply
from baton.kernels.quantized import QUANTIZED

_FORMATS = *DENSE_FORMATS, *QUANTIZED

OPERATIONS.register(_FORMATS, "stack_experts")(stack_plain)


@OPERATIONS.register(_FORMATS)
def expert_linear(
    gpu: Launcher, x: LazySum, choices: Choices, experts: ExpertMatrices, activation: Activation | None = None
) -> LazySum:
    if survey := gpu.survey:
        survey.grouped.append(experts.stacked)
    rule, held = experts.rule, experts.held
    rows_each = choices.parts.shape[1] * rule.top_k / rule.experts
    tile = gpu.tiles.for_product(experts.stacked, gpu.dtype, activation, int(2 * rows_each))  # most then need one tile
    grouping = Grouping(choices.parts[0], choices.slots, held)
    return LazySum(multiply(gpu.device, gpu.settled(x, gpu.dtype), experts.stacked, activation, tile, grouping))


@OPERATIONS.register()
def add_experts(gpu: Launcher, y: LazySum, choices: LazySum, held: range, start: LazySum | None) -> LazySum:
    (_, rows, fields), width = choices.parts.shape, y.parts.shape[2]
    out, (grid, tile) = gpu.device.empty(1, rows, width), cover(rows, width)
    args = gpu.settled(y), choices.parts, gpu.residual(start), out, rows, held.start, held.stop
    gpu.device.launch(add_slots, grid, *args, fields // 2, width, *tile)
    return LazySum(out)


@triton.jit(do_not_specialize=["rows", "first_expert", "end_expert"])
def add_slots(
    y: tl.tensor,
    choices: tl.tensor,
    start: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    first_expert: tl.int32,
    end_expert: tl.int32,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, live = own_tile(rows, WIDTH, ROWS, COLUMNS)
    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    if start is not None:
        total = tl.load(start + row * WIDTH + column, live, 0.0)
    for choice in tl.static_range(TOP_K):
        own = choices + row * (2 * TOP_K) + choice
        expert, weight = tl.load(own, row < rows, -1.0).to(tl.int32), tl.load(own + TOP_K, row < rows, 0.0)
        is_held = live & (expert >= first_expert) & (expert < end_expert)
        term = weight * tl.load(y + (row * TOP_K + choice) * WIDTH + column, is_held, 0.0)
        total = tl.where(is_held, total + term, total)
    tl.store(out + row * WIDTH + column, total, live)
