import asyncio

from baton.api.response_store import MemoryResponseStore, StoredResponse


def turn(count):
    return StoredResponse(b"%d" % count, b"{}", [b"%04d" % at * 2500 for at in range(count)], [])


def test_a_conversation_takes_room_for_each_item_once_and_gives_it_all_back():
    async def run():
        store = MemoryResponseStore(1 << 20, 60)
        for count in range(1, 51):
            await store.put(str(count), turn(count))
        assert 500_000 < store.held_bytes < 600_000 and await store.get("1") == turn(1)
        await store.put("too large", turn(200))
        assert await store.get("too large") is None and await store.get("1")
        assert all([await store.delete(str(count)) for count in range(1, 51)])
        assert store.held_bytes == 0 and not await store.delete("1")

    asyncio.run(run())


def test_a_response_expires_even_if_no_one_asks_for_it():
    async def run():
        now = [0.0]
        store = MemoryResponseStore(1 << 20, 0.01, lambda: now[0])
        await store.put("a", turn(1))
        assert await store.get("a")
        now[0] = 1
        while store.held_bytes:
            await asyncio.sleep(0.01)
        assert await store.get("a") is None

    asyncio.run(asyncio.wait_for(run(), 60))
