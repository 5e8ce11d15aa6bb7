import contextlib
import json
import re
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xgrammar

from baton.errors import first_line
from baton.grammars.dialects import plain_ebnf, regex_for_xgrammar
from baton.grammars.interface import MAX_WHITESPACE_RUN, GrammarError, as_bitmask, whole_characters
from baton.grammars.schema_form import subschemas
from baton.grammars.tree import Node, json_of, literal, map_nodes, regex, sequence, walk
from baton.grammars.xgrammar_schema import for_gemma_style, for_xgrammar

# The whole batch waits for a mask, and an ambiguous grammar's masks get ever slower. xgrammar counts no steps, so the
# limit is on CPU time. One slow mask may be the machine's fault, so a mask is refused only if every attempt is slow.
MAX_MASK_SECONDS, _MASK_ATTEMPTS = 1.0, 2
_MAX_REPEATS = 1024  # of the calls in one list; xgrammar takes no endless repetition inside a tag
_CACHE_BYTES = 256 << 20
_MAX_FORCED_BYTES = 64  # finding each forced byte costs one mask
# xgrammar admits these inside a string that has a length limit. No JSON needs them raw.
_CONTROL_BYTE = re.compile(rb"[\x00-\x09\x0b\x0c\x0e-\x1f]")
# xgrammar also admits surrogates and overlong forms. After these bytes, UTF-8 allows only some continuations.
_SECOND_BYTES = {0xE0: range(0xA0, 0xC0), 0xED: range(0x80, 0xA0), 0xF0: range(0x90, 0xC0), 0xF4: range(0x80, 0x90)}


class _TextTokens:
    """Masks of the tokens that keep the text valid UTF-8, given the previous token."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self.at_start = as_bitmask([*map(bool, token_bytes), False])
        self._after_byte = {
            first: as_bitmask([*(bool(token) and token[0] in seconds for token in token_bytes), False])
            for first, seconds in _SECOND_BYTES.items()
        }
        singles = {token: index for index, token in enumerate(token_bytes) if len(token) == 1}
        self._singles = np.array(list(singles.values()), np.int32)

    def after(self, token: int) -> np.ndarray:
        return self._after_byte.get(self._token_bytes[token][-1], self.at_start)

    def only_byte(self, mask: np.ndarray) -> tuple[int, bytes] | None:
        """Return (token, byte) if the mask allows exactly one single-byte token, and otherwise None."""
        admitted = self._singles[mask[self._singles // 32] >> self._singles % 32 & 1 == 1].tolist()
        return (admitted[0], self._token_bytes[admitted[0]]) if len(admitted) == 1 else None


class XGrammarBackend:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self._text_tokens = _TextTokens(token_bytes)
        self._compiler = self._new_compiler(token_bytes)

    def compile(self, tree: Node) -> "XGrammarMatcher":
        def adapt(node: Node) -> Node:
            schema, style = for_xgrammar(node["json_schema"], node["lenient"]), node.get("style", "json")
            if style == "gemma":
                schema = for_gemma_style(schema, node["lenient"])
            return {**json_of(schema), "style": style, "max_whitespace_cnt": MAX_WHITESPACE_RUN}

        tree = map_nodes(tree, "json_schema", adapt)
        tree = map_nodes(tree, "regex", _adapt_regex)
        tree = map_nodes(tree, "grammar", lambda node: {**node, "grammar": plain_ebnf(node["grammar"], renames=False)})
        schemas = [inner for node in walk(tree) for inner in subschemas(node.get("json_schema"))]
        has_lengths = any(schema.keys() & {"minLength", "maxLength"} for schema in schemas)
        tree = map_nodes(tree, "repeated", _as_repeat)
        compiler = self._compiler_without_controls if has_lengths else self._compiler
        try:
            if tree["type"] == "json_schema" and tree["style"] == "json":
                source = json.dumps(tree["json_schema"], ensure_ascii=False)
                compiled = compiler.compile_json_schema(source, max_whitespace_cnt=MAX_WHITESPACE_RUN)
            else:
                compiled = compiler.compile_structural_tag(
                    json.dumps({"type": "structural_tag", "format": tree}, ensure_ascii=False)
                )
        except Exception as error:  # its C++ exceptions arrive as several Python types
            raise GrammarError(re.sub(r"\[[\d:]+\] \S+:\d+: (Check failed: .*?: )?", "", first_line(error))) from None
        forces_long_text = any(node["type"] in ("regex", "grammar") for node in walk(tree)) or any(
            schema.keys() & {"pattern", "patternProperties"} for schema in schemas
        )
        return XGrammarMatcher(xgrammar.GrammarMatcher(compiled), self._text_tokens, forces_long_text)

    @cached_property
    def _compiler_without_controls(self) -> Any:
        return self._new_compiler([b"" if _CONTROL_BYTE.search(token) else token for token in self._token_bytes])

    def _new_compiler(self, token_bytes: Sequence[bytes]) -> Any:
        # xgrammar requires a stop token, so one is appended to the vocabulary.
        vocabulary = xgrammar.TokenizerInfo([*token_bytes, b""], stop_token_ids=[len(token_bytes)])
        return xgrammar.GrammarCompiler(vocabulary, max_threads=1, cache_limit_bytes=_CACHE_BYTES)


def _adapt_regex(node: Node) -> Node:
    if node.keys() & {"is_lazy", "banned"}:
        keyword = "maxLength" if "is_lazy" in node else "pattern"
        raise GrammarError(f"xgrammar cannot enforce this {keyword!r} in this model's tool format")
    return regex(pattern) if (pattern := regex_for_xgrammar(node["pattern"])) else literal("")


def _as_repeat(node: Node) -> Node:
    more = sequence(literal(node["separator"]), node["content"])
    return sequence(node["content"], {"type": "repeat", "min": 0, "max": _MAX_REPEATS - 1, "content": more})


class XGrammarMatcher:
    def __init__(self, matcher: Any, text_tokens: _TextTokens, forces_long_text: bool) -> None:
        self._forces_long_text = forces_long_text  # a short regex or EBNF can force very long, or endless, text
        self._matcher = matcher
        self._valid_utf8 = text_tokens.at_start
        self._text_tokens = text_tokens
        self._mask: np.ndarray | None = None

    def allowed(self) -> np.ndarray:
        if self._mask is None:
            mask = np.empty((1, len(self._valid_utf8)), np.int32)
            self._fill(mask)
            self._mask = mask[0] & self._valid_utf8
        return self._mask

    def _fill(self, mask: np.ndarray) -> None:
        for _ in range(_MASK_ATTEMPTS):
            start = time.thread_time()
            self._matcher.fill_next_token_bitmask(mask)
            if time.thread_time() - start <= MAX_MASK_SECONDS:
                return
        raise GrammarError(f"one token's mask takes over {MAX_MASK_SECONDS:g} s of CPU time; is the grammar ambiguous?")

    def advance(self, token: int) -> None:
        self._mask = None
        if not self._matcher.accept_token(token):
            raise GrammarError(f"the grammar does not admit token {token}")
        self._valid_utf8 = self._text_tokens.after(token)

    def is_complete(self) -> bool:
        return self._matcher.is_completed()

    def forced_text(self) -> str:
        if self._forces_long_text:
            return self._forced_byte_by_byte()
        try:
            return self._matcher.find_jump_forward_string()
        except UnicodeDecodeError:  # the forced text begins or ends inside a character
            return ""

    def _forced_byte_by_byte(self) -> str:
        """Find the forced text one mask at a time, because xgrammar's own search has no length limit."""
        ahead, text = self, b""
        with contextlib.suppress(GrammarError):
            while len(text) < _MAX_FORCED_BYTES and not ahead.is_complete():
                if not (only := self._text_tokens.only_byte(ahead.allowed())):
                    break
                ahead = ahead if text else self.fork()
                ahead.advance(only[0])
                text += only[1]
        return whole_characters(text)

    def fork(self) -> "XGrammarMatcher":
        copy = XGrammarMatcher(self._matcher.fork(), self._text_tokens, self._forces_long_text)
        copy._mask, copy._valid_utf8 = self._mask, self._valid_utf8
        return copy
