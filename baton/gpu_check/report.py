"""The report that a user can send: a JSON file that is rewritten as each part ends, with nothing private in it."""

import contextlib
import json
import os
import re
import socket
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import baton
from baton.errors import SetupError, first_line
from baton.files import write_atomically

VERSION = 1
PASSED, FAILED, SKIPPED, NOT_RUN = "passed", "failed", "skipped", "not run"
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 6
_ADDRESS = re.compile(r"(?<![\w.])(?!127\.)\d{1,3}(\.\d{1,3}){3}(?!\w|\.\d)")


@dataclass
class Outcome:
    name: str
    verdict: str = NOT_RUN
    reason: str = "the run ended before this part did"
    seconds: float = 0.0
    findings: list[dict[str, Any]] = field(default_factory=list)
    output: str = ""  # the end of what it printed, with any traceback


class Report:
    def __init__(self, path: Path, options: dict[str, Any], names: list[str]) -> None:
        self.path, self._options = path, options
        self.machine: dict[str, Any] = {}
        self.outcomes = {name: Outcome(name) for name in names}

    @property
    def counts(self) -> Counter[str]:
        return Counter(outcome.verdict for outcome in self.outcomes.values())

    @property
    def verdict(self) -> str:
        return FAILED if self.counts[FAILED] else "incomplete" if self.counts[NOT_RUN] else PASSED

    def begin(self) -> None:
        """Sets an earlier report aside, since it may have taken scarce time on a card, and writes this one."""
        with contextlib.suppress(OSError):  # `write` names the cause
            if self.path.is_file():
                self.path.replace(f"{self.path}.previous")
        self.write()

    def write(self) -> None:
        parts = _scrubbed([asdict(outcome) for outcome in self.outcomes.values()])
        whole = {"version": VERSION, "verdict": self.verdict, "options": self._options, "machine": self.machine}
        try:
            write_atomically(self.path, json.dumps(whole | {"parts": parts}, indent=1).encode())
        except OSError as error:
            raise SetupError(f"cannot write {self.path}: {error.strerror or first_line(error)}") from None


def _scrubbed(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _scrubbed(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_scrubbed(each) for each in value]
    return scrub(value) if key in ("reason", "output", "text") else value


def scrub(text: str) -> str:
    """Replaces the environment's secrets, this machine's folders, the user's and host's names, and IPv4 addresses."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    folders = {os.getcwd(): "<cwd>", str(Path(baton.__file__).parents[1]): "<baton>", tempfile.gettempdir(): "<tmp>"}
    folders |= {sys.base_prefix: "<python>", sys.prefix: "<python>", os.path.expanduser("~"): "<home>"}
    folders |= {os.path.realpath(folder): label for folder, label in folders.items()}
    for folder in sorted(folders.keys() - {"/"}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w>]){re.escape(folder)}(?![\w-])", folders[folder], text)
    host = socket.gethostname()
    for name, label in (host, "<host>"), (host.partition(".")[0], "<host>"), (os.environ.get("USER", ""), "<user>"):
        if name:
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", label, text)
    return _ADDRESS.sub("<address>", text)
