"""Reads the text files that people edit (YAML, prompts, a model's JSON), writes files, and locates the cache."""

import json
import os
import uuid
from pathlib import Path
from typing import Any, BinaryIO

from baton.errors import SetupError, first_line

MAX_JSON_BYTES = 256 << 20  # the largest tokenizer files are about 35 MiB


def expand_home(name: str | Path) -> Path:
    """Expands `~` as a shell does. An unknown user's `~name` stays as it is, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(name))


def absolute_if_local(source: str) -> str:
    """Makes a path mean the same in a process with another working directory. A hub id stays as it is."""
    path = expand_home(source)
    return str(path.absolute()) if os.path.exists(path) else source


def cache_folder() -> Path:
    """The folder for compiled kernels, evaluation data and files learned from a worker. It may not exist yet."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BATON_CACHE_DIR") or user_cache / "baton")


def read_text(path: Path, max_bytes: int) -> str:
    """The text of a file in UTF-8, or in UTF-16 with a byte order mark. Every line ending becomes a line feed."""
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path), max_bytes)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def read_stream(file: BinaryIO, name: str, max_bytes: int) -> str:
    data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise SetupError(f"{name} is larger than the limit of {max_bytes >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data[:3].ljust(3)))  # from three bytes, it goes by the mark alone
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{name}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise SetupError(f"{name} holds NUL bytes, as UTF-16 without a byte order mark does; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file so that a reader never sees part of it, even if several processes write at once."""
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_json_object(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(value, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return value
