"""Rewrites regexes and EBNF so that both back ends read them alike. Each library misreads some spellings."""

import re

from baton.grammars.interface import GrammarError

_REGEX_PIECE = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\.|\[\^|\(\?.|.", re.DOTALL)
_REGEX_ATOM = re.compile(r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\x\w\w|\\u\w{4}|\\.|[^()*+?{}]", re.DOTALL)
_CLASS_ESCAPES = "dwsDWSnrtfv"
_EBNF_PIECE = re.compile(
    r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#[^\n]*|\{[^}]*\}|(?P<name>[A-Za-z_][\w-]*)', re.DOTALL
)
_EBNF_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|.)", re.DOTALL)


def without_anchors(pattern: str) -> str:
    """Strip a regex's leading and trailing anchors, which are redundant when it must match the whole text."""
    pieces = _REGEX_PIECE.findall(pattern)
    return "".join(pieces[pieces[:1] in (["^"], ["\\A"]) : -1 if pieces[-1:] in (["$"], ["\\Z"], ["\\z"]) else None])


def alternatives_of(pattern: str) -> list[str]:
    """Split a regex at each `|` that is in no group or class."""
    alternatives, depth, in_class = [""], 0, False
    for piece in _REGEX_PIECE.findall(pattern):
        if in_class or piece[0] == "[":
            in_class = piece != "]"
        elif piece[0] in "()":
            depth += 1 if piece[0] == "(" else -1
        elif piece == "|" and not depth:
            alternatives.append("")
            continue
        alternatives[-1] += piece
    return alternatives


def may_match(pattern: str, character: str) -> bool:
    """Return False only if no match of the regex can contain the character."""
    atoms = set(_REGEX_ATOM.findall(pattern))
    try:  # Python reads nested classes and their operators otherwise than Rust does
        return any(re.search(r"\[.*(\[|&&|--|~~|\|\|)", atom) or re.fullmatch(atom, character) for atom in atoms)
    except re.error:
        return True


def regex_for_python(pattern: str) -> str:
    return "".join("\\Z" if piece == "\\z" else piece for piece in _REGEX_PIECE.findall(pattern))


def regex_for_xgrammar(pattern: str) -> str:
    written, in_class, pieces = [], False, _REGEX_PIECE.findall(without_anchors(pattern))
    for piece, following in zip(pieces, [*pieces[1:], ""], strict=False):
        is_unknown_escape = (
            len(piece) == 2 and piece[0] == "\\" and piece[1].isalnum() and piece[1] not in _CLASS_ESCAPES
        )
        is_set_operation = piece in ("[", "[^") or (piece == following and piece in "&~-")
        is_misread = is_set_operation if in_class else piece in "^$" or (piece[:2] == "(?" and piece != "(?:")
        if is_unknown_escape or is_misread:
            raise GrammarError(f"xgrammar does not enforce a 'pattern' or regex with {piece!r} in that place")
        in_class = piece != "]" if in_class else piece in ("[", "[^")
        # xgrammar lets `.` match a line break, and reads a hex digit after `\x41` as part of the escape.
        written.append("[^\\n]" if piece == "." and not in_class else piece.replace("\\x", "\\u00"))
    return "".join(written)


def plain_ebnf(rules: str, renames: bool) -> str:
    """Replace escapes with their characters. With `renames`, give rules names that mean nothing special in Lark."""
    names: dict[str, str] = {"root": "root"}

    def character(escape: re.Match[str]) -> str:
        code = int(escape[1] or escape[2] or "0", 16)
        if code >= 0xA0 and not 0xD800 <= code < 0xE000:
            return chr(code)
        return f"\\u{code:04x}" if escape[1] and not renames else escape[0]

    def piece(found: re.Match[str]) -> str:
        if found["name"] and renames:
            return names.setdefault(found["name"], f"rule{len(names)}-{found['name'].lower()}")
        return _EBNF_ESCAPE.sub(character, found[0])

    return _EBNF_PIECE.sub(piece, rules)
