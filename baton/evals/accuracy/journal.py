"""Reads and writes `samples.jsonl`, which gets a line for each answer as it arrives, so that a run can be resumed."""

import hashlib
import os
from pathlib import Path

import msgspec

from baton.errors import SetupError, first_line
from baton.evals.accuracy.evaluator import Completion

VERSION = 1
SAMPLES_FILE = "samples.jsonl"


class SampleRecord(msgspec.Struct, omit_defaults=True):
    version: int
    target: str
    task: str
    sample: str
    key: str  # a digest of all that the answer depends on
    model: str
    marks: dict[str, bool | float] = {}
    error: str | None = None
    replies: list[Completion] = []


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def read_records(path: Path) -> list[SampleRecord]:
    """The records of a `samples.jsonl`, without a last line that a killed run left unfinished."""
    records = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n") and line.strip():
                try:
                    records.append(msgspec.json.decode(line, type=SampleRecord))
                except msgspec.DecodeError as error:
                    raise SetupError(f"{path}, line {number}: not a sample's record: {first_line(error)}") from None
                if records[-1].version != VERSION:
                    raise SetupError(f"{path}, line {number}: has version {records[-1].version}, not {VERSION}")
    return records


class Journal:
    def __init__(self, folder: Path, resumes: bool) -> None:
        self._path = folder / SAMPLES_FILE
        self.records: dict[str, SampleRecord] = {}  # by key
        if not (self._path.exists() and self._path.stat().st_size):
            return
        if not resumes:
            raise SetupError(f"{folder} holds an earlier run; continue it with --resume, or choose another --out")
        self.records = {record.key: record for record in read_records(self._path) if not record.error}
        os.truncate(self._path, self._path.read_bytes().rfind(b"\n") + 1)

    def add(self, record: SampleRecord) -> None:
        self.records[record.key] = record
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")
