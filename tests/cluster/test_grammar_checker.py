import asyncio
import json

import psutil
import pytest

from baton.cluster.grammar_checker import GrammarChecker
from baton.errors import RequestError
from baton.protocol.request import GrammarSpec


def test_a_compile_that_hangs_or_crashes_costs_only_its_own_request(tiny):
    def helper():
        (found,) = [child for child in psutil.Process().children() if "baton.worker.grammar_check" in child.cmdline()]
        return found

    def constant(value):
        return GrammarSpec(json.dumps({"const": value}))

    async def scenario():
        checker = GrammarChecker((tiny, tiny), max_seconds=3)
        running = asyncio.ensure_future(checker.run())
        await checker.check(constant(0))

        helper().suspend()
        await checker.check(constant(0))  # remembered
        with pytest.raises(RequestError, match="more than 3 s"):
            await checker.check(constant(1))
        await checker.check(constant(2))

        helper().suspend()
        asyncio.get_running_loop().call_later(0.2, helper().kill)
        with pytest.raises(RequestError, match="crashes"):
            await checker.check(constant(3))
        await checker.check(constant(4))
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(scenario())
