"""Picks one model among the GGUF files of a folder or a repository, as `NAME:Q4_K_M` asks."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from baton.errors import SetupError, printable

_PART = re.compile(r"-(\d{5})-of-\d{5}$")
# A vision tower, and a quantizer's statistics. A model that was made with those has its type in its name too.
_NO_MODELS = re.compile(r"mmproj|^(?!.*Q\d_).*imatrix", re.IGNORECASE)


def models_among(names: Iterable[str]) -> list[str]:
    """Returns each model's file. A split one goes by its first part."""
    files = [PurePosixPath(name) for name in sorted(names) if name.lower().endswith(".gguf")]
    firsts = [file for file in files if not (part := _PART.search(file.stem)) or int(part[1]) == 1]
    return [str(file) for file in firsts if not (_NO_MODELS.search(file.name) or file.name.startswith("."))]


def matching(names: Iterable[str], tag: str) -> list[str]:
    """Returns the models whose name ends in `tag`, or else has it, in any letter case. An empty tag matches all."""
    models, word = models_among(names), rf"(?i)(^|[-._/]){re.escape(tag)}"
    stems = {name: _PART.sub("", name[: -len(".gguf")]) for name in models}
    ending = [name for name in models if not tag or any(re.search(f"{word}$", each) for each in (name, stems[name]))]
    return ending or [name for name in models if re.search(f"{word}[-.]", stems[name])]


def choose(source: str, names: list[str], tag: str) -> str:
    if len(found := matching(names, tag)) == 1:
        return found[0]
    listed = printable(", ".join((found or models_among(names))[:40]))
    if found:
        raise SetupError(f"{source!r} has several GGUF models ({listed}); name one, as in {source}:{found[0]}")
    raise SetupError(f"{source!r} has no GGUF file for {tag!r}" + (f"; it has {listed}" if listed else ""))
