"""Both back ends, text by text and by random walks through their masks."""

import json
import random
import select
import socket
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest

from baton.grammars import tree
from baton.grammars.answers import parts_to_validate
from baton.grammars.compiler import BACKENDS, GrammarCompiler
from baton.grammars.interface import MAX_WHITESPACE_RUN, GrammarError
from baton.grammars.validation import violation
from baton.protocol.request import Failure, Request, Sampling
from baton.text.tokenizer import Tokenizer
from tests.support.in_process import generate
from tests.support.requests import PERSON, schema_spec, spec_of
from tests.support.tiny_model import EOS, some_tokens

both = pytest.mark.parametrize("backend", BACKENDS)
NUMBER = tree.json_of({"type": "integer"})
TAGS = [tree.tag("<f=a>", NUMBER, "</f>"), tree.tag("<f=é>", tree.regex("x+"), "</f>"), tree.tag("[g", NUMBER, "]")]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer)


def is_set(mask, token):
    return bool(mask[token // 32] >> (token % 32) & 1)


@pytest.fixture
def accepts(compiler, tokenizer):
    def accepts(spec, text):
        matcher = compiler.compile(spec).matcher([])
        for token in tokenizer.encode(text, False):
            if not is_set(matcher.allowed(), token):
                return False
            matcher.advance(token)
        return matcher.is_complete()

    return accepts


def triggered(**options):
    return tree.checked({"type": "triggered_tags", "triggers": ["<f=", "[g"], "tags": TAGS, **options})


def separated(**options):
    return tree.checked({"type": "tags_with_separator", "separator": ";", "tags": TAGS, **options})


@both
@pytest.mark.parametrize(
    ("node", "good", "bad"),
    [
        (tree.regex(r"\d{2}/[a-c]+\t"), ["12/abc\t"], ["1/a\t", "12/a", "١٢/a\t", "12/a\t\t"]),
        (tree.regex(r"\A\d{3}\Z"), ["345"], ["A345Z"]),
        (tree.regex(r"\x41B.[.]"), ["AB-."], ["Л-.", "AB\n.", "AB--"]),
        (
            {
                "type": "grammar",
                "grammar": 'root ::= start Foo\nstart ::= "caf\\xe9e" | foo\nfoo ::= "\\u00e9"\nFoo ::= "\\x41B"',
            },
            ["caféeAB", "éAB"],
            ["cafພAB"],
        ),
        (tree.tag("<a>", tree.regex(".+"), "</a>"), ["<a>Paris</a>"], ["<a></a>"]),
        (triggered(excludes=["no"]), ["n o[g1]"], ["a no", "[g1]no"]),
        (tree.json_of({"type": "string", "format": "date"}), ['"2024-02-29"'], ['"2023-02-29"', '"2023-04-31"']),
        (
            tree.json_of({"type": "string", "format": "date-time"}),
            ['"2000-02-29T23:59:59.5Z"'],
            ['"2001-01-01T20:28:60Z"'],
        ),
        (
            tree.json_of({"properties": {"a": {"type": "null"}}, "additionalProperties": True}),
            ['{"a": null}'],
            ['{"\\u0061": 1}'],
        ),
        (tree.regex("^a*$"), ["", "aa"], ["b", "^a$"]),
        ({"type": "grammar", "grammar": 'root ::= "(" root ")" | item\nitem ::= [0-9]+'}, ["((12))"], ["((1)", ""]),
        (tree.either(*map(tree.literal, ["yes", "yes!", 'Éd"\\\n', ""])), ["yes", "yes!", 'Éd"\\\n', ""], ["ye", "no"]),
        (
            triggered(),
            ["", "hi", "a<f=a>1</f>b[g2]", "<f=é>xx</f>", "<f"],
            ["<f=b>", "x<f=a>y</f>", "[g2", "<f=a>1</f>[gx"],
        ),
        (triggered(at_least_one=True), ["[g1]", "[g1] and [g2]."], ["", "hi [g1]"]),
        (triggered(stop_after_first=True), ["hi", "hi [g1]"], ["[g1] more"]),
        (separated(at_least_one=True), ["[g1]", "[g1];<f=a>2</f>"], ["", "[g1][g2]", "[g1];"]),
        (separated(stop_after_first=True), ["", "[g1]"], ["[g1];[g2]"]),
        (
            tree.sequence(tree.tag("<t>", {"type": "any_text"}, "</t>"), NUMBER),
            ["<t>a\n<{</t>1"],
            ["<t>a", "<t></t>x</t>1"],
        ),
        (tree.json_of({"type": "string", "maxLength": 8}), ['"é"', '"12345678"'], ['"a\tb"', '"\x01"', '"123456789"']),
        (tree.json_of({"required": ["a"], "type": "object"}), ['{"a": [1]}'], ["{}", '{"b": 1}']),
        (tree.json_of({"type": "object"}), ["{}", '{"x": {"y": "\\n"}}'], ["[]", '{"x"}']),
        (tree.json_of({"type": "array"}), ["[1, null]"], ["{}"]),
        (tree.json_of({"type": "string", "enum": ["a", 1, "long"], "maxLength": 2}), ['"a"'], ["1", '"long"']),
        (tree.json_of({"type": "string", "format": "made-up"}), ['"x"'], ["1"]),
        (tree.json_of({"oneOf": [{"type": "null"}, {"type": "integer", "minimum": 3}]}), ["null", "3"], ["2"]),
        (
            tree.json_of({"type": "array", "items": [{"const": 1}], "additionalItems": False}),
            ["[1]"],
            ["[1, 1]", "[2]"],
        ),
        (tree.json_of({"type": "integer", "maximum": 5, "exclusiveMaximum": True}), ["4"], ["5"]),
        (
            tree.json_of({"type": "array", "items": {"$ref": "#"}, "x-guidance": {"lenient": True}}),
            ["[[], [[]]]"],
            ["[1]"],
        ),
        (tree.sequence(tree.literal("="), tree.json_of({"enum": ["Édouard"]})), ['="Édouard"'], ['="ಝouard"']),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_what_a_grammar_admits(accepts, backend, node, good, bad):
    assert [text for text in good + bad if accepts(spec_of(node, backend), text)] == good


@both
@pytest.mark.parametrize("wrap", [lambda node: node, lambda node: tree.tag("", node, "")])
def test_whitespace_is_bounded_everywhere(accepts, backend, wrap):
    spec = spec_of(wrap(tree.json_of({"type": "object"})), backend)
    for shape in ("{_}", '{"a"_:1}', '{"a":_1}', '{"a":[1,_2]}', '{"a":1_}'):
        assert accepts(spec, shape.replace("_", "\n" * MAX_WHITESPACE_RUN))
        assert not accepts(spec, shape.replace("_", "\n" * (MAX_WHITESPACE_RUN + 1)))


@both
def test_only_whole_characters_and_no_special_token_can_be_in_a_string(compiler, tokenizer, backend):
    quote, lead, high, low = (tokenizer.token_bytes.index(byte) for byte in (b'"', b"\xed", b"\xa0", b"\x9f"))
    grammar = compiler.compile(schema_spec({"type": "string"}, backend))
    assert not any(is_set(grammar.matcher([quote]).allowed(), token) for token in (EOS, EOS - 1, EOS + 1))
    assert [is_set(grammar.matcher([quote, lead]).allowed(), token) for token in (low, high, quote)] == [
        True,
        False,
        False,
    ]


def variant(kind, **more):
    return {"type": "object", "properties": {"kind": {"const": kind}, **more}, "required": ["kind"]}


FLAGS = {"type": "object", "properties": {name: {"type": "boolean"} for name in "abc"}}
# Each with whether xgrammar enforces it.
SCHEMAS = [
    (PERSON, True),
    (
        {
            "oneOf": [variant("x", size={"type": "integer"}), {"$ref": "#/definitions/y"}],
            "definitions": {"y": variant("y")},
        },
        True,
    ),
    ({**FLAGS, "required": ["a", "zzz"], "uniqueItems": False}, True),
    (
        {
            "properties": {"a": {"oneOf": [{"type": "null"}, {"const": 1}]}, "b": {"$ref": "#/properties/a/oneOf/1"}},
            "type": "object",
        },
        True,
    ),
    ({**FLAGS, "oneOf": [{"required": ["a"]}, {"required": ["b"]}, {"required": ["c"]}]}, False),
    (
        {
            **FLAGS,
            "dependencies": {"a": ["b"], "c": {"properties": {"a": {"const": True}}}},
            "$schema": "http://json-schema.org/draft-07/schema#",
        },
        False,
    ),
    ({**FLAGS, "not": {"required": ["a", "b"]}}, False),
    ({"allOf": [{"type": "integer"}, {"minimum": 100}]}, False),
    ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 3}, False),
    ({"type": "number", "multipleOf": 0.1, "minimum": 0, "maximum": 100}, False),
    ({"type": "object", "patternProperties": {"^a$": {"type": "null"}}, "additionalProperties": False}, False),
]


@both
@pytest.mark.parametrize(("schema", "suits_xgrammar"), SCHEMAS, ids=range(len(SCHEMAS)))
def test_a_schema_is_enforced_in_full_or_refused(compiler, tokenizer, backend, schema, suits_xgrammar):
    if backend == "xgrammar" and not suits_xgrammar:
        with pytest.raises(GrammarError, match="xgrammar does not enforce '"):
            compiler.compile(schema_spec(schema, backend))
        return
    grammar, rng, answers = compiler.compile(schema_spec(schema, backend)), np.random.default_rng(0), set()
    likings = np.array([20 if text in b'"}],' else 0.05 if text.isspace() else 1 for text in tokenizer.token_bytes])
    for _ in range(60):
        matcher, text = grammar.matcher([]), b""
        while not (matcher.is_complete() and (rng.random() < 0.5 or not matcher.allowed().any())):
            chances = np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little")[: len(likings)] * likings
            matcher.advance(token := int(rng.choice(len(chances), p=chances / chances.sum())))
            text += tokenizer.token_bytes[token]
        assert violation(json.dumps(schema), text.decode()) is None, text
        answers.add(text)
    assert len(answers) > 3


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, "oneOf"),
        ({"if": {"type": "null"}, "then": False}, "if"),
        ({"type": "string", "pattern": "(a)\\1"}, "backreference"),
        ({**FLAGS, "minProperties": 2}, "Properties"),
    ],
)
def test_what_neither_enforces_is_named_unless_lenient(compiler, schema, named):
    with pytest.raises(GrammarError, match=named):
        compiler.settle(schema_spec(schema))
    for backend in BACKENDS:
        assert compiler.settle(spec_of(tree.json_of(schema), backend, lenient=True)).lenient


@pytest.mark.parametrize(
    ("node", "text"),
    [
        (tree.sequence(tree.regex("[a-z]+"), tree.literal("end")), "theend"),
        (tree.sequence(triggered(), tree.literal("END")), "a[g1]END"),
        (tree.tag("(", tree.sequence(tree.literal("a"), {"type": "any_text"}), ")"), "(ab)"),
        ({"type": "grammar", "grammar": 'root ::= w "a" r\nw ::= [a-z]+\nr ::= "!" | "(" r ")"'}, "bba!"),
        (
            tree.either(tree.tag('{"name": "f", "x": ', NUMBER, "}"), tree.json_of({"type": "object"})),
            '{"name": "Ada"}',
        ),
        (tree.json_of({"enum": [2**53 + 1]}), str(2**53 + 1)),
        (tree.regex("[[:digit:]](?i:a)"), "1A"),
    ],
    ids=range(7),
)
def test_auto_avoids_what_one_back_end_would_misread(accepts, node, text):
    assert accepts(spec_of(node), text)


@pytest.mark.parametrize("pattern", ["(^a|b)+", "(a$|b)c", "[[:digit:]]", r"\pL", "(?i)a", r"\bx"])
def test_xgrammar_is_given_no_regex_that_it_misreads(compiler, pattern):
    for node in (tree.regex(pattern), tree.json_of({"type": "string", "pattern": pattern})):
        with pytest.raises(GrammarError, match="does not enforce"):
            compiler.compile(spec_of(node, "xgrammar"))


def test_a_mask_is_refused_only_if_it_is_slow_each_time(compiler, monkeypatch):
    def mask(*cpu_seconds):
        clock = iter([reading for seconds in cpu_seconds for reading in (0, seconds)])
        monkeypatch.setattr("baton.grammars.xgrammar_backend.time", SimpleNamespace(thread_time=lambda: next(clock)))
        return compiler.compile(schema_spec(PERSON, "xgrammar")).matcher([]).allowed()

    assert np.array_equal(mask(0.5), mask(9, 0.001))
    with pytest.raises(GrammarError, match="ambiguous"):
        mask(9, 9)


@pytest.mark.parametrize("seed", range(4))
def test_a_narrow_range_admits_exactly_its_multiples(accepts, seed):
    rng = random.Random(seed)
    cases = [("0.1", "0.25", "0.35", False), ("0.1", "0.3", "0.3", False), ("0.1", "0.25", "0.45", False)]
    for _ in range(12):
        step, low = (
            Decimal(rng.choice(["0.1", "0.01", "0.05", "0.25", "1.5", "2"])),
            Decimal(rng.randint(-999, 999)) / 200,
        )
        cases.append((step, low, low + step * rng.choice([2, 3, 90]), rng.random() < 0.5))
    for *numbers, is_exclusive in cases:
        step, low, high = map(Decimal, numbers)
        keys = ("exclusiveMinimum", "exclusiveMaximum") if is_exclusive else ("minimum", "maximum")
        spec = schema_spec({"type": "number", "multipleOf": float(step), keys[0]: float(low), keys[1]: float(high)})
        for value in {(bound // step + offset) * step + 0 for bound in (low, high) for offset in (-1, 0, 1)}:
            spellings = f"{value.normalize():f}", f"{value:f}"
            is_inside = low < value < high if is_exclusive else low <= value <= high
            assert any(accepts(spec, text) for text in spellings) == is_inside, (spec, value)


TENTHS, NARROW = {"type": "number", "multipleOf": 0.1}, {"minimum": 0.25, "maximum": 0.35}


@pytest.mark.parametrize(
    ("schema", "admitted"),
    [
        ({**TENTHS, "enum": [0.25, 0.3, 0.7, "a"]}, ["0.3", "0.7"]),
        ({**TENTHS, "const": 0.3}, ["0.3"]),
        ({**TENTHS, **NARROW, "type": ["number", "string"]}, ["0.3", '"a"']),
        ({"allOf": [TENTHS, NARROW]}, ["0.3"]),
        ({"$ref": "#/$defs/a", **NARROW, "$defs": {"a": TENTHS}}, ["0.3"]),
        ({"allOf": [TENTHS, {"multipleOf": 0.25, "minimum": 0.1, "maximum": 0.9}]}, ["0.5"]),
    ],
)
def test_multiples_beside_other_keywords(accepts, schema, admitted):
    assert [text for text in ("0.25", "0.3", "0.5", "0.7", '"a"') if accepts(schema_spec(schema), text)] == admitted


def test_validation_covers_regexes_and_json_in_tags():
    def problems(node, text):
        return [bool(violation(*part)) for part in parts_to_validate(node, text)]

    assert [problems(tree.regex("a|b+$"), text) for text in ("bb", "ab", "b\n")] == [[False], [True], [True]]
    assert not any(problems(tree.regex("(?x) a b # c"), "ab"))
    assert problems(triggered(tags=[TAGS[0], TAGS[2]]), 'a<f=a>1</f>[g"[g"]') == [False, True]
    assert violation('{"items": {"pattern": "\\\\p{L}"}, "minItems": 3}', '["a", 1e999999999999999999999]')


def test_the_choice_of_back_end(compiler):
    assert compiler.settle(spec_of(tree.json_of(PERSON), lenient=True)) == schema_spec(PERSON, "llguidance")
    assert compiler.settle(spec_of(tree.sequence({"type": "any_text"}, tree.literal("!")))).backend == "xgrammar"


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "urn:example:elsewhere"},
        {"$ref": 5},
        {"$ref": "#"},
        {"type": [{}]},
        {"properties": {"a": 3}},
        {"required": [[]]},
        {"enum": []},
        {"allOf": {}},
        {"anyOf": []},
        {"type": []},
        {"enum": ["a"], "pattern": "("},
        {"$id": 1, "type": "x"},
        {"dependentSchemas": 1, "dependencies": {"a": []}},
        False,
    ],
    ids=str,
)
def test_a_broken_schema_is_a_grammar_error(compiler, schema):
    with pytest.raises(GrammarError):
        compiler.settle(schema_spec(schema))


def test_validation_of_a_finished_answer():
    assert "at $.age" in violation(json.dumps(PERSON), '{"name": "Ada", "age": 121, "tags": []}')
    assert "not JSON" in violation("{}", '"\t"')
    assert violation('{"multipleOf": 0.1}', "0.3") is violation('{"type": "integer"}', "1.0") is None
    assert "could not be validated" in violation('{"$ref": "urn:example:elsewhere"}', "1")
    assert "could not be validated" in violation("{}", "[" * 10**5 + "]" * 10**5)
    letters = json.dumps({"patternProperties": {r"^\p{L}$": {"pattern": r"^\p{Lu}$"}}, "additionalProperties": False})
    assert [bool(violation(letters, text)) for text in ('{"é": "É"}', '{"é": "é"}', '{"1": "É"}')] == [
        False,
        True,
        True,
    ]


def test_a_remote_reference_is_never_fetched(compiler):
    with socket.create_server(("127.0.0.1", 0)) as server:
        schema = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        with pytest.raises(GrammarError, match="nothing is fetched"):
            compiler.settle(schema_spec(schema))
        violation(json.dumps(schema), "1")
        assert select.select([server], [], [], 0)[0] == []


@both
def test_random_weights_write_valid_json_and_a_bad_grammar_fails_alone(tiny, tokenizer, backend):
    def request(name, seed, schema):
        return Request(name, some_tokens(20, seed), Sampling(900, 1.0, seed=seed), schema_spec(schema, backend))

    requests = [request(f"good {seed}", seed, PERSON) for seed in range(8)]
    outcomes = generate(tiny, [request("bad", 0, {"type": "nonsense"}), *requests], max_num_tokens=7)
    (failure,) = outcomes.pop("bad")
    assert isinstance(failure, Failure) and failure.status == 400 and "nonsense" in failure.message
    for tokens in outcomes.values():
        text = b"".join(tokenizer.token_bytes[token.id] for token in tokens).decode()
        assert tokens[-1].finish_reason == "stop" and violation(json.dumps(PERSON), text) is None
