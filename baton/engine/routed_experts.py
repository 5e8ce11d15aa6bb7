"""Adds the routed experts to the outcomes of the requests that ask for them.

A generated position's experts travel with the token that is drawn from it, and a prompt's with its `PromptOutput`s. So
whatever delivers each token once, through drafts, preemption and failover, does the same for the experts.
"""

from collections.abc import Iterator

from baton.engine.sampling_batch import RunningChunk
from baton.protocol.request import BeamStep, Outcome, PromptOutput, Token
from baton.runner.model_runner import ModelRunner


def add_routed_experts(runner: ModelRunner, chunks: list[RunningChunk], results: list[list[Outcome]]) -> None:
    """Call it once a step has been sampled, and before the model's next pass."""
    experts = runner.config.experts
    if not (experts and any(chunk.req_state.request.params.return_routed_experts for chunk in chunks)):
        return
    ids, end = runner.routed_experts([chunk.planned for chunk in chunks]).cpu().numpy().astype(experts.id_dtype), 0
    for chunk, outcomes in zip(chunks, results, strict=True):
        request, count = chunk.req_state.request, chunk.planned.logit_rows
        own, end = ids[end : end + count], end + count
        if not request.params.return_routed_experts:
            continue
        if chunk.planned.is_scored:
            next(each for each in outcomes if isinstance(each, PromptOutput)).experts = own.tobytes()
        first_position = chunk.end + len(chunk.draft) - count
        for token in _tokens_of(outcomes):
            if token.index:  # the first is drawn from the prompt's last position
                token.experts = own[len(request.prompt) + token.index - 1 - first_position].tobytes()


def _tokens_of(outcomes: list[Outcome]) -> Iterator[Token]:
    for outcome in outcomes:
        if isinstance(outcome, Token):
            yield outcome
        elif isinstance(outcome, BeamStep):
            yield from (token for token, _ in outcome.options)
