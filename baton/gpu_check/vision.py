"""Vision towers, and the language model's pass over an image's tokens."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from baton.gpu_check.context import Context, closeness, guarded, same_bits, start_up
from baton.gpu_check.decoders import prompt_span
from baton.gpu_check.engines import RandomWeights, load
from baton.gpu_check.parts import Finding
from baton.gpu_check.shapes import VISION
from baton.kernels.interface import Kernels, VirtualTokens
from baton.models.config import read_model_config
from baton.models.vision_config import PROCESSOR_FILES
from baton.protocol.request import ImageCrop
from baton.runner.image_encoder import ImageEncoder
from baton.runner.settings import EngineSettings


def check(context: Context, *names: str) -> Iterator[Finding]:
    for name in names:
        yield from guarded(name, _check(context, name))


def vision_settings(context: Context, name: str) -> EngineSettings:
    keys = VISION[name].keys(context.options.is_tiny)
    settings, tower = context.settings(keys, takes_images=False), keys["vision_config"]
    size = {"height": tower["image_size"], "width": tower["image_size"]} if "image_size" in tower else {}
    processor = {"patch_size": tower["patch_size"], "size": size}
    (Path(settings.model_folder) / PROCESSOR_FILES[0]).write_text(json.dumps(processor))
    return settings


class RandomTower:
    """A tower with random weights, and a square of noise to show it."""

    def __init__(self, context: Context, settings: EngineSettings, kernels: Kernels) -> None:
        config = read_model_config(Path(settings.model_folder))
        assert config.vision
        self.vision, self.side = config.vision, context.sized(16, 2)
        self.encoder = ImageEncoder(config, self.vision, kernels, settings.dtype, self.side**2)
        self.loaded = self.encoder.load(RandomWeights(settings.dtype, torch.device("cpu")))
        self._pixels = np.random.default_rng(0).bytes(self.side**2 * self.vision.token_bytes)

    def embeddings(self, slice_tokens: int = 0) -> torch.Tensor:
        crop = ImageCrop("", 0, self.side, self.side, 0)
        work = range(self.vision.stages * crop.tokens)
        for first in work[:: slice_tokens or len(work)]:
            data = self.encoder.run(self.loaded, crop, self._pixels, work[first:][: slice_tokens or None])
        return torch.frombuffer(bytearray(data), dtype=torch.float32).view(crop.tokens, -1)


def _check(context: Context, name: str) -> Iterator[Finding]:
    settings = vision_settings(context, name)
    ours, reference = (RandomTower(context, settings, each) for each in (context.kernels(), context.reference()))
    yield start_up(ours.loaded.passes[1], lambda: ours.encoder.warm_up(ours.loaded))
    whole, some = ours.embeddings(), ours.side**2 // 2 + 1
    yield closeness(whole, reference.embeddings())
    yield same_bits("slices", ours.embeddings(some), whole, f"encoded {some} tokens at a time")

    models = [load(settings, each, context.device.place) for each in (context.kernels(), context.reference())]
    span = prompt_span(models[0], len(whole), 16)
    span.virtual = VirtualTokens(list(range(len(whole))), whole)
    span.source = len(whole) if ours.vision.is_bidirectional else 0
    if ours.vision.rope_axes:
        span.axis_positions = [axis for at in range(len(whole)) for axis in (0, *divmod(at, ours.side))]
    yield closeness(*(model.forward([span]) for model in models))._replace(name="language model")
