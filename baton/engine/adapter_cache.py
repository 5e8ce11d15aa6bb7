"""Decides which LoRA adapters a worker holds in its slots. No I/O, no clock."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton.engine.request_state import RequestState
from baton.kv_cache.block_pool import Holder, Reservation
from baton.protocol.request import Request

_USES = {Holder.REQUEST, Holder.STEP}  # a step may outlast a request that was cancelled


@dataclass(eq=False)
class _Slot:
    number: int
    is_ready: bool = False
    users: list[Reservation] = field(default_factory=list)

    def is_idle(self) -> bool:
        self.users = [each for each in self.users if not _USES.isdisjoint(each.holders)]
        return self.is_ready and not self.users


class AdapterCache:
    """A request is admitted once its adapter has a slot, and runs once that is filled. The longest idle gives way."""

    # Set by the owner. It begins to fill a slot with a request's adapter, and calls `on_loaded` in a later event.
    load: Callable[[Request, int], None]

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.loads = 0
        self._slots: dict[str, _Slot] = {}  # by adapter id, the last used last
        self._unfilled = 0

    @property
    def held(self) -> list[str]:
        return list(self._slots)

    def has_room(self, request: Request) -> bool:
        if not request.adapter or request.adapter in self._slots or len(self._slots) < self.slots:
            return True
        return any(slot.is_idle() for slot in self._slots.values())

    def admit(self, req_state: RequestState) -> None:
        if not (adapter := req_state.request.adapter):
            return
        if is_new := adapter not in self._slots:
            if len(self._slots) == self.slots:
                del self._slots[next(other for other, slot in self._slots.items() if slot.is_idle())]
            number = min({*range(1, self.slots + 1)} - {slot.number for slot in self._slots.values()})
            self._slots[adapter], self._unfilled, self.loads = _Slot(number), self._unfilled + 1, self.loads + 1
        slot = self._slots[adapter] = self._slots.pop(adapter)
        slot.is_idle()  # which forgets the requests that have ended
        slot.users.append(req_state.reservation)
        if is_new:
            self.load(req_state.request, slot.number)

    def ready_among(self, req_states: list[RequestState]) -> list[RequestState]:
        if not self._unfilled:
            return req_states
        return [each for each in req_states if not each.request.adapter or self._slots[each.request.adapter].is_ready]

    def on_loaded(self, adapter: str, is_good: bool) -> None:
        """After a load that failed, the caller must end the adapter's requests at once."""
        self._unfilled -= 1
        if is_good:
            self._slots[adapter].is_ready = True
        else:
            del self._slots[adapter]
