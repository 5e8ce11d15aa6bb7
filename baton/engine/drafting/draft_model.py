"""A smaller model with the same tokenizer, which samples with the target's noise.

Its KV is its own, in a pool of its own, and is computed only when a guess needs it. So it costs a prefill worker
nothing, and a batch too large to gain from drafts nothing either.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from baton.engine.drafting.interface import Draft, Drafter, DrawLike, Guess
from baton.engine.drafting.payoff import PassTimes
from baton.engine.request_state import RequestState, RequestStatus, Sequence
from baton.kernels.interface import TokenSpan, empty_logits
from baton.models.config import read_model_config
from baton.runner.model_runner import Copies, ModelRunner
from baton.runner.settings import EngineSettings, ParallelSettings
from baton.runner.spans import batches_of, trial_spans, with_table

_HORIZON_TOKENS = 64  # catching up is reckoned to serve at most so many guesses; an answer may end at any time


@dataclass
class _Held:
    req_state: RequestState
    blocks: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # whose KV they hold
    real: int = 0  # of those, how many are known not to be a wrong draft's


class ModelDrafter(Drafter):
    def __init__(self, settings: EngineSettings, target: ModelRunner, draw: DrawLike, num_tokens: int) -> None:
        assert settings.speculation
        config = read_model_config(Path(folder := settings.speculation.model_folder))
        groups = config.kv_layout(settings.tokens_per_block, settings.kv_dtype).groups
        self._settings = own = replace(
            settings,
            model_folder=folder,
            num_blocks=settings.num_blocks // target.layout.groups * groups,
            max_seq_len=min(settings.max_seq_len, config.max_positions),
            parallel=ParallelSettings(),
            speculation=None,
        )
        self._model = ModelRunner(own, target.kernels)
        self._longest = own.longest_request(self._model.layout)
        self._target, self._draw, self._num_tokens = target.config, draw, num_tokens
        self._free = list(reversed(range(own.num_blocks)))
        self._held: dict[Sequence, _Held] = {}
        self._times: PassTimes
        # As wide as the target's, whose padding may differ.
        self._logits = empty_logits(own.max_batch_size, target.config.vocab_size, target.cache.data.device)
        self._logits.fill_(-torch.inf)

    def warm_up(self, measures: bool) -> None:
        def run(rows: int) -> None:
            self._model.forward(trial_spans(rows, range(self._model.layout.groups)))
            self._model.kernels.finish()

        self._model.warm_up(self._num_tokens)
        run(1)
        if measures:
            self._times = PassTimes.measured(run, self._settings.max_num_tokens)

    def begin_step(self, copies: Copies) -> None:
        for sequence, held in list(self._held.items()):
            if held.req_state.state is not RequestStatus.RUNNING or sequence not in held.req_state.sequences:
                self._free += reversed(self._held.pop(sequence).blocks)

    def seconds_for(self, drafts: list[Draft]) -> float:
        rows = 0.0
        for draft in drafts:
            held, tokens = self._held.get(draft.chunk.sequence), len(draft.line.seen)
            served = min(_HORIZON_TOKENS, draft.chunk.req_state.most_tokens + 1 - tokens)
            rows += max(0, tokens - 1 - (len(held.tokens) if held else 0)) / served
        return self._times(len(drafts)) + rows * self._times.seconds_a_row

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        able = {draft: span for draft in drafts if (span := self._span_of(draft))}
        filled, most = 0, self._settings.max_num_tokens
        for batch in batches_of(list(able.values()), most):
            logits = self._model.forward(batch)
            self._logits[filled : filled + len(logits), : self._num_tokens] = logits[:, : self._num_tokens]
            filled += len(logits)
        drawn = (
            self._draw([(draft.chunk.req_state, draft.line) for draft in able], self._logits[:filled]) if able else []
        )
        guesses = dict(zip(able, map(Guess.of, drawn), strict=True))
        return [guesses.get(draft) for draft in drafts]

    def _span_of(self, draft: Draft) -> TokenSpan | None:
        """All of the line that it has no KV for; None if that does not fit."""
        req_state, tokens, layout = draft.chunk.req_state, draft.line.seen, self._model.layout
        held = self._held.setdefault(draft.chunk.sequence, _Held(req_state))
        lacking = layout.logical_blocks_for(len(tokens)) * layout.groups - len(held.blocks)
        if len(tokens) > self._longest or lacking > len(self._free):
            return None
        held.blocks += [self._free.pop() for _ in range(lacking)]
        start, limit = held.real, min(len(held.tokens), len(tokens) - 1)
        while start < limit and held.tokens[start] == tokens[start]:
            start += 1
        start = min(start, limit)
        held.tokens[start:], held.real = tokens[start:], draft.chunk.end
        config, table = self._model.config, req_state.request.prompt_table
        if (config.hidden_size, config.vocab_size) == (self._target.hidden_size, self._target.vocab_size):
            return with_table(TokenSpan(tokens[start:], start, held.blocks, 1), table, config.vocab_size)
        return TokenSpan([token * (token < self._num_tokens) for token in tokens[start:]], start, held.blocks, 1)
