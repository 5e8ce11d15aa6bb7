"""Picks one model among the GGUF files of a folder or a repository, as `NAME:Q4_K_M` asks."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from baton.errors import SetupError, printable

_PART = re.compile(r"-(\d{5})-of-\d{5}$")
_NO_MODELS = re.compile(r"mmproj|imatrix", re.IGNORECASE)  # a vision tower, and a quantizer's statistics


def models_among(names: Iterable[str]) -> list[str]:
    """Returns each model's file. A split one goes by its first part."""
    files = [PurePosixPath(name) for name in sorted(names) if name.lower().endswith(".gguf")]
    firsts = [file for file in files if not (part := _PART.search(file.stem)) or int(part[1]) == 1]
    return [str(file) for file in firsts if not (_NO_MODELS.search(file.name) or file.name.startswith("."))]


def matching(names: Iterable[str], tag: str) -> list[str]:
    """Returns the models whose name is `tag`, or ends in it, in any letter case. An empty tag matches all."""
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}$" if tag else "", re.IGNORECASE)
    models = models_among(names)
    return [name for name in models if ending.search(name) or ending.search(_PART.sub("", name[: -len(".gguf")]))]


def choose(source: str, names: list[str], tag: str) -> str:
    if len(found := matching(names, tag)) == 1:
        return found[0]
    listed = printable(", ".join((found or models_among(names))[:40]))
    if found:
        raise SetupError(f"{source!r} has several GGUF models ({listed}); name one, as in {source}:{found[0]}")
    raise SetupError(f"{source!r} has no GGUF file for {tag!r}" + (f"; it has {listed}" if listed else ""))
