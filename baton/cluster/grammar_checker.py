"""Tries each new grammar before any worker sees it, and validates finished answers, in processes that can be killed."""

import asyncio
import hashlib
from collections import OrderedDict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from baton.cluster.helper import HelperProcess, TooCostly
from baton.cluster.tasks import run_together
from baton.errors import RequestError
from baton.frontend.output_processor import violation_error
from baton.protocol.request import GrammarSpec

MAX_COMPILE_SECONDS = 20.0  # both limits are on CPU time
MAX_VALIDATION_SECONDS = 2.0
_COMPILERS = 2
_CACHED_VERDICTS = 4096


class GrammarChecker:
    """Runs grammar compilers and a separate validator, so that a slow compile holds up no stream's end."""

    def __init__(self, folders: tuple[Path, Path], is_needed: bool = True) -> None:
        """Takes the tokenizer's and the model's folders. No process is started unless `is_needed`."""
        self._is_needed = is_needed
        setup = {"folders": list(map(str, folders))}
        self._compiler = HelperProcess("the grammar compiler", "baton.worker.grammar_check", setup, MAX_COMPILE_SECONDS)
        self._validator = HelperProcess("the validator", "baton.worker.answer_check", {}, MAX_VALIDATION_SECONDS)
        self._is_wanted = asyncio.Event()
        self._verdicts: OrderedDict[bytes, dict[str, Any]] = OrderedDict()  # only what the compiler itself said

    async def run(self) -> None:
        async def spare_compiler() -> None:
            await self._is_wanted.wait()  # so that it takes no core from the cluster's start
            await self._compiler.run()

        if not self._is_needed:
            await asyncio.Future()
        spares = [spare_compiler() for _ in range(_COMPILERS - 1)]
        await run_together(self._compiler.run(), self._validator.run(), *spares)

    async def wait_until_started(self) -> None:
        if self._is_needed:
            await self._compiler.started.wait()
            await self._validator.started.wait()

    async def settle(self, spec: GrammarSpec) -> GrammarSpec:
        """Returns the grammar with the back end that every worker is to use, or raises a RequestError."""
        asked = replace(spec, budget=None)  # a budget cannot fail
        key = hashlib.sha256(repr(asked).encode()).digest()
        if key not in self._verdicts:
            self._is_wanted.set()
            try:
                self._verdicts[key] = await self._compiler.ask(**asdict(asked))
            except TooCostly as error:
                message = f"the format or the tools cannot be enforced: it {error}"
                raise RequestError(message, "response_format") from None
            if len(self._verdicts) > _CACHED_VERDICTS:
                self._verdicts.popitem(last=False)
        self._verdicts.move_to_end(key)
        verdict = self._verdicts[key]
        if tool := verdict.get("tool"):
            message = f"the parameters of tool {tool!r} cannot be enforced"
            raise RequestError(message, "tools", private=verdict["problem"])
        if problem := verdict.get("problem"):
            hint = "" if spec.lenient or "json_schema" not in spec.tree else " (guided_decoding_lenient skips keywords)"
            raise RequestError("the format cannot be enforced", "response_format", private=problem + hint)
        relaxed = tuple(verdict["relaxed_tools"])
        return replace(spec, backend=verdict["backend"], lenient=verdict["lenient"], relaxed_tools=relaxed)

    async def validate(self, schema: str, answer: str) -> None:
        """Raises a RequestError unless the answer was found to be valid."""
        try:
            problem = (await self._validator.ask(schema_text=schema, answer=answer))["problem"]
        except TooCostly as error:
            problem = f"it could not be validated, since that {error}"
        if problem:
            raise violation_error(problem)
