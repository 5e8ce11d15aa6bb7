"""Picks a back end for a grammar, and keeps what was compiled."""

import functools
import json
import threading
from dataclasses import replace

import numpy as np

from baton.grammars.interface import UNSPELLABLE, Grammar, GrammarBackend, GrammarError
from baton.grammars.schema_rewrite import rewrite
from baton.grammars.tree import json_of, map_nodes, walk
from baton.protocol.request import GrammarSpec
from baton.text.tokenizer import Tokenizer

BACKENDS = ("llguidance", "xgrammar")  # in order of preference
_MOST_WALKED_TOKENS = 8


class GrammarCompiler:
    """Any thread may call it. A back end's library is loaded when it is first needed."""

    def __init__(self, tokenizer: Tokenizer, kept_grammars: int = 256) -> None:
        # A stop token is never text, whatever its bytes.
        self._token_bytes = [
            b"" if id_ in tokenizer.stop_tokens else text for id_, text in enumerate(tokenizer.token_bytes)
        ]
        self._spells_json = {b"{", b"}"} <= set(self._token_bytes)  # T5's vocabulary does not
        self._backends: dict[str, GrammarBackend] = {}
        self._loading = threading.Lock()
        self._compile = functools.lru_cache(kept_grammars)(self._compile_anew)

    def settle(self, spec: GrammarSpec) -> GrammarSpec:
        """The same grammar, for the first back end that enforces all of it. Only if none does may one be lenient."""
        problems = []
        # llguidance reads EBNF with a greedy lexer, which admits fewer sentences than the rules say.
        has_ebnf = any(node["type"] == "grammar" for node in walk(json.loads(spec.tree)))
        preferred = BACKENDS[::-1] if has_ebnf else BACKENDS
        for lenient in dict.fromkeys([False, spec.lenient]):
            for backend in preferred if spec.backend == "auto" else [spec.backend]:
                try:
                    grammar = self._compile(settled := replace(spec, backend=backend, lenient=lenient))
                    if not self._spells_json:
                        _check_beginning(grammar)
                    return settled
                except GrammarError as error:
                    problems.append(str(error))
        raise GrammarError(problems[0])

    def compile(self, spec: GrammarSpec) -> Grammar:
        return self._compile(self.settle(spec) if spec.backend == "auto" or spec.lenient else spec)

    def backend(self, name: str) -> GrammarBackend:
        with self._loading:
            if name not in self._backends and name == "xgrammar":
                from baton.grammars.xgrammar_backend import XGrammarBackend

                self._backends[name] = XGrammarBackend(self._token_bytes)
            elif name not in self._backends:
                from baton.grammars.llguidance_backend import LLGuidanceBackend

                self._backends[name] = LLGuidanceBackend(self._token_bytes)
            return self._backends[name]

    def _compile_anew(self, spec: GrammarSpec) -> Grammar:
        try:
            tree = map_nodes(
                json.loads(spec.tree), "json_schema", lambda node: json_of(rewrite(node["json_schema"], spec.lenient))
            )
            return self.backend(spec.backend).compile(tree, spec.lenient)
        except RecursionError:
            raise GrammarError("it is nested too deeply") from None


def _check_beginning(grammar: Grammar) -> None:
    """Follows the tokens that leave no choice, so that a dead end among them is refused before a stream begins."""
    matcher = grammar.matcher(())
    for _ in range(_MOST_WALKED_TOKENS):
        allowed = np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little"))
        if len(allowed) > 1 or matcher.is_complete():
            return
        if not len(allowed):
            raise GrammarError(UNSPELLABLE)
        matcher.advance(int(allowed[0]))
