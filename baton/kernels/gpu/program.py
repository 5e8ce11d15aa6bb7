"""A prepared forward pass: launched one kernel at a time, or, where every span is short, replayed as a CUDA graph."""

import bisect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from baton.kernels.activation import Activation
from baton.kernels.gpu import attention
from baton.kernels.gpu.batch import Batch, BatchLayout, graph_words
from baton.kernels.gpu.device import Device
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, PassRequirements
from baton.kernels.gpu.matmul import PlainMatrix
from baton.kernels.gpu.tiles import Tiles
from baton.kernels.interface import Ops, TokenSpan
from baton.kv_cache.span_state import MAX_DRAFT_TOKENS


class _DryRun(Device):
    """A device that runs nothing, so that a pass over no tokens only shows what it would launch."""

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, warps: int = 4, stages: int = 1) -> None:
        pass

    def queue(self, work: Callable[[], None]) -> None:
        pass


class Program:
    def __init__(
        self, device: Device, dtype: torch.dtype, forward: Callable[[Ops], Any], max_tokens: int, max_logit_rows: int
    ) -> None:
        self.device, self.dtype, self.forward = device, dtype, forward
        self.max_tokens, self.max_logit_rows = max_tokens, max_logit_rows
        self.tiles = Tiles()
        self.survey = PassRequirements()
        self.width: int = forward(self.dry_ops(self.survey)).parts.shape[2]
        self.replays = 0
        self._graphs: dict[int, Callable[[], None]] = {}  # by rows
        self._sizes: list[int] = []
        self._pads = False
        self._words = self._output = device.empty(0)  # what every graph reads, and writes

    def __call__(self, spans: Sequence[TokenSpan], meanwhile: Callable[[], None] | None = None) -> torch.Tensor:
        layout = self.lay_out(spans)
        rows = len(layout.tokens)
        assert rows <= self.max_tokens and len(layout.logit_rows) <= self.max_logit_rows
        with self.device.active():
            size = self._graph_size(rows) if layout.suits_a_graph else 0
            if size and len(words := layout.padded(size)[0]) <= len(self._words):
                self.device.upload(words, into=self._words)
                self._graphs[size]()
                self.replays += 1
                result = self._output[: len(layout.logit_rows) if self.survey.is_on_logit_rows else rows]
            else:
                result = self.launch(layout.send(self.device))
        if meanwhile:
            meanwhile()
        return result

    def dry_ops(self, survey: PassRequirements | None = None) -> Ops:
        """Returns operations that run nothing, over no tokens."""
        dry = _DryRun(torch.device("cpu"), "none", "a dry run")
        nothing = BatchLayout([], [attention.AttentionTile(1, 0, 0)], 1).send(dry)
        return OPERATIONS.bind(Launcher(dry, self.dtype, Tiles(), nothing, survey))

    def lay_out(self, spans: Sequence[TokenSpan], shapes: Sequence[attention.AttentionTile] = ()) -> BatchLayout:
        kv = self.survey.layout
        shapes = shapes or (self.tiles.of_attention(kv) if kv else [attention.AttentionTile(self.max_tokens, 0, 0)])
        return BatchLayout(spans, shapes, self.survey.sharing_heads, self.survey.has_adapters, self.survey.has_axes)

    def launch(self, batch: Batch, into: torch.Tensor | None = None) -> torch.Tensor:
        launcher = Launcher(self.device, self.dtype, self.tiles, batch)
        result = self.forward(OPERATIONS.bind(launcher))
        return launcher.settled(result) if into is None else launcher.write(result, into)

    @property
    def products(self) -> list[tuple[PlainMatrix, Activation | None, int]]:
        """Each distinct product, and the most rows that it gets."""
        return [
            (matrix, activation, self.max_logit_rows if is_on_logit_rows else self.max_tokens)
            for matrix, activation, is_on_logit_rows in self.survey.products.values()
        ]

    def tune(self) -> None:
        """Times every product's tiles afresh, whatever is stored."""
        for matrix, activation, most_rows in self.products:
            self.tiles.tune(self.device, matrix, self.dtype, activation, most_rows)

    def capture(self, sizes: Sequence[int], pads: bool) -> None:
        """Captures a CUDA graph for each size. The batches are all padding, so the pool is not touched."""
        self._graphs, self._pads = {}, pads
        self._sizes = sorted({size for size in sizes if size <= self.max_tokens})
        if not (self._sizes and (kv := self.survey.layout)):
            self._sizes = []
            return
        device, most, positions = self.device, self._sizes[-1], self.survey.positions
        entries = kv.logical_blocks_for(positions) * kv.groups + 2 * kv.state_blocks(MAX_DRAFT_TOKENS)
        self._words = device.empty(graph_words(most, entries), dtype=torch.int32)
        self._output = device.empty(most, self.width)
        nothing = self.lay_out([])
        for size in reversed(self._sizes):  # the smaller ones then fit in the memory of the largest
            device.upload(nothing.padded(size)[0], into=self._words)
            batch = nothing.graph_batch(size, self._words, -(-positions // attention.SPLIT_KEYS))
            work = partial(self.launch, batch, self._output)
            work()  # loads the kernels, which a capture must not
            self._graphs[size] = device.capture(work)

    @property
    def tuning(self) -> tuple[Tiles, list[int], bool]:
        """The tiles, and the arguments of `capture`."""
        return self.tiles, self._sizes, self._pads

    def _graph_size(self, rows: int) -> int:
        """Returns the rows of the graph that runs this many, or 0 if none fits."""
        index = bisect.bisect_left(self._sizes, rows)
        size = self._sizes[index] if index < len(self._sizes) else 0
        return size if self._pads or size == rows else 0
