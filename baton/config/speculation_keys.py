"""The `speculative_config` section: which drafter a worker uses."""

import re
import reprlib
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from baton.config import trtllm_keys
from baton.config.sections import Count, Section, Text, is_null
from baton.errors import did_you_mean
from baton.kv_cache.span_state import MAX_DRAFT_TOKENS

MAX_NGRAM_TOKENS = 64
_DEFAULT_DRAFT_TOKENS, _DEFAULT_FIXED_DRAFT_TOKENS = 8, 3
DECODING_TYPES = {"ngram": "NGram", "drafttarget": "DraftTarget", "eagle3": "Eagle3", "eagle": "Eagle3", "mtp": "MTP"}
_OWN_KEYS = {
    "max_matching_ngram_size": ("NGram",),
    "speculative_model": ("DraftTarget", "Eagle3"),
    "eagle3_one_model": ("Eagle3",),
    "num_nextn_predict_layers": ("MTP",),
}


class SpeculativeConfig(Section):
    no_effect = trtllm_keys.SPECULATION_NO_EFFECT
    unsupported = trtllm_keys.SPECULATION_UNSUPPORTED
    decoding_type: Literal["NGram", "DraftTarget", "Eagle3", "MTP"]
    max_draft_len: Count | None = Field(default=None, ge=1, le=MAX_DRAFT_TOKENS)
    num_nextn_predict_layers: Count | None = Field(default=None, ge=1, le=MAX_DRAFT_TOKENS)  # MTP's max_draft_len
    max_matching_ngram_size: Count | None = Field(default=None, ge=1, le=MAX_NGRAM_TOKENS)
    speculative_model: Text | None = None
    eagle3_one_model: bool | None = None  # one implementation serves both
    adaptive_draft_len: bool = True

    @model_validator(mode="before")
    @classmethod
    def _type_first(cls, fields: Any) -> Any:
        """Checks `decoding_type` first, so that an unsupported one is refused by name, and not for one of its keys."""
        if not isinstance(fields, dict):
            return fields
        supported = "NGram, DraftTarget, Eagle3 or MTP"
        if is_null(given := fields.get("decoding_type")):
            raise ValueError(f"decoding_type is missing; give {supported}")
        if not isinstance(given, str) or (name := re.sub(r"[\s_-]", "", given.lower())) not in DECODING_TYPES:
            hint = did_you_mean(given, DECODING_TYPES) if isinstance(given, str) else ""
            raise ValueError(f"decoding_type {reprlib.repr(given)} is not supported, only {supported}{hint}")
        return {**fields, "decoding_type": DECODING_TYPES[name]}

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        for key, types in _OWN_KEYS.items():
            if getattr(self, key) is not None and self.decoding_type not in types:
                raise ValueError(f"{key} is for {' or '.join(types)}, and decoding_type is {self.decoding_type}")
        if self.decoding_type in _OWN_KEYS["speculative_model"] and not self.speculative_model:
            raise ValueError(f"{self.decoding_type} needs speculative_model, a hub id or a folder")
        if len({self.max_draft_len, self.num_nextn_predict_layers} - {None}) > 1:
            raise ValueError("num_nextn_predict_layers and max_draft_len both give a draft's length, and they differ")
        return self

    @property
    def draft_tokens(self) -> int:
        given = self.max_draft_len or self.num_nextn_predict_layers
        return given or (_DEFAULT_DRAFT_TOKENS if self.adaptive_draft_len else _DEFAULT_FIXED_DRAFT_TOKENS)
