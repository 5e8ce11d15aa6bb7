"""The base classes of every object that is read from a client, and their errors."""

import functools
import re
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from baton.errors import RequestError


class StrictObject(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @classmethod
    def checked(cls, fields: Any, strict: bool | None = None) -> Self:
        """Returns the validated object, or raises a RequestError that names the first bad field."""
        try:
            return cls.model_validate(fields, strict=strict)
        except ValidationError as error:
            raise as_request_error(error) from None

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None}


class OpenObject(StrictObject):
    """An object to which clients and gateways add keys of their own, such as `cache_control`. Those are dropped.

    A key is still refused if it asks for something, or is one of the object's own in another spelling.
    """

    refused_keys: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_foreign_keys(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.keys() <= cls._keys():
            return fields
        own = {_stem(name): name for name in cls._keys()}
        for key in fields.keys() - cls._keys():
            if fields[key] and key in cls.refused_keys:
                raise ValueError(f"{key!r} is not supported")
            if fields[key] and (meant := own.get(_stem(str(key)))):
                raise ValueError(f"{key!r} is not supported; did you mean {meant!r}?")
        return cls.own_keys(fields)

    @classmethod
    def own_keys(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if key in cls._keys()}

    @classmethod
    @functools.cache
    def _keys(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())


def _stem(key: str) -> str:
    return re.sub(r"[\W_]|s$", "", key[:100].lower())


def as_request_error(error: ValidationError) -> RequestError:
    problem = error.errors(include_input=False)[0]
    param = ".".join(map(str, problem["loc"]))[:200]
    message = problem["msg"]
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    elif problem["type"] == "model_type":  # pydantic would name one of our classes
        message = "Input should be a valid dictionary"
    return RequestError(f"{param}: {message}" if param else message, param)
