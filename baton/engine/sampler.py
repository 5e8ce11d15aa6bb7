"""Turns a step's logits into its outcomes, through logits processors, penalties, grammar masks and the draw."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from baton.engine import processors
from baton.engine.constraints import Constraints
from baton.engine.penalties import apply_penalties, has_penalties
from baton.engine.sampling_batch import CachedRequestState, CachedSequence, RunningChunk
from baton.grammars.interface import GrammarError, is_allowed
from baton.kernels.interface import Kernels, SampleResult, SampleSpec
from baton.kernels.noise import noise_key
from baton.protocol.request import BeamStep, Failure, Outcome, PromptOutput, Token


@dataclass(slots=True)
class _Pick:
    """The work on one sequence's next token."""

    req_state: CachedRequestState
    sequence: CachedSequence
    row: int
    chunk: int
    is_real: bool = True  # false for a drafter's guess, which logits processors never see
    allowed: np.ndarray | None = None
    fallback: np.ndarray | None = None  # see `Constraints.fallback`
    processed: torch.Tensor | None = None
    failure: Failure | None = None
    draws: list[SampleSpec] = field(default_factory=list)

    @property
    def index(self) -> int:
        return len(self.sequence.tokens) - len(self.req_state.request.prompt)

    def fail(self, message: str, status: int) -> Failure:
        self.failure = Failure(self.req_state.request.id, message, status)
        return self.failure

    def fail_grammar(self, problem: object) -> Failure:
        return self.fail(f"the requested format cannot be enforced: {problem}", 400)


class Sampler:
    def __init__(self, kernels: Kernels, num_tokens: int, stop_tokens: Collection[int]) -> None:
        self.rows_processed = 0  # by masks and processors, which can be slow
        self._kernels = kernels
        self._num_tokens = num_tokens
        self.constraints = Constraints(num_tokens, stop_tokens)

    def sample(
        self, chunks: list[RunningChunk], forward: Callable[[Callable[[], None]], torch.Tensor]
    ) -> list[list[Outcome]]:
        """Returns each chunk's outcomes. `forward` makes the logits, and the masks are filled while it runs."""
        picks, row = [], 0
        for index, chunk in enumerate(chunks):
            row += chunk.planned.logit_rows
            picks += [
                _Pick(chunk.req_state, sequence, row - 1 - len(chunk.draft), index) for sequence in chunk.samplers
            ]
        logits, row = forward(lambda: self._mask(picks)), 0
        results: list[list[Outcome]] = [[] for _ in chunks]
        scoring = []
        for chunk in chunks:
            scoring.append(_scoring_draws(chunk, row, logits.shape[1]))
            row += chunk.planned.logit_rows
        self._prepare_draws(picks, logits)
        # All in one call, which is the first to wait for a GPU.
        draws = [draw for listed in (*scoring, *(pick.draws for pick in picks)) for draw in listed]
        drawn, row = iter(self._kernels.sample(logits, draws, self._num_tokens)), 0
        for chunk, scored, outcomes in zip(chunks, scoring, results, strict=True):
            ends_prompt = chunk.samplers and chunk.end == len(chunk.req_state.request.prompt)
            if chunk.planned.is_scored or (ends_prompt and chunk.req_state.cached_tokens):
                outcomes.append(
                    _prompt_output(chunk, logits[row : row + chunk.planned.logit_rows], [next(drawn) for _ in scored])
                )
            row += chunk.planned.logit_rows
        # A row after a draft token is sampled only once that token is real, so nothing of a wrong draft is ever seen
        # by a matcher, a processor or a penalty.
        while picks := [later for pick in picks if (later := self._conclude(pick, drawn, logits, chunks, results))]:
            self._mask(picks)
            self._prepare_draws(picks, logits)
            draws = [draw for pick in picks for draw in pick.draws]
            drawn = iter(self._kernels.sample(logits, draws, self._num_tokens))
        return results

    def guess(self, rows: list[tuple[CachedRequestState, CachedSequence]], logits: torch.Tensor) -> list[SampleResult]:
        """Draws from a drafter's logits, a row for each sequence, with the noise and the limits of the real draw."""
        picks = [_Pick(req_state, sequence, row, 0, is_real=False) for row, (req_state, sequence) in enumerate(rows)]
        self._mask(picks)
        self._process([pick for pick in picks if has_penalties(pick.req_state.request.params)], logits)
        draws = [replace(self._draws(pick)[0], logprobs=0) for pick in picks]
        return self._kernels.sample(logits, draws, self._num_tokens)

    def _prepare_draws(self, picks: list[_Pick], logits: torch.Tensor) -> None:
        self._process(
            [pick for pick in picks if pick.req_state.processors or has_penalties(pick.req_state.request.params)],
            logits,
        )
        for pick in picks:
            pick.draws = [] if pick.failure else self._draws(pick)

    def _conclude(
        self,
        pick: _Pick,
        drawn: Iterator[SampleResult],
        logits: torch.Tensor,
        chunks: list[RunningChunk],
        results: list[list[Outcome]],
    ) -> _Pick | None:
        """Records a pick's outcome. If it drew the draft's token, returns the pick for the position after."""
        chunk, own = chunks[pick.chunk], [next(drawn) for _ in pick.draws]
        outcome = pick.failure or (self._beam_step if pick.req_state.has_beams else self._token)(pick, own, logits)
        results[pick.chunk].append(outcome)
        if not isinstance(outcome, Token):
            pick.sequence.has_ended = isinstance(outcome, Failure)
            return None
        pick.sequence.tokens.append(outcome.id)
        pick.sequence.has_ended = bool(outcome.finish_reason)
        if chunk.draft[chunk.accepted : chunk.accepted + 1] != [outcome.id]:
            return None
        chunk.accepted += 1
        return None if outcome.finish_reason else _Pick(pick.req_state, pick.sequence, pick.row + 1, pick.chunk)

    def _mask(self, picks: list[_Pick]) -> None:
        for pick in picks:
            if self.constraints.restricts(pick.req_state):
                self._count_row()
                try:
                    pick.allowed = self.constraints.allowed(pick.req_state, pick.sequence)
                    if pick.allowed is not None:
                        pick.fallback = self.constraints.fallback(pick.req_state, pick.sequence, pick.allowed)
                except GrammarError as error:
                    pick.fail_grammar(error)

    def _count_row(self) -> None:
        self.rows_processed += 1

    def _process(self, picks: list[_Pick], logits: torch.Tensor) -> None:
        if not picks:
            return
        copies = self._kernels.copy_rows(logits, [pick.row for pick in picks])
        rows = [
            processors.LogitsRow(_name_of(p), p.sequence.tokens, p.req_state.processors if p.is_real else [])
            for p in picks
        ]
        with torch.cuda.device_of(copies):  # so that "cuda" in a processor's code is this worker's card
            problems = processors.process(rows, copies, self._count_row) if any(row.processors for row in rows) else {}
        changed = {}
        for index, pick in enumerate(picks):
            pick.processed = copies[index]
            if index in problems:
                pick.fail(problems[index], 500)
            elif has_penalties(pick.req_state.request.params):
                changed[index] = pick.req_state, pick.sequence
        if changed:
            apply_penalties(self._kernels, copies, changed)

    def _draws(self, pick: _Pick) -> list[SampleSpec]:
        params = pick.req_state.request.params
        spec = SampleSpec(pick.row, allowed=pick.allowed, processed=pick.processed)
        if pick.req_state.has_beams:
            # Enough options to fill every beam, even if all the stop tokens are among them.
            count = params.beam_width + len(self.constraints.model_stops) + len(params.stop_token_ids)
            spec.logprobs, spec.lists_candidates = count, True
            return [spec, SampleSpec(pick.row, logprobs=params.logprobs, given=0)] if params.logprobs else [spec]
        spec.temperature, spec.top_k, spec.top_p = params.temperature, params.top_k, params.top_p
        spec.min_p, spec.logprobs = params.min_p, params.logprobs
        spec.noise_key = noise_key(params.seed, pick.sequence.choice, len(pick.sequence.tokens))
        return [spec] if pick.fallback is None else [replace(spec, allowed=pick.fallback), replace(spec, allowed=None)]

    def _token(self, pick: _Pick, own: list[SampleResult], logits: torch.Tensor) -> Token | Failure:
        (drawn, *free), request, matcher = own, pick.req_state.request, pick.sequence.matcher
        if free and free[0].token is not None and pick.allowed is not None and is_allowed(pick.allowed, free[0].token):
            drawn = free[0]
        if drawn.token is None:
            return self._nothing_to_draw(pick)
        token = Token(
            request.id, pick.index, drawn.token, None, drawn.logprob, drawn.top_logprobs, pick.sequence.choice
        )
        self.constraints.mark_end(pick.req_state, pick.sequence, token)
        try:
            if matcher and not token.is_stop_token:
                matcher.advance(token.id)
                if matcher.is_complete() and not matcher.allowed().any():
                    token.finish_reason = "stop"
        except GrammarError as error:
            return pick.fail_grammar(error)
        if request.params.generation_logits:
            token.logits = _as_bytes(logits[pick.row])
        return token

    def _beam_step(self, pick: _Pick, own: list[SampleResult], logits: torch.Tensor) -> BeamStep | Failure:
        request, raw = pick.req_state.request, logits[pick.row]
        if own[0].token is None and not pick.req_state.processors and pick.allowed is None:
            return self._nothing_to_draw(pick)
        shared = Token(request.id, pick.index, 0, top_logprobs=own[1].top_logprobs if len(own) > 1 else [])
        if request.params.generation_logits:
            shared.logits = _as_bytes(raw)
        options, ids = [], [token for token, _ in own[0].top_logprobs]
        changes = [0.0] * len(ids) if pick.processed is None else (pick.processed[ids].double() - raw[ids]).tolist()
        for (token, logprob), change in zip(own[0].top_logprobs, changes, strict=True):
            shown = None if request.params.logprobs is None else logprob
            option = replace(shared, id=token, logprob=shown, choice=pick.sequence.choice)
            self.constraints.mark_end(pick.req_state, pick.sequence, option)
            options.append((option, logprob + change))
        return BeamStep(request.id, options)

    def _nothing_to_draw(self, pick: _Pick) -> Failure:
        if pick.allowed is not None and not pick.allowed.any():
            if pick.req_state.bans:
                return pick.fail("allowed_token_ids and bad_words leave no token that may come next", 400)
            return pick.fail_grammar("no token can continue the output")
        if pick.req_state.processors:
            return pick.fail("the logits processors left no token that may come next", 500)
        if pick.req_state.request.prompt_table:
            return pick.fail("the model's logits are not finite; are the prompt table's values too large?", 400)
        return pick.fail("the model's logits are not finite; try `dtype: float32`", 500)


def _scoring_draws(chunk: RunningChunk, first_row: int, vocab_size: int) -> list[SampleSpec]:
    request = chunk.req_state.request
    if not chunk.planned.is_scored or request.params.prompt_logprobs is None:
        return []
    return [
        SampleSpec(row, logprobs=request.params.prompt_logprobs, given=min(token, vocab_size - 1))
        for row, token in enumerate(request.prompt[chunk.start + 1 : chunk.end + 1], first_row)
    ]


def _prompt_output(chunk: RunningChunk, logits: torch.Tensor, scored: list[SampleResult]) -> PromptOutput:
    request = chunk.req_state.request
    output = PromptOutput(request.id, chunk.req_state.cached_tokens, chunk.start)
    if request.params.context_logits:
        output.logits = _as_bytes(logits)
    for position, drawn in enumerate(scored, chunk.start + 1):
        token = request.prompt[position]
        logprob = drawn.logprob if token < logits.shape[1] else None  # a virtual token has no logit
        output.scores.append(Token(request.id, position, token, None, logprob, drawn.top_logprobs))
    return output


def _name_of(pick: _Pick) -> str:
    request = pick.req_state.request
    name = request.label or request.id
    return f"{name}/{pick.sequence.choice}" if request.params.n > 1 and not pick.req_state.has_beams else name


def _as_bytes(logits: torch.Tensor) -> bytes:
    return logits.cpu().numpy().tobytes()
