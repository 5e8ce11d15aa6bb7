"""Chooses a back end for each grammar, compiles the grammar, and caches the result."""

import functools
import importlib
import json
import sys
import threading
from dataclasses import replace
from unittest import mock

import numpy as np

from baton.grammars import tool_schemas
from baton.grammars.interface import UNSPELLABLE, Grammar, GrammarBackend, GrammarError
from baton.grammars.schema_form import Schema
from baton.grammars.schema_rewrite import rewrite
from baton.grammars.tree import Node, json_of, map_nodes, walk
from baton.protocol.request import GrammarSpec
from baton.text.tokenizer import Tokenizer

BACKENDS = ("llguidance", "xgrammar")  # in order of preference
_MAX_CHECKED_TOKENS = 8


class GrammarCompiler:
    """Compiles grammars for one tokenizer, from any thread. A back end's library is imported on first use."""

    def __init__(self, tokenizer: Tokenizer, kept_grammars: int = 256, owns_process: bool = False) -> None:
        """`owns_process` says that this is Baton's process and no user's, so xgrammar can be imported alone."""
        self._owns_process = owns_process
        # A stop token is never text, whatever its bytes.
        self._token_bytes = [
            b"" if id_ in tokenizer.stop_tokens else text for id_, text in enumerate(tokenizer.token_bytes)
        ]
        self._spells_json = {b"{", b"}"} <= set(self._token_bytes)  # T5's vocabulary does not
        self._backends: dict[str, GrammarBackend] = {}
        self._loading = threading.Lock()
        self._compile = functools.lru_cache(kept_grammars)(self._compile_uncached)

    def settle(self, spec: GrammarSpec) -> GrammarSpec:
        """Return `spec` with its back end and leniency decided: the first back end that enforces the whole grammar.

        If none does, relax the tools that are not strict. If that fails too and `spec` is lenient, skip keywords.
        """
        nodes = list(walk(json.loads(spec.tree)))
        tools = [node for node in nodes if "tool" in node]
        # llguidance reads EBNF with a greedy lexer, which admits fewer sentences than the rules say.
        preferred = BACKENDS[::-1] if any(node["type"] == "grammar" for node in nodes) else BACKENDS
        attempts = [(False, False)]  # (relax the tools, skip keywords everywhere)
        if tools:
            attempts.append((True, False))
        if spec.lenient:
            attempts.append((True, True))
        errors: dict[bool, GrammarError] = {}
        for relaxes, lenient in attempts:
            for backend in preferred if spec.backend == "auto" else [spec.backend]:
                try:
                    relaxed = self._tools_to_relax(tools, backend, lenient) if relaxes else ()
                    settled = replace(spec, backend=backend, lenient=lenient, relaxed_tools=relaxed)
                    grammar = self._compile(settled)
                    if not self._spells_json:
                        _check_beginning(grammar)
                    return settled
                except GrammarError as error:
                    errors.setdefault(relaxes, error)
        raise errors[bool(tools)]

    def compile(self, spec: GrammarSpec) -> Grammar:
        return self._compile(self.settle(spec) if spec.backend == "auto" or spec.lenient else spec)

    def backend(self, name: str) -> GrammarBackend:
        with self._loading:
            if name not in self._backends and name == "xgrammar":
                if self._owns_process:
                    _import_xgrammar_alone()
                from baton.grammars.xgrammar_backend import XGrammarBackend

                self._backends[name] = XGrammarBackend(self._token_bytes)
            elif name not in self._backends:
                from baton.grammars.llguidance_backend import LLGuidanceBackend

                self._backends[name] = LLGuidanceBackend(self._token_bytes)
            return self._backends[name]

    def _tools_to_relax(self, tools: list[Node], backend: str, lenient: bool) -> tuple[str, ...]:
        """Name the tools whose schemas `backend` cannot enforce. Raise for a strict one, unless `lenient` is set."""
        find_problem, names = functools.partial(self._find_problem, backend), []
        for tool in {tool["tool"]: tool for tool in tools}.values():
            if problem := find_problem(tool["json_schema"], False):
                if tool["strict"] and not lenient:
                    problem = tool_schemas.explain(tool["json_schema"], problem, find_problem)
                    raise GrammarError(f"{problem}; without `strict`, that keyword is skipped", tool["tool"])
                names.append(tool["tool"])
        return tuple(names)

    def _find_problem(self, backend: str, schema: Schema, lenient: bool) -> str | None:
        try:
            self._compile_uncached(GrammarSpec(json.dumps(json_of(schema)), backend, lenient))
        except GrammarError as error:
            return str(error)
        return None

    def _compile_uncached(self, spec: GrammarSpec) -> Grammar:
        def for_backend(node: Node) -> Node:
            schema, lenient = node["json_schema"], spec.lenient
            if node.get("tool") in spec.relaxed_tools:
                schema = tool_schemas.relaxed(schema, functools.partial(self._find_problem, spec.backend))
                lenient = True
            return {**json_of(rewrite(schema, lenient)), "lenient": lenient}

        try:
            tree = map_nodes(json.loads(spec.tree), "json_schema", for_backend)
            return Grammar(self.backend(spec.backend).compile(tree))
        except RecursionError:
            raise GrammarError("the grammar is nested too deeply") from None


def _check_beginning(grammar: Grammar) -> None:
    """Follow the grammar's first forced tokens, so that a dead end among them is refused before a stream begins."""
    matcher = grammar.matcher(())
    for _ in range(_MAX_CHECKED_TOKENS):
        allowed = np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little"))
        if len(allowed) > 1 or matcher.is_complete():
            return
        if not len(allowed):
            raise GrammarError(UNSPELLABLE)
        matcher.advance(int(allowed[0]))


def _import_xgrammar_alone() -> None:
    """Import xgrammar with stand-ins for `transformers` and torch, unless they are loaded already.

    That saves seconds and hundreds of megabytes. xgrammar's helpers for those libraries then do not work, so this is
    for Baton's own processes, never for a user's.
    """
    unloaded = [name for name in ("torch", "transformers") if name not in sys.modules]
    try:
        sys.modules.update(dict.fromkeys(unloaded))  # type: ignore[arg-type]
        importlib.import_module("tvm_ffi")  # xgrammar's binding does without torch, but would not take a stand-in
        sys.modules.update({name: mock.Mock(LogitsProcessor=object) for name in unloaded})
        importlib.import_module("xgrammar")
    finally:
        for name in unloaded:
            del sys.modules[name]
