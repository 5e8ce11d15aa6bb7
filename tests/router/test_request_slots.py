"""The router's limit on open prompts."""

import asyncio

import pytest

from baton.errors import Overloaded
from baton.router import request_slots as places


def test_a_stalled_client_makes_way_for_another_and_is_closed_at_its_deadline(monkeypatch):
    monkeypatch.setattr(places, "_STALLED_SECONDS", 0)

    async def stalled(book, prompts, seconds):
        with places.RequestSlot(book) as place:
            place.grow_to(prompts)
            place.evict_after(seconds)
            await place.watching(lambda _: asyncio.Future())({})

    async def scenario():
        book = places.RequestSlots(lambda: 10)
        first, second = (asyncio.create_task(stalled(book, 5, seconds)) for seconds in (1000, 0.2))
        await asyncio.sleep(0)
        with places.RequestSlot(book) as newcomer:
            assert book.taken == 6 and first.cancelling() and not second.cancelling()
            await asyncio.wait([first, second])
            with pytest.raises(Overloaded, match="10 open prompts"):
                newcomer.grow_to(11)
        assert book.taken == 0 and not book.blocked

    asyncio.run(scenario())
