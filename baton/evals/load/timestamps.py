"""Reads a column of dates and times, as a log or a spreadsheet spells them."""

import contextlib
import re
import warnings
from datetime import UTC, datetime

from dateutil import parser

from baton.rows import DataRow

_NUMERIC_DATE = re.compile(r"(?<![\d:.])(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d?)(?!\d)")
_ORDERS = ("mdy", "dmy", "ymd")
_MAX_CHARS = 100
_ADVICE = "write dates like 2023-11-16"
# A text that leaves out a part of its date is read differently against these two.
_FILLERS = datetime(2000, 1, 1), datetime(2004, 3, 2)


def seconds_of(rows: list[DataRow], key: str) -> list[float]:
    """Each row's time, after the first row's. A time with no zone is in UTC.

    The whole column decides the order of the parts in 01/02/03. It may stay open if no gap between rows depends on it.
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
    text = row.text(key).strip()[:_MAX_CHARS]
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
