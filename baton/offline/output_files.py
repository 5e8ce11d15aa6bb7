"""The text files of `baton generate`. An answer streams into a `.partial` file, which is renamed once it is whole."""

import os
import re
import tempfile
from pathlib import Path

from baton.errors import SetupError

PARTIAL_SUFFIX = ".partial"


class Outputs:
    """The files of one run. Those of an earlier run stay as they are until this one has a whole answer."""

    def __init__(self, prefix: str, overwrites: bool, inputs: list[str]) -> None:
        """Raises SetupError unless the files can be written."""
        self._prefix = os.path.expanduser(prefix)
        first = self.path(0)
        ours = re.compile(re.escape(first.name.removesuffix("0.txt")) + rf"(0|[1-9][0-9]*)\.txt(\{PARTIAL_SUFFIX})?")
        try:
            tempfile.TemporaryFile(dir=first.parent, prefix=first.name).close()
            self._earlier = {path for path in first.parent.iterdir() if ours.fullmatch(path.name)}
        except OSError as error:
            raise SetupError(f"cannot write {first}: {error.strerror}; choose another --out_prefix") from None
        sources = [name for name in inputs if name != "-"]
        for path in self._earlier:
            if path.is_dir():
                raise SetupError(f"cannot write {path}: it is a folder; choose another --out_prefix")
            if path.exists() and any(path.samefile(source) for source in sources):
                raise SetupError(f"{path} is both an input and an output; choose another --out_prefix")
        if self._earlier and not overwrites:
            found = f"{len(self._earlier)} file(s) of an earlier run, such as {min(self._earlier)}"
            raise SetupError(f"there are {found}; choose another --out_prefix, or pass --overwrite to replace them all")

    def path(self, number: int) -> Path:
        return Path(f"{self._prefix}_{number}.txt")

    def claim(self, path: Path) -> None:
        """Removes an earlier run's file of this name, which this run is about to write."""
        self._earlier.discard(path)
        path.unlink(missing_ok=True)

    def remove_earlier(self) -> None:
        for path in list(self._earlier):
            self.claim(path)


class OutputFile:
    """One answer's file. It is open only during a write, so that a large batch needs few descriptors."""

    def __init__(self, outputs: Outputs, number: int, flush_every: int) -> None:
        self.path: Path | None = None  # where its text is, once it has any
        self.problem: str | None = None
        self._outputs = outputs
        self._whole = outputs.path(number)
        self._partial = self._whole.with_name(self._whole.name + PARTIAL_SUFFIX)
        self._flush_every = flush_every
        self._pending: list[str] = []

    def add(self, text: str) -> None:
        """Appends one token's text."""
        self._pending.append(text)
        if len(self._pending) >= self._flush_every:
            self.flush()

    def flush(self, is_whole: bool = False) -> None:
        """Writes the pending text. With `is_whole`, that completes the answer, and the file gets its final name."""
        if self.problem or not (self._pending or is_whole):
            return
        try:
            if not self.path:
                self._outputs.claim(self._partial)
            with self._partial.open("ab") as file:
                self.path = self._partial
                file.write("".join(self._pending).encode())
                self._pending.clear()
                if is_whole:  # or a crash of the machine could leave the new name on less text
                    file.flush()
                    os.fsync(file.fileno())
            if is_whole:
                self._outputs.remove_earlier()
                self.path = self._partial.replace(self._whole)
        except OSError as error:
            self.problem = f"cannot write {error.filename or self._partial}: {error.strerror}"
