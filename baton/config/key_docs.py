"""Joins each key's field with its entry in `keys.yaml`, for the JSON Schema and the page of keys."""

import functools
from dataclasses import dataclass
from importlib.resources import files

import yaml
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from baton.config.schema import ClusterConfig, GroupConfig
from baton.config.sections import Section, as_bytes


@dataclass(frozen=True)
class KeyDoc:
    meaning: str  # in Markdown, with links that start from docs/
    default: str | None = None  # in words, where the field's own value does not say it


@dataclass(frozen=True)
class Topic:
    title: str
    about: str
    keys: dict[str, KeyDoc]  # by dotted path


@functools.cache
def topics() -> list[Topic]:
    return [
        Topic(
            topic["title"],
            topic["about"],
            {key: KeyDoc(**doc) if isinstance(doc, dict) else KeyDoc(doc) for key, doc in topic["keys"].items()},
        )
        for topic in yaml.safe_load(files("baton.config").joinpath("keys.yaml").read_text("utf-8"))
    ]


def key_docs() -> dict[str, KeyDoc]:
    return {key: doc for topic in topics() for key, doc in topic.keys.items()}


@functools.cache
def key_fields(section: type[Section] = ClusterConfig) -> dict[str, FieldInfo]:
    """Returns every field by its dotted path. A group's keys have no prefix, as most may stand at the top level too."""
    fields = dict(section.model_fields)
    for name, inner in section.subsections().items():
        prefix = "" if inner is GroupConfig else f"{name}."
        fields = {prefix + key: field for key, field in key_fields(inner).items()} | fields
    return fields


def is_size(field: FieldInfo) -> bool:
    return any(getattr(each, "func", None) is as_bytes for each in field.metadata)


def default_in_words(doc: KeyDoc, field: FieldInfo | None) -> str:
    """Returns a key's default, in Markdown. `models` has no field."""
    if doc.default:
        return doc.default
    if field and field.is_required():
        return "Required"
    value = field.default if field else None
    if isinstance(value, bool):
        return str(value).lower()
    if field and value and is_size(field):
        return ByteSize(value).human_readable(separator=" ").replace(".0 ", " ")
    if isinstance(value, int | float):
        return f"{value:,.15g}" if value >= 10_000 else f"{value:g}"
    return f"`{value}`" if isinstance(value, str) else "None"
