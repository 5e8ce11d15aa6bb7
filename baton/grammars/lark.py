"""Writes a grammar tree in llguidance's dialect of Lark."""

import json
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from baton.errors import first_line
from baton.grammars.dialects import plain_ebnf, without_anchors
from baton.grammars.interface import MAX_WHITESPACE_RUN, GrammarError
from baton.grammars.schema_form import subschemas
from baton.grammars.tree import Node, literal

# With forcing, llguidance allows only the tokenizer's own tokens for forced text. xgrammar allows any spelling.
_HEADER = '%llguidance {"no_forcing": true}\n'
_ANY_TEXT = "/(?s:.*)/"
_FREE_TEXT = {"is_lazy", "banned"}  # the keys of a regex that stands for a tagged string
_ESCAPES = 'nrbtf\\"'  # no `\u`, with which an extra property could spell a listed one's name
_JSON_OPTIONS = {"whitespace_pattern": f"[ \\t\\r\\n]{{1,{MAX_WHITESPACE_RUN}}}", "json_allowed_escapes": _ESCAPES}
_EXACT_INTEGERS = 2**53


def to_llguidance(tree: Node) -> str:
    writer = _LarkWriter()
    start = writer.expression(tree)
    main = {"name": "main", "lark_grammar": _HEADER + "\n".join([f"start: {start}", *writer.rules])}
    return json.dumps({"grammars": [main, *writer.subgrammars]})


class _LarkWriter:
    """Collects the Lark rules of a tree. Each JSON schema or EBNF grammar in it becomes a subgrammar."""

    def __init__(self) -> None:
        self.rules: list[str] = []
        self.subgrammars: list[dict[str, Any]] = []

    def expression(self, node: Node) -> str:
        match node["type"]:
            case "const_string":
                return _literal(node["value"])
            case "regex":
                pattern = without_anchors(node["pattern"])
                return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else _literal("")
            case "any_text":
                return _ANY_TEXT
            case "json_schema":
                if "style" in node:
                    raise GrammarError(f"llguidance cannot write arguments in the {node['style']} style")
                if (schema := node["json_schema"]) is False:
                    raise GrammarError("nothing satisfies the schema")
                for inner in subschemas(schema):
                    values = [inner.get("const"), *inner.get("enum", [])]
                    if any(type(value) is int and abs(value) > _EXACT_INTEGERS for value in values):
                        raise GrammarError("llguidance would round an integer in an 'enum' or 'const'")
                options = {**_JSON_OPTIONS, "lenient": node["lenient"]}
                return self._subgrammar(json_schema={**({} if schema is True else schema), "x-guidance": options})
            case "grammar":
                try:
                    return self._subgrammar(lark_grammar=gbnf_to_lark(plain_ebnf(node["grammar"], renames=True)))
                except Exception as error:  # its parser raises several types
                    raise GrammarError(f"the EBNF is not valid: {first_line(error)}") from None
            case "sequence":
                for element in node["elements"][:-1]:
                    _refuse_open_end(element)
                return self._rule(" ".join(map(self.expression, node["elements"])))
            case "or":
                _refuse_rivals_of_json(node)
                return self._rule(" | ".join(map(self.expression, node["elements"])))
            case "tag":
                return self._tag(node, node["begin"])
            case "repeated":
                one = self._rule(self.expression(node["content"]))
                return self._rule(f"{one} ({_literal(node['separator'])} {one})*")
            case "tags_with_separator":
                one = self._rule(" | ".join(map(self.expression, node["tags"])))
                calls = one if node["stop_after_first"] else self._rule(f"{one} ({_literal(node['separator'])} {one})*")
                return calls if node["at_least_one"] else f"{calls}?"
        return self._triggered(node)

    def _triggered(self, node: Node) -> str:
        opened = {
            trigger: [
                self._tag(tag, tag["begin"].removeprefix(trigger))
                for tag in node["tags"]
                if tag["begin"].startswith(trigger)
            ]
            for trigger in node["triggers"]
        }
        rests = {trigger: self._rule(" | ".join(tags)) for trigger, tags in opened.items() if tags}
        banned = [f" & ~({_ANY_TEXT} {_literal(excluded)} {_ANY_TEXT})" for excluded in node["excludes"]]
        text = self._lexeme(_ANY_TEXT + "".join(banned))
        at_once = self._rule(" | ".join(f"{_literal(trigger)} {rest}" for trigger, rest in rests.items()))
        later = self._rule(" | ".join(f"{self._text_through(trigger, text)} {rest}" for trigger, rest in rests.items()))
        if node["stop_after_first"]:
            return at_once if node["at_least_one"] else self._rule(f"{later} | {text}")
        return self._rule(f"{at_once if node['at_least_one'] else ''} {later}* {text}")

    def _tag(self, node: Node, begin: str) -> str:
        if node["content"]["type"] == "any_text" and node["end"]:
            return self._rule(f"{_literal(begin)} {self._text_through(node['end'])}")
        if node["content"]["type"] == "regex":  # as one lexeme, or the regex would swallow its end
            text = self.expression(node["content"])
            if node["content"].get("is_lazy"):
                return self._rule(f"{_literal(begin)} {self._text_through(node['end'], text)}")
            if banned := node["content"].get("banned"):
                text = self._lexeme(f"{text} & /[^{banned}]*/")
            rest = self._lexeme(f"{text} {_literal(node['end'])}")
            return self._rule(f"{_literal(begin)} {rest}")
        if node["end"]:
            _refuse_open_end(node["content"])
        return self._rule(f"{_literal(begin)} {self.expression(node['content'])} {_literal(node['end'])}")

    def _text_through(self, marker: str, text: str = _ANY_TEXT) -> str:
        """Add a rule that matches any text up to and including the first `marker`."""
        return self._rule(f"{text} {_literal(marker)}", "[lazy]")

    def _rule(self, body: str, attributes: str = "") -> str:
        self.rules.append(f"r{len(self.rules)}{attributes}: {body}")
        return f"r{len(self.rules) - 1}"

    def _lexeme(self, body: str) -> str:
        self.rules.append(f"T{len(self.rules)}: {body}")
        return f"T{len(self.rules) - 1}"

    def _subgrammar(self, **grammar: Any) -> str:
        self.subgrammars.append({"name": f"g{len(self.subgrammars)}", **grammar})
        return f"@g{len(self.subgrammars) - 1}"


def _refuse_rivals_of_json(choice: Node) -> None:
    """Raise if the lexer could follow another alternative past the first token of a JSON value, and lose that."""
    firsts = list(_first_leaves(choice))
    schemas = [leaf["json_schema"] for leaf in firsts if leaf["type"] == "json_schema"]
    are_objects = all(isinstance(schema, dict) and schema.get("type") == "object" for schema in schemas)
    openings = ("{",) if are_objects else ("{", "[", '"')
    if schemas and any(leaf.get("value", "").startswith(openings) or leaf.keys() & _FREE_TEXT for leaf in firsts):
        raise GrammarError("llguidance cannot choose between JSON and other text that begins like JSON")


def _first_leaves(node: Node) -> Iterator[Node]:
    """Yield the leaves that a text of `node` can begin in."""
    if "content" in node:
        yield from _first_leaves(literal(node["begin"]) if node.get("begin") else node["content"])
    elif children := node.get("elements") or node.get("tags"):
        for child in children:
            yield from (leaves := list(_first_leaves(child)))
            if node["type"] == "sequence" and literal("") not in leaves:
                return
    else:
        yield node


def _refuse_open_end(node: Node) -> None:
    """Raise if `node` has no fixed end: llguidance's greedy lexer might never reach what follows the node."""
    if node["type"] in ("regex", "grammar", "any_text", "triggered_tags") and not node.get("is_closed"):
        raise GrammarError(f"llguidance cannot enforce a {node['type']!r} that is followed by more of the grammar")
    for last in node.get("elements", [])[-1 if node["type"] == "sequence" else 0 :]:
        _refuse_open_end(last)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
