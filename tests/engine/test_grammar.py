import json

import jsonschema
import pytest

from baton.engine.grammar import GrammarError
from baton.engine.xgrammar_backend import MAX_WHITESPACE_RUN, XGrammarBackend
from baton.protocol.request import Failure, GrammarSpec, Request, Sampling
from baton.text.tokenizer import Tokenizer
from tests.support.in_process import generate
from tests.support.requests import PERSON
from tests.support.tiny_model import EOS, some_tokens


@pytest.fixture(scope="module")
def after(tiny):
    tokenizer = Tokenizer(tiny)
    backend = XGrammarBackend(tokenizer.token_bytes, tokenizer.stop_tokens, 1)
    return lambda schema, text: backend.compile(GrammarSpec(json.dumps(schema))).matcher(tokenizer.encode(text, False))


def admits(matcher, token):
    return bool(matcher.allowed()[token // 32] >> (token % 32) & 1)


def test_a_grammar_ends_only_when_no_text_can_follow(after):
    assert after({"const": 7}, "7").has_ended()
    number = after({"type": "integer"}, "7")
    assert not number.has_ended() and admits(number, EOS)
    number.advance(EOS)
    assert number.has_ended()


def test_no_special_token_can_interrupt_a_string(after):
    inside = after({"type": "string"}, '"ab')
    assert not admits(inside, EOS) and not admits(inside, EOS - 1)


@pytest.mark.parametrize("limits", [{}, {"maxLength": 4}, {"minLength": 1}])
def test_a_string_takes_no_raw_control_character(after, limits):
    schema = {"type": "string", **limits}
    assert after(schema, '"é"').has_ended()
    for raw in "\t\x01\x1f\n":
        with pytest.raises(GrammarError):
            after(schema, f'"a{raw}')


def test_whitespace_is_bounded(after):
    assert not after(PERSON, "{" + "\n" * MAX_WHITESPACE_RUN).has_ended()
    with pytest.raises(GrammarError):
        after(PERSON, "{" + "\n" * (MAX_WHITESPACE_RUN + 1))


def test_random_weights_write_valid_json_and_a_bad_grammar_fails_alone(tiny):
    def request(name, seed, schema):
        return Request(name, some_tokens(20, seed), Sampling(500, 1.0, seed=seed), GrammarSpec(json.dumps(schema)))

    requests = [request(f"good {seed}", seed, PERSON) for seed in range(20)]
    outcomes = generate(tiny, [request("bad", 0, {"type": "nonsense"}), *requests], max_num_tokens=7)
    (failure,) = outcomes.pop("bad")
    assert isinstance(failure, Failure) and failure.status == 400 and "nonsense" in failure.message
    token_bytes = Tokenizer(tiny).token_bytes
    for tokens in outcomes.values():
        assert tokens[-1].finish_reason == "stop"
        jsonschema.validate(json.loads(b"".join(token_bytes[token.id] for token in tokens)), PERSON)
