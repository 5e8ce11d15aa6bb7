"""Penalties and bias. Each is one IEEE operation on an element, so the bits are the same on any machine."""

import numpy as np
import torch

from baton.engine.job import Job, Sequence
from baton.protocol.request import Sampling


def has_penalties(params: Sampling) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty or params.logit_bias
    )


def apply_penalties(job: Job, sequence: Sequence, logits: torch.Tensor) -> None:
    """They are worked out from the tokens alone, so a handoff or a failover forgets none."""
    params, prompt, row = job.request.params, job.request.prompt, logits.numpy()
    generated, counts = np.unique(np.array(sequence.tokens[len(prompt) :], np.int64), return_counts=True)
    with np.errstate(over="ignore"):
        if params.repetition_penalty != 1:
            if job.prompt_ids is None:
                job.prompt_ids = np.unique([token for token in prompt if token < len(row)]).astype(np.int64)
            seen, penalty = np.concatenate([job.prompt_ids, generated]), np.float32(params.repetition_penalty)
            row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        row[generated] -= counts.astype(np.float32) * np.float32(params.frequency_penalty)
        row[generated] -= np.float32(params.presence_penalty)
        if params.logit_bias:
            tokens, biases = zip(*params.logit_bias, strict=True)
            row[list(tokens)] += np.array(biases, np.float32)
