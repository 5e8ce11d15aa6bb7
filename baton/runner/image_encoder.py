"""Runs a vision tower over one crop at a time, in slices that a step has time for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from baton.kernels.interface import Forward, Kernels, Ops, Rows, TokenSpan
from baton.kv_cache.layout import KVLayout
from baton.models.config import ModelConfig
from baton.models.forward_context import ForwardContext
from baton.models.layers.rotary import shared_rotaries
from baton.models.vision.tower import Tower
from baton.models.vision_config import CHANNELS, VisionConfig
from baton.models.weights.checkpoint import Weights
from baton.models.weights.loader import Loader
from baton.protocol.request import ImageCrop

_PASS_PATCHES_ON_CPU, _PASS_PATCHES_ON_GPU = 1024, 8192
_TOKENS_PER_BLOCK = 32


@dataclass
class LoadedTower:
    """One version of a tower's weights, with a pass for each stage."""

    tower: Tower
    passes: list[Forward]
    is_tuned: bool = False


@dataclass
class _Inputs:
    """What the next pass reads. The passes refer to this and not to the encoder, or a cycle would hold its memory."""

    tensors: list[torch.Tensor] = field(default_factory=list)

    def read(self, ops: Ops, index: int, width: int) -> Rows:
        return ops.relay(None, width, partial(self._copy, index))

    def _copy(self, index: int, _: torch.Tensor, rows: torch.Tensor) -> None:
        rows.copy_(self.tensors[index])


class ImageEncoder:
    """Holds the states and the KV of the crop that is under way. Its work is counted in tokens times stages."""

    def __init__(self, model: ModelConfig, vision: VisionConfig, kernels: Kernels, dtype: str, positions: int) -> None:
        """No crop has more tokens than `positions`. An encoder worker's KV pool may hold fewer."""
        self._model, self._vision, self._kernels = model, vision, kernels
        patches = min(vision.most_tokens, positions) * vision.token_patches
        per_pass = _PASS_PATCHES_ON_CPU if kernels.torch_device.type == "cpu" else _PASS_PATCHES_ON_GPU
        self._pass_tokens = max(1, min(patches, per_pass) // vision.token_patches)
        layout = KVLayout(vision.build_tower(model).cache_specs, _TOKENS_PER_BLOCK, dtype)
        self._cache = kernels.allocate_cache(layout, layout.logical_blocks_for(patches))
        self._states = torch.empty(patches, vision.hidden_size, device=kernels.torch_device)
        self._rotaries, self._inputs = shared_rotaries(kernels, patches), _Inputs()
        self._embeddings: list[bytes] = []
        self._tunings: list[Any] = []  # of each stage
        mean, std = (np.array(each, np.float32)[:, None] for each in (vision.mean, vision.std))
        self._levels = ((np.arange(256) * vision.rescale).astype(np.float32) - mean) / std  # [channel, byte]

    def load(self, weights: Weights) -> LoadedTower:
        tower: Tower = self._vision.build_tower(self._model)
        tower.load_weights(Loader(weights, self._kernels, tower.config.whole_shard, self._rotaries))
        inputs, cache, hidden = self._inputs, self._cache, self._vision.hidden_size

        def record(stage: Callable[..., Rows], widths: list[int], ops: Ops) -> Rows:
            ctx = ForwardContext(ops, cache, tower.config.whole_shard, torch.empty(0))
            return stage(ctx, *(inputs.read(ops, *each) for each in enumerate(widths)))

        layers = [partial(record, partial(tower.layer, index), [hidden]) for index in range(self._vision.layers)]
        stages = [partial(record, tower.embed, [math.prod(tower.patch_shape), hidden]), *layers]
        passes = self._kernels.prepare_in_turn(stages, self._pass_tokens * self._vision.token_patches)
        projector = self._kernels.prepare(partial(record, tower.project, [tower.merged_size]), self._pass_tokens, 1)
        return LoadedTower(tower, [*passes, projector])

    def warm_up(self, loaded: LoadedTower) -> None:
        """Checks and tunes every stage, and then runs a crop of one token."""
        for forward in loaded.passes:
            self._kernels.warm_up(forward, self._cache, 0)
        self._tunings, loaded.is_tuned = list(map(self._kernels.tuning_of, loaded.passes)), True
        self.run(loaded, ImageCrop("", 0, 1, 1, 0), bytes(self._vision.token_bytes), range(self._vision.stages))

    def run(self, loaded: LoadedTower, crop: ImageCrop, pixels: bytes, work: range) -> bytes:
        """Does the next slice of a crop. After the last, it returns the embeddings in fp32; before that, nothing."""
        if self._tunings and not loaded.is_tuned:
            for forward, tuning in zip(loaded.passes, self._tunings, strict=True):
                self._kernels.retune(forward, tuning)
            loaded.is_tuned = True
        if not work.start:
            self._embeddings = []
        done = work.start
        while done < work.stop:
            stage, first = divmod(done, crop.tokens)
            count = min(self._pass_tokens, crop.tokens - first, work.stop - done)
            self._run_pass(loaded, stage, crop, pixels, range(first, first + count))
            done += count
        self._inputs.tensors = []
        return b"".join(self._embeddings) if done == self._vision.stages * crop.tokens else b""

    def _run_pass(self, loaded: LoadedTower, stage: int, crop: ImageCrop, pixels: bytes, tokens: range) -> None:
        vision, tower, forward = self._vision, loaded.tower, loaded.passes[stage]
        first, end, every = (count * vision.token_patches for count in (tokens.start, tokens.stop, crop.tokens))
        states = self._states[first:end]
        if stage == vision.stages - 1:
            self._inputs.tensors = [tower.merged(states.unflatten(0, (len(tokens), -1)))]
            self._embeddings.append(forward([TokenSpan([0] * len(tokens), 0, [0], 0)]).cpu().numpy().tobytes())
            return
        token, inner = np.divmod(np.arange(first, end), vision.token_patches)
        rows = token // crop.columns * vision.merge + inner // vision.merge
        columns = token % crop.columns * vision.merge + inner % vision.merge
        self._inputs.tensors = [states]
        if not stage:
            positions = tower.position_rows(rows, columns, (crop.rows * vision.merge, crop.columns * vision.merge))
            patches = self.patches_of(tower, crop, pixels, rows, columns)
            self._inputs.tensors = [torch.from_numpy(patches), torch.from_numpy(positions)]
        blocks = range(self._cache.layout.logical_blocks_for(every))
        span = TokenSpan([0] * (end - first), first, blocks, 0, source=every)
        if vision.rope_axes:
            span.axis_positions = np.stack([0 * rows, rows, columns], 1).ravel().tolist()
        states.copy_(forward([span]))

    def patches_of(
        self, tower: Tower, crop: ImageCrop, pixels: bytes, rows: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """Returns these patches' normalized pixels, each as the patch embedding's convolution orders them."""
        size, merge = self._vision.patch_size, self._vision.merge
        image = np.frombuffer(pixels, np.uint8).reshape(crop.rows * merge, size, crop.columns * merge, size, CHANNELS)
        chosen = image[rows, :, columns]
        patches = np.empty((len(rows), CHANNELS, math.prod(tower.patch_shape[1:-2]), size, size), np.float32)
        for channel, levels in enumerate(self._levels):
            patches[:, channel] = levels.take(chosen[..., channel])[:, None]
        return patches.reshape(len(rows), -1)
