"""Reads JSONL and CSV files into rows that know their file and line, for error messages."""

import contextlib
import csv
import functools
import io
import itertools
import json
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from baton.errors import SetupError, first_line
from baton.files import read_text

MAX_DATA_BYTES = 1 << 30
MAX_TITLE_LINES = 100  # above a header
TABLE_SUFFIXES = (".csv", ".tsv")
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")
_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"
_QUOTED = re.compile(r""""[^"]*"|["']""")  # hidden from the sniffer, whose search for quotes is quadratic
_GROUP_MARKS = {",": ",", ";": "."}  # where the decimal mark is a comma, spreadsheets part cells by semicolons
_EXCEL_HINT = re.compile(r'("?)sep=([,;\t|])\1(?=\r?\n)', re.IGNORECASE)
_Row = TypeVar("_Row")


@dataclass(frozen=True)
class DataRow:
    place: str  # its file and line
    fields: dict[str, Any]  # by name in snake case, without nulls
    group_mark: str | None = None  # between thousands, where the file's delimiter tells
    problem: str | None = None  # with its cells, for a reader that goes on after a bad row

    def refuse(self, problem: str) -> NoReturn:
        raise SetupError(f"{self.place}: {problem}")

    def checked(self) -> "DataRow":
        if self.problem:
            self.refuse(self.problem)
        return self

    def get(self, key: str, kind: Any, what: str) -> Any:
        if key not in self.fields:
            self.refuse(f"{key} is missing; it has {reprlib.repr(list(self.fields))}")
        if not isinstance(value := self.fields[key], kind):
            self.refuse(f"{key} should be {what}, not {reprlib.repr(value)}")
        return value

    def text(self, key: str) -> str:
        return self.get(key, str, "text")

    def number(self, key: str, least: float, most: float, is_whole: bool = False) -> float:
        """The field as a number. As text it may have either decimal mark, and grouped digits."""
        given = self.get(key, int | float | str, "a number")
        readings = _readings(given) if isinstance(given, str) else set() if isinstance(given, bool) else {given}
        if not (values := {value for value in readings if least <= value <= most}):
            self.refuse(f"{key} should be a number from {least:,} to {most:,}, not {reprlib.repr(given)}")
        if is_whole and not (values := {value for value in values if value == int(value)}):
            self.refuse(f"{key} should be a whole number, not {reprlib.repr(given)}")
        if len(values) > 1 and self.group_mark and self.group_mark in given:
            values = {max(values, key=abs)}
        if len(values) > 1:
            self.refuse(f"{key} {given!r} could be {min(values):g} or {max(values):g}; write it without separators")
        return float(values.pop())

    def count(self, key: str, least: int, most: int) -> int:
        return int(self.number(key, least, most, is_whole=True))


def _readings(text: str) -> set[float]:
    """The numbers that a text may stand for: with a decimal point, and with a decimal comma."""
    readings = set()
    for mark, group in (".,", ",."):
        plain = text.strip()
        if re.fullmatch(rf"-?[1-9]\d{{0,2}}([{group}'\u2019\s]\d{{3}})+([{mark}]\d*)?", plain):
            plain = re.sub(rf"[{group}'\u2019\s]", "", plain)
        with contextlib.suppress(ValueError):
            if group not in plain:
                readings.add(float(plain.replace(mark, ".")))
    return readings


def is_table(path: Path) -> bool:
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise SetupError(f"{path} is a workbook; save its sheet as CSV in UTF-8")
    return path.suffix.lower() in TABLE_SUFFIXES


def field_namer(known: Collection[str]) -> Callable[[str], str]:
    """A function that puts keys in snake case: `Max Tokens` and `maxTokens` become `max_tokens`, if that is known."""
    by_letters = {name.replace("_", ""): name for name in known}

    @functools.lru_cache(1024)
    def name_of(key: str) -> str:
        name = re.sub(r"[\s-]+", "_", key.lstrip("\ufeff").strip().lower())
        return by_letters.get(name.replace("_", ""), name)

    return name_of


def numbered_lines(path: Path | str, text: str) -> Iterator[tuple[str, str]]:
    """The place and text of each line that is not blank."""
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.lstrip("\ufeff")).strip():  # files that were joined with `cat` keep a mark each
            yield f"{path}, line {number}", line


def read_jsonl(path: Path, known: Collection[str] = ()) -> list[DataRow]:
    """The objects of a JSONL file, or of one JSON array. `known` are the keys that the caller reads."""
    rows, name_of = [], field_namer(known)
    text = read_text(path, MAX_DATA_BYTES)
    values: Iterable[tuple[str, Any]] = ((place, parse_json(line, place)) for place, line in numbered_lines(path, text))
    if re.match(r"\s*\[\s*[{\]]", text):
        values = ((f"{path}, item {n}", item) for n, item in enumerate(parse_json(text, str(path)), 1))
    for place, value in values:
        if not isinstance(value, dict):
            raise SetupError(f"{place}: should be a JSON object, not {reprlib.repr(value)}")
        rows.append(DataRow(place, {name_of(key): field for key, field in value.items() if field is not None}))
    return _not_empty(rows, path)


def read_csv(path: Path, key_columns: Sequence[str], known: Collection[str] = ()) -> list[DataRow]:
    rows = csv_rows(path, io.StringIO(read_text(path, MAX_DATA_BYTES)), key_columns, known)
    return [row.checked() for row in rows]


def csv_rows(
    path: Path, text_lines: Iterator[str], key_columns: Sequence[str], known: Collection[str] = ()
) -> Iterator[DataRow]:
    """The rows of a table. Its header is the line that names one of `key_columns`; lines above that are a title."""
    head, delimiters = _without_hint("".join(itertools.islice(text_lines, MAX_TITLE_LINES + 1)))
    name_of = field_namer([*key_columns, *known])
    lines = head.split("\n")
    if not (header := _find_header(lines, delimiters, lambda cells: set(map(name_of, cells)) & set(key_columns))):
        first = reprlib.repr(next(filter(str.strip, lines), ""))
        raise SetupError(f"{path}: a header should name a column {' or '.join(key_columns)}; the first line is {first}")
    number, delimiter = header
    start = sum(len(line) + 1 for line in lines[:number])
    rest = itertools.chain(io.StringIO(head[start:]), text_lines)
    records = _records(path, rest, delimiter, number + 1, is_spaced=f"{delimiter} " in lines[number])
    place, cells = next(records)
    columns = list(map(name_of, cells))
    if twice := [name for name in [*key_columns, *known] if columns.count(name) > 1]:
        raise SetupError(f"{place}: the header has the column {twice[0]} twice")
    for place, cells in itertools.chain(_not_empty(list(itertools.islice(records, 1)), path), records):
        # A spreadsheet may leave out the empty cells at a row's end.
        yield _row(place, columns, cells + [""] * (len(columns) - len(cells)), delimiter)


def read_headless_csv(path: Path, columns: Sequence[str]) -> list[DataRow]:
    """The rows of a table that needs no header, and whose last column holds no separator, as MMLU's letter does."""
    text, delimiters = _without_hint(read_text(path, MAX_DATA_BYTES))
    records = _records(path, io.StringIO(text), max(delimiters, key=text.rstrip().rfind), 1, is_spaced=False)
    after_title = itertools.dropwhile(lambda record: _filled(record[1]) == 1, records)
    return _not_empty([_row(place, columns, cells).checked() for place, cells in after_title], path)


def _without_hint(text: str) -> tuple[str, str]:
    """A table's text without Excel's `sep=` line, and the delimiters that it may have."""
    csv.field_size_limit(MAX_DATA_BYTES)
    if hint := _EXCEL_HINT.match(text):
        return text[hint.end() :], hint[2]  # its line break stays, so lines keep their numbers
    return text, _DELIMITERS


def _find_header(lines: list[str], delimiters: str, keys_in: Callable[[list[str]], set[str]]) -> tuple[int, str] | None:
    """The index and the delimiter of the first line that names a key column."""

    def sniff(line: str) -> str:
        """The delimiter of this line alone. A sample of the rows would mislead, as prompts hold any punctuation."""
        sniffer = csv.Sniffer()
        sniffer.preferred = [each for each in delimiters if keys_in(_cells(line, each))]  # if it has several
        try:
            return sniffer.sniff(_QUOTED.sub("x", line), delimiters).delimiter
        except csv.Error:  # one column
            return _NO_DELIMITER

    filled = [(number, line) for number, line in enumerate(lines) if line.strip(delimiters + " ")]
    for at, (number, line) in enumerate(filled):
        if not (keys := keys_in(cells := _cells(line, delimiter := sniff(line)))):
            continue
        match filled[at + 1 : at + 3]:  # a title, such as `Prompt`, may name a key column right above the real header
            case [(_, below), (_, row)]:
                header, first_row = (_cells(each, sniff(below)) for each in (below, row))
                is_header = keys_in(header) and _filled(header) > 1 and len(header) == len(first_row)
                if is_header and (keys & keys_in(header) or _filled(cells) == 1):
                    continue
        return number, delimiter
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _records(
    path: Path, lines: Iterable[str], delimiter: str, first_line_number: int, is_spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    """The place and cells of each row that is not empty."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = first_line_number
    try:
        for cells in reader:
            if _filled(cells):
                yield f"{path}, line {line}", cells
            line = first_line_number + reader.line_num
    except csv.Error as error:
        raise SetupError(f"{path}, line {line}: not valid CSV: {first_line(error)}") from None


def _row(place: str, columns: Sequence[str], cells: list[str], delimiter: str = "") -> DataRow:
    if len(cells) < len(columns) or _filled(cells[len(columns) :]):
        return DataRow(place, {}, problem=f"has {len(cells)} columns, and should have {len(columns)}")
    fields = {name: cell for name, cell in zip(columns, cells, strict=False) if name}
    return DataRow(place, fields, _GROUP_MARKS.get(delimiter))


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def parse_json(text: str, place: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # no NaN or lone surrogate can be sent on
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{place}: not valid JSON: {getattr(error, 'msg', first_line(error))}") from None
    return value


def _not_empty(rows: list[_Row], path: Path) -> list[_Row]:
    if not rows:
        raise SetupError(f"{path} has no rows")
    return rows
