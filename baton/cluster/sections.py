"""What every section of a settings file has in common: how its keys and values are read."""

import reprlib
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

_ALIASES = {
    **dict.fromkeys(["ucx", "mpi", "mooncake"], "default"),
    **dict.fromkeys(["fp16", "half"], "float16"),
    "gpu": "cuda",
    "bf16": "bfloat16",
    "fp32": "float32",
}


def as_name(value: Any) -> Any:
    return _ALIASES.get(value.strip().lower(), value.strip().lower()) if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def as_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Count = Annotated[int, BeforeValidator(as_number)]
Seconds = Annotated[float, BeforeValidator(as_number), Field(gt=0, le=7 * 86400)]
Text = Annotated[str, Field(min_length=1)]


class UnknownKey(ValueError):
    def __init__(self, key: object, section: type["Section"]) -> None:
        super().__init__(f"unknown key {reprlib.repr(key)}")
        self.key, self.section = str(key), section


class Section(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    # Keys of TensorRT-LLM that change no output, and nothing here. They are accepted, and reported.
    no_effect: ClassVar[tuple[str, ...]] = ()
    # Its keys for features that would change what is served.
    unsupported: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _sort_keys(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            return fields
        kept = {}
        for key, value in fields.items():
            is_null = value is None or value == "None"
            if key in cls.no_effect and key not in cls.model_fields:
                (info.context or {}).get("no_effect", set()).add(key)
            elif key in cls.unsupported:
                if not is_null:
                    raise ValueError(f"{key} is not supported")
            elif key not in cls.model_fields:
                raise UnknownKey(key, cls)
            elif not is_null:
                kept[key] = value
            elif key == "cuda_graph_config":  # the one key whose null means off, not the default
                kept[key] = {"batch_sizes": []}
        return kept
