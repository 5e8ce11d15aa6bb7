"""Tool calls and reasoning through the `openai` client. A script stands in for a model that knows the formats."""

import json
import os
from pathlib import Path

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from tests.support.requests import HELLO, PERSON, TOOLS, guided_by, scripted
from tests.support.servers import Server

ADA = '{"name": "Ada", "age": 36, "tags": [true]}'
GREET, WAIT = (
    f'<tool_call>\n{{"name": "{n}", "arguments": {a}}}\n</tool_call>' for n, a in [("greet", ADA), ("wait", "{}")]
)
HERMES = """\
{% if tools %}<|start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Answer in <tool_call> tags.{{ eos_token }}{% endif %}
{% for m in messages %}<|start|>{{ m.role }}
{{ m.content }}{% if 'tool_calls' in m %}
{{ m.tool_calls | map(attribute='function') | list | tojson(indent=1) }}{% endif %}
{{ eos_token }}{% endfor %}<|start|>assistant
{% if enable_thinking is false %}<think></think>{% elif begun %}<think>{% endif %}"""
LLAMA = HERMES.replace("<tool_call> tags", 'JSON with "parameters"').split("{% if enable")[0]
both = pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])


@pytest.fixture(scope="module")
def hermes(tiny, registered, plain, tmp_path_factory):
    settings = {"chat_template": HERMES, "context_servers": {"urls": [plain.url]}, **registered}
    with Server.cluster(tmp_path_factory.mktemp("hermes"), tiny, **settings) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def llama(tiny, plain, tmp_path_factory):
    with Server.router(tmp_path_factory.mktemp("llama"), tiny, plain.url, plain.url, chat_template=LLAMA) as server:
        yield server.ready()


def reply(server, text, backend="auto", **options):
    """Returns (reasoning, content, calls, finish reason), having checked that the stream adds up to the same."""
    body = scripted(server, {"messages": HELLO, "guided_decoding_backend": backend, **options}, text)
    ask = {"model": server.model, "messages": body.pop("messages"), "extra_body": body}
    state = ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**ask, stream=True):
        state.handle_chunk(chunk)

    def summary(choice):
        message = choice.message
        calls = [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or []]
        return getattr(message, "reasoning_content", None), message.content or None, calls, choice.finish_reason

    reasoning, content, calls, reason = whole = summary(server.client.chat.completions.create(**ask).choices[0])
    assert summary(state.current_completion_snapshot.choices[0]) == whole
    assert len({call[0] for call in calls}) == len(calls)
    return reasoning, content, [call[1:] for call in calls], reason


@both
def test_auto_may_talk_call_or_both(hermes, backend):
    assert reply(hermes, "No <tool needed.", backend, tools=TOOLS) == (None, "No <tool needed.", [], "stop")
    assert reply(hermes, f"<think>\nHm.\n</think>\n\nOn it.\n{GREET}\n{WAIT}", backend, tools=TOOLS) == (
        "Hm.",
        "On it.",
        [("greet", ADA), ("wait", "{}")],
        "tool_calls",
    )
    assert reply(hermes, f"{GREET}\n{WAIT}", backend, tools=TOOLS, parallel_tool_calls=False)[2] == [("greet", ADA)]
    assert reply(hermes, GREET, backend, tools=TOOLS, tool_choice="none") == (None, GREET, [], "stop")
    for opening, options in [("<think>", {}), ("", {"chat_template_kwargs": {"begun": True}})]:
        musing = f"{opening}Use <tool_call> here?</think>\n\n{WAIT}"
        assert reply(hermes, musing, backend, tools=TOOLS, parallel_tool_calls=False, **options)[::2] == (
            "Use <tool_call> here?",
            [("wait", "{}")],
        )
    assert reply(hermes, GREET, backend, tools=TOOLS, max_tokens=50)[3] == "length"


@both
@pytest.mark.parametrize(
    ("choice", "text"),
    [
        ("auto", GREET.replace("36", '"old"')),
        ({"type": "function", "function": {"name": "greet"}}, WAIT),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}}, "No."),
    ],
    ids=["auto", "named", "allowed"],
)
def test_a_call_is_held_to_its_tool_and_schema(hermes, backend, choice, text):
    options = {
        "tools": TOOLS,
        "tool_choice": choice,
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    _, content, [(name, arguments)], reason = reply(hermes, text, backend, **options)
    assert (content, name, reason) == (None, "greet", "tool_calls")
    jsonschema.validate(json.loads(arguments), PERSON)


@both
def test_a_grammar_starts_after_the_reasoning(hermes, backend):
    thought, person = "Not {JSON}.</think>\n\n", {"response_format": guided_by(PERSON)}
    assert reply(hermes, f"<think>{thought}{ADA}", backend, **person) == ("Not {JSON}.", ADA, [], "stop")
    assert reply(hermes, ADA, backend, **person) == (None, ADA, [], "stop")
    assert reply(hermes, thought + ADA, backend, **person, chat_template_kwargs={"begun": True})[:2] == (
        "Not {JSON}.",
        ADA,
    )
    assert reply(hermes, f"<think>{thought}no", backend, guided_choice=[" yes"])[:2] == ("Not {JSON}.", " yes")
    assert (
        reply(hermes, f"<think>{thought}{WAIT}\n{WAIT}", backend, tools=TOOLS, tool_choice="required")[2]
        == [("wait", "{}")] * 2
    )
    unthinking = reply(hermes, f"<think>{thought}", backend, **person, chat_template_kwargs={"enable_thinking": False})
    assert unthinking[0] is None and json.loads(unthinking[1])


@both
def test_tools_beside_a_response_format(hermes, backend):
    options = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert reply(hermes, '{"q": "<tool_call>"}', backend, **options) == (None, '{"q": "<tool_call>"}', [], "stop")
    assert reply(hermes, WAIT, backend, **options) == (None, None, [("wait", "{}")], "tool_calls")


@both
def test_llama_3s_format(llama, backend):
    call = f'{{"name": "greet", "parameters": {ADA}}}'
    assert reply(llama, call + call, backend, tools=TOOLS) == (None, None, [("greet", ADA)], "tool_calls")
    for text in (f"Like\nthis: {call}", '{"nam": 1}', "<think>"):
        assert reply(llama, text, backend, tools=TOOLS) == (None, text, [], "stop")
    assert reply(llama, '{"name": "Ada"}', tools=TOOLS, response_format={"type": "json_object"})[1] == '{"name": "Ada"}'
    assert reply(llama, "No.", backend, tools=TOOLS[1:], tool_choice="required")[2][0][0] == "wait"


def prompt_of(server, **body):
    tokens = json.loads(server.http("/tokenize", body)[1])["tokens"]
    return json.loads(server.http("/detokenize", {"tokens": tokens})[1])["prompt"]


def test_a_call_and_its_result_go_back_as_transformers_renders_them(hermes, split, tiny):
    ask = scripted(hermes, {"messages": HELLO, "tools": TOOLS}, GREET)
    sent = hermes.client.chat.completions.create(model=hermes.model, messages=HELLO, extra_body=ask).choices[0].message
    result = {"role": "tool", "tool_call_id": sent.tool_calls[0].id, "content": [{"type": "text", "text": "Done"}]}
    body = {"messages": [*HELLO, sent.model_dump(), result], "tools": TOOLS}
    call = {"type": "function", "function": {"name": "greet", "arguments": json.loads(ADA)}}
    theirs = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Done"}]
    expected = AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        theirs, TOOLS, chat_template=HERMES, tokenize=False, begun=True
    )
    assert prompt_of(hermes, **body, chat_template_kwargs={"begun": True}) == expected
    # A template that knows no tools gets them in plain words.
    plain_words = prompt_of(split, **body)
    assert all(part in plain_words for part in (GREET, "Grüßt <b>", "<tool_response>\nDone"))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tool_choice": "required"}, "there is none"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "'x', which is not among"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice must be"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "function"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "name"),
        ({"tools": [{"type": "function", "function": {"name": "a", "parameters": {"type": "string"}}}]}, "type object"),
        ({"chat_template_kwargs": {"messages": []}}, "a parameter of its own"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "only parts like"),
        ({"messages": [{"role": "user", "content": [{"type": []}]}]}, "only parts like"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_gets_a_400_that_names_the_cause(split, options, named):
    status, text = split.http("/v1/chat/completions", {"messages": HELLO, **options})
    assert status == 400 and named in json.loads(text)["error"]["message"]


def test_answers_have_the_specified_shapes(hermes):
    """Answers fit the client's types, and OpenAI's specification itself if OPENAI_SPEC names that file."""
    chat = {"messages": HELLO, "tools": TOOLS, "logprobs": True, "top_logprobs": 2}
    chat = scripted(hermes, chat, f"<think>a</think>\n\nb{GREET}")
    chunks = hermes.events(**chat, stream_options={"include_usage": True})
    answers = [(ChatCompletionChunk, "CreateChatCompletionStreamResponse", json.loads(chunk)) for chunk in chunks]
    answers += [
        (ChatCompletion, "CreateChatCompletionResponse", hermes.complete(**body))
        for body in (chat, {"messages": HELLO, "max_tokens": 3})
    ]
    answers += [
        (Completion, "CreateCompletionResponse", hermes.complete(prompt=["a", "b"], logprobs=count))
        for count in (None, 2)
    ]
    answers += [(None, "ListModelsResponse", json.loads(hermes.http("/v1/models")[1]))]
    answers += [(None, "ErrorResponse", json.loads(hermes.http("/v1/completions", {})[1]))]
    path = os.environ.get("OPENAI_SPEC")
    spec = path and json.loads(Path(path).read_text(), object_hook=with_nullable)
    for kind, name, answer in answers:
        if kind:
            kind.model_validate(answer, strict=True)
        if spec:
            jsonschema.Draft202012Validator({**spec, "$ref": f"#/components/schemas/{name}"}).validate(answer)


def with_nullable(node):
    return {"anyOf": [{**node, "nullable": False}, {"type": "null"}]} if node.get("nullable") is True else node


def tool_with(schema, **keys):
    parameters = {"properties": {"x": schema, "y": {"type": "boolean"}}, "required": ["x", "y"]}
    return {"type": "function", "function": {"name": "odd", "parameters": parameters, **keys}}


@both
@pytest.mark.parametrize(
    ("schema", "value", "keyword"),
    [
        ({"type": "string", "pattern": "^(?=.*a).+$"}, '"b"', "pattern"),
        ({"type": "string", "pattern": r"^(a)\1\Z"}, '"b"', "pattern"),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, "[1, 1]", "uniqueItems"),
        ({"type": "float", "enum": None}, "1.5", "enum"),
        ({"$ref": "#/$defs/Dropped"}, "1", "$ref"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "1", ""),
    ],
)
def test_only_a_strict_tool_promises_its_whole_schema(hermes, backend, schema, value, keyword):
    def call(y):
        return f'<tool_call>\n{{"name": "odd", "arguments": {{"x": {value}, "y": {y}}}}}\n</tool_call>'

    tools = [*TOOLS, tool_with(schema)]
    calls = reply(hermes, f"{call('true')}\n{GREET}", backend, tools=tools)[2]
    assert calls == [("odd", f'{{"x": {value}, "y": true}}'), ("greet", ADA)]
    assert '"y": 7' not in reply(hermes, call(7), backend, tools=tools)[2][0][1]  # the rest still holds

    body = {"messages": HELLO, "tools": [*TOOLS, tool_with(schema, strict=True)], "guided_decoding_backend": backend}
    status, text = hermes.http("/v1/chat/completions", body)
    assert status == 400 and "tool 'odd'" in text and keyword in text


def test_a_reply_that_was_cut_off_is_taken_back_as_history(hermes):
    body = scripted(hermes, {"messages": HELLO, "tools": TOOLS}, GREET)
    for max_tokens in range(30, len(GREET) - 10, 5):
        message = hermes.complete(**{**body, "max_tokens": max_tokens})["choices"][0]["message"]
        assert hermes.complete(messages=[*HELLO, message, *HELLO], tools=TOOLS, max_tokens=1)["choices"]
