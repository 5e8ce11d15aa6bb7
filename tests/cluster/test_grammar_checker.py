import asyncio

import psutil
import pytest

from baton.cluster import grammar_checker
from baton.cluster.grammar_checker import GrammarChecker
from baton.errors import RequestError
from tests.support.requests import schema_spec


def test_a_compile_that_hangs_or_crashes_costs_only_its_own_request(tiny, monkeypatch):
    monkeypatch.setattr(grammar_checker, "_COMPILERS", 1)

    def helper():
        (found,) = [child for child in psutil.Process().children() if "baton.worker.grammar_check" in child.cmdline()]
        return found

    def constant(value):
        return schema_spec({"const": value})

    async def scenario():
        checker = GrammarChecker((tiny, tiny), max_seconds=3)
        running = asyncio.ensure_future(checker.run())
        assert (await checker.settle(constant(0))).backend == "llguidance"

        helper().suspend()
        await checker.settle(constant(0))  # remembered
        hanging = asyncio.ensure_future(checker.settle(constant(1)))
        assert "not of type" in await checker.find_violation('{"type": "null"}', "1") and not hanging.done()
        assert await checker.find_violation('{"pattern": "^(a+)+$"}', f'"{"a" * 60}b"') is None  # given up
        with pytest.raises(RequestError, match="more than 3 s"):
            await hanging
        await checker.settle(constant(2))

        helper().suspend()
        asyncio.get_running_loop().call_later(0.2, helper().kill)
        with pytest.raises(RequestError, match="crashes"):
            await checker.settle(constant(3))
        await checker.settle(constant(4))
        assert await checker.find_violation("false", "1")
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(scenario())
