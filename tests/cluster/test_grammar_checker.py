import asyncio
import contextlib

import psutil
import pytest

from baton.cluster import grammar_checker, helper
from baton.cluster.grammar_checker import GrammarChecker
from baton.errors import RequestError
from tests.support.requests import schema_spec

COMPILER, VALIDATOR = "baton.worker.grammar_check", "baton.worker.answer_check"


def children(module):
    with contextlib.suppress(psutil.Error):
        return [child for child in psutil.Process().children() if module in child.cmdline()]
    return []


def constant(value):
    return schema_spec({"const": value})


@pytest.fixture
def with_checker(tiny, monkeypatch):
    async def run(scenario):
        checker = GrammarChecker((tiny, tiny))
        running = asyncio.ensure_future(checker.run())
        try:
            await checker.wait_until_started()
            await scenario(checker)
        finally:
            running.cancel()
            await asyncio.wait([running])

    monkeypatch.setattr(grammar_checker, "_COMPILERS", 1)
    monkeypatch.setattr(grammar_checker, "MAX_VALIDATION_SECONDS", 0.5)
    return lambda scenario: asyncio.run(run(scenario))


def test_a_helper_that_is_paused_frozen_or_killed_changes_no_verdict(with_checker, monkeypatch, caplog):
    async def scenario(checker):
        (validator,), later = children(VALIDATOR), asyncio.get_running_loop().call_later
        validator.suspend()
        later(1, validator.resume)  # twice its limit, but on the clock
        with pytest.raises(RequestError, match="not of type"):
            await checker.validate('{"type": "null"}', "1")

        (compiler,) = children(COMPILER)
        compiler.suspend()
        later(0.2, compiler.kill)
        assert (await checker.settle(constant(0))).backend == "llguidance"
        assert "the grammar compiler was killed" in caplog.text

        monkeypatch.setattr(helper, "FROZEN_SECONDS", 2)
        validator.suspend()
        with pytest.raises(RequestError, match="not of type"):
            await checker.validate('{"type": "null"}', "1")
        assert "the validator used no CPU for 2 s" in caplog.text

        children(VALIDATOR)[0].kill()
        asked = asyncio.ensure_future(checker.validate('{"type": "null"}', "null"))
        caplog.clear()
        while not (caplog.text and children(VALIDATOR)):
            await asyncio.sleep(0.005)
        children(VALIDATOR)[0].suspend()  # its replacement, most likely before that has started
        await asked
        assert "the validator was killed" in caplog.text

    with_checker(scenario)


def test_giving_up_is_an_error_that_is_logged_and_not_remembered(with_checker, monkeypatch, caplog):
    async def scenario(checker):
        schema = '{"pattern": "^(a+)+$"}'
        with pytest.raises(RequestError, match=r"could not be validated.*0.5 s of CPU time") as costly:
            await checker.validate(schema, f'"{"a" * 60}b"')
        assert costly.value.status == 422 and "the validator gave up" in caplog.text
        with pytest.raises(RequestError, match="does not match"):
            await checker.validate(schema, '"b"')
        await checker.validate(schema, f'"{"a" * 60}"')

        monkeypatch.setattr(helper, "MAX_ATTEMPTS", 1)
        (compiler,) = children(COMPILER)
        compiler.suspend()
        asyncio.get_running_loop().call_later(0.2, compiler.kill)
        with pytest.raises(RequestError, match="try again") as lost:
            await checker.settle(constant(1))
        assert lost.value.status == 503 and (await checker.settle(constant(1))).backend == "llguidance"

    with_checker(scenario)
