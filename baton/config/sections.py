"""What every section of a settings file has in common: how its keys and values are read."""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

_ALIASES = {
    **dict.fromkeys(["ucx", "mpi", "mooncake", "libfabric"], "default"),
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


def _without_nul(text: str) -> str:
    if "\0" in text:  # which no path or name can hold
        raise ValueError("should hold no NUL character")
    return text


Count = Annotated[int, BeforeValidator(as_number)]
Seconds = Annotated[float, BeforeValidator(as_number), Field(gt=0, le=7 * 86400)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_without_nul)]


class UnknownKey(ValueError):
    def __init__(self, key: object, section: type["Section"]) -> None:
        super().__init__(f"unknown key {reprlib.repr(key)}")
        self.key, self.section = str(key), section


@dataclass(frozen=True)
class Unsupported:
    """A key for a feature that would change what is served. It may stand in a file as long as it asks for nothing."""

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


def _takes_the_word(key: str, value: Any) -> bool:
    """Whether `none` is a value of this key, and not a way to ask for its default."""
    if key in ("reasoning_parser", "tool_parser", "generation_config"):
        return isinstance(value, str) and as_name(value) == "none"
    return key == "api_key" and value not in (None, "None")


class Section(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    # Keys of TensorRT-LLM that change no output, and nothing here. They are accepted, and reported.
    no_effect: ClassVar[tuple[str, ...]] = ()
    unsupported: ClassVar[Mapping[str, Unsupported]] = {}
    # Its other names for our keys: `key` or `section.key`, or nothing for a section whose keys now stand here.
    renamed: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _sort_keys(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            return fields
        kept = {}
        for key, value in cls.with_our_names(fields).items():
            if key in cls.model_fields:
                if not is_null(value) or _takes_the_word(key, value):
                    kept[key] = value
                elif key in _OFF:
                    kept[key] = _OFF[key]
            elif (refusal := cls.unsupported.get(key)) and not refusal.allows(value):
                shown = f" {reprlib.repr(value)}" if refusal.harmless else ""
                raise ValueError(f"{key}{shown} is not supported; {refusal.why}")
            elif refusal or key in cls.no_effect:
                note_no_effect(info, key)
            else:
                raise UnknownKey(key, cls)
        return kept

    @classmethod
    def with_our_names(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A key may be given under two names only if they agree."""
        ours = {key: value for key, value in fields.items() if key not in cls.renamed}
        for old, new, value in cls._old_names(fields, tuple(key for key in cls.renamed if not cls.renamed[key])):
            section, _, key = new.rpartition(".")
            home = ours
            if section:
                if not isinstance(own := {} if is_null(ours.get(section)) else ours[section], dict):
                    raise ValueError(f"{section} must be a section of `key: value` lines")
                home = ours[section] = dict(own)
            given = home.get(key)
            if not is_null(given) and not _is_same(given, value):
                raise ValueError(f"{old} is another name for {new}, and the two differ; give one")
            home[key] = value
        return ours

    @classmethod
    def _old_names(
        cls, fields: dict[str, Any], spilled: tuple[str, ...], parent: str = ""
    ) -> Iterator[tuple[str, str, Any]]:
        """A spilled section cannot stand inside itself, which bounds the depth."""
        for key, value in fields.items():
            if is_null(value):
                continue
            if key in spilled:
                if not isinstance(value, dict):
                    raise ValueError(f"{key} must be a section of `key: value` lines")
                yield from cls._old_names(value, tuple(other for other in spilled if other != key), f"{key}.")
            elif parent or key in cls.renamed:
                yield (old := f"{parent}{key}"), cls.renamed.get(old) or cls.renamed.get(key) or str(key), value


def _is_same(one: Any, other: Any) -> bool:
    """Only flat values are compared: YAML's aliases can make a nested one vast."""
    ones, others = (value if isinstance(value, list) else [value] for value in (one, other))
    is_flat = all(isinstance(item, str | int | float) for item in [*ones, *others])
    return is_flat and [as_name(str(item)) for item in ones] == [as_name(str(item)) for item in others]
