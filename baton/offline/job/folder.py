"""The folder `<output>.job`, which says what a file of results is the results of."""

import contextlib
import itertools
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from baton.batches.models import ModelChanged, Pins
from baton.batches.results import Counts
from baton.batches.work_list import WorkList
from baton.errors import SetupError, first_line
from baton.files import expand_home, make_private_folder, open_private, sync_folder

FORMAT_VERSION = 1
_START_ANEW = "give --overwrite in place of --resume to start again"


class Manifest(msgspec.Struct):
    """The first line of `job.txt`. Each later line is the digest of one request."""

    version: int
    clock: str
    flags: dict[str, Any]  # those that shape answers
    total: int = 0
    models: Pins = {}  # by the name that lines give, which is empty if they give none
    max_seq_len: int = 0
    is_length_given: bool = False  # by --max_session_tokens

    def check_length(self, now: int, is_given: bool) -> None:
        """A limit that the user chose is part of the job. A cluster's own is not, since clusters may differ."""
        if now != (was := self.max_seq_len) and (is_given or self.is_length_given):
            problem = f"its limit on context was {was} tokens, and is now {now}"
            raise ModelChanged(f"{problem}; give --max_session_tokens {was}, or a cluster with that max_seq_len")


class _Version(msgspec.Struct):
    version: int


class JobFolder:
    def __init__(self, output: str, inputs: tuple[str, ...]) -> None:
        self.results = Path(os.path.realpath(given := expand_home(output)))
        if output == "-" or output.endswith("/") or (given.exists() and not given.is_file()):
            raise SetupError(f"--output must name a file that can be read again, not {output!r}")
        if not self.results.parent.is_dir():
            raise SetupError(f"cannot write {output}: there is no folder {self.results.parent}")
        if self.results.exists() and any(os.path.exists(name) and self.results.samefile(name) for name in inputs):
            raise SetupError(f"{output} is both an input and the output; choose another --output")
        self._name, self._folder = output, self.results.with_name(f"{self.results.name}.job")
        self._manifest, self._draft = self._folder / "job.txt", self._folder / "draft"
        self.work_list, self.log = self._folder / "work.sqlite", self._folder / "cluster.log"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        make_private_folder(self._folder)
        try:
            lock = FileLock(self._folder / "lock", mode=0o600).acquire(blocking=False)
        except Timeout:
            raise SetupError(f"another `baton generate` is writing {self._name}") from None
        with lock:
            try:
                yield
            finally:
                for scratch in self.work_list, self._draft:
                    scratch.unlink(missing_ok=True)
                if not (self._manifest.exists() or self.log.exists()):  # the job never began
                    (self._folder / "lock").unlink(missing_ok=True)
                    with contextlib.suppress(OSError):
                        self._folder.rmdir()

    def manifest_for(self, flags: dict[str, Any], resumes: bool, overwrites: bool) -> Manifest:
        """Returns the manifest of the job to go on with, or a new one, whose `total` is 0."""
        if overwrites or not (self.results.exists() and self.results.stat().st_size):
            return Manifest(FORMAT_VERSION, datetime.now().isoformat(), flags)
        if not resumes:
            raise SetupError(f"{self._name} exists; go on with its job with --resume, or replace it with --overwrite")
        manifest = self._read_manifest()
        for name in flags.keys() | manifest.flags.keys():
            was, now = (each.get(name, "not given") for each in (manifest.flags, flags))
            if was != now:
                change = "has other pictures" if name == "image" else f"was {was}, and is now {now}"
                raise SetupError(f"cannot resume {self._name}: --{name} {change}; {_START_ANEW}")
        return manifest

    def _read_manifest(self) -> Manifest:
        try:
            with self._manifest.open("rb") as file:
                text = file.readline()
            if (version := msgspec.json.decode(text, type=_Version).version) != FORMAT_VERSION:
                raise ValueError(f"it has format version {version}, and this release reads {FORMAT_VERSION}")
            return msgspec.json.decode(text, type=Manifest)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise SetupError(f"cannot resume {self._name} without {self._manifest}: {cause}; {_START_ANEW}") from None

    def check_input(self, work: WorkList, was: int, now: int) -> None:
        """Raises a SetupError that says where the input differs from the one that the job began with."""
        with self._manifest.open() as file:
            pairs = zip(itertools.islice(file, 1, None), work.digests(), strict=False)
            changed = (place for old, (new, place) in pairs if old.strip() != new)
            first, others = next(changed, None), sum(1 for _ in changed)
        changes = [f"it had {was:,} requests, and now has {now:,}"] if was != now else []
        if first:
            changes.append(f"{first} is different" + (f", as are {others:,} later requests" if others else ""))
        if changes:
            raise SetupError(
                f"cannot resume {self._name}, as the input has changed: {'; '.join([*changes, _START_ANEW])}"
            )

    def begin(self, manifest: Manifest, work: WorkList) -> None:
        """Empties the results first: without any, no manifest counts."""
        with open_private(self._draft) as file:
            file.write(msgspec.json.encode(manifest) + b"\n")
            file.writelines(f"{digest}\n".encode() for digest, _ in work.digests())
            file.flush()
            os.fsync(file.fileno())
        with self.results.open("wb") as file:
            os.fsync(file.fileno())
        self._draft.replace(self._manifest)
        for folder in self._folder, self._folder.parent:
            sync_folder(folder)

    def put_in_order(self, work: WorkList) -> tuple[Counts, Counter[str]]:
        """Rewrites the whole results in the input's order, and returns their counts and tokens."""
        with open_private(self._draft) as file:
            totals = work.copy_in_order(self.results, file, file)
        shutil.copymode(self.results, self._draft)
        self._draft.replace(self.results)
        return totals
