"""Fills a worker's adapter slots from its routers, which keep the adapters. No I/O, no clock."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from baton.engine.engine import Engine
from baton.protocol import messages as m
from baton.protocol.request import Failure, Request
from baton.worker.registration import Registration
from baton.worker.weights_keeper import ModelLoader


@dataclass(eq=False)
class _Fetch:
    slot: int
    session: Registration
    data: bytearray = field(default_factory=bytearray)


@dataclass(eq=False)
class AdapterFetcher:
    """Asks for one piece at a time, so that a large adapter holds up no router's other messages."""

    _engine: Engine
    _loader: ModelLoader
    _owners: Mapping[str, Registration]  # of each request
    _cancel: Callable[[str], None]
    _on_change: Callable[[], None]  # of the adapters that have slots

    def __post_init__(self) -> None:
        self.fetches: dict[str, _Fetch] = {}  # by adapter id
        self._engine.adapters.load = self._begin

    def on_piece(self, session: Registration, piece: m.AdapterPiece) -> None:
        fetch = self.fetches.get(piece.id)
        if not fetch or fetch.session is not session or piece.offset != len(fetch.data):
            return
        fetch.data += piece.data
        if not piece.size:
            self._ask_another(piece.id)
        elif len(fetch.data) < piece.size:
            session.report.adapter_reads[piece.id] = len(fetch.data)
        else:
            del self.fetches[piece.id]
            self._loader.load_adapter(fetch.slot, piece.id, bytes(fetch.data), partial(self._end, piece.id))

    def on_session_end(self, session: Registration) -> None:
        for adapter in [adapter for adapter, fetch in self.fetches.items() if fetch.session is session]:
            self._ask_another(adapter)

    def _begin(self, request: Request, slot: int) -> None:
        session = self._owners[request.id]
        self.fetches[request.adapter], session.report.adapter_reads[request.adapter] = _Fetch(slot, session), 0
        self._on_change()

    def _requests_of(self, adapter: str) -> list[Request]:
        return [each.request for each in self._engine.req_states.values() if each.request.adapter == adapter]

    def _ask_another(self, adapter: str) -> None:
        fetch = self.fetches.pop(adapter)
        if others := [each for each in self._requests_of(adapter) if self._owners[each.id] is not fetch.session]:
            self._begin(others[0], fetch.slot)
        else:
            self._end(adapter, "the router no longer has the adapter")

    def _end(self, adapter: str, problem: str | None) -> None:
        self._engine.adapters.on_loaded(adapter, not problem)
        if problem:
            for request in self._requests_of(adapter):
                self._owners[request.id].add(Failure(request.id, problem, 500))
                self._cancel(request.id)
            self._on_change()
