"""Engines over random weights, with no checkpoint, tokenizer or transport."""

import json
import time
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from baton.engine.engine import Engine
from baton.engine.executor import StepExecutor
from baton.engine.loop import EngineLoop, LocalCore
from baton.engine.request_state import Phase, ScheduledChunk
from baton.kernels.interface import DTYPES, Kernels
from baton.protocol.request import Failure, Outcome, Request, Token
from baton.runner.model_runner import ModelRunner
from baton.runner.settings import DeviceSettings, EngineSettings

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
}
TINY = {
    **LLAMA_8B,
    "vocab_size": 120,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
TOKENS_PER_BLOCK = 32


class RandomWeights:
    """Random weights, made on the card. A tensor depends on its name alone."""

    def __init__(self, dtype: str, place: torch.device) -> None:
        self._dtype, self._place = DTYPES[dtype], place
        self.digests: dict[str, str] = {}

    def read_matrix(self, module: str, outputs: int, inputs: int, is_table: bool = False) -> torch.Tensor:
        return self.read(f"{module}.weight", outputs, inputs)

    def read_fp32(self, name: str, *shape: int) -> torch.Tensor:
        """These are small, and are worked on before they go to the card."""
        return torch.ones(1) if shape == (1,) else RandomWeights("float32", torch.device("cpu")).read(name, *shape)

    def has_module(self, module: str) -> bool:
        return False

    def read(self, name: str, *shape: int) -> torch.Tensor:
        values = torch.empty(shape, dtype=self._dtype, device=self._place)
        if self._place.type == "meta":
            return values
        generator = torch.Generator(self._place).manual_seed(zlib.crc32(name.encode()))
        if len(shape) == 1:
            gain = 0.1 if name.endswith("q_norm.weight") else 1.0  # unscaled scores would let rounding decide them
            return values.normal_(gain, gain / 10, generator=generator)
        return values.normal_(0.0, 1.0 if "embed" in name else shape[1] ** -0.5, generator=generator)


def settings_for(folder: Path, shape: dict[str, Any], dtype: str, **limits: Any) -> EngineSettings:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**shape, "dtype": dtype}))
    settings = EngineSettings(str(folder), "", dtype, dtype, TOKENS_PER_BLOCK, 0, 0, 0, 0, device=DeviceSettings(0))
    return replace(settings, **limits)


def load(settings: EngineSettings, kernels: Kernels, place: torch.device) -> StepExecutor:
    return StepExecutor(
        settings, lambda: ModelRunner(settings, kernels, RandomWeights(settings.dtype, place)), 2**30, ()
    )


class Driven:
    """An engine that the caller takes through its steps. Engines may take turns on one runner."""

    def __init__(self, settings: EngineSettings, runner: StepExecutor, **changes: Any) -> None:
        self.runner = runner
        self.engine = Engine(replace(settings, **changes), runner, _no_grammars)
        self.tokens: dict[str, list[Token]] = {}

    def step(self) -> None:
        planned: list[list[ScheduledChunk]] = []
        outcomes: list[Outcome] = []
        loop = EngineLoop(LocalCore(self.engine, outcomes.append), planned.extend, time.monotonic)
        loop.turn()
        for chunks in planned:
            loop.apply(chunks, self.runner.run(chunks))
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                raise RuntimeError(outcome.message)
            if isinstance(outcome, Token):
                self.tokens.setdefault(outcome.request_id, []).append(outcome)

    def generate(self, requests: Iterable[Request] = ()) -> dict[str, list[Token]]:
        self.tokens = {}
        for request in requests:
            self.engine.add(request)
        while self.engine.req_states:
            self.step()
        return self.tokens

    def hand_over(self, request: Request, other: "Driven") -> list[Token]:
        """Prefills here and decodes there. The KV goes through host memory, as it does under ZMQ."""
        layout, length = self.engine.layout, len(request.prompt)
        req_state = self.engine.add(request, Phase.CONTEXT)
        first = self.generate()[request.id]
        entries = layout.entries_read(0, layout.logical_blocks_for(length), length)
        source, target = (each.runner.kernels.pool_memory(each.runner.cache) for each in (self, other))
        state = req_state.lead.state.blocks[: layout.state_blocks()] if req_state.lead.state else []
        data = source.read([*(req_state.lead.blocks[entry] for entry in entries), *state])

        def fill(buffer: memoryview) -> bool:
            buffer.cast("B")[:] = data.cast("B")
            return True

        pulling = other.engine.add(request, Phase.GENERATION)
        other.engine.scheduler.admit()
        load = other.engine.kv.of(pulling).begin_load(pulling, layout.logical_blocks_for(length))
        target.write(load.blocks, fill)
        load.end()
        other.engine.take_over(pulling, {0: [first[0].id]}, None, has_kv=True)
        return first + other.generate()[request.id]


def _no_grammars(spec: object) -> Any:
    raise RuntimeError("these engines have no tokenizer to compile a grammar for")
