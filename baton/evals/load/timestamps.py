"""Reads a column of dates and times, as a log or a spreadsheet spells them."""

import contextlib
import re
import warnings
from datetime import UTC, datetime

from dateutil import parser

from baton.rows import Row

_YEAR_FIRST = re.compile(r"\d{4}")
_MAX_CHARS = 100
# A text that leaves out a part of its date is read differently against these two.
_FILLERS = datetime(2000, 1, 1), datetime(2004, 3, 2)


def seconds_of(rows: list[Row], key: str) -> list[float]:
    """Each row's time, after the first row's. A time with no zone is in UTC.

    Whether 01/02/2024 has its day first is decided by the whole column. It need not be, where no gap depends on it.
    """
    readings = [_readings(row, key) for row in rows]
    columns = [[each[order] for each in readings] for order in (0, 1) if all(order in each for each in readings)]
    if not columns:
        row = next(row for row, each in zip(rows, readings, strict=True) if 0 not in each)
        row.refuse(f"{key} {row.text(key)!r} has its day first, and another row its month; write dates like 2023-11-16")
    gaps = [[(time - column[0]).total_seconds() for time in column] for column in columns]
    for row, one, other in zip(rows, gaps[0], gaps[-1], strict=True):
        if one != other:
            row.refuse(f"{key} {row.text(key)!r} could have its day or its month first; write dates like 2023-11-16")
    return gaps[0]


def _readings(row: Row, key: str) -> dict[int, datetime]:
    """With the month first under 0, and with the day first under 1; those of them that the text allows."""
    text = row.text(key).strip()
    with contextlib.suppress(ValueError):
        return dict.fromkeys((0, 1), _in_a_zone(datetime.fromisoformat(text)))
    try:
        month_first, check = (_parsed(text, filler, False) for filler in _FILLERS)
        is_whole_date = month_first == check
    except (ValueError, OverflowError, parser.UnknownTimezoneWarning):
        is_whole_date = False
    if not is_whole_date:
        row.refuse(f"{key} should be a date and time, like 2023-11-16 18:15:46.68, not {text[:40]!r}")
    if _YEAR_FIRST.match(text) or not (numbers := re.search(r"(\d\d?)[/.-](\d\d?)[/.-]\d\d", text)):
        return dict.fromkeys((0, 1), month_first)
    readings = {0: month_first, 1: _parsed(text, _FILLERS[0], True)}
    return {order: time for order, time in readings.items() if time.month == int(numbers[1 + order])} or readings


def _parsed(text: str, filler: datetime, is_day_first: bool) -> datetime:
    with warnings.catch_warnings(action="error", category=parser.UnknownTimezoneWarning):
        return _in_a_zone(parser.parse(text[:_MAX_CHARS], default=filler, dayfirst=is_day_first))


def _in_a_zone(time: datetime) -> datetime:
    return time.replace(tzinfo=time.tzinfo or UTC)
