"""Tries each new grammar before any worker sees it, and validates finished answers, in processes that can be killed."""

import asyncio
import hashlib
from collections import OrderedDict, deque
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from baton.cluster.helper import Helper
from baton.errors import RequestError
from baton.protocol.request import GrammarSpec

MAX_COMPILE_SECONDS = 20.0
MAX_VALIDATION_SECONDS = 2.0
_COMPILERS = 2
_REMEMBERED = 4096


class GrammarChecker:
    """Validation has a process of its own, so that a slow compile holds up no stream's end."""

    def __init__(
        self, folders: tuple[Path, Path], max_seconds: float = MAX_COMPILE_SECONDS, is_needed: bool = True
    ) -> None:
        """`folders` are the tokenizer's and the model's. For a model that writes no text, it need start no process."""
        self._is_needed = is_needed
        self._compiler = Helper("baton.worker.grammar_check", {"folders": list(map(str, folders))}, max_seconds)
        self._validator = Helper("baton.worker.answer_check", {}, min(max_seconds, MAX_VALIDATION_SECONDS))
        self._is_wanted = asyncio.Event()
        self._too_slow: deque[int] = deque(maxlen=_REMEMBERED)  # hashes of schemas whose validation was given up
        self._verdicts: OrderedDict[bytes, dict[str, Any]] = OrderedDict()

    async def run(self) -> None:
        async def spare_compiler() -> None:
            await self._is_wanted.wait()  # so that it takes no core from the cluster's start
            await self._compiler.run()

        if not self._is_needed:
            await asyncio.Future()
        runs = [self._compiler.run(), self._validator.run(), *(spare_compiler() for _ in range(_COMPILERS - 1))]
        helpers = [asyncio.ensure_future(run) for run in runs]
        try:
            ended, _ = await asyncio.wait(helpers, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        finally:
            for helper in helpers:
                helper.cancel()
            await asyncio.wait(helpers)

    async def wait_until_started(self) -> None:
        if self._is_needed:
            await self._compiler.started.wait()
            await self._validator.started.wait()

    async def settle(self, spec: GrammarSpec) -> GrammarSpec:
        """The same grammar, with the back end that every worker is to use."""
        key = hashlib.sha256(repr(spec).encode()).digest()
        if key not in self._verdicts:
            self._is_wanted.set()
            self._verdicts[key] = await self._compiler.ask(**asdict(spec))
            if len(self._verdicts) > _REMEMBERED:
                self._verdicts.popitem(last=False)
        self._verdicts.move_to_end(key)
        verdict = self._verdicts[key]
        if "backend" not in verdict:
            problem = verdict.get("problem") or f"compiling it {verdict['gave_up']}"
            hint = "" if spec.lenient or "json_schema" not in spec.tree else " (guided_decoding_lenient skips keywords)"
            raise RequestError(f"the format or a tool's schema cannot be enforced: {problem}{hint}", "response_format")
        return replace(spec, **verdict)

    async def find_violation(self, schema: str, answer: str) -> str | None:
        """A validation that had to be given up proves nothing against an answer that the grammar admitted."""
        if hash(schema) in self._too_slow:
            return None
        verdict = await self._validator.ask(schema_text=schema, answer=answer)
        if "gave_up" in verdict:
            self._too_slow.append(hash(schema))
        return verdict.get("problem")
