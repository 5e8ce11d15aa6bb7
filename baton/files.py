"""Reads the text files that people edit (YAML, prompts, a model's JSON), writes files, and locates the cache."""

import errno
import io
import itertools
import json
import os
import re
import stat
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from baton.errors import SetupError, first_line

MAX_JSON_BYTES = 256 << 20  # the largest tokenizer files are about 35 MiB
_NOT_UTF_8 = "not UTF-8 text; save the file as UTF-8"
_HAS_NUL = "holds NUL bytes, as UTF-16 without a byte order mark or a compressed file does; save it as UTF-8"
_UNDECODED = re.compile("[\udc80-\udcff]")


class TextLine(NamedTuple):
    number: int
    text: str  # with its line feed
    problem: str | None  # why it cannot be read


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
        raise SetupError(f"{name}, line {line}: {_NOT_UTF_8}") from None
    if "\0" in text:
        raise SetupError(f"{name} {_HAS_NUL}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_lines(file: BinaryIO, name: str, max_line_chars: int) -> Iterator[TextLine]:
    """Reads a seekable file from its start as `read_text` does, but a line at a time. A fault spoils only its line."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(3).ljust(3))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, "surrogateescape")
    try:
        for number in itertools.count(1):
            if not (line := text.readline(max_line_chars + 1)):
                return
            if "\0" in line and number == 1:
                raise SetupError(f"{name} {_HAS_NUL}")
            problem = decoding_problem(line)
            if len(line) > max_line_chars and not line.endswith("\n"):
                problem = f"it is longer than the limit of {max_line_chars:,} characters"
                while (rest := text.readline(1 << 20)) and not rest.endswith("\n"):
                    pass
            yield TextLine(number, line, problem)
    except UnicodeDecodeError:
        raise SetupError(f"{name}: {_NOT_UTF_8}") from None
    finally:
        if not file.closed:
            text.detach()


def decoding_problem(text: str) -> str | None:
    """Returns why a part of a line from `text_lines` is not text, if it is not."""
    if "\0" in text:
        return f"it {_HAS_NUL}"
    return _NOT_UTF_8 if not text.isascii() and _UNDECODED.search(text) else None


def filled_lines(lines: Iterable[TextLine]) -> Iterator[TextLine]:
    """Leaves out blank lines, line feeds, and the mark that each of several files keeps when `cat` joins them."""
    for number, text, problem in lines:
        if (text := text.lstrip("\ufeff").removesuffix("\n")).strip():
            yield TextLine(number, text, problem)


def make_private_folder(folder: Path) -> None:
    """Makes a folder that only this user can enter. Raises a PermissionError if another's is in its place."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(errno.EACCES, "not a folder of this user's own", str(folder))
    if found.st_mode & 0o077:
        folder.chmod(0o700)


def make_private_database(path: Path) -> None:
    """Makes an empty file for SQLite that only this user can read, unless there is one."""
    if not path.exists():  # closing it otherwise would release this process's locks on it
        path.touch(0o600)


def open_private(path: Path) -> BinaryIO:
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def sync_folder(folder: Path) -> None:
    """Makes a folder's new names outlast a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
