"""The state that the GPU's operations share during one pass, and the form of their activations."""

from dataclasses import dataclass, field

import torch

from baton.kernels.activation import Activation
from baton.kernels.gpu import rowwise
from baton.kernels.gpu.batch import Batch
from baton.kernels.gpu.device import Device
from baton.kernels.gpu.matmul import PlainMatrix
from baton.kernels.gpu.tiles import Tiles
from baton.kernels.interface import MaskType
from baton.kernels.operations import OperationTable
from baton.kv_cache.layout import KVLayout

OPERATIONS = OperationTable("Triton", "baton.kernels.gpu.ops")


@dataclass
class LazySum:
    """Rows that the next kernel to read them will add up: the parts in order, then the residual."""

    parts: torch.Tensor  # [parts, rows, width]
    residual: torch.Tensor | None = None  # [rows, width], fp32

    @property
    def is_settled(self) -> bool:
        return self.residual is None and self.parts.shape[0] == 1


@dataclass(kw_only=True)
class Choices(LazySum):
    """The result of `route`."""

    slots: torch.Tensor  # [experts, 1 + rows], int32: how many slots chose each expert, and then their numbers


@dataclass
class PassRequirements:
    """What a forward pass needs for its batches, tuning and checks. Operations fill it in during a dry run."""

    vocab_size: int = 1  # a later pipeline stage looks no token up
    layout: KVLayout | None = None
    positions: int = 512  # as a layer with RoPE sets it. A pipeline stage may have none
    sharing_heads: int = 1  # query heads for each KV head
    is_on_logit_rows: bool = False
    has_adapters: bool = False
    has_axes: bool = False  # in its RoPE
    # Each distinct product, and whether it runs on the logit rows alone.
    products: dict[object, tuple[PlainMatrix, Activation | None, bool]] = field(default_factory=dict)
    grouped: list[PlainMatrix] = field(default_factory=list)  # the experts of each grouped product
    attention_masks: set[MaskType] = field(default_factory=set)


@dataclass
class Launcher:
    device: Device
    dtype: torch.dtype  # of the weights
    tiles: Tiles
    batch: Batch
    survey: PassRequirements | None = None
    is_on_logit_rows: bool = False  # the others have been dropped
    is_on_own_rows: bool = False  # between two `relay_rows`

    @property
    def adapter_blocks(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The results of `blocks_by_slot` for the rows that are left."""
        which = "logit_rows" if self.is_on_logit_rows else "own_rows" if self.is_on_own_rows else "rows"
        return self.batch.adapters.get(which, (self.batch.tokens[:0], self.batch.tokens[:0]))

    @property
    def row_marks(self) -> torch.Tensor:
        """A number for each row that is left, which is negative where the row only pads a graph's batch."""
        return self.batch.logit_rows if self.is_on_logit_rows else self.batch.row_marks

    def settled(self, x: LazySum, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns the sum as one tensor, [rows, width]."""
        if x.is_settled and x.parts.dtype == dtype:
            return x.parts[0]
        return self.write(x, self.device.empty(*x.parts.shape[1:], dtype=dtype))

    def write(self, x: LazySum, out: torch.Tensor, chosen: torch.Tensor | None = None) -> torch.Tensor:
        parts, source_rows, width = x.parts.shape
        rows = source_rows if chosen is None else chosen.shape[0]
        grid, tile = rowwise.cover(rows, width)
        self.device.launch(
            rowwise.settle, grid, x.parts, x.residual, chosen, out, rows, source_rows, parts, width, *tile
        )
        return out

    def residual(self, x: LazySum | None) -> torch.Tensor | None:
        return None if x is None else self.settled(x)

    def parts(self, x: LazySum) -> torch.Tensor:
        return x.parts if x.residual is None else self.settled(x)[None]
