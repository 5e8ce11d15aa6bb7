"""The text files that `baton generate` streams into."""

import os
from pathlib import Path

from baton.errors import SetupError


def output_paths(prefix: str, count: int, inputs: list[str]) -> list[Path]:
    """Fails unless every one can be written. Earlier results stay as they are until their prompt is started."""
    paths = [Path(f"{os.path.expanduser(prefix)}_{number}.txt") for number in range(count)]
    sources = [name for name in inputs if name != "-"]
    for path in paths:
        try:
            existed = os.path.lexists(path)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
            if not existed:
                path.unlink()
            elif any(path.samefile(source) for source in sources):
                raise SetupError(f"{path} is both an input and an output; choose another --out_prefix")
        except OSError as error:
            raise SetupError(f"cannot write {path}: {error.strerror}; choose another --out_prefix") from None
    return paths


class OutputFile:
    """Open only while it is written, so that a large batch needs no descriptor for each prompt."""

    def __init__(self, path: Path, flush_every: int) -> None:
        self.path = path
        self.problem: str | None = None
        self._flush_every = flush_every
        self._pending: list[str] = []
        self._write("wb")

    def add(self, text: str) -> None:
        """One token's text."""
        self._pending.append(text)
        if len(self._pending) >= self._flush_every:
            self.flush()

    def flush(self) -> None:
        if self._pending and not self.problem:
            self._write("ab")

    def _write(self, mode: str) -> None:
        try:
            with self.path.open(mode) as file:
                file.write("".join(self._pending).encode())
        except OSError as error:
            self.problem = f"cannot write {self.path}: {error.strerror}"
        self._pending.clear()
