"""Compiles grammars away from the engine's loop."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from baton.grammars.compiler import GrammarCompiler
from baton.grammars.interface import Grammar
from baton.protocol.request import GrammarSpec

_AT_ONCE = 4  # so that a slow grammar holds up no quick one


class GrammarThreads:
    def __init__(self, compiler: GrammarCompiler, wake_loop: Callable[[object], None]) -> None:
        self._compiler = compiler
        self._wake_loop = wake_loop
        self._threads = ThreadPoolExecutor(_AT_ONCE, "grammar")
        self._compiling: dict[GrammarSpec, Future[Grammar]] = {}

    def compile(self, spec: GrammarSpec) -> Future[Grammar]:
        """Starts compiling `spec`, unless that is under way. Only the loop's thread may call it."""
        self._compiling = {other: future for other, future in self._compiling.items() if not future.done()}
        if spec not in self._compiling:
            self._compiling[spec] = self._threads.submit(self._compiler.compile, spec)
            self._compiling[spec].add_done_callback(self._wake_loop)
        return self._compiling[spec]
