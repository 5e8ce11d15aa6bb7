"""The base of everything that is read from a client."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from baton.errors import RequestError


class StrictObject(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None}


def as_request_error(error: ValidationError) -> RequestError:
    problem = error.errors(include_input=False)[0]
    param = ".".join(map(str, problem["loc"]))[:200]
    message = re.sub(r" or instance of \w+$", "", problem["msg"].removeprefix("Value error, "))
    return RequestError(f"{param}: {message}", param)
