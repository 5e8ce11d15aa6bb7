"""Finds requests among a router's open, ended and refused ones, for `/requests`."""

import heapq
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from msgspec import structs

from baton.observe.explanation import explain
from baton.observe.observer import Observer
from baton.observe.records import RequestRecord, key_of, missed_targets, record_of, unplaced_record
from baton.router.lifecycle import Lifecycle
from baton.router.state import RoutedRequest

FILTERS: dict[str, Callable[[RequestRecord], object]] = {
    "all": lambda record: True,
    "open": lambda record: True,
    "failed": lambda record: record.error,
    "slow": lambda record: record.missed_targets,
    "moved": lambda record: record.moves,
}


@dataclass(frozen=True)
class Query:
    texts: frozenset[str]  # in lower case. A request matches if either of its ids holds one of them
    show: str  # one of `FILTERS`
    key: str | None
    limit: int

    def names(self, key: str, request_id: str, client_request_id: str | None) -> bool:
        ids = f"{request_id}\n{client_request_id or ''}".lower()
        return self.key in (None, key) and any(text in ids for text in self.texts)

    def matches(self, record: RequestRecord) -> bool:
        return bool(FILTERS[self.show](record)) and self.names(record.key, record.request_id, record.client_request_id)


def find_requests(lifecycle: Lifecycle, observer: Observer, query: Query) -> dict[str, Any]:
    """Returns the newest matches, the open ones first. Neither kind takes over half of the rows from the other."""
    now, unix_now, targets = time.monotonic(), time.time(), lifecycle.targets

    def is_wanted(routed: RoutedRequest) -> bool:
        """Decides without a record, since thousands may be open."""
        timeline, origin = routed.timeline, routed.timeline.origin
        if query.show == "failed" or (query.show == "moved" and not timeline.moves):
            return False
        is_named = query.names(key_of(origin, timeline.index), origin.request_id, origin.client_request_id)
        return is_named and (query.show != "slow" or bool(missed_targets(routed, targets, now)))

    placed = list(filter(is_wanted, lifecycle.live_requests()))
    preparing = [unplaced_record(call, "preparing", now, unix_now, targets) for call in observer.preparing]
    live = list(filter(query.matches, preparing))
    open_count = len(placed) + len(live)
    newest = heapq.nlargest(query.limit, placed, key=lambda routed: routed.timeline.origin.arrived)
    live += [record_of(routed, now, unix_now, targets) for routed in newest]
    ended = [] if query.show == "open" else list(filter(query.matches, chain(observer.recent, observer.unplaced)))
    shown = _newest(query.limit - min(len(ended), query.limit // 2), live)
    rows = [_row(record, True) for record in shown]
    rows += [_row(record, False) for record in _newest(query.limit - len(shown), ended)]
    return {"open": open_count, "ended": len(ended), "requests": rows}


def _newest(count: int, records: list[RequestRecord]) -> list[RequestRecord]:
    return heapq.nlargest(count, records, key=lambda record: record.arrival_time)


def _row(record: RequestRecord, is_open: bool) -> dict[str, Any]:
    return {"is_open": is_open, "explanation": explain(record), **structs.asdict(record)}
