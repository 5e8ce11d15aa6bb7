"""Turns a model's forward pass into a table of operations, and gives each result a buffer."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from baton.kernels.activation import Activation
from baton.kernels.cpu import memory, records
from baton.kernels.cpu.attention import KEY_TILE, attention_scratch_floats
from baton.kernels.cpu.linear import depths_per_part, linear_scratch_floats, rows_per_block, widen_from_rows
from baton.kernels.cpu.packing import PackedMatrix
from baton.kernels.cpu.records import STRIP
from baton.kernels.cpu.vectors import LANES
from baton.kernels.interface import KVCache, Move, Rotary, Sees

_ACTIVATIONS = {"silu": records.SWIGLU, "gelu_tanh": records.GEGLU, "gelu_new": records.TANH_GELU}
_ACTIVATIONS |= {"gelu": records.GELU, "relu": records.RELU, "tanh": records.TANH}
_SEES = {"earlier": records.SEES_EARLIER, "target": records.SEES_TARGET, "source": records.SEES_SOURCE}
_NO_WINDOW = 1 << 40


@dataclass(eq=False)
class Value:
    """Rows that an operation will produce."""

    width: int
    on_logit_rows: bool

    @property
    def stride(self) -> int:
        return max(STRIP, self.width + -self.width % STRIP)


@dataclass(frozen=True)
class Relay:
    """A pause between two runs of the table."""

    move: Move
    source: torch.Tensor
    target: torch.Tensor
    on_logit_rows: bool


class ProgramRecorder:
    """Implements `Ops` by writing the calls down."""

    def __init__(self) -> None:
        self.scratch_floats = 1
        self.weight_dtypes: set[torch.dtype] = set()
        self.kv_dtypes: set[torch.dtype] = set()
        self._calls: list[dict[str, Any]] = []

    def embed(self, table: PackedMatrix, scale: float = 1.0) -> Value:
        return self._record(records.EMBED, Value(table.inputs, False), scale=scale, **self._matrix_fields(table))

    def rms_norm(self, x: Value, gain: torch.Tensor, eps: float, residual: Value | None = None) -> Value:
        fields = {"weights": F.pad(gain.float(), (0, LANES)), "scale": eps, "residual": residual or 0}
        return self._record(records.RMS_NORM, Value(x.width, x.on_logit_rows), source=x, **fields)

    def layer_norm(self, x: Value, gain: torch.Tensor, bias: torch.Tensor, eps: float) -> Value:
        fields = {"weights": F.pad(gain.float(), (0, LANES)), "bias": F.pad(bias.float(), (0, LANES)), "scale": eps}
        return self._record(records.LAYER_NORM, Value(x.width, x.on_logit_rows), source=x, **fields)

    def norm_heads(self, x: Value, gains: torch.Tensor, eps: float) -> Value:
        fields = {"weights": gains.float().contiguous(), "normed_heads": len(gains), "head_dim": gains.shape[1]}
        return self._record(records.NORM_HEADS, Value(x.width, x.on_logit_rows), source=x, scale=eps, **fields)

    def linear(self, x: Value, weights: PackedMatrix, residual: Value | None = None) -> Value:
        return self._product(records.NO_ACTIVATION, x, weights, residual)

    def activated_linear(self, x: Value, weights: PackedMatrix, activation: Activation) -> Value:
        return self._product(_ACTIVATIONS[activation], x, weights, None)

    def rope_and_store(self, qkv: Value, rotary: Rotary, cache: KVCache, layer: int) -> Value:
        spec = cache.layout.spec_of(layer)
        queries = Value(qkv.width - 2 * spec.kv_heads * spec.head_dim, False)
        fields = self._cache_fields(cache, layer)
        return self._record(records.ROPE_AND_STORE, queries, source=qkv, cos=rotary.cos, sin=rotary.sin, **fields)

    def attend(
        self,
        queries: Value,
        cache: KVCache,
        layer: int,
        scale: float,
        sees: Sees = "earlier",
        bias: torch.Tensor | None = None,
    ) -> Value:
        spec = cache.layout.spec_of(layer)
        needed = attention_scratch_floats(queries.width // spec.head_dim // spec.kv_heads, spec.head_dim)
        self.scratch_floats = max(self.scratch_floats, needed)
        fields = self._cache_fields(cache, layer) | {"sees": _SEES[sees]}
        if bias is not None:  # its ends are repeated, so that a tile's entries always lie side by side
            fields |= {"bias": F.pad(bias.float(), (KEY_TILE, KEY_TILE - 1), "replicate"), "reach": bias.shape[1] // 2}
        return self._record(records.ATTEND, Value(queries.width, False), source=queries, scale=scale, **fields)

    def keep_logit_rows(self, x: Value) -> Value:
        return self._record(records.KEEP_LOGIT_ROWS, Value(x.width, True), source=x)

    def relay(self, x: Value | None, width: int, move: Move) -> Value:
        target = Value(width, x is not None and x.on_logit_rows)
        self._calls.append({"move": move, "source": x, "target": target})
        return target

    def assemble(
        self, result: Value, max_tokens: int, max_logit_rows: int
    ) -> tuple[list[np.ndarray | Relay], torch.Tensor]:
        """The pass in order, and the buffer of `result`. Its tables point into memory that this recorder holds."""
        last_use = {v: i for i, call in enumerate(self._calls) for v in call.values() if isinstance(v, Value)}
        last_use[result] = len(self._calls)
        self._buffers: dict[Value, torch.Tensor] = {}
        spare: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)

        def shape_of(value: Value) -> tuple[int, int]:
            return max_logit_rows if value.on_logit_rows else max_tokens, value.stride

        def rows_of(value: Value) -> torch.Tensor:
            return self._buffers[value][:, : value.width]

        for index, call in enumerate(self._calls):
            shape = shape_of(call["target"])
            self._buffers[call["target"]] = spare[shape].pop() if spare[shape] else memory.zeros(shape, torch.float32)
            for value in {field for field in call.values() if isinstance(field, Value) and last_use[field] == index}:
                spare[shape_of(value)].append(self._buffers[value])
        program: list[np.ndarray | Relay] = []
        for are_relays, calls in itertools.groupby(self._calls, lambda call: "move" in call):
            if not are_relays:
                program.append(self._table_of(list(calls)))
                continue
            for call in calls:
                target = rows_of(call["target"])
                source = rows_of(call["source"]) if call["source"] else target[:, :0]
                program.append(Relay(call["move"], source, target, call["target"].on_logit_rows))
        return program, rows_of(result)

    def _table_of(self, calls: list[dict[str, Any]]) -> np.ndarray:
        table = np.zeros(len(calls), records.OPERATION)
        for index, call in enumerate(calls):
            for name, field in call.items():
                held = self._buffers[field] if isinstance(field, Value) else field
                table[name][index] = held.data_ptr() if isinstance(held, torch.Tensor) else held
        products = np.flatnonzero(table["code"] == records.LINEAR)
        table["next_product"] = np.append(products, -1)[np.searchsorted(products, range(len(table)), "right")]
        return table

    def _product(self, activation: int, x: Value, weights: PackedMatrix, residual: Value | None) -> Value:
        assert x.width == weights.inputs
        assert residual is None or (residual.width, residual.on_logit_rows) == (weights.outputs, x.on_logit_rows)
        self.scratch_floats = max(self.scratch_floats, linear_scratch_floats(x.width))
        return self._record(
            records.LINEAR,
            Value(weights.outputs, x.on_logit_rows),
            activation=activation,
            source=x,
            residual=residual or 0,
            part_depths=depths_per_part(x.width),
            block_rows=rows_per_block(x.width),
            **self._matrix_fields(weights),
        )

    def _record(self, code: int, target: Value, **fields: Any) -> Value:
        fields.update(code=code, on_logit_rows=target.on_logit_rows)
        fields.update(target=target, target_width=target.width, target_stride=target.stride)
        if source := fields.get("source"):
            fields.update(source_width=source.width, source_stride=source.stride)
        self._calls.append(fields)
        return target

    def _matrix_fields(self, matrix: PackedMatrix) -> dict[str, Any]:
        panels = matrix.panels
        self.weight_dtypes.add(panels.dtype)
        return {
            "weights": panels,
            "bias": matrix.bias,
            "strips": panels.shape[1],
            "steps": panels.shape[2],
            "step_depths": panels.shape[4],
            "panel_bytes": panels.stride(1) * panels.itemsize,
            "widen_from_rows": widen_from_rows(panels.dtype),
        }

    def _cache_fields(self, cache: KVCache, layer: int) -> dict[str, Any]:
        assert cache.layout.tokens_per_block % LANES == 0 and KEY_TILE % cache.layout.tokens_per_block == 0
        self.kv_dtypes.add(cache.data.dtype)
        spec = cache.layout.spec_of(layer)
        return {
            "cache": cache.of_layer(layer),
            "groups": cache.layout.groups,
            "group": cache.layout.place_of(layer)[0],
            "window": spec.window or _NO_WINDOW,
            "first_position": cache.layout.first_position,
            "block_stride": cache.data.stride(0),
            "tokens_per_block": cache.layout.tokens_per_block,
            "block_shift": cache.layout.tokens_per_block.bit_length() - 1,
            "kv_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
        }
