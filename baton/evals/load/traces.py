"""Reads the Mooncake and Azure traces, and others in their formats, as sessions."""

import contextlib
import re
import warnings
from datetime import UTC, datetime
from pathlib import Path

from dateutil import parser

from baton.evals.load.workloads import MAX_TOKENS, Call, Segment, UserSession, time_scaled
from baton.rows import DataRow, is_table, read_csv, read_jsonl

MOONCAKE_BLOCK_TOKENS = 512
_LATEST_MILLISECONDS = 10**14
_MOONCAKE_KEYS = ("timestamp", "input_length", "output_length", "hash_ids")
_NUMERIC_DATE = re.compile(r"(?<![\d:.])(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d?)(?!\d)")
_ORDERS = ("mdy", "dmy", "ymd")
_MAX_DATE_CHARS = 100
_ADVICE = "write dates like 2023-11-16"
# A text that leaves out a part of its date is read differently against these two.
_FILLERS = datetime(2000, 1, 1), datetime(2004, 3, 2)


def read_trace(path: Path) -> tuple[UserSession, ...]:
    """A trace's sessions in order of time, from 0. A table is read as Azure's, and any other file as Mooncake's."""
    if is_table(path):
        rows = read_csv(path, ["context_tokens"], ["timestamp", "generated_tokens"])
        sessions = []
        for number, (row, seconds) in enumerate(zip(rows, _seconds_of(rows, "timestamp"), strict=True)):
            prompt = ((f"row {number}", _length(row, "context_tokens")),)
            sessions.append(UserSession((Call(prompt, _length(row, "generated_tokens")),), seconds))
    else:
        sessions = [_mooncake(row, n) for n, row in enumerate(read_jsonl(path, _MOONCAKE_KEYS))]
    return time_scaled(sorted(sessions, key=lambda session: session.at_seconds), 1)


def _mooncake(row: DataRow, number: int) -> UserSession:
    blocks = row.get("hash_ids", list, "a list") if "hash_ids" in row.fields else []
    if not all(re.fullmatch(r"-?\d+(\.0)?", str(block)) for block in blocks):
        row.refuse("hash_ids should be a list of integers")
    prompt: list[Segment] = []
    left = _length(row, "input_length")
    for block in blocks[: -(-left // MOONCAKE_BLOCK_TOKENS)]:
        prompt.append((f"block {str(block).removesuffix('.0')}", min(left, MOONCAKE_BLOCK_TOKENS)))
        left -= prompt[-1][1]
    if left:
        prompt.append((f"row {number}", left))
    call = Call(tuple(prompt), _length(row, "output_length"))
    return UserSession((call,), row.number("timestamp", 0, _LATEST_MILLISECONDS) / 1000)


def _length(row: DataRow, key: str) -> int:
    """A length in tokens, of at least 1: a trace may record 0, which no request can ask for."""
    return max(1, row.count(key, 0, MAX_TOKENS))


def _seconds_of(rows: list[DataRow], key: str) -> list[float]:
    """Each row's time, after the first row's. A time with no zone is in UTC.

    The whole column decides the order of the parts in 01/02/03. It may be ambiguous if that changes no gap.
    """
    readings, orders = [], set(_ORDERS)
    for row in rows:
        readings.append(_readings(row, key))
        if not (orders := orders & readings[-1].keys()):
            row.refuse(f"{key} {row.text(key)!r} has its day and month in another order than the rows above; {_ADVICE}")
    gaps = []
    for row, times in zip(rows, readings, strict=True):
        possible = {(times[order] - readings[0][order]).total_seconds() for order in orders}
        if len(possible) > 1:
            row.refuse(f"{key} {row.text(key)!r} could have its day, its month or its year first; {_ADVICE}")
        gaps.append(possible.pop())
    return gaps


def _readings(row: DataRow, key: str) -> dict[str, datetime]:
    """The time under each of `_ORDERS` that the text allows."""
    text = row.text(key).strip()[:_MAX_DATE_CHARS]
    with contextlib.suppress(ValueError):
        return dict.fromkeys(_ORDERS, _in_a_zone(datetime.fromisoformat(text)))
    if date := _NUMERIC_DATE.search(text):
        readings = {order: _parsed(text.replace(date[0], _year_first(date, order), 1)) for order in _ORDERS}
    else:
        readings = dict.fromkeys(_ORDERS, _parsed(text))
    if not (valid := {order: time for order, time in readings.items() if time}):
        row.refuse(f"{key} should be a date and time, like 2023-11-16 18:15:46.68, not {text[:40]!r}")
    return valid


def _year_first(date: re.Match[str], order: str) -> str:
    """A numeric date, read in `order`, as YYYY-MM-DD; or an empty text if there is no such date."""
    year, month, day = (int(date[1 + order.index(part)]) for part in "ymd")
    with contextlib.suppress(ValueError):
        return f"{datetime(year + 2000 if year < 100 else year, month, day):%Y-%m-%d}"
    return ""


def _parsed(text: str) -> datetime | None:
    """The time that dateutil reads in a text, or None unless the text has a whole date."""
    text = re.sub(r"(GMT|UTC)\s*(?=[+-])", "", text)  # or the library takes GMT+1 to be behind Greenwich, as POSIX does
    with (
        contextlib.suppress(ValueError, OverflowError, parser.UnknownTimezoneWarning),
        warnings.catch_warnings(action="error", category=parser.UnknownTimezoneWarning),
    ):
        time, check = (parser.parse(text, default=filler) for filler in _FILLERS)
        return _in_a_zone(time) if time == check else None
    return None


def _in_a_zone(time: datetime) -> datetime:
    return time.replace(tzinfo=time.tzinfo or UTC)
