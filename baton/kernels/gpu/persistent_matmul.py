"""The dense product for many rows on cards with TMA, the engine that copies whole tiles into shared memory.

There is one program for each multiprocessor, which takes tiles in turn and loads the next while it finishes the last.
The parts and the order are those of `matmul`, so the bits are too. TMA fills what lies past an edge with zeros.

Descriptors are made on the host and passed by value, so a launch allocates nothing and a CUDA graph keeps them.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels.activation import Activation, is_gated
from baton.kernels.dense import DenseMatrix
from baton.kernels.gpu.architecture import architecture_of, multiprocessors
from baton.kernels.gpu.device import Device
from baton.kernels.gpu.elementary import activate, apply_gate
from baton.kernels.gpu.matmul import MatmulTile, allocate_product, banded_tile, store_tile, with_bias

_ALIGNMENT_BYTES = 16  # TMA's, of the start of each row


def can_multiply(device: Device, x: torch.Tensor, matrix: DenseMatrix) -> bool:
    return architecture_of(device).has_tma and all(map(_suits_tma, (x, matrix.weight)))


def _suits_tma(tensor: torch.Tensor) -> bool:
    row_bytes = tensor.stride(0) * tensor.itemsize
    return tensor.numel() > 0 and tensor.data_ptr() % _ALIGNMENT_BYTES == row_bytes % _ALIGNMENT_BYTES == 0


def multiply(
    device: Device, x: torch.Tensor, matrix: DenseMatrix, activation: Activation | None, tile: MatmulTile
) -> torch.Tensor:
    """Returns what `matmul.multiply` does."""
    out, (tiles, parts), _ = allocate_product(device, x, matrix, activation, tile, None)
    (rows, inputs), gated = x.shape, is_gated(activation)
    assert parts == 1 or inputs // parts % tile.inputs == 0, "a step would reach into the next part"
    written = tile.outputs // 2 if gated else tile.outputs
    operands = (
        TensorDescriptor.from_tensor(tensor, [lines, tile.inputs])
        for tensor, lines in ((x, tile.rows), (matrix.weight, written))
    )
    args = *operands, matrix.bias, out, rows, tiles, -(-inputs // parts // tile.inputs)
    shape = out.shape[2], activation or "", gated, tile.rows, written, tile.inputs
    grid = min(tiles, max(1, multiprocessors(device) // parts)), parts
    # Loading across tiles keeps the buffers while a result is transposed. Only the larger cards have room for both.
    loads_ahead = architecture_of(device).has_async_mma
    device.launch(persistent_product, grid, *args, *shape, loads_ahead, warps=tile.warps, stages=tile.stages)
    return out


@triton.jit(do_not_specialize=["rows", "tiles", "steps"])
def persistent_product(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    tiles: tl.int32,
    steps: tl.int32,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    WRITTEN: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    LOADS_AHEAD: tl.constexpr,
) -> None:
    """A gated product has a chain for its gates and one for its ups, since TMA copies only adjacent lines."""
    tl.assume(steps > 0)  # or the compiler makes a second copy of the flattened loop
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=LOADS_AHEAD):
        first_row, first = banded_tile(tl.cast(tile, tl.int32), rows, OUTPUTS, TILE_ROWS, WRITTEN)
        sums = tl.full([WRITTEN, TILE_ROWS], 0.0, tl.float32)
        ups = tl.full([WRITTEN, TILE_ROWS], 0.0, tl.float32)
        for step in range(steps):
            depth = (tl.program_id(1) * steps + step) * TILE_INPUTS
            inputs = tl.trans(x.load([first_row, depth]))
            sums = tl.dot(weight.load([first, depth]), inputs, sums, input_precision="ieee")
            if IS_GATED:
                ups = tl.dot(weight.load([OUTPUTS + first, depth]), inputs, ups, input_precision="ieee")
        line = tl.minimum(first + tl.arange(0, WRITTEN), OUTPUTS - 1)
        y = with_bias(sums, bias, line)
        if IS_GATED:
            y = apply_gate(y, with_bias(ups, bias, OUTPUTS + line), ACTIVATION)
        elif ACTIVATION != "":
            y = activate(y, ACTIVATION)
        store_tile(y, out, rows, first_row + tl.arange(0, TILE_ROWS), first, OUTPUTS)
