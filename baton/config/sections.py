"""The base class of every section of a settings file, and the value types that sections share."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    model_validator,
)

VALUE_SPELLINGS = {
    **dict.fromkeys(["ucx", "mpi", "mooncake", "libfabric"], "default"),
    **dict.fromkeys(["fp16", "half"], "float16"),
    "gpu": "cuda",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp8_e4m3": "fp8",
}


def as_name(value: Any) -> Any:
    """A named choice in lower case, and in Baton's spelling."""
    return VALUE_SPELLINGS.get(name := value.strip().lower(), name) if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def as_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def as_bytes(value: Any) -> int:
    try:
        return math.ceil(TypeAdapter(ByteSize | float).validate_python(as_number(value)))
    except (ValueError, OverflowError):
        raise ValueError("should be a number of bytes, or a size such as 20GB or 512MiB") from None


def _without_nul(text: str) -> str:
    if "\0" in text:  # which no path or name can hold
        raise ValueError("should hold no NUL character")
    return text


AS_NAME, AS_LIST = BeforeValidator(as_name), BeforeValidator(as_list)
Number = Annotated[float, BeforeValidator(as_number)]
Count = Annotated[int, BeforeValidator(as_number)]
Bytes = Annotated[int, BeforeValidator(as_bytes), Field(ge=0, le=1 << 50)]
Seconds = Annotated[Number, Field(gt=0, le=7 * 86400)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_without_nul)]


@dataclass(frozen=True)
class Unsupported:
    """A key for a feature that Baton lacks. A file may have the key as long as its value leaves the feature off."""

    why: str
    harmless: tuple[str, ...] = ()  # in lower case. With none, it is any value that means off

    def allows(self, value: Any) -> bool:
        if is_null(value) or value == [] or (isinstance(value, dict) and all(map(is_null, value.values()))):
            return True
        return isinstance(value, str | int) and str(value).strip().lower() in (self.harmless or ("false", "0"))


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def note_no_effect(info: ValidationInfo, key: str) -> None:
    (info.context or {}).get("no_effect", set()).add(key)


# The keys whose null means off, not the default.
_OFF: dict[str, Any] = {"cuda_graph_config": {"batch_sizes": []}, "speculative_config": None}


def _none_is_a_value(key: str, value: Any) -> bool:
    """Whether `none` is a value of this key, and not a way to ask for its default."""
    if key in ("reasoning_parser", "tool_parser", "generation_config"):
        return isinstance(value, str) and as_name(value) == "none"
    return key == "api_key" and value not in (None, "None")


class Section(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")
    no_effect: ClassVar[tuple[str, ...]] = ()  # TensorRT-LLM's keys that are accepted, reported and ignored
    unsupported: ClassVar[Mapping[str, Unsupported]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_keys(cls, fields: Any, info: ValidationInfo) -> Any:
        """Drops nulls, which ask for the default, and the keys without effect. Refuses unsupported features."""
        if not isinstance(fields, dict):
            return fields
        kept = {}
        for key, value in fields.items():
            if key in cls.model_fields:
                if not is_null(value) or _none_is_a_value(key, value):
                    kept[key] = value
                elif key in _OFF:
                    kept[key] = _OFF[key]
            elif (refusal := cls.unsupported.get(key)) and not refusal.allows(value):
                shown = f" {reprlib.repr(value)}" if refusal.harmless else ""
                raise ValueError(f"{key}{shown} is not supported; {refusal.why}")
            elif refusal or key in cls.no_effect:
                note_no_effect(info, key)
            else:
                kept[key] = value  # for pydantic to refuse
        return kept

    @classmethod
    def subsections(cls) -> "dict[str, type[Section]]":
        """The sections directly inside this one, by key."""
        return {
            key: kind
            for key, field in cls.model_fields.items()
            for kind in (field.annotation, *get_args(field.annotation))
            if isinstance(kind, type) and issubclass(kind, Section)
        }
