"""Rows of data files as people save them. Each knows its file and line, for errors."""

import csv
import io
import json
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from baton.errors import SetupError, first_line
from baton.files import read_text

MAX_DATA_BYTES = 1 << 30
_EXCEL_HINT = re.compile(r'("?)sep=([,;\t|])\1(?=\r?\n)', re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    place: str
    fields: dict[str, Any]  # by name in snake case, without nulls

    def refuse(self, problem: str) -> NoReturn:
        raise SetupError(f"{self.place}: {problem}")

    def get(self, key: str, kind: Any, what: str) -> Any:
        if key not in self.fields:
            self.refuse(f"{key} is missing; it has {reprlib.repr(list(self.fields))}")
        if not isinstance(value := self.fields[key], kind):
            self.refuse(f"{key} should be {what}, not {reprlib.repr(value)}")
        return value

    def text(self, key: str) -> str:
        return self.get(key, str, "text")

    def number(self, key: str, least: float, most: float) -> float:
        """CSV has only text, so a number may be written as that."""
        given = self.get(key, int | float | str, "a number")
        try:
            value = math.nan if isinstance(given, bool) else float(given)
        except (ValueError, OverflowError):
            value = math.nan
        if not least <= value <= most:
            self.refuse(f"{key} should be a number from {least:,} to {most:,}, not {reprlib.repr(given)}")
        return value

    def count(self, key: str, least: int, most: int) -> int:
        if not (value := self.number(key, least, most)).is_integer():
            self.refuse(f"{key} should be a whole number, not {value}")
        return int(value)


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """The place and text of each line that is not blank."""
    for number, line in enumerate(read_text(path, MAX_DATA_BYTES).split("\n"), 1):
        if (line := line.lstrip("\ufeff")).strip():  # files that were joined with `cat` keep a mark each
            yield f"{path}, line {number}", line


def read_jsonl(path: Path) -> list[Row]:
    """A `.json` file may be one array instead."""
    rows = []
    values: Iterable[tuple[str, Any]] = ((place, parse_json(line, place)) for place, line in read_lines(path))
    if path.suffix.lower() == ".json" and (text := read_text(path, MAX_DATA_BYTES)).lstrip().startswith("["):
        values = ((f"{path}, item {n}", item) for n, item in enumerate(parse_json(text, str(path)), 1))
    for place, value in values:
        if not isinstance(value, dict):
            raise SetupError(f"{place}: should be a JSON object, not {reprlib.repr(value)}")
        rows.append(Row(place, {_name(key): field for key, field in value.items() if field is not None}))
    return _some(rows, path)


def read_csv(path: Path, columns: Sequence[str] | None = None) -> list[Row]:
    """With `columns`, every row has those, a header too. Otherwise the first row gives names and separator."""
    csv.field_size_limit(MAX_DATA_BYTES)
    text = read_text(path, MAX_DATA_BYTES)
    if hint := _EXCEL_HINT.match(text):
        text = text[hint.end() :]  # its line break stays, so lines keep their numbers
    header = "" if columns else text.lstrip().partition("\n")[0]
    delimiter = hint[2] if hint else max(",;\t", key=header.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", reader.line_num + 1
            if not "".join(cells).strip():
                continue
            if columns is None:
                columns = list(map(_name, cells))
            elif len(cells) < len(columns) or "".join(cells[len(columns) :]).strip():
                raise SetupError(f"{place}: has {len(cells)} columns, and should have {len(columns)}")
            else:
                rows.append(Row(place, dict(zip(columns, cells, strict=False))))
    except csv.Error as error:
        raise SetupError(f"{path}, line {line}: not valid CSV: {first_line(error)}") from None
    return _some(rows, path)


def parse_json(text: str, place: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # no NaN or lone surrogate can be sent on
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{place}: not valid JSON: {getattr(error, 'msg', first_line(error))}") from None
    return value


def _name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _some(rows: list[Row], path: Path) -> list[Row]:
    if not rows:
        raise SetupError(f"{path} has no rows")
    return rows
