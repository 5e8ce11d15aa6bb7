"""Drafts with a smaller model that has the target's tokenizer, and samples with the target's noise.

The draft model has its own KV pool, which is filled only when a guess needs it. So it costs nothing on a context
worker, or for a batch too large to gain from drafts.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from baton.engine.drafting.interface import Draft, Drafter, Guess, SampleFunction, sample_guesses
from baton.engine.drafting.payoff import PassTimes
from baton.engine.sampling_batch import CachedSequence
from baton.kernels.interface import TokenSpan, empty_logits
from baton.kv_cache.span_state import SpanState
from baton.models.config import read_model_config
from baton.runner.model_runner import Copies, ModelRunner
from baton.runner.settings import DRAFTED_STATES, EngineSettings, ParallelSettings
from baton.runner.spans import batches_of, trial_spans, with_table

_HORIZON_TOKENS = 64  # the cost of a draft prefill is spread over at most this many later tokens


@dataclass
class _DraftKV:
    """The draft model's KV of one sequence."""

    blocks: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # the tokens whose KV the blocks hold
    verified: int = 0  # how many of those tokens are known not to be rejected drafts. Any state is at that position
    state: list[int] = field(default_factory=list)  # its blocks


class ModelDrafter(Drafter):
    def __init__(self, settings: EngineSettings, target: ModelRunner, sample: SampleFunction, num_tokens: int) -> None:
        assert settings.speculation
        config = read_model_config(Path(folder := settings.speculation.model_folder))
        layout = config.kv_layout(settings.tokens_per_block, settings.kv_dtype)
        self._state_blocks = layout.state_blocks(settings.max_draft_tokens)
        logical_blocks = settings.num_blocks * settings.parallel.kv_ranks // target.layout.groups
        self._settings = own = replace(
            settings,
            model_folder=folder,
            first_weights="",
            num_blocks=logical_blocks * layout.groups
            + min(DRAFTED_STATES, settings.max_batch_size) * self._state_blocks,
            max_seq_len=min(settings.max_seq_len, config.max_positions),
            parallel=ParallelSettings(),
            speculation=None,
            lora=None,
            takes_images=False,
        )
        self._model = ModelRunner(own, target.kernels)
        self._longest = own.longest_request(self._model.layout)
        self._target, self._sample, self._num_tokens = target.config, sample, num_tokens
        self._free = list(reversed(range(own.num_blocks)))
        self._held: dict[CachedSequence, _DraftKV] = {}
        self._times: PassTimes
        # As wide as the target's, whose padding may differ.
        self._logits = empty_logits(own.max_batch_size, target.config.vocab_size, target.cache.data.device)
        self._logits.fill_(-torch.inf)

    def warm_up(self, measures: bool) -> None:
        def run(rows: int) -> None:
            self._model.forward(trial_spans(rows, self._model.layout))
            self._model.kernels.finish()

        self._model.warm_up(self._num_tokens)
        run(1)
        if measures:
            self._times = PassTimes.measured(run, self._settings.max_num_tokens)

    def begin_step(self, copies: Copies) -> None:
        for sequence in list(self._held):
            if sequence.is_dropped:
                held = self._held.pop(sequence)
                self._free += reversed(held.blocks + held.state)

    def seconds_for(self, drafts: list[Draft]) -> float:
        rows = 0.0
        for draft in drafts:
            held, tokens = self._held.get(draft.chunk.sequence), len(draft.extended.tokens)
            request = draft.chunk.req_state.request
            served = min(_HORIZON_TOKENS, len(request.prompt) + request.params.max_tokens - tokens)
            rows += max(0, tokens - 1 - (len(held.tokens) if held else 0)) / served
        return self._times(len(drafts)) + rows * self._times.seconds_a_row

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        ready = {draft: span for draft in drafts if (span := self._span_of(draft))}
        filled, most = 0, self._settings.max_num_tokens
        for batch in batches_of(list(ready.values()), most):
            logits = self._model.forward(batch)
            self._logits[filled : filled + len(logits), : self._num_tokens] = logits[:, : self._num_tokens]
            filled += len(logits)
        guesses = sample_guesses(self._sample, list(ready), self._logits[:filled]) if ready else {}
        return [guesses.get(draft) for draft in drafts]

    def _span_of(self, draft: Draft) -> TokenSpan | None:
        """Returns the span of the tokens that the draft model has no KV for, or None if they do not fit."""
        req_state, tokens, layout = draft.chunk.req_state, draft.extended.tokens, self._model.layout
        held = self._held.setdefault(draft.chunk.sequence, _DraftKV())
        lacking = layout.logical_blocks_for(len(tokens)) * layout.groups - len(held.blocks)
        if len(tokens) > self._longest or lacking + self._state_blocks - len(held.state) > len(self._free):
            return None
        held.blocks += [self._free.pop() for _ in range(lacking)]
        held.state += [self._free.pop() for _ in range(self._state_blocks - len(held.state))]
        state = SpanState(held.state, held.verified, draft.chunk.end) if held.state else None
        start, limit = held.verified, min(len(held.tokens), len(tokens) - 1)
        while start < limit and held.tokens[start] == tokens[start]:
            start += 1
        start = min(start, limit)
        held.tokens[start:], held.verified = tokens[start:], draft.chunk.end
        config, table = self._model.config, req_state.request.prompt_table
        if (config.hidden_size, config.vocab_size) == (self._target.hidden_size, self._target.vocab_size):
            return with_table(TokenSpan(tokens[start:], start, held.blocks, 1, state=state), table, config.vocab_size)
        known = [token if token < self._num_tokens else 0 for token in tokens[start:]]
        return TokenSpan(known, start, held.blocks, 1, state=state)
