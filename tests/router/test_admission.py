"""The router's limit on open prompts."""

import asyncio

import pytest

from baton.errors import Overloaded
from baton.router import admission


def test_a_stalled_client_makes_way_for_another_and_is_closed_at_its_deadline(monkeypatch):
    monkeypatch.setattr(admission, "_STALLED_SECONDS", 0)

    async def stalled(slots, prompts, seconds):
        with admission.RequestSlot(slots) as slot:
            slot.grow_to(prompts)
            slot.evict_after(seconds)
            await slot.watching(lambda _: asyncio.Future())({})

    async def scenario():
        slots = admission.RequestSlots(lambda: 10)
        first, second = (asyncio.create_task(stalled(slots, 5, seconds)) for seconds in (1000, 0.2))
        await asyncio.sleep(0)
        with admission.RequestSlot(slots) as newcomer:
            assert slots.taken == 6 and first.cancelling() and not second.cancelling()
            await asyncio.wait([first, second])
            with pytest.raises(Overloaded, match="10 open prompts"):
                newcomer.grow_to(11)
        assert slots.taken == 0 and not slots.blocked

    asyncio.run(scenario())
