"""Each family's published template writes a call, and Baton's grammar and parser must read that call back."""

import functools
import itertools
import json
import os
import random
import re
from functools import partial

import pytest
from huggingface_hub import hf_hub_download
from transformers.utils.chat_template_utils import render_jinja_template

from baton.errors import RequestError
from baton.frontend.messages import MAX_TOOLS
from baton.frontend.output_processor import OutputEvent
from baton.grammars.compiler import GrammarCompiler
from baton.grammars.interface import GrammarError, is_allowed
from baton.grammars.validation import violation
from baton.protocol.request import Token
from tests.api.harness import input_processor_of
from tests.frontend.formats import END_OF_TURN, published, write_model_for
from tests.frontend.test_input_processor import begin, prompt_text
from tests.support.requests import HELLO, guided_by

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
THINKS = {"enable_thinking": True, "thinking": True}
# No published Kimi template is at hand where the tests run, so this one writes that format.
KIMI = """\
{% if tools %}<|im_system|>{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_{{ m.role }}|>{{ m.tool_call_id }}{{ m.content }}
{%- if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}
{{- '<|tool_call_argument_begin|>' }}{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}
{{- '<|tool_calls_section_end|>' }}{% endif %}<|im_end|>{% endfor %}{{ '<|im_assistant|>' if add_generation_prompt }}"""
WRITE_CALLS = [
    *("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "qwen3_6", "glm4moe", "glm4_7", "gptoss", "gemma4_v10"),
    *("llama3_1", "llama3_2", "mistral_7b_v0_3", "mistral_nemo", "mistral_medium_3_5"),
    *("deepseekv3", "deepseekv3_v3", "deepseekv3_v5", "kimi"),
    *os.environ.get("CHAT_TEMPLATE_NAMES", "").split(),
]
ONE_CALL = ("gptoss", "llama3", "openai", "meta")
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "Any text"},
        "count": {"type": "integer", "minimum": 0},
        "digits": {"type": "string", "pattern": "^[0-9]+$"},
        "force": {"type": "boolean"},
        "mode": {"type": "string", "enum": ["read", "readwrite"]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/Place"},
        "unused": {"type": "number"},
    },
    "required": ["code", "count"],
    "$defs": {"Place": {"type": "object", "properties": {"at": {"type": "array", "items": {"type": "number"}}}}},
}
ARGUMENTS = {
    "code": ' if a < b: {"é🦉": "\\n"}\n\tpass\n',
    "count": 12,
    "digits": "007",
    "force": True,
    "mode": "read",
    "note": None,
    "place": {"at": [1.5, -2]},
}
CALLS = [("run", ARGUMENTS), ("run_all", {})]  # one name is the start of the other
TOOLS = [
    {"type": "function", "function": {"name": "run", "description": "Runs", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "run_all", "description": "Runs all", "parameters": {"properties": {}}}},
]
both = pytest.mark.parametrize("backend", ["auto", "xgrammar"])


class Model:
    def __init__(self, folder, template):
        self.template = template
        self.input_processor = input_processor_of(write_model_for(folder, template, "<|python_tag|><|constrain|>"))
        self.tokenizer = self.input_processor.tokenizer
        self.compiler = GrammarCompiler(self.tokenizer)
        self._bytes = {text: token for token, text in enumerate(self.tokenizer.token_bytes) if len(text) == 1}

    def read(self, text, **body):
        """Returns (reasoning, content, calls), or None if the grammar refuses the text as a whole reply."""
        body = {"messages": HELLO, "tools": TOOLS, "seed": 0, **body}
        grammar = begin(self.input_processor, **body).request.grammar
        in_bytes = [self._bytes[bytes([byte])] for byte in text.encode()]
        spellings = [self.tokenizer.encode_plain(text), in_bytes]
        if grammar and not all(self._admits(grammar, tokens) for tokens in spellings):
            return None
        replies = [self._parse(tokens, body) for tokens in spellings]
        assert replies[0] == replies[1] and all(reply == replies[0] for reply in self._parse_in_chunks(text, body))
        return replies[0].reasoning, replies[0].content, [(c.name, json.loads(c.arguments)) for c in replies[0].calls]

    def _admits(self, grammar, tokens):
        matcher = self.compiler.compile(self.compiler.settle(grammar)).matcher([])
        for token in tokens:
            if not is_allowed(matcher.allowed(), token):
                return False
            matcher.advance(token)
        return matcher.is_complete()

    def _parse(self, tokens, body):
        output_processor = begin(self.input_processor, **body)
        events = [output_processor.on_token(Token("", index, token)) for index, token in enumerate(tokens)]
        (eos,) = self.tokenizer.stop_tokens
        events.append(output_processor.on_token(Token("", len(tokens), eos, "stop", is_stop_token=True)))
        assert not any(violation(*pair) for pair in events[-1].to_validate)
        return OutputEvent.join(events, 1)[0].reply

    def _parse_in_chunks(self, text, body):
        rng = random.Random(0)
        for count in (0, 1, 2, 5, 9, 20, 40):
            parser = begin(self.input_processor, **body).open_choices[0].parser
            edges = [0, *sorted(rng.choices(range(len(text)), k=count)), len(text)]
            whole = parser.push("", False)
            for start, end in itertools.pairwise(edges):
                whole.add(parser.push(text[start:end], False))
            whole.add(parser.push("", True))
            yield whole


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def model_of(name):
        if name == GRANITE:
            with open(hf_hub_download(name, "tokenizer_config.json")) as file:
                return Model(tmp_path_factory.mktemp("format"), json.load(file)["chat_template"])
        return Model(tmp_path_factory.mktemp("format"), KIMI if name == "kimi" else published(name))

    return model_of


def as_sent(calls, reasoning=None):
    listed = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed, "reasoning_content": reasoning}


def written_by_template(name, template, calls):
    """Returns an assistant's turn as `transformers` writes it, with the reasoning that the template shows."""
    message = {**as_sent(calls, "Hm."), "thinking": "Hm."}
    for index, call in enumerate(message["tool_calls"]):
        if name.startswith("deepseekv3"):
            call["function"]["arguments"], message["content"] = json.dumps(calls[index][1], ensure_ascii=False), None
        if name == "kimi":
            call["id"] = f"functions.{call['function']['name']}:{index}"
    options = {"tools": TOOLS, "chat_template": template, "bos_token": "<s>", "eos_token": "</s>", **THINKS}
    (prompt,), _ = render_jinja_template([HELLO], add_generation_prompt=True, **options)
    (whole,), _ = render_jinja_template([[*HELLO, message]], **options)
    reply = whole.removeprefix(prompt)
    if reply == whole:  # DeepSeek's prompts open the reasoning, which its histories leave out
        reply = "Hm.</think>" + "\n\n" * prompt.endswith("\n") + whole[whole.index("<\uff5ctool") :]
    return re.split(END_OF_TURN, reply)[0]


@both
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", WRITE_CALLS)
def test_a_call_that_the_template_writes_is_read_back(model_of, name, choice, backend):
    model = model_of(name)
    for calls in [CALLS[:1], CALLS[1:]] if name.startswith(ONE_CALL) else [CALLS]:
        text = written_by_template(name, model.template, calls)
        options = {"tool_choice": choice, "guided_decoding_backend": backend, "chat_template_kwargs": THINKS}
        assert model.read(text, **options) == ("Hm." * ("Hm." in text), "", calls), text
        for right, wrong in [("12", "-12"), ("007", "0x7"), ("read", "write"), ("run", "ran")]:
            assert right not in text or model.read(text.replace(right, wrong), **options) in (
                None,
                ("", text.replace(right, wrong), []),  # to Llama, that is no call
            )


@pytest.mark.parametrize("name", [*WRITE_CALLS, GRANITE, "smollm3", "phi4_mini", "gemma3", "phi3", "smollm2"])
def test_a_history_loses_no_instruction_call_or_result(model_of, name):
    def result(index):
        return {"role": "tool", "tool_call_id": f"call_{index}", "content": f"result-{index}"}

    calling = as_sent([("run", {"code": "first-call"}), ("bare", {"code": "second-call"})])
    for index, call in enumerate(calling["tool_calls"]):
        call["id"] = f"call_{index}"
    rules = [{"role": "system", "content": "rule-0"}, {"role": "developer", "content": "rule-1"}]
    tools = [*TOOLS, {"type": "function", "function": {"name": "bare"}}]
    messages = [*rules, *HELLO, calling, result(1), result(0), {"role": "user", "content": "last-words"}]
    text = prompt_text(model_of(name).input_processor, messages=messages, tools=tools)
    parts = "rule-0", "rule-1", "run_all", "first-call", "second-call", "result-0", "result-1", "last-words"
    assert [text.count(part) for part in parts] == [1] * len(parts), text
    assert text.index("result-0") < text.index("result-1")
    assert prompt_text(model_of(name).input_processor, messages=messages[:-1], tools=tools).count("rule-0") == 1


@both
@pytest.mark.parametrize(
    ("name", "text"),
    [
        (GRANITE, '<tool_call>[{"name": "run_all", "arguments": {}}]'),
        (GRANITE, '<|tool_call|>[{"name": "run_all", "arguments": {}}]'),
        ("smollm3", '<tool_call>\n{"name": "run_all", "arguments": {}}\n</tool_call>'),
        ("phi4_mini", '<|tool_call|>[{"name": "run_all", "arguments": {}}]<|/tool_call|>'),
        ("llama3_1", '<|python_tag|>{"name": "run_all", "parameters": {}}'),
        ("llama3_1", '{"type": "function", "name": "run_all", "parameters": {}}'),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "run_all", "parameters": {}}'),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "run_all", "arguments": {}}]'),
        ("mistral_medium_3_5", "[TOOL_CALLS]run_all[CALL_ID]a1b2c3d4e[ARGS]{}"),
        ("gptoss", "<|channel|>commentary to=functions.run_all <|constrain|>json<|message|>{}"),
    ],
)
def test_a_call_as_the_model_writes_it_is_read(model_of, name, text, backend):
    assert model_of(name).read(text, guided_decoding_backend=backend) == ("", "", [("run_all", {})])


@both
@pytest.mark.parametrize("text", ['{"name": "Alice"}', '{"name": "run", "price": 3}', '{"name": "ru', "{", "Hi\nthere"])
def test_llamas_plain_answer_may_begin_like_a_call(model_of, text, backend):
    assert model_of("llama3_1").read(text, guided_decoding_backend=backend) == ("", text, [])


ANALYSIS, FINAL = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", "<|channel|>final<|message|>"


@both
@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("gptoss", ANALYSIS + FINAL),
        ("gemma4_v10", "<|channel>thought\nHm.\n<channel|>"),
        ("glm4moe", "\n<think>Hm.</think>\n"),
        ("glm4_7", "Hm.</think>"),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]"),
    ],
)
def test_reasoning_is_parsed_with_tools_a_format_or_neither(model_of, name, before, backend):
    options = {"chat_template_kwargs": THINKS, "guided_decoding_backend": backend}
    number = guided_by({"type": "object", "properties": {"a": {"type": "integer"}}})
    for more in ({}, {"tools": []}, {"response_format": number}, {"tools": [], "response_format": number}):
        assert model_of(name).read(before + '{"a": 1}', **options, **more) == ("Hm.", '{"a": 1}', []), more
    assert model_of(name).read(before + '{"a": "b"}', **options, response_format=number) is None


@both
def test_gpt_oss_may_remark_before_a_call_and_its_answer_holds_none(model_of, backend):
    model, call = model_of("gptoss"), " to=functions.run_all<|channel|>commentary json<|message|>{}"
    remark = "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
    assert model.read(ANALYSIS + remark + call, guided_decoding_backend=backend) == ("Hm.", "On it.", [("run_all", {})])
    assert model.read(FINAL + call, guided_decoding_backend=backend) == ("", call, [])


def qwen_call(value):
    return f"<tool_call>\n<function=f>\n<parameter=x>\n{value}\n</parameter>\n</function>\n</tool_call>"


@both
@pytest.mark.parametrize(
    ("schema", "text", "value", "wrong"),
    [
        ({"type": "string"}, "12", "12", None),
        ({"type": "string"}, "", "", None),
        ({"type": ["string", "null"]}, "true", "true", None),
        ({"type": ["string", "integer"]}, "12", 12, None),
        ({}, '{"a": NaN}', '{"a": NaN}', None),
        ({}, "[1]", [1], None),
        ({"type": "boolean"}, "false", False, "no"),
        ({"enum": [1, "a", None]}, "None", None, "2"),
        ({"enum": ["1", 2]}, "1", "1", "3"),
        ({"type": "array"}, '["x</parameter>y"]', ["x</parameter>y"], "x"),
        ({"type": "string", "pattern": "^(https|http)://"}, "http://a.b/c", "http://a.b/c", "a http://"),
        ({"type": "string", "pattern": "^a|[|.](py|js)$"}, "b.py", "b.py", "b.pyc"),
        ({"type": "string", "format": "date"}, "2024-02-29", "2024-02-29", "2023-02-29"),
        ({"type": "string", "format": "email"}, "a@b.org", "a@b.org", "a@b"),
        ({"type": "string", "pattern": "b+"}, "abc", "abc", "ac"),
        ({"anyOf": [{"type": "string", "pattern": "^a$"}, {"type": "null"}]}, "null", None, "b"),
        ({"anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}]}, "[1, 2]", [1, 2], '["a"]'),
    ],
)
def test_a_tagged_value_takes_its_type_from_the_schema(model_of, schema, text, value, wrong, backend):
    function = {"name": "f", "parameters": {"properties": {"x": schema}, "required": ["x"]}, "strict": True}
    options = {"tools": [{"type": "function", "function": function}], "guided_decoding_backend": backend}
    assert model_of("qwen3_coder").read(qwen_call(text), **options) == ("", "", [("f", {"x": value})])
    assert wrong is None or model_of("qwen3_coder").read(qwen_call(wrong), **options) is None


@both
@pytest.mark.parametrize(
    "parameters",
    [
        {"additionalProperties": True},
        {"anyOf": [{"properties": {"x": {"type": "string"}}}, {"properties": {"y": {"type": "string"}}}]},
        {"properties": {"x": {"type": "string", "pattern": "(?=a)a"}}},
        {"properties": {"x": {"type": "string", "format": "ipv6"}}},
        {"properties": {"x": {"type": "string", "minLength": 1, "maxLength": 200}}},
        {"properties": {"x": {"type": "string", "pattern": "^.{1,200}$"}}},
        {"anyOf": [{"properties": {"x": {"const": "b"}}}, {"properties": {"x": {"const": "a"}}}]},
    ],
)
def test_a_tool_that_is_not_strict_takes_any_schema_in_tags(model_of, parameters, backend):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    read = model_of("qwen3_coder").read(qwen_call("a"), tools=tools, guided_decoding_backend=backend)
    assert read == ("", "", [("f", {"x": "a"})])


@pytest.mark.parametrize(
    ("name", "keyword", "value"), [("qwen3_coder", "format", "ipv6"), ("gemma4_v10", "maxLength", 3)]
)
def test_a_strict_tool_is_refused_where_the_format_cannot_hold_its_schema(model_of, name, keyword, value):
    function = {"name": "f", "parameters": {"properties": {"x": {"type": "string", keyword: value}}}, "strict": True}
    with pytest.raises(GrammarError, match=f"'{keyword}'"):
        model_of(name).read("", tools=[{"type": "function", "function": function}])


def test_llama_takes_the_most_tools_that_a_request_may_have(model_of):
    tools = [{"type": "function", "function": {"name": f"f{number}"}} for number in range(MAX_TOOLS)]
    call = '<|python_tag|>{"name": "f51", "parameters": {}}'
    assert model_of("llama3_1").read(call, tools=tools, truncate_prompt_tokens=9) == ("", "", [("f51", {})])


def test_mistrals_ids_have_nine_characters_and_pair_calls_with_results(model_of):
    input_processor, calling = model_of("mistral_nemo").input_processor, as_sent(CALLS[1:])
    assert re.fullmatch("[a-z0-9]{9}", begin(input_processor, messages=HELLO, tools=TOOLS).call_id(0, 0))
    calling["tool_calls"][0]["id"] = "toolu_from-another-server"
    result = {"role": "tool", "tool_call_id": "toolu_from-another-server", "content": "1"}
    ids = re.findall(r'id": "(\w+)"', prompt_text(input_processor, messages=[*HELLO, calling, result], tools=TOOLS))
    assert len(ids[0]) == 9 and ids == ids[:1] * 2


@pytest.mark.parametrize("is_in_files", [False, True])
def test_a_template_named_tool_use_serves_the_requests_with_tools(tmp_path, is_in_files):
    default, for_tools = published("smollm2"), published("qwen3_coder")
    write_model_for(tmp_path, default)
    if is_in_files:
        (tmp_path / "chat_template.jinja").write_text(default)
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(for_tools)
    else:
        named = [{"name": "default", "template": default}, {"name": "tool_use", "template": for_tools}]
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    input_processor = input_processor_of(tmp_path)
    assert "SmolLM" in prompt_text(input_processor, messages=HELLO)
    assert "<function=" in prompt_text(input_processor, messages=HELLO, tools=TOOLS)
    assert "<parameter=" in begin(input_processor, messages=HELLO, tools=TOOLS).request.grammar.tree


@pytest.mark.parametrize(
    ("name", "effort", "shown", "budget"),
    [
        ("gptoss", "xhigh", "Reasoning: high", None),
        ("gptoss", "none", "Reasoning: low", 0),
        ("qwen3", "none", "<think>\n\n</think>", None),
        ("qwen3", "low", "assistant\n", 1024),
        ("qwen3", "high", "assistant\n", None),
        ("gemma4_v10", "medium", "<|think|>", 8192),
        ("deepseekv3", "none", "<think>", 0),
        ("qwen2_5", "low", "assistant\n", None),
    ],
)
def test_an_effort_goes_to_the_template_or_becomes_a_budget(model_of, name, effort, shown, budget):
    body = {"messages": HELLO, "reasoning_effort": effort}
    grammar = begin(model_of(name).input_processor, **body).request.grammar
    assert shown in prompt_text(model_of(name).input_processor, **body)
    assert (grammar and grammar.budget.tokens) == budget


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_1", "gemma4_v10", "mistral_nemo", "glm4moe"])
def test_a_final_message_is_continued_as_transformers_does_it(model_of, name):
    model, messages = model_of(name), [*HELLO, {"role": "assistant", "content": "The answer is"}]
    options = {"chat_template": model.template, "bos_token": "<s>", "eos_token": "</s>"}
    (expected,), _ = render_jinja_template([messages], continue_final_message=True, **options)
    assert prompt_text(model.input_processor, messages=messages, continue_final_message=True) == expected
    assert model.read(" 42.", messages=messages, continue_final_message=True) == ("", " 42.", [])
    with pytest.raises(RequestError, match="not both"):
        begin(model.input_processor, messages=messages, continue_final_message=True, add_generation_prompt=True)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4_7"])
def test_reasoning_can_be_prefilled(model_of, name):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "<think>Let me"}], "continue_final_message": True}
    assert re.fullmatch(r"(?s)((?!think>).)*<think>Let me", prompt_text(model_of(name).input_processor, **body))
    assert model_of(name).read(" see.</think>\n\nYes", **body) == ("see.", "Yes", [])


@pytest.mark.parametrize(
    ("schema", "longest"),
    [({"maxLength": 3}, 3), ({"maxLength": 500, "minLength": 1}, 500), ({"pattern": "^.{1,300}$"}, 300)],
)
def test_a_tagged_string_keeps_to_its_length_and_ends_at_its_tag(real, schema, longest):
    """With a real vocabulary, in which a lexer has many more states to visit."""
    function = {"name": "f", "parameters": {"properties": {"x": {"type": "string", **schema}}}, "strict": True}
    input_processor = input_processor_of(real, published("qwen3_coder"))
    grammar = begin(input_processor, messages=HELLO, tools=[{"type": "function", "function": function}]).request.grammar
    compiled = GrammarCompiler(input_processor.tokenizer).compile(grammar)

    def admits(value):
        matcher = compiled.matcher([])
        for token in input_processor.tokenizer.encode_plain(qwen_call(value)):
            if not is_allowed(matcher.allowed(), token):
                return False
            matcher.advance(token)
        return matcher.is_complete()

    text = "a</b> é " * 99 if "maxLength" in schema else "a b é " * 99
    assert (
        admits(text[:longest]) and not admits(text[: longest + 1]) and not admits("a\n</parameter>\n<parameter=y>\nb")
    )


@pytest.mark.parametrize(
    "parameters", [{"additionalProperties": {"type": "string"}}, {"oneOf": [{"properties": {"x": {"type": "string"}}}]}]
)
def test_a_tagged_string_of_digits_stays_a_string_wherever_its_schema_stands(model_of, parameters):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert model_of("qwen3_coder").read(qwen_call("8080"), tools=tools) == ("", "", [("f", {"x": "8080"})])


def test_verbosity_joins_the_system_message_or_else_the_first_question(tmp_path):
    write_model_for(tmp_path, published("smollm2"))
    prompt, brief = partial(prompt_text, input_processor_of(tmp_path)), "\n\nKeep your answers brief."
    question, system = [{"role": "user", "content": "Why?"}], [{"role": "system", "content": "Be kind."}]
    for messages, joined in (question, "Why?"), (system + question, "Be kind."):
        usual = prompt(messages=messages)
        assert prompt(messages=messages, verbosity="medium") == usual
        assert prompt(messages=messages, verbosity="low") == usual.replace(joined, joined + brief) != usual
        assert f"{joined}\n\nGive thorough" in prompt(messages=messages, verbosity="high")
