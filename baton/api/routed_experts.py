"""Routed experts over HTTP, in vLLM's form: each choice has a NumPy file in base64."""

import base64
import io

import numpy as np

from baton.errors import RequestError
from baton.frontend.output_processor import OutputProcessor

MAX_PROMPT_EXPERT_BYTES = 256 << 20


def check_repeated_experts(output_processors: list[OutputProcessor]) -> None:
    """Bounds the answer's size. Each choice repeats its prompt's experts, at no cost to the workers."""
    size = sum(
        each.request.params.n * len(each.request.prompt) * each.experts.position_bytes
        for each in output_processors
        if each.experts
    )
    if size > MAX_PROMPT_EXPERT_BYTES:
        problem = f"the prompts' routed experts, once for each choice, are above {MAX_PROMPT_EXPERT_BYTES >> 20} MiB"
        raise RequestError(f"{problem}; lower n, or send fewer prompts at once", "return_routed_experts")


def as_base64_npy(ids: np.ndarray) -> str:
    np.save(file := io.BytesIO(), ids)
    return base64.b64encode(file.getbuffer()).decode()
