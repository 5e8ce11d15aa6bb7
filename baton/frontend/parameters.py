"""The parameters of a generation, under the same names over HTTP and in Python."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from baton.errors import RequestError
from baton.protocol.request import GrammarSpec

MAX_SCHEMA_BYTES = 1 << 20
MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKENS = 256
MAX_CHOICES = 128
MAX_PROCESSORS = 32
MAX_NAME_CHARS = 1024

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]


class StrictObject(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class NamedSchema(StrictObject):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(StrictObject):
    type: Literal["text", "json_object", "json_schema", "json"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")

    def grammar(self) -> GrammarSpec | None:
        for key, owner, value in (("json_schema", "json_schema", self.json_schema), ("schema", "json", self.schema_)):
            if (value is not None) != (self.type == owner):
                verb = "needs" if value is None else "takes no"
                raise RequestError(f"response_format of type '{self.type}' {verb} '{key}'", "response_format")
        if self.type == "text":
            return None
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        text = json.dumps(
            {"type": "object", "additionalProperties": True} if schema is None else schema, ensure_ascii=False
        )
        if len(text.encode()) > MAX_SCHEMA_BYTES:
            raise RequestError(f"the schema is larger than the limit of {MAX_SCHEMA_BYTES} bytes", "response_format")
        return GrammarSpec(text)


class Parameters(StrictObject):
    max_tokens: int | None = Field(None, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**63)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[StopString] = Field([], max_length=MAX_STOP_STRINGS)
    stop_token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field([], max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    use_beam_search: bool = False
    best_of: int | None = Field(None, ge=1, le=MAX_CHOICES)
    length_penalty: float = Field(1.0, ge=-10, le=10)
    cache_salt: str = Field("", max_length=MAX_NAME_CHARS)
    prompt_adapter: Name | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    def check_together(self) -> None:
        """Refuses a parameter that the others would make pointless."""
        if self.best_of is not None and self.best_of < self.n:
            raise RequestError(f"best_of is {self.best_of}, and must be at least n, which is {self.n}", "best_of")
        if self.use_beam_search:
            sampling = {"temperature": self.temperature not in (0, 1), "top_p": self.top_p < 1, "top_k": self.top_k > 0}
            if name := next((name for name, is_set in sampling.items() if is_set), None):
                raise RequestError(f"beam search draws nothing, so it takes no {name}", name)
        elif self.best_of not in (None, self.n) or self.length_penalty != 1:
            name = "length_penalty" if self.length_penalty != 1 else "best_of"
            raise RequestError(f"this {name} needs use_beam_search", name)
        if self.stop_token_ids and self.response_format and self.response_format.type != "text":
            raise RequestError("stop_token_ids could cut a response_format's output short", "stop_token_ids")
        if self.prompt_logprobs is not None and self.max_tokens == 0:
            raise RequestError("prompt_logprobs needs a max_tokens of at least 1", "prompt_logprobs")


def as_request_error(error: ValidationError) -> RequestError:
    problem = error.errors(include_input=False)[0]
    param = ".".join(map(str, problem["loc"]))[:200]
    message = re.sub(r" or instance of \w+$", "", problem["msg"].removeprefix("Value error, "))
    return RequestError(f"{param}: {message}", param)
