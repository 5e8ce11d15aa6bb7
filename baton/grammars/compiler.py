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
from baton.grammars.budget import BudgetedMatcher, Spellings
from baton.grammars.interface import UNSPELLABLE, Grammar, GrammarBackend, GrammarError, Matcher
from baton.grammars.schema_form import Schema
from baton.grammars.schema_rewrite import rewrite
from baton.grammars.tagged_arguments import tagged_arguments
from baton.grammars.tree import Node, map_nodes, walk
from baton.grammars.unforced_calls import UnforcedCallMatcher
from baton.protocol.request import GrammarSpec
from baton.text.arguments import TaggedArguments
from baton.text.tokenizer import Tokenizer

SpecialTokens = tuple[int, ...]
BACKENDS: tuple[str, ...] = ("llguidance", "xgrammar")  # in order of preference
_MAX_CHECKED_TOKENS = 8


class GrammarCompiler:
    """Compiles grammars for one tokenizer, from any thread. A back end's library is imported on first use."""

    def __init__(self, tokenizer: Tokenizer, kept_grammars: int = 256, owns_process: bool = False) -> None:
        """`owns_process` says that this is Baton's process and no user's, so xgrammar can be imported alone."""
        self._owns_process = owns_process
        self._tokenizer = tokenizer
        self._spells_json = {b"{", b"}"} <= set(tokenizer.token_bytes)  # T5's vocabulary does not
        self._backends: dict[tuple[str, SpecialTokens], GrammarBackend] = {}  # few: a server has one reply format
        self._spellings = functools.cache(lambda special_tokens: Spellings(self._token_bytes(special_tokens)))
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
        if any("style" in tool for tool in tools):
            preferred = ("xgrammar",)
        attempts = [(False, False)]  # (relax the tools, skip keywords everywhere)
        if tools:
            attempts.append((True, False))
        if spec.lenient:
            attempts.append((True, True))
        errors: dict[bool, GrammarError] = {}
        for relaxes, lenient in attempts:
            for backend in preferred if spec.backend == "auto" else [spec.backend]:
                try:
                    settled = replace(spec, backend=backend, lenient=lenient, relaxed_tools=())
                    if relaxes:
                        settled = replace(settled, relaxed_tools=self._tools_to_relax(tools, settled))
                    grammar = self._compile(settled)
                    if not self._spells_json:
                        _check_beginning(grammar)
                    return settled
                except GrammarError as error:
                    errors.setdefault(relaxes, error)
        raise errors[bool(tools)]

    def compile(self, spec: GrammarSpec) -> Grammar:
        budget, spec = spec.budget, replace(spec, budget=None)
        settled = self.settle(spec) if spec.backend == "auto" or spec.lenient else spec

        def start_of(tree: str) -> Matcher:
            start = self._compile(replace(settled, tree=tree)).start
            return BudgetedMatcher(start, budget, self._spellings(spec.special_tokens)) if budget else start

        if '"is_unforced"' not in spec.tree:
            return Grammar(start_of(spec.tree))
        answer = map_nodes(json.loads(spec.tree), "or", lambda n: n["elements"][-1] if "is_unforced" in n else n)
        return Grammar(UnforcedCallMatcher(start_of(spec.tree), start_of(json.dumps(answer))))

    def backend(self, name: str, special_tokens: SpecialTokens = ()) -> GrammarBackend:
        key = name, special_tokens
        with self._loading:
            if key not in self._backends and name == "xgrammar":
                if self._owns_process:
                    _import_xgrammar_alone()
                from baton.grammars.xgrammar_backend import XGrammarBackend

                self._backends[key] = XGrammarBackend(self._token_bytes(special_tokens))
            elif key not in self._backends:
                from baton.grammars.llguidance_backend import LLGuidanceBackend

                self._backends[key] = LLGuidanceBackend(self._token_bytes(special_tokens))
            return self._backends[key]

    def _token_bytes(self, special_tokens: SpecialTokens) -> list[bytes]:
        token_bytes = list(self._tokenizer.token_bytes)
        for token in special_tokens:
            token_bytes[token] = self._tokenizer.spelling(token)
        for token in self._tokenizer.stop_tokens:  # never text, whatever their bytes
            token_bytes[token] = b""
        return token_bytes

    def _tools_to_relax(self, tools: list[Node], spec: GrammarSpec) -> tuple[str, ...]:
        """Name the tools whose schemas the back end cannot enforce. A strict one raises, unless `spec` is lenient."""
        names = []
        for tool in {tool["tool"]: tool for tool in tools}.values():
            find_problem = functools.partial(self._find_problem, spec, tool)
            if problem := find_problem(tool["json_schema"], False):
                if tool["strict"] and not spec.lenient:
                    problem = tool_schemas.explain(tool["json_schema"], problem, find_problem)
                    raise GrammarError(f"{problem}; without `strict`, that keyword is skipped", tool["tool"])
                names.append(tool["tool"])
        return tuple(names)

    def _find_problem(self, spec: GrammarSpec, tool: Node, schema: Schema, lenient: bool) -> str | None:
        """Say why `schema` cannot be enforced in the place of the tool's own, if it cannot."""
        alone = json.dumps({**tool, "json_schema": schema})
        try:
            self._compile_uncached(replace(spec, tree=alone, lenient=lenient, relaxed_tools=()))
        except GrammarError as error:
            return str(error)
        return None

    def _compile_uncached(self, spec: GrammarSpec) -> Grammar:
        def for_backend(node: Node) -> Node:
            schema, lenient = node["json_schema"], spec.lenient
            if node.get("tool") in spec.relaxed_tools:
                schema = tool_schemas.relaxed(schema, functools.partial(self._find_problem, spec, node))
                lenient = True
            schema = rewrite(schema, lenient)
            if "tagged" in node:
                return tagged_arguments(schema, TaggedArguments(*node["tagged"]), node["strict"], lenient)
            return {**node, "json_schema": schema, "lenient": lenient}

        try:
            tree = map_nodes(json.loads(spec.tree), "json_schema", for_backend)
            return Grammar(self.backend(spec.backend, spec.special_tokens).compile(tree))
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
