"""One HTTP request and its answer, and the line that the log gets for them."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from baton.errors import RequestError
from baton.logs import log_context
from baton.observe.explanation import counted, duration, explain
from baton.observe.records import RequestRecord, unplaced_record
from baton.protocol.request import POOL
from baton.router.timeline import Origin

_log = logging.getLogger(__name__)
CLIENT_CLOSED = 499  # nginx's status for a request whose answer was not taken
_POLLED_PATHS = "/health", "/join"
_SUMMED = "prompt_tokens", "cached_tokens", "output_tokens", "failovers", "recomputes"
_OF_THE_SLOWEST = "time_to_first_token", "time_per_output_token", "longest_gap", "missed_targets", "waits", "moves"


@dataclass(eq=False, kw_only=True)
class HttpCall(Origin):
    method: str
    path: str
    model: str = ""  # where the port has several
    is_batch: bool = False
    has_id_from_body: bool = False
    status: int = CLIENT_CLOSED  # an error in the middle of a stream takes the place of its 200
    cause: str | None = None  # of any status but a success. It holds no prompt and no answer
    records: list[RequestRecord] = field(default_factory=list)  # of its prompts that have ended
    on_end: Callable[["HttpCall"], None] = lambda call: None

    def rename(self, request_id: str) -> None:
        if request_id != self.request_id:
            self.request_id, self.has_id_from_body = request_id, True

    def fail(self, error: RequestError) -> None:
        self.status, self.cause = error.status, error.for_operator

    @property
    def outcome(self) -> str:
        if self.status == CLIENT_CLOSED:
            return "cancelled"
        if self.status < 400:
            return "ended"
        return "refused" if not self.prompts and self.status not in (500, 504) else "failed"

    def end(self) -> None:
        self.on_end(self)
        if _log.isEnabledFor(level := self._level()):
            slowest = max(self.records, key=lambda record: record.latency, default=None)
            slowest = slowest or unplaced_record(self, self.outcome, time.monotonic(), time.time(), None)
            fields = self._fields(slowest)
            with log_context(**({"model": self.model} if self.model else {})):
                _log.log(level, "%s", self._in_words(fields), extra={"fields": fields})

    def _level(self) -> int:
        """Polls and a job's lines would bury the live requests. A job tries again, or keeps its errors itself."""
        is_read = self.method in ("GET", "HEAD", "OPTIONS") and self.status < 400
        if self.status == 500:
            return logging.ERROR
        if is_read or self.is_batch or (self.path in _POLLED_PATHS and self.status != 403):
            return logging.DEBUG
        return logging.WARNING if self.status > 500 or self.status == 429 else logging.INFO

    def _fields(self, slowest: RequestRecord) -> dict[str, Any]:
        latency, records = time.monotonic() - self.arrived, self.records
        fields = {"event": "request", "request_id": self.request_id, "client_request_id": self.client_request_id}
        return {
            **fields,
            **{name: getattr(self, name) for name in ("method", "path", "status", "outcome", "cause", "prompts")},
            "finish_reason": slowest.state if slowest.state in ("stop", "length") else None,
            "workers": slowest.workers,
            **{name: sum(getattr(record, name) for record in records) for name in _SUMMED},
            "cached_tokens_by_tier": slowest.cached_tokens_by_tier,
            "latency": latency,
            **{name: msgspec.to_builtins(getattr(slowest, name)) for name in _OF_THE_SLOWEST},
            "explanation": explain(slowest, latency) if records or slowest.waits else None,
        }

    def _in_words(self, fields: dict[str, Any]) -> str:
        alias = None if self.client_request_id in (None, self.request_id) else f"X-Request-Id {self.client_request_id}"
        how = ", ".join(filter(None, [str(self.status), fields["finish_reason"], alias]))
        times = {"first token": fields["time_to_first_token"], "longest gap": fields["longest_gap"]}
        timed = "".join(f", {name} {duration(seconds)}" for name, seconds in times.items() if seconds is not None)
        parts = [self.cause, f"{self.method} {self.path} in {duration(fields['latency'])}{timed}"]
        if self.records:
            tiers = "".join(f", {n} from {tier}" for tier, n in fields["cached_tokens_by_tier"].items() if tier != POOL)
            prompts = f"{self.prompts} prompts, " if self.prompts > 1 else ""
            parts.append(
                f"{prompts}{counted(fields['prompt_tokens'], 'prompt token')} ({fields['cached_tokens']} cached{tiers})"
                f" and {counted(fields['output_tokens'], 'output token')}"
                f" on {' then '.join(fields['workers']) or 'no worker'}"
            )
        said = "; ".join(filter(None, [*parts, fields["explanation"]]))
        return f"request {self.request_id} {self.outcome} ({how}): {said}"
