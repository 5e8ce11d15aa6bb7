"""Draft heads: their guesses are near the reference's, and verifying them changes no bits of an answer."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from baton.gpu_check.checkpoints import RecordedWeights, write_checkpoint
from baton.gpu_check.context import Context, closeness, start_up
from baton.gpu_check.engines import Driven, load
from baton.gpu_check.parts import Finding
from baton.gpu_check.shapes import DECODERS, SMALL_LLAMA
from baton.kernels.interface import Kernels
from baton.kernels.noise import some_tokens
from baton.kernels.reference.backend import ReferenceKernels
from baton.models.config import read_model_config
from baton.models.heads.config import read_eagle_config
from baton.models.heads.eagle import EagleHead
from baton.models.weights.files import PICKLED_FILE
from baton.protocol.request import Request, Sampling, Token
from baton.runner.settings import EngineSettings, SpeculationSettings

_DRAFT_TOKENS = 2
_FEWEST_EAGLE_LAYERS = 3


def check_eagle(context: Context) -> Iterator[Finding]:
    return _check(context, eagle_settings(context))


def check_mtp(context: Context) -> Iterator[Finding]:
    settings = context.settings(DECODERS["Qwen3.5"].keys(context.options.is_tiny))
    write_checkpoint(Path(settings.model_folder), settings.dtype, lambda model: model.prediction)
    return _check(context, replace(settings, speculation=SpeculationSettings("MTP", _DRAFT_TOKENS, adapts=False)))


def eagle_settings(context: Context) -> EngineSettings:
    keys = SMALL_LLAMA.keys(context.options.is_tiny)
    settings = context.settings(keys | {"num_hidden_layers": _FEWEST_EAGLE_LAYERS})
    head = Path(context.settings(keys | {"num_hidden_layers": 1, "draft_vocab_size": keys["vocab_size"]}).model_folder)
    config, kernels = read_eagle_config(head, read_model_config(Path(settings.model_folder))), ReferenceKernels()
    weights: Any = RecordedWeights(settings.dtype)
    EagleHead(config, weights, kernels, kernels.pack(torch.zeros(1, 1)), 1)
    torch.save(weights.tensors, head / PICKLED_FILE)
    return replace(settings, speculation=SpeculationSettings("Eagle3", _DRAFT_TOKENS, str(head), adapts=False))


def _check(context: Context, settings: EngineSettings) -> Iterator[Finding]:
    length, generated = context.sized((300, 12), (5, 4))
    kernels = context.kernels([1 + _DRAFT_TOKENS])

    def loaded(settings: EngineSettings, kernels: Kernels) -> Any:
        return load(settings, kernels, context.device.place)

    runner = loaded(settings, kernels)
    yield start_up(runner.forward, runner.warm_up)
    params = Sampling(generated, 0.9, seed=1, ignore_eos=True, generation_logits=True)
    request = Request("ours", some_tokens(length, runner.vocab_size), params)
    plain = replace(settings, speculation=None)
    without = loaded(plain, kernels)
    without.forward.tiles.dropped = runner.forward.tiles.dropped
    expected = Driven(plain, without).generate([request])["ours"]

    # With one token allowed, both back ends' heads read the same tokens.
    forced = replace(request, params=Sampling(4, ignore_eos=True, allowed_token_ids=(7,)))
    guessed = [_drafted(settings, each, forced)[1] for each in (runner, loaded(settings, context.reference()))]
    yield closeness(*guessed)
    tokens, guesses = _drafted(settings, runner, request)
    same = sum((a.id, a.logits) == (b.id, b.logits) for a, b in zip(tokens, expected, strict=True))
    yield Finding(
        "drafts", f"{same} of {generated} tokens have the same logits, with {len(guesses)} guesses", same == generated
    )


def _drafted(settings: EngineSettings, runner: Any, request: Request) -> tuple[list[Token], torch.Tensor]:
    """Returns the answer, and the head's logits for each guess."""
    drafter, seen = runner.speculator.drafter, []
    sample = drafter._sample

    def noting(lines: Any, logits: torch.Tensor) -> Any:
        seen.append(logits.cpu().clone())
        return sample(lines, logits)

    drafter._sample = noting
    tokens = Driven(settings, runner).generate([request])[request.id]
    drafter._sample = sample
    return tokens, torch.cat(seen)
