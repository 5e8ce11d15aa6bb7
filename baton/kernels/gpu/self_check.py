"""The check that a worker runs on its card before it serves, with its own weights and a small input.

Each distinct operation of the model must be close to the reference on the same inputs, and give equal bits under every
tile shape. The first shape always sets the bits, so workers that drop different shapes still agree.
"""

import copy
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from baton.errors import SetupError, first_line
from baton.kernels.experts import ExpertMatrices, Router
from baton.kernels.gpu import attention, matmul
from baton.kernels.gpu.launcher import OPERATIONS, Choices, Launcher, LazySum, PassRequirements
from baton.kernels.gpu.program import Program
from baton.kernels.gpu.quantized_matmul import uses_fp8_cores
from baton.kernels.gpu.tiles import Tile, Tiles
from baton.kernels.interface import (
    AXES,
    Kernels,
    KVCache,
    Matrix,
    Ops,
    Penalties,
    Rotary,
    SampleResult,
    SampleSpec,
    TokenSpan,
)
from baton.kernels.joined import JoinedMatrix
from baton.kernels.lora import RANK_UNIT, AdaptedMatrix, LoraSlots, LoraTerm
from baton.kernels.noise import mix, some_tokens
from baton.kernels.quantized import QuantizedMatrix
from baton.kernels.recurrent import Recurrence
from baton.kernels.reference import backend as reference
from baton.kernels.reference.backend import ReferenceBatch, ReferenceKernels
from baton.kernels.reference.kv import read_kv, write_kv
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.span_state import trial_state
from baton.kv_cache.spec import CacheSpec, LatentSpec

_log = logging.getLogger(__name__)
WAY_OUT = "set `kernels: reference` to serve with the plain torch kernels, which are slow and do not keep the same bits"
_TOKENS = attention.SPLIT_KEYS + 20  # past the edge of a split, and of the tallest tile
_LOGIT_ROWS = 20
# Of a row's largest value. It is several roundings to bf16; a kernel that is wrong misses by far more.
_TOLERANCE = 0.03
_FP8_TOLERANCE = 0.25  # inputs that are rounded to E4M3 keep four bits
_FP8_KV_TOLERANCE = 0.08  # a near tie may round to the next level, and the last step is 1/14 of the largest
_PLAIN_BYTE = 0x3C  # a moderate number as a code, and as both halves of a scale
_UNUSED_LAYOUT = KVLayout((CacheSpec(1, 16),), 16, "float32")  # for a pass that has no KV
_NEAR_TIES = 0.01  # the share of rows in which rounding may lead a router to another expert


def _refuse(program: Program, what: str) -> SetupError:
    return SetupError(f"on {program.device.name}, the Triton kernels fail their start-up check: {what}; {WAY_OUT}")


def _noise(shape: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, shape))


def _fill_with_noise(_: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(_noise(target.shape))


def _fill_cache_with_noise(cache: KVCache, table: Sequence[int]) -> None:
    """Random bytes would be wild scales, so a quantized cache gets its noise through the reference."""
    layout, size = cache.layout, cache.layout.tokens_per_block
    if not layout.is_quantized:
        _fill_with_noise(cache.data, cache.data)
        return
    cache.data.zero_()
    for group, layers in enumerate(layout.layers_by_group[: layout.groups]):
        own = table[group :: layout.groups]
        blocks, slots = [block for block in own for _ in range(size)], [*range(size)] * len(own)
        for layer in layers:
            spec = layout.spec_of(layer)
            key_dim = spec.head_dim - spec.value_dim if isinstance(spec, LatentSpec) else spec.head_dim
            both = _noise((len(blocks), spec.kv_heads, key_dim + spec.output_dim)).to(cache.data.device, torch.float32)
            write_kv(cache, layer, blocks, slots, both[..., :key_dim], both[..., key_dim:])


def _kind_of(arg: Any) -> object:
    """Returns the part of an argument that can change which kernel is compiled."""
    if isinstance(arg, LazySum):
        return arg.parts.shape, arg.parts.dtype, arg.residual is None
    if isinstance(arg, matmul.PlainMatrix):
        return arg.kind, arg.bias is None, arg.whole_outputs
    if isinstance(arg, JoinedMatrix):
        return tuple(map(_kind_of, arg.parts))
    if isinstance(arg, AdaptedMatrix):
        return _kind_of(arg.base), arg.slots.most_depth
    if isinstance(arg, ExpertMatrices):
        return _kind_of(arg.stacked)
    if isinstance(arg, Router):
        return arg.rule, arg.bias is None, arg.choice_bias is None
    if isinstance(arg, Recurrence):
        return arg.is_delta_rule
    if isinstance(arg, Rotary):
        return arg.cos.shape
    if isinstance(arg, Matrix):
        return arg.format, arg.elements
    return arg if isinstance(arg, str | bool) else type(arg)


def kinds_of(program: Program) -> set[object]:
    """Returns the pass's distinct operations. The check of a pass holds for any other that has no further ones."""
    ops, kinds = program.dry_ops(), set[object]()

    def call(name: str, /, *given: Any, **named: Any) -> Any:
        kinds.add((name, *map(_kind_of, (*given, *named.values()))))
        return ops.call(name, *given, **named)

    program.forward(Ops(call))
    return kinds


def check_operations(program: Program, kernels: Kernels) -> None:
    """Drops the tile shapes that differ or do not fit the card. It writes no KV or adapter that serving reads."""
    program.forward(Ops(_OperationChecker(program, kernels).call))


class _OperationChecker:
    """Runs a pass's operations over a cache of its own, and checks the first of each kind."""

    def __init__(self, program: Program, kernels: Kernels) -> None:
        self._program, self._kernels, self._checked = program, kernels, set[object]()
        layout, count = program.survey.layout or _UNUSED_LAYOUT, min(_TOKENS, program.survey.positions)
        blocks = range(layout.logical_blocks_for(count) * layout.groups)[::-1]
        # An encoder's input is all source. A decoder that follows one finds noise in the source's place.
        start = count // 2 if "target" in program.survey.attention_masks else 0
        source = start or (count if "source" in program.survey.attention_masks else 0)
        start = max(start, layout.first_position)  # an earlier token would have nothing to attend to
        tokens = some_tokens(count - start, program.survey.vocab_size)
        span = TokenSpan(tokens, start, blocks, min(len(tokens), _LOGIT_ROWS), source=source)
        span.adapter_slot = int(program.survey.has_adapters)
        if program.survey.has_axes:
            span.axis_positions = [at // (axis + 1) for at in range(start, count) for axis in range(AXES)]
        span.state, self._batch = trial_state(layout, len(blocks), count), ReferenceBatch([span])
        self._cache = ReferenceKernels(program.device.place).allocate_cache(layout, len(blocks) + layout.state_blocks())
        _fill_cache_with_noise(self._cache, blocks)
        self._is_on_logit_rows = False
        self._launcher = self._launcher_with(attention.tiles_for(layout)[0])

    def _launcher_with(self, tile: Tile) -> Launcher:
        """Returns a launcher that uses this tile shape, and the first shape of the other kind of kernel."""
        program, every = self._program, matmul.tiles_for(self._program.dtype)
        product = tile if isinstance(tile, matmul.MatmulTile) else every[0]
        shape = tile if isinstance(tile, attention.AttentionTile) else attention.tiles_for(self._cache.layout)[0]
        spans = self._batch.spans
        if shape.is_split:  # it ends on single tokens, as decode has them
            (whole,) = spans
            edges = sorted({0, *range(max(0, len(whole.tokens) - 2), len(whole.tokens) + 1)})
            spans = [
                TokenSpan(whole.tokens[a:b], whole.start + a, whole.blocks, 0, source=whole.source)
                for a, b in itertools.pairwise(edges)
            ]
        batch = program.lay_out(spans, [shape]).send(program.device)
        return Launcher(
            program.device, program.dtype, Tiles(set(every) - {product}), batch, None, self._is_on_logit_rows
        )

    def _own(self, arg: Any) -> Any:
        """Puts the check's own in the place of an argument that an operation writes to."""
        if isinstance(arg, Router):
            return replace(arg, load=arg.load.clone())
        return self._cache if isinstance(arg, KVCache) else arg

    def _with_an_adapter(self, matrix: AdaptedMatrix, inputs: int) -> AdaptedMatrix:
        """Returns the matrix with slots of its own, which hold a term of noise."""
        real, place = matrix.slots, self._kernels.place
        slots = LoraSlots(self._kernels, 1, real.outputs, real.most_depth, real.dtype, real.is_gated)
        down, up = (_noise(shape).to(slots.dtype) for shape in ((RANK_UNIT, inputs), (slots.outputs, RANK_UNIT)))
        slots.terms[1] = [LoraTerm(0, place(down), place(up), inputs**-0.5)]
        slots.fill(self._kernels, 1, [LoraTerm(0, down, up, inputs**-0.5)], None)
        return replace(matrix, slots=slots)

    def call(self, name: str, /, *given: Any, **named: Any) -> LazySum:
        def run(ops: Ops, values: list[Any]) -> Any:
            return ops.call(name, *values[: len(given)], **dict(zip(named, values[len(given) :], strict=True)))

        gpu, cache = self._launcher, self._cache
        self._is_on_logit_rows = gpu.is_on_logit_rows
        args = [self._own(arg) for arg in (*given, *named.values())]
        if name.startswith("relay"):  # each rank checks itself alone, so noise stands in for what the others would send
            return run(OPERATIONS.bind(gpu), [*args[:-1], _fill_with_noise])
        layers = [layer for arg, layer in itertools.pairwise(args) if arg is cache]
        key = name, *map(_kind_of, args), *map(cache.layout.spec_of, layers)
        if key in self._checked:
            return run(OPERATIONS.bind(gpu), args)
        self._checked.add(key)
        for at, arg in enumerate(args):
            if isinstance(arg, AdaptedMatrix):
                args[at] = self._with_an_adapter(arg, args[0].parts.shape[2])
        return self._check(name, run, args, layers)

    def _check(self, name: str, run: Callable[[Ops, list[Any]], Any], args: list[Any], layers: list[int]) -> LazySum:
        gpu, tiles, cache = self._launcher, self._program.tiles, self._cache
        theirs = KVCache(cache.layout, cache.data.clone())
        plain = [gpu.settled(arg) if isinstance(arg, LazySum) else theirs if arg is cache else arg for arg in args]
        expected = run(reference.OPERATIONS.bind(self._batch), plain)
        used = gpu.survey = PassRequirements()
        result = run(OPERATIONS.bind(gpu), args)
        ours = gpu.settled(result)
        spared = 0.0
        if isinstance(result, Choices):  # ids would drown the weights beside them, so the two are compared apart
            spared = _NEAR_TIES
            self._compare(name, ours.chunk(2, 1)[1], expected.chunk(2, 1)[1], spared=spared)
        if ours.numel():  # keys and values may be stored with no queries beside them
            self._compare(name, ours, expected.to(result.parts.dtype), self._tolerance(used), spared)
        for layer in layers:
            self._compare_cache(theirs, layer)
        others: list[Tile] = [*tiles.of_products(gpu.dtype)[1:]] if used.products or used.grouped else []
        others += tiles.of_attention(cache.layout)[1:] if used.attention_masks else []
        is_defined = ~expected.isnan().all(1)  # which the slots of another rank's experts are not
        for tile in others:
            self._try(tile, name, lambda ops: run(ops, list(map(copy.copy, args))), ours, is_defined)
        return result

    def _compare_cache(self, theirs: KVCache, layer: int) -> None:
        caches, layout = (self._cache, theirs), theirs.layout
        if not layout.is_quantized or layout.specs[layer] == layout.state:
            ours, expected = (each.of_layer(layer).flatten(0, 2) for each in caches)
        else:
            blocks = list(self._batch.spans[0].blocks[layout.place_of(layer)[0] :: layout.groups])
            ours, expected = (torch.cat(read_kv(each, layer, blocks), 3).flatten(0, 2) for each in caches)
        self._compare("the KV cache", ours, expected, _FP8_KV_TOLERANCE if layout.dtype == "fp8" else _TOLERANCE)

    def _try(
        self, tile: Tile, name: str, run: Callable[[Ops], LazySum], first: torch.Tensor, rows: torch.Tensor
    ) -> None:
        gpu = self._launcher_with(tile)
        try:
            other = gpu.settled(run(OPERATIONS.bind(gpu)))
        except OutOfResources:
            _log.info("%s does not fit %s, and is not used", tile, self._program.device.name)
            self._program.tiles.dropped.add(tile)
            return
        except torch.OutOfMemoryError:
            raise
        except (CompilationError, PTXASError, RuntimeError) as error:  # the last is how a compiler's pass fails
            _log.warning("%s fails in %s, and is not used: %s", tile, name, first_line(error))
            self._program.tiles.dropped.add(tile)
            return
        if not torch.equal(other[rows].view(torch.int32), first[rows].view(torch.int32)):
            _log.warning("%s gives other bits in %s on %s, and is not used", tile, name, self._program.device.name)
            self._program.tiles.dropped.add(tile)

    def _tolerance(self, used: PassRequirements) -> float:
        every = [*(matrix for matrix, *_ in used.products.values()), *used.grouped]
        matrices = [matrix for matrix in every if isinstance(matrix, QuantizedMatrix)]
        rounds = any(uses_fp8_cores(self._program.device, matrix, self._program.dtype) for matrix in matrices)
        return _FP8_TOLERANCE if rounds else _TOLERANCE

    def _compare(
        self, what: str, ours: torch.Tensor, expected: torch.Tensor, tolerance: float = _TOLERANCE, spared: float = 0
    ) -> None:
        ours, expected = ours.float(), expected.float()
        is_close = (ours - expected).abs().amax(1) <= tolerance * expected.abs().amax(1) + 1e-6
        is_wrong = ~is_close & expected.isfinite().all(1)  # a model may overflow fp16 whatever the kernels
        if is_wrong.sum() > math.ceil(spared * (len(ours) - 1)):
            raise _refuse(self._program, f"{what} disagrees with the reference")


def check_graphs(program: Program, cache: KVCache, size: int) -> None:
    """Checks that a replay gives the bits of plain launches, in the pool's first blocks, which are not in use yet."""
    blocks, source = range(cache.layout.groups), int("source" in program.survey.attention_masks)
    cache.data[: len(blocks)] = _PLAIN_BYTE if cache.layout.is_quantized else 1
    for token in some_tokens(2, program.survey.vocab_size):
        spans = [
            TokenSpan([token], source, blocks, 1, source=source, state=trial_state(cache.layout, len(blocks)))
        ] * size
        replayed = program(spans).view(torch.int32).clone()
        if not torch.equal(replayed, program.launch(program.lay_out(spans).send(program.device)).view(torch.int32)):
            raise _refuse(program, "a CUDA graph gives other bits than plain launches (try `cuda_graph_config: null`)")


def sample_noise(program: Program, kernels: Kernels, num_tokens: int) -> list[SampleResult]:
    """Draws from a row of noise in ways that use every sampling kernel."""
    random = np.random.default_rng(0)
    logits = torch.from_numpy(random.normal(0, 3, (1, max(program.width, num_tokens))).astype(np.float32))
    allowed = random.integers(-(2**31), 2**31, -(-num_tokens // 32)).astype(np.int32)
    some, amounts = np.arange(min(num_tokens, 40)), np.full(min(num_tokens, 40), 0.5, np.float32)
    penalties = Penalties(some, np.float32(1.3), some, amounts, np.float32(0.2), some, 20 * amounts)
    rows = kernels.place(logits)
    processed = kernels.copy_rows(rows, [0])
    kernels.penalize(processed, {0: penalties})
    draws = [
        SampleSpec(0, logprobs=3, processed=processed[0]),
        SampleSpec(0, 1.5, 50, 0.8, mix(1, 0), 0, allowed),
        SampleSpec(0, 1.0, 0, 0.5, mix(1, 1), min_p=0.01),
    ]
    return kernels.sample(rows, draws, num_tokens)


def check_sampling(program: Program, kernels: Kernels, num_tokens: int) -> None:
    answers = [sample_noise(program, each, num_tokens) for each in (kernels, ReferenceKernels())]
    for ours, expected in zip(*answers, strict=True):
        ids = [[drawn.token, *(token for token, _ in drawn.top_logprobs)] for drawn in (ours, expected)]
        if ids[0] != ids[1] or not abs((ours.logprob or 0) - (expected.logprob or 0)) < 1e-3:
            raise _refuse(program, "sampling disagrees with the reference")
