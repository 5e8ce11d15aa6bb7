"""Each weight format, and LoRA, in a short pass that has every operation which takes a matrix."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from baton.gpu_check.context import TOLERANCE, Context, closeness, guarded, same_bits, start_up
from baton.gpu_check.engines import TOKENS_PER_BLOCK
from baton.gpu_check.parts import Finding
from baton.kernels.by_head import HeadMatrices
from baton.kernels.experts import ExpertMatrices, Router
from baton.kernels.interface import DTYPES, Kernels, Matrix, Ops, Rotary, Rows, TokenSpan
from baton.kernels.joined import JoinedMatrix
from baton.kernels.lora import ADAPTED, RANK_UNIT, AdaptedMatrix, LoraSlots, LoraTerm
from baton.kernels.noise import some_tokens
from baton.kernels.quantized import BLOCK, WHOLE_ROW, QuantFormat, QuantizedWeight, QuantRows
from baton.kernels.routing import RoutingRule
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.spec import attention_spec
from baton.models.weights import gguf_types

QUANTIZED_FORMATS = {name.lower(): form for name, (form, _) in gguf_types.TYPES.items()} | {
    "fp8": QuantFormat(8, "fp8", WHOLE_ROW, "float32"),
    "fp8_block": QuantFormat(8, "fp8", 128, "float32"),
    "nvfp4": QuantFormat(4, "fp4", WHOLE_ROW, "float32", group=16, subscale="fp8"),
    "awq": QuantFormat(4, span=128, minimum="zero_point"),
    "gptq": QuantFormat(4, span=128),  # with its inputs reordered
    "int8": QuantFormat(8, span=WHOLE_ROW, scale="bfloat16"),
}
# Tensor cores for FP8 round the inputs to four bits, in each product of the pass.
_TOLERANCES = {"float16": 0.01, "float32": 1e-4, "fp8": 0.25, "fp8_block": 0.25}
_EXPERTS, _HEADS = 3, 2
ADAPTER_SLOTS = 2, 3  # the check at start-up takes slot 1


def check(context: Context, *names: str) -> Iterator[Finding]:
    for name in names:
        yield from guarded(name, _check(context, name))


def random_weight(name: str, outputs: int, inputs: int, dtype: torch.dtype, is_table: bool = False) -> Any:
    """Returns weights in a format, or else in `dtype`, that keep a row's length about as it is."""
    random = np.random.default_rng([outputs, inputs])
    if not (form := QUANTIZED_FORMATS.get(name)):
        return (torch.from_numpy(random.standard_normal((outputs, inputs), np.float32)) * inputs**-0.5).to(dtype)

    def codes(bits: int, is_fp8: bool, *shape: int) -> np.ndarray:
        drawn = random.integers(0, 1 << bits, shape, np.uint8)
        return drawn & 0xBF if is_fp8 else drawn  # which leaves out NaN, and all but the levels under 2

    spans, groups = -(-inputs // form.span), -(-inputs // BLOCK) * BLOCK // form.group
    largest = {"linear": 1 << form.bits, "iq4": 128, "fp4": 12, "fp8": 1}[form.levels]
    largest *= {"": 1, "int8": 64, "nibbles": 8, "fp8": 1}[form.subscale]
    # Scales are alike in size, or a few outputs would outweigh the rest, and their rounding would decide a row's error.
    sizes = random.uniform(-1, 1, (outputs, spans, form.scales_a_span))
    sizes += 2 * np.sign(sizes)
    scales = torch.from_numpy(sizes / largest * inputs**-0.5)
    if form.minimum == "zero_point":
        scales[..., 1] = torch.from_numpy(codes(form.bits, False, outputs, spans))
    subscales = codes(8, form.subscale == "fp8", outputs, groups, form.subscales_a_group) if form.subscale else None
    rows = QuantRows.of(form, codes(form.bits, form.levels == "fp8", outputs, inputs), scales, subscales)
    order = torch.from_numpy(random.permutation(inputs)).int() if name == "gptq" and not is_table else None
    return QuantizedWeight(form, outputs, inputs, lambda first, end: rows.select(slice(first, end)), order)


class FormatPass:
    """A lookup, a product, a gated one and a mixture of experts. It ends in the cache, as a checked pass must."""

    def __init__(self, context: Context, name: str, kernels: Kernels, dtype: str) -> None:
        self._name, self._kernels, self._dtype = name, kernels, DTYPES[dtype]
        self.width = width = context.sized(4096, 288 if name in QUANTIZED_FORMATS else 32)  # past a span of 256
        self.vocab_size, inner, self.most_rows = context.sized((512, 1024, 512), (16, 64, 12))
        self._table = kernels.pack(random_weight(name, self.vocab_size, width, self._dtype, is_table=True))
        hidden = context.sized(width, 32)
        self.product, self._gated = self._matrix(hidden, width), self._matrix(2 * inner, hidden, is_gated=True)
        self._gains = {size: kernels.place(torch.ones(size)) for size in (width, hidden, inner)}
        self._sizes, self.product_shape = (hidden, inner), (hidden, width)
        rule, counts = RoutingRule(_EXPERTS, 2), kernels.place(torch.zeros(_EXPERTS, dtype=torch.int64))
        choosing = kernels.place(random_weight("", _EXPERTS, inner, torch.float32))
        self._router = Router(rule, choosing, load=counts, scales=kernels.place(torch.ones(_EXPERTS)))
        self._up, self._down = self._experts(rule, 2 * inner, inner, True), self._experts(rule, inner, inner, False)
        by_head = random_weight("", inner, inner // _HEADS, self._dtype).unflatten(0, (_HEADS, -1))
        self._by_head = HeadMatrices.pack(kernels, by_head) if name in DTYPES else None
        head_dim = min(128, inner // 4)
        layout = KVLayout((attention_spec(1, head_dim),), TOKENS_PER_BLOCK, dtype)
        self.cache = kernels.allocate_cache(layout, layout.logical_blocks_for(self.most_rows))
        angles = torch.arange(self.most_rows)[:, None] * torch.linspace(0, 1, head_dim // 2)
        self._rotary = Rotary(kernels.place(angles.cos()), kernels.place(angles.sin()))
        self.run: Any = kernels.prepare(self._forward, 2 * self.most_rows, 1)

    def _forward(self, ops: Ops) -> Rows:
        def normed(x: Rows, size: int) -> Rows:
            return ops.rms_norm(x, self._gains[size], 1e-6)

        hidden, inner = self._sizes
        x = normed(ops.linear(normed(ops.embed(self._table), self.width), self.product), hidden)
        x = normed(ops.activated_linear(x, self._gated, "silu"), inner)
        choices = ops.route(x, self._router)
        each = ops.expert_linear(ops.expert_linear(x, choices, self._up, "silu"), choices, self._down)
        x = ops.add_experts(each, choices, range(_EXPERTS), x)
        if self._by_head:
            x = ops.linear_by_head(x, self._by_head)
            x = ops.relay(ops.relay_rows(ops.relay_rows(x, True, _copy), False, _copy), inner, _copy)
        return ops.rope_and_store(x, self._rotary, self.cache, 0)

    def _halves(self, outputs: int, inputs: int) -> list[Matrix]:
        return [self._kernels.pack(random_weight(each, outputs // 2, inputs, self._dtype)) for each in ("q8_0", "")]

    def _matrix(self, outputs: int, inputs: int, is_gated: bool = False) -> Matrix:
        kernels = self._kernels
        if self._name == "joined":
            return JoinedMatrix.of(self._halves(outputs, inputs))
        weight = random_weight(self._name, outputs, inputs, self._dtype)
        if self._name != "lora":
            return kernels.pack_gated(weight, None) if is_gated else kernels.pack(weight)
        base = (
            kernels.find_operation("pack_gated_for_lora")(kernels, weight, None) if is_gated else kernels.pack(weight)
        )
        slots = LoraSlots(kernels, max(ADAPTER_SLOTS), outputs, 2 * RANK_UNIT, self._dtype, is_gated)
        for slot, rank in zip(ADAPTER_SLOTS, (4, RANK_UNIT + 4), strict=True):
            down, up = (random_weight("", *shape, self._dtype) for shape in ((rank, inputs), (outputs, rank)))
            slots.fill(kernels, slot, [LoraTerm(0, down, up, 1.0)], kernels.new_arena())
        return AdaptedMatrix(*ADAPTED, base.elements, base.nbytes, base, slots)

    def _experts(self, rule: RoutingRule, outputs: int, inputs: int, is_gated: bool) -> Matrix:
        kernels = self._kernels

        def stack(name: str, height: int, pack: Callable[[Any, None], Matrix]) -> Matrix:
            weight = random_weight(name, _EXPERTS * height, inputs, self._dtype, is_table=True)
            parts = [pack(weight[at * height : (at + 1) * height], None) for at in range(_EXPERTS)]
            size = sum(part.elements for part in parts), sum(part.nbytes for part in parts)
            return ExpertMatrices(parts[0].format, *size, rule, range(_EXPERTS), kernels.stack_experts(parts))

        if self._name == "joined" and is_gated:
            return JoinedMatrix.of([stack(each, outputs // 2, kernels.pack) for each in ("q8_0", "")])
        return stack(self._name, outputs, kernels.pack_gated if is_gated else kernels.pack)


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(source)


def load_pass(context: Context, name: str) -> tuple[FormatPass, Kernels, str]:
    dtype = name if name in DTYPES else context.options.dtype
    kernels = context.kernels(dtype=dtype)
    return FormatPass(context, name, kernels, dtype), kernels, dtype


def _check(context: Context, name: str) -> Iterator[Finding]:
    ours, kernels, dtype = load_pass(context, name)
    yield start_up(ours.run, lambda: kernels.warm_up(ours.run, ours.cache, 0))
    blocks, half = range(len(ours.cache.data)), ours.most_rows // 2
    slots = (*ADAPTER_SLOTS, *ADAPTER_SLOTS, 0) if name == "lora" else (0,) * 5
    spans = [
        TokenSpan(some_tokens(count, ours.vocab_size, at), 0, blocks, 0, adapter_slot=slots[at])
        for at, count in enumerate((half, half, 1, 1, 1))
    ]
    together = ours.run(spans).clone()
    expected = FormatPass(context, name, context.reference(), dtype).run(spans)
    for rows in (slice(half), slice(half, None)) if name == "lora" else (slice(None),):  # each adapter's
        yield closeness(together[rows], expected[rows], tolerance=_TOLERANCES.get(name, TOLERANCE))
    ours.run.capture([4], pads=True)
    few, how = ours.run(spans[2:]), f"in a padded graph as among {len(together)} rows"
    yield same_bits("batch and graph", few, together[-len(few) :], how, ours.run.replays == 1)
