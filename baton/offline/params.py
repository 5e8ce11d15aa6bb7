from typing import Any

import numpy as np
import torch
from pydantic import ConfigDict, Field, ValidationError, field_validator

from baton.errors import RequestError, did_you_mean
from baton.frontend.parameters import FORMAT_KEYS, MAX_PROCESSORS, Parameters, TopLogprobs
from baton.frontend.prompt_tables import table_from_array
from baton.frontend.strict import as_request_error
from baton.kernels.interface import DTYPES
from baton.protocol.request import PromptTable


class SamplingParams(Parameters):
    """The HTTP API's parameters, with its defaults, and those that only a caller in the same process can have."""

    model_config = ConfigDict(strict=False, frozen=True)

    logprobs: TopLogprobs | None = None
    logits_processors: list[Any] = Field([], max_length=MAX_PROCESSORS)  # callables, or registered names
    prompt_embedding_table: Any = Field(None, repr=False)  # a tensor or an array
    lora: str | None = None  # the name of an adapter
    return_context_logits: bool = False
    return_generation_logits: bool = False

    def __init__(self, **fields: Any) -> None:
        known = [*type(self).model_fields, *FORMAT_KEYS]
        if unknown := next((name for name in fields if name not in known), None):
            raise RequestError(f"{unknown!r} is not a supported parameter{did_you_mean(unknown, known)}", unknown)
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise as_request_error(error) from None
        self.check_together()

    @field_validator("logits_processors", mode="before")
    @classmethod
    def _callables_or_names(cls, given: Any) -> Any:
        listed = list(given) if isinstance(given, list | tuple) else [given]
        if any(isinstance(each, type) or not (callable(each) or isinstance(each, str)) for each in listed):
            raise ValueError("each must be a function, an instance that can be called, or a registered name")
        return listed

    def prompt_table(self, width: int) -> PromptTable | None:
        if (given := self.prompt_embedding_table) is None:
            return None
        if isinstance(given, torch.Tensor) and given.dtype in DTYPES.values():
            return table_from_array(given.detach().cpu().float().numpy(), width)
        if isinstance(given, np.ndarray) and given.dtype in (np.float16, np.float32):
            return table_from_array(given.astype(np.float32), width)
        found = getattr(given, "dtype", type(given).__name__)
        raise RequestError(f"a prompt table must be a bf16, fp16 or fp32 tensor, not {found}", "prompt_embedding_table")
