import asyncio
from types import SimpleNamespace

import pytest

from baton.cluster import tasks


def test_a_failure_is_raised_once_the_other_coroutines_have_cleaned_up():
    cleaned_up = []

    async def runs():
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0)
            cleaned_up.append(True)

    async def fails():
        raise ValueError("broken")

    async def scenario():
        with pytest.raises(ValueError, match="broken"):
            await tasks.run_together(runs(), fails())
        assert cleaned_up

    asyncio.run(scenario())


def test_restarts_back_off_until_a_long_run_or_a_clean_exit(monkeypatch):
    pauses, clock = [], SimpleNamespace(monotonic=lambda: 0)

    async def sleep(seconds):
        pauses.append(seconds)

    async def scenario():
        backoff = tasks.RestartBackoff()
        for _ in range(8):
            await backoff.wait("it crashed")
        clock.monotonic = lambda: 100
        await backoff.wait("it crashed")
        await backoff.wait("it crashed")
        await backoff.wait("it has drained", has_failed=False)

    monkeypatch.setattr(tasks, "time", clock)
    monkeypatch.setattr(tasks, "asyncio", SimpleNamespace(sleep=sleep))
    asyncio.run(scenario())
    assert pauses == [0.5, 1, 2, 4, 8, 16, 30, 30, 0.5, 1, 0.5]
