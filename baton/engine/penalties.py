"""The sampling parameters that change the logits before the draw: penalties and bias.

Each change is worked out from the request and its tokens alone, so a handoff or a failover forgets none.
"""

import numpy as np
import torch

from baton.engine.sampling_batch import CachedRequestState, CachedSequence
from baton.kernels.interface import Kernels, Penalties
from baton.protocol.request import Sampling


def has_penalties(params: Sampling) -> bool:
    """Says whether a request's rows have to go through `apply_penalties`."""
    return bool(
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty or params.logit_bias
    )


def apply_penalties(
    kernels: Kernels, logits: torch.Tensor, rows: dict[int, tuple[CachedRequestState, CachedSequence]]
) -> None:
    """Changes the given rows of `logits` in place. They are fp32 copies, so log-probabilities stay raw."""
    kernels.penalize(logits, {row: _penalties(*owner, logits.shape[1]) for row, owner in rows.items()})


def _penalties(req_state: CachedRequestState, sequence: CachedSequence, vocab_size: int) -> Penalties:
    params, prompt = req_state.request.params, req_state.request.prompt
    generated, counts = np.unique(np.array(sequence.tokens[len(prompt) :], np.int64), return_counts=True)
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
