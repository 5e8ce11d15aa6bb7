"""Drafts with a head that reads the target's hidden states: EAGLE-3, or the checkpoint's own prediction layer.

After each step the head's KV and the target's projected features cover the same positions as the target's KV, in
blocks of the same numbers. So the prefix cache, copy on write and a handoff carry them without knowing of them.
"""

from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch

from baton.engine.drafting.interface import Draft, Drafter, Guess, SampleFunction, sample_guesses
from baton.engine.drafting.payoff import PassTimes
from baton.engine.sampling_batch import RunningChunk
from baton.kernels.interface import KVCache, SampleSpec, TokenSpan, empty_logits
from baton.models.heads.interface import DraftHead
from baton.protocol.identity import short_hash
from baton.runner.model_runner import Copies, ModelRunner
from baton.runner.settings import EngineSettings
from baton.runner.spans import with_table


class HeadDrafter(Drafter):
    cache: KVCache

    def __init__(
        self, settings: EngineSettings, target: ModelRunner, sample: SampleFunction, num_tokens: int, head: DraftHead
    ) -> None:
        kernels, vocab_size, hidden = target.kernels, target.config.vocab_size, target.config.hidden_size
        self.identity, self._target_ids = short_hash(sorted(head.digests.items())), head.target_ids
        self._target, self._sample, self._size = target, sample, settings.tokens_per_block
        self._num_tokens = num_tokens
        blocks = settings.num_blocks * settings.parallel.kv_ranks
        self.cache = kernels.allocate_cache(head.config.kv_layout(target.layout), blocks)
        spare = self.cache.data[:, self.cache.layout.layer_elements(0) :]
        self._features = spare[:, : self._size * hidden].unflatten(1, (self._size, hidden))

        rows, self._max_drafts = settings.max_num_tokens, min(settings.max_batch_size, settings.max_num_tokens)
        self._states = kernels.place(torch.zeros(rows, hidden))
        self._project = kernels.prepare(partial(head.project, features=target.step_features), rows, 1)
        self._forward = kernels.prepare(
            partial(head.forward, cache=self.cache, states=self._states), rows, self._max_drafts
        )
        if self._target_ids is not None:
            self._logits = empty_logits(self._max_drafts, vocab_size, self.cache.data.device)
            self._logits.fill_(-torch.inf)  # tokens outside the head's vocabulary stay so
        # For each draft, the next position that the head computes and the state that it reads there.
        self._reached: WeakKeyDictionary[Draft, tuple[int, torch.Tensor]] = WeakKeyDictionary()
        self._guessed_for: set[RunningChunk] = set()  # `guess` has already computed their first position
        self._times: PassTimes

    def warm_up(self, measures: bool) -> None:
        def run(rows: int) -> None:
            logits = self._widen(self._forward([TokenSpan([0], 1, [0], 1)] * rows))
            self._target.kernels.sample(logits, [SampleSpec(row, logprobs=0) for row in range(rows)], self._num_tokens)

        # With no tokens to sample, a pass gets no graphs. Their check runs it twice, and this one overwrites its input.
        for forward in (self._project, self._forward):
            self._target.kernels.warm_up(forward, self.cache, 0)
        self._project([TokenSpan([0], 0, [0], 0)])
        run(1)
        if measures:
            self._times = PassTimes.measured(run, self._max_drafts)

    def begin_step(self, copies: Copies) -> None:
        for source, target in copies:
            self._target.kernels.copy_block(self.cache, source, target)

    def seconds_for(self, drafts: list[Draft]) -> float:
        return self._times(len(drafts))

    def follow(self, chunks: list[RunningChunk]) -> None:
        counts = [chunk.end - chunk.start + len(chunk.draft) for chunk in chunks]
        projected = self._project([TokenSpan([0] * sum(counts), 0, [0], 0)])
        # A rejected draft's rows land beyond the real ones, where the next step writes over them.
        places = [(c, c.start + offset) for c, count in zip(chunks, counts, strict=True) for offset in range(count)]
        self._features.index_put_(self._slots(places), projected.to(self._features.dtype))
        spans, before = [], []
        for chunk in chunks:
            first = chunk.start + 1 if chunk in self._guessed_for else max(1, chunk.start)
            end = chunk.end + chunk.accepted
            if first < end:
                spans.append(self._span(chunk, chunk.sequence.tokens[first:end], first, 0))
                before += [(chunk, position - 1) for position in range(first, end)]
        if spans:
            self._states[: len(before)] = self._features[self._slots(before)]
            self._forward(spans)
        self._guessed_for.difference_update(chunks)

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        ready = [draft for draft in drafts if draft.chunk.start]
        for draft in ready:
            if draft not in self._reached:
                self._guessed_for.add(draft.chunk)
                self._reached[draft] = draft.chunk.start, self._features[self._slot(draft.chunk, draft.chunk.start - 1)]
        # Tokens that a grammar forced were drafted without the head, which has to catch up with them.
        while behind := [draft for draft in ready if self._reached[draft][0] < len(draft.extended.tokens) - 1]:
            self._advance(behind)
        guesses = sample_guesses(self._sample, ready, self._widen(self._advance(ready))) if ready else {}
        return [guesses.get(draft) for draft in drafts]

    def _advance(self, drafts: list[Draft]) -> torch.Tensor:
        spans = []
        for row, draft in enumerate(drafts):
            slot, self._states[row] = self._reached[draft]
            spans.append(self._span(draft.chunk, [draft.extended.tokens[slot]], slot, 1))
        logits = self._forward(spans)
        for draft, span, state in zip(drafts, spans, self._states[: len(drafts)].clone(), strict=True):
            self._reached[draft] = span.start + 1, state
        return logits

    def _widen(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns the logits spread over the target's vocabulary, so that its masks and its noise apply unchanged."""
        if self._target_ids is None:
            return logits
        return self._logits[: len(logits)].index_copy_(1, self._target_ids, logits)

    def _span(self, chunk: RunningChunk, tokens: list[int], start: int, logit_rows: int) -> TokenSpan:
        span = TokenSpan(tokens, start, chunk.sequence.blocks[:: self._target.layout.groups], logit_rows)
        return with_table(span, chunk.req_state.request.prompt_table, self._target.config.vocab_size)

    def _slot(self, chunk: RunningChunk, position: int) -> tuple[int, int]:
        return chunk.sequence.blocks[position // self._size * self._target.layout.groups], position % self._size

    def _slots(self, places: list[tuple[RunningChunk, int]]) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, np.array([self._slot(*place) for place in places]).T))
