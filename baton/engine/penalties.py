"""Penalties and bias. They are worked out from the tokens alone, so a handoff or a failover forgets none."""

import numpy as np

from baton.engine.request_state import RequestState, Sequence
from baton.kernels.interface import Penalties
from baton.protocol.request import Sampling


def has_penalties(params: Sampling) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty or params.logit_bias
    )


def penalties_of(req_state: RequestState, sequence: Sequence, vocab_size: int) -> Penalties:
    params, prompt = req_state.request.params, req_state.request.prompt
    generated, counts = np.unique(np.array(sequence.seen[len(prompt) :], np.int64), return_counts=True)
    repeated = generated[:0]
    if params.repetition_penalty != 1:
        if req_state.prompt_ids is None:
            req_state.prompt_ids = np.unique(
                [token for token in prompt[req_state.request.source_tokens :] if token < vocab_size]
            ).astype(np.int64)
        repeated = np.concatenate([req_state.prompt_ids, generated])
    return Penalties(
        repeated,
        np.float32(params.repetition_penalty),
        generated,
        counts.astype(np.float32) * np.float32(params.frequency_penalty),
        np.float32(params.presence_penalty),
        np.array([token for token, _ in params.logit_bias], np.int64),
        np.array([bias for _, bias in params.logit_bias], np.float32),
    )
