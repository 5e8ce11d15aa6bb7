"""Errors that are not Baton's own bugs, sorted by whose fault they are."""

import difflib
from collections.abc import Iterable


class SetupError(Exception):
    """The operator's settings, model or machine cannot work. Shown as one line, without a traceback."""


class RequestError(Exception):
    """A request that will not be answered. `status` is its HTTP status, `param` the field at fault.

    A detail that may quote a prompt or an answer goes in `private`. Only the client gets it, after the message.
    """

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None, private: str = ""
    ) -> None:
        super().__init__(f"{message}: {private}" if private else message)
        self.for_operator, self.private = message, private
        self.param = param
        self.status = status
        self.code = code


class Overloaded(RequestError):
    """A request that was refused with a 429, before any work was spent on it."""

    def __init__(self, message: str, retry_seconds: float = 1.0) -> None:
        super().__init__(message, status=429, code="overloaded")
        self.retry_seconds = retry_seconds


def first_line(error: BaseException) -> str:
    """The first line of an error's message, short enough to quote in another."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def describe_failure(error: BaseException) -> str:
    """A `SetupError`'s whole message, or another error's first line."""
    return str(error) if isinstance(error, SetupError) else first_line(error)


def printable(text: str) -> str:
    """The text as one line for a terminal, with control characters spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A suggestion to append to a message about a mistyped name, or nothing."""
    close = difflib.get_close_matches(word[:100].lower(), list(known), n=1)
    return f"; did you mean '{close[0]}'?" if close else ""
