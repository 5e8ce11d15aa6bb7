"""From a body to a request, and from tokens to text, with no model."""

import json

import pytest

from baton.api.adapters.chat import ChatAdapter
from baton.api.adapters.completions import CompletionAdapter
from baton.errors import RequestError, SetupError
from baton.frontend.input_processor import WorkerLimits
from baton.grammars.compiler import GrammarCompiler
from baton.protocol.request import Token
from baton.router.serving import Binding
from tests.api.harness import input_processor_of
from tests.support.requests import HELLO, TOOLS
from tests.support.sentencepiece import write_sentencepiece
from tests.support.tiny_model import write_tiny_model

# As strict about turns as Gemma's and Mistral's templates are.
ALTERNATING = """\
{% set own = messages[0].role == 'system' and not no_system %}{% if own %}S:{{ messages[0].content }}|{% endif %}
{% for m in messages[1 if own else 0:] %}
{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}
{{ m.role[0] }}:{{ m.content }}|{% endfor %}"""
MAKERS = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1, "min_p": None}


def prepare(input_processor, **body):
    kind = ChatAdapter if "messages" in body else CompletionAdapter
    return kind.prepare(
        WorkerLimits(9999, 9999, 32, 99), Binding("", "", {}), True, "", input_processor, json.dumps(body).encode()
    )


def begin(input_processor, **body):
    return prepare(input_processor, **body).output_processors[0]


def prompt_text(input_processor, **body):
    return b"".join(map(input_processor.tokenizer.spelling, begin(input_processor, **body).request.prompt)).decode()


def answer(output_processor, tokens):
    """Its text, and the stop string that ended it."""
    pieces = []
    for index, token in enumerate(tokens):
        pieces.append(
            output_processor.on_token(Token("", index, token, "length" if index == len(tokens) - 1 else None))
        )
        if pieces[-1].finish_reason:
            break
    return "".join(piece.text for piece in pieces), pieces[-1].stop_reason


@pytest.mark.parametrize(
    ("file", "key", "body", "expected"),
    [
        (MAKERS, "auto", {}, (0.6, 0.9, 20, 1.1)),
        (MAKERS, "auto", {"temperature": 1, "top_k": -1, "top_p": None}, (1, 0.9, 0, 1.1)),
        (MAKERS, "auto", {"use_beam_search": True}, (1, 1, 0, 1.1)),
        (MAKERS, "trtllm", {}, (1, 1, 0, 1)),
        ({"eos_token_id": 2}, "auto", {}, (1, 1, 0, 1)),
        ({"do_sample": False}, "auto", {"top_p": 1}, (0, 1, 0, 1)),
        ({"do_sample": False}, "auto", {"top_k": 5}, (1, 1, 5, 1)),
    ],
)
def test_the_checkpoints_sampling_defaults_fill_in_and_the_log_pins_them(tmp_path, file, key, body, expected):
    (write_tiny_model(tmp_path) / "generation_config.json").write_text(json.dumps(file))
    prepared = prepare(input_processor_of(tmp_path, generation_config=key), prompt="a", **body)
    params = prepared.output_processors[0].request.params
    assert (params.temperature, params.top_p, params.top_k, params.repetition_penalty) == expected
    for other in ("auto", "trtllm"):
        assert (
            begin(
                input_processor_of(tmp_path, generation_config=other), **json.loads(prepared.logged_body)
            ).request.params
            == params
        )


def test_a_bad_sampling_default_is_named(tmp_path):
    (write_tiny_model(tmp_path) / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(SetupError, match=r"generation_config.json: top_p.*trtllm"):
        input_processor_of(tmp_path)


@pytest.mark.parametrize(
    ("written", "body", "expected"),
    [
        ("a<|start|>b", {"stop": "<|start|>"}, ("a", "<|start|>")),
        ("a\n<|start|>user b", {"stop": "\n<|start|>user"}, ("a", "\n<|start|>user")),
        ("a<|start|>b<|start|>user", {"stop": "<|start|>user"}, ("ab", "<|start|>user")),
        ("a<|start|>b", {"stop": "<|start|>", "include_stop_str_in_output": True}, ("a<|start|>", "<|start|>")),
        ("a<|start|>b", {"stop": "<|start|>", "skip_special_tokens": False}, ("a", "<|start|>")),
        ("<|start|>a<|start|>b", {"stop": "<|start|>", "min_tokens": 1}, ("a", "<|start|>")),
        ("a<|start|>us", {"stop": "<|start|>user"}, ("aus", None)),
        ("a<|start|>b", {"stop": ["start", "<", "<|end|>"]}, ("ab", None)),
    ],
)
def test_a_stop_string_may_hold_whole_special_tokens(tiny, written, body, expected):
    input_processor = input_processor_of(tiny)
    assert (
        answer(begin(input_processor, prompt="a", **body), input_processor.tokenizer.encode_plain(written)) == expected
    )


@pytest.mark.parametrize(("family", "reply"), [("llama2", "Hi a"), ("mistral", "Hi a"), ("gemma", " Hi a")])
def test_a_reply_begins_as_its_tokenizer_decodes_it_and_a_completion_goes_on(tmp_path, family, reply):
    input_processor = input_processor_of(write_sentencepiece(write_tiny_model(tmp_path), family))
    tokens = [input_processor.tokenizer.id_of(piece) for piece in ("▁Hi", "▁a")]
    assert answer(begin(input_processor, messages=HELLO), tokens)[0] == reply
    assert answer(begin(input_processor, messages=HELLO, tools=TOOLS), tokens)[0] == reply
    assert answer(begin(input_processor, prompt="a"), tokens)[0] == " Hi a"
    assert answer(begin(input_processor, messages=HELLO, guided_regex=" Hi a"), tokens)[0] == " Hi a"


def test_a_dropped_space_lets_no_call_past_its_grammar(tmp_path):
    input_processor = input_processor_of(
        write_sentencepiece(write_tiny_model(tmp_path), "llama2"), tool_parser="llama3"
    )
    grammar = GrammarCompiler(input_processor.tokenizer).compile(
        begin(input_processor, messages=HELLO, tools=TOOLS).request.grammar
    )

    def admits_last(text):
        *before, last = (input_processor.tokenizer.id_of(f"<0x{byte:02X}>") for byte in text.encode())
        return bool(grammar.matcher(before).allowed()[last // 32] >> (last % 32) & 1)

    head = '{"name": "wait", "parameters": '
    texts = head, f" {head}", ' {"name": "waiter', " Hi"
    assert [admits_last(text) for text in texts] == [True, False, True, True]


def call(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": arguments}}]}


def said(*turns):
    return [{"role": turn.split()[0], "content": turn.split()[1]} if isinstance(turn, str) else turn for turn in turns]


CALL = 'a:<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>|'
RESULT = "<tool_response>\n{}\n</tool_response>"


@pytest.mark.parametrize(
    ("messages", "no_system", "expected"),
    [
        (said("system 1", "developer 2", "user 3"), False, "S:1\n\n2|u:3|"),
        (said("system 1", "developer 2", "user 3"), True, "u:1\n\n2\n\n3|"),
        (said("user 1", "assistant 2", "developer 3", "user 4"), False, "u:1|a:2|u:3\n\n4|"),
        (said("user 1", "developer 2"), False, "u:1\n\n2|"),
        (said("assistant 1", "assistant 2", "user 3"), False, "u:|a:1\n\n2|u:3|"),
        (
            said("user 1", call("{}"), "tool 2", "tool 3", "user 4"),
            False,
            f"u:1|{CALL}u:{RESULT.format(2)}\n\n{RESULT.format(3)}\n\n4|",
        ),
    ],
)
def test_turns_are_regrouped_for_a_template_that_wants_them_to_alternate(tiny, messages, no_system, expected):
    options = {"messages": messages, "chat_template_kwargs": {"no_system": no_system}}
    assert prompt_text(input_processor_of(tiny, ALTERNATING), **options) == expected


def test_a_template_that_takes_any_turns_gets_them_as_they_are(tiny):
    assert prompt_text(input_processor_of(tiny), messages=said("user 1", "user 2")).count("<|start|>user") == 2


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("null", "{}"),
        ("", "{}"),
        (None, "{}"),
        ("{", "{}"),
        ('{"zone": "Os', '{"zone": "Os"}'),
        ('{"a": [1, {"b": tr', '{"a": [1, {}]}'),
        ('{"a":1}{}', json.dumps('{"a":1}{}')),
        ("no JSON", '"no JSON"'),
    ],
)
def test_any_arguments_are_taken_as_history(tiny, arguments, shown):
    assert f'"arguments": {shown}}}\n' in prompt_text(
        input_processor_of(tiny), messages=said("user 1", call(arguments), "tool 2")
    )


def test_every_cut_of_a_call_is_taken_as_history(tiny):
    input_processor, whole = (
        input_processor_of(tiny),
        '{"a": [-1.5e+3, true, null], "b": {"c": "\\ud83e\\udd89 \\"é\\n"}, "d": "\\ud800"}',
    )
    for length in range(len(whole) + 1):
        assert '"name": "f"' in prompt_text(input_processor, messages=said("user 1", call(whole[:length]), "tool 2"))


def test_keys_that_clients_add_change_nothing(tiny):
    def chat(**more):
        function = {"name": "f", "arguments": "{}", **more}
        part = {"type": "text", "text": "1", **more}
        messages = [
            {"role": "user", "content": [part], **more},
            {"role": "assistant", "tool_calls": [{"function": function, **more}], **more},
        ]
        tools = [{"type": "function", "function": {"name": "f", **more}, **more}]
        return {
            "messages": messages,
            "tools": tools,
            "stream_options": more,
            "response_format": {"type": "text", **more},
        }

    input_processor = input_processor_of(tiny, "{{ tools | tojson }}{{ messages | tojson }}<tool_call>")
    added = {"cache_control": {"type": "ephemeral"}, "provider_specific_fields": {"a": 1}, "images": []}
    assert prompt_text(input_processor, **chat(**added)) == prompt_text(input_processor, **chat())


@pytest.mark.parametrize(("key", "named"), [("function_call", "not supported"), ("toolCalls", "mean 'tool_calls'")])
def test_a_key_that_asks_for_something_is_not_dropped(tiny, key, named):
    with pytest.raises(RequestError, match=named):
        begin(input_processor_of(tiny), messages=[*HELLO, {"role": "assistant", key: {"name": "f"}}])


def test_with_no_tool_parser_only_a_required_call_has_a_grammar(tiny):
    input_processor = input_processor_of(tiny, tool_parser="off")
    assert begin(input_processor, messages=HELLO, tools=TOOLS).request.grammar is None
    assert begin(input_processor, messages=HELLO, tools=TOOLS, tool_choice="required").request.grammar
