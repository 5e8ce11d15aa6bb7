"""The Responses and Messages APIs through their own clients. A script stands in for a model that knows its format."""

import itertools
import json
import os
import random
from pathlib import Path

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

from tests.end_to_end.test_tools import ADA, GREET, WAIT, with_nullable
from tests.frontend.formats import published
from tests.support.conversations import APIS, ToolLoop
from tests.support.requests import HELLO, PERSON, TOOLS, script
from tests.support.servers import Server

KEY = "a-key"
FUNCTIONS = [{"parameters": {"properties": {}}, **tool["function"]} for tool in TOOLS]
RESPONSES_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
MESSAGES_TOOLS = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
WHOLE_REPLY = f"<think>\nHm\u2028é.\n</think>\n\nOn it.\n{GREET}\n{WAIT}"


@pytest.fixture(scope="module")
def keys(registered):
    return {"chat_template": published("qwen3").replace("<|im_start|>", "<|start|>"), **registered}


@pytest.fixture(scope="module")
def one(tiny, keys, plain, tmp_path_factory):
    """The plain worker, behind a router of its own."""
    more = {
        "served_model_name": ["ours", "claude-x"],
        "api_key": KEY,
        "request_log": "log.jsonl",
        "response_store_bytes": 200_000,
    }
    folder = tmp_path_factory.mktemp("one")
    with Server.router(folder, tiny, plain.url, plain.url, chat_template=keys["chat_template"], **more) as server:
        server.anthropic = anthropic.Anthropic(base_url=server.ready(KEY).url, api_key=KEY, max_retries=0)
        yield server


@pytest.fixture(scope="module")
def four(tiny, keys, tmp_path_factory):
    drafts = {"decoding_type": "NGram", "max_draft_len": 3, "adaptive_draft_len": False}
    groups = {
        "context_servers": {"num_instances": 2},
        "generation_servers": {"num_instances": 2, "speculative_config": drafts},
    }
    with Server.cluster(tmp_path_factory.mktemp("four"), tiny, num_threads=1, **groups, **keys) as server:
        yield server.ready()


def post(server, api, **body):
    status, text = server.http(APIS[api], body)
    assert status == 200, text
    return json.loads(text)


def prompt_tokens(answer):
    usage = answer["usage"]
    return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)


def saying(server, api, text, **body):
    """Returns the keys that make the model write `text` in answer to this body."""
    counted = post(server, api, **{**body, "max_tokens": 1})
    return {"seed": 0, **script(server, prompt_tokens(counted), text)}


def respond(server, text, **body):
    """Returns the response and its events, having checked that a stream adds up to the whole answer."""
    ask = {"model": "ours", **body, "extra_body": saying(server, "responses", text, **body)}
    with server.client.responses.stream(**ask) as stream:
        events = list(stream)
    whole = server.client.responses.create(**ask)

    def items(response):
        return [
            item.model_dump(exclude={"id": True, "parsed_arguments": True, "content": {0: {"parsed"}}}, warnings=False)
            for item in response.output
        ]

    assert items(events[-1].response) == items(whole) and events[-1].response.usage == whole.usage
    return whole, events


def message(server, text, **body):
    body = {"messages": HELLO, "max_tokens": 600, **body}
    ask = {"model": "claude-x", **body, "extra_body": saying(server, "messages", text, **body)}
    with server.anthropic.messages.stream(**ask) as stream:
        streamed = stream.get_final_message()
    whole = server.anthropic.messages.create(**ask)
    assert [block.to_dict() for block in whole.content] == [
        block.model_dump(include=set(own.to_dict())) for block, own in zip(streamed.content, whole.content, strict=True)
    ]
    assert (streamed.stop_reason, streamed.stop_sequence, streamed.usage) == (
        whole.stop_reason,
        whole.stop_sequence,
        whole.usage,
    )
    return whole


def test_a_response_streams_its_items_in_the_specified_order(one):
    response, events = respond(one, WHOLE_REPLY, input="Hello", tools=RESPONSES_TOOLS)
    reasoning, said, greet, wait = response.output
    assert (reasoning.content[0].text, response.output_text, said.status) == ("Hm\u2028é.", "On it.", "completed")
    assert [(call.name, call.arguments) for call in (greet, wait)] == [("greet", ADA), ("wait", "{}")]
    thought = json.loads(one.http("/tokenize", {"prompt": WHOLE_REPLY.partition("\n\nOn")[0]})[1])["count"]
    assert response.usage.output_tokens_details.reasoning_tokens == thought

    def item(stream, *around):
        inner = [*around[:1], f"{stream}.delta", f"{stream}.done", *around[1:]]
        return ["output_item.added", *inner, "output_item.done"]

    part = "content_part.added", "content_part.done"
    items = [*item("reasoning_text", *part), *item("output_text", *part), *item("function_call_arguments") * 2]
    kinds = [kind.removeprefix("response.") for kind, _ in itertools.groupby(event.type for event in events)]
    assert kinds == ["created", "in_progress", *items, "completed"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type.endswith("arguments.delta")) == ADA + "{}"


def test_every_event_has_the_specified_shape(one):
    """Events fit the clients' types, and OpenAI's specification itself if OPENAI_SPEC names that file."""
    path = os.environ.get("OPENAI_SPEC")
    spec = path and json.loads(Path(path).read_text(), object_hook=with_nullable)
    body = {"input": "Hello", "tools": RESPONSES_TOOLS, "top_logprobs": 2, "metadata": {"a": "b"}}
    body |= saying(one, "responses", WHOLE_REPLY, **body)
    for more in ({}, {"max_output_tokens": 60}):
        for event in map(json.loads, one.events("/v1/responses", **body, **more)):
            pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event, strict=True)
            if spec:
                jsonschema.Draft202012Validator({**spec, "$ref": "#/components/schemas/ResponseStreamEvent"}).validate(
                    event
                )
    scores = event["response"]["output"][1]["content"][0]["logprobs"]
    assert "".join(each["token"] for each in scores).strip() == "On it." and len(scores[0]["top_logprobs"]) == 2

    body = {"messages": HELLO, "tools": MESSAGES_TOOLS, "max_tokens": 600}
    events = list(map(json.loads, one.events("/v1/messages", **body, **saying(one, "messages", WHOLE_REPLY, **body))))
    for event in events:
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event, strict=True)
    kinds = [kind for kind, _ in itertools.groupby(event["type"] for event in events)]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds == ["message_start", *block * 4, "message_delta", "message_stop"]


def test_a_response_that_is_cut_off_is_incomplete_and_can_be_continued(one):
    response, events = respond(one, GREET, input="Hello", tools=RESPONSES_TOOLS, max_output_tokens=50)
    assert (events[-1].type, response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert response.output[0].status == "incomplete" and ADA.startswith(response.output[0].arguments)
    assert post(one, "responses", input="Go on", previous_response_id=response.id, max_output_tokens=1)["output"]


def test_each_api_holds_an_answer_to_its_format(one):
    wanted = {"format": {"type": "json_schema", "name": "person", "schema": PERSON, "strict": True}}
    response = one.client.responses.create(
        model="ours", input="Hi", text=wanted, reasoning={"effort": "none"}, extra_body={"seed": 0}
    )
    jsonschema.validate(json.loads(response.output_text), PERSON)
    said = message(one, "No.", output_config={"format": {"type": "json_schema", "schema": PERSON}})
    jsonschema.validate(json.loads(said.content[0].text), PERSON)


def assert_gone(responses, *ids):
    uses = responses.retrieve, responses.delete, lambda id_: responses.create(input="a", previous_response_id=id_)
    for gone, use in itertools.product(ids, uses):
        with pytest.raises(openai.NotFoundError, match=f"{gone}.* it has expired"):
            use(gone)


@pytest.mark.parametrize("reference", [{"id": "msg_other"}, {"type": "item_reference", "id": "msg_other"}])
def test_a_reference_to_an_unknown_item_is_not_found(one, reference):
    with pytest.raises(openai.NotFoundError, match="'msg_other' was not found"):
        one.client.responses.create(input=[reference, *HELLO])


def test_a_stored_response_is_fetched_continued_and_deleted(one):
    responses, sampled = one.client.responses, {"seed": 1, "return_token_ids": True, "max_output_tokens": 9}
    first, events = respond(one, WHOLE_REPLY, input="Hello", instructions="Not inherited.", tools=RESPONSES_TOOLS)
    assert responses.retrieve(first.id) == first and responses.retrieve(events[0].response.id).usage == first.usage
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Done"} for call in first.output[2:]]
    by_id = post(one, "responses", previous_response_id=first.id, input=results, **sampled)
    written_out = [*HELLO, *(item.to_dict() for item in first.output), *results]
    referred = [*HELLO, *({"type": "item_reference", "id": item.id} for item in first.output), *results]
    for items in written_out, referred:
        assert post(one, "responses", input=items, **sampled)["token_ids"] == by_id["token_ids"]

    responses.delete(first.id)
    assert prompt_tokens(
        post(one, "responses", previous_response_id=by_id["id"], input="And?", **sampled)
    ) > prompt_tokens(by_id)
    unstored = post(one, "responses", input="Hi", store=False, **sampled)["id"]
    assert_gone(responses, first.id, unstored)
    assert responses.retrieve(by_id["id"]).id == by_id["id"]
    for number in range(20):  # these push the oldest out
        post(one, "responses", input="Hi", metadata={f"{number}.{key}": "x" * 512 for key in range(24)}, **sampled)
    assert_gone(responses, first.id, unstored, by_id["id"])

    logged = [json.loads(line) for line in (one.folder / "log.jsonl").read_text().splitlines()]
    (replay, *_) = (line["body"] for line in logged if line["body"].get("input", [])[-2:] == results)
    assert post(one, "responses", **replay)["token_ids"] == by_id["token_ids"]


def test_a_tool_in_a_namespace_is_called_by_both_names(one):
    tools = [{"type": "namespace", "name": "crm", "description": "", "tools": RESPONSES_TOOLS[1:]}]
    (call,) = respond(one, WAIT.replace("wait", "crm.wait"), input="Hello", tools=tools)[0].output
    assert (call.namespace, call.name) == ("crm", "wait")


def test_a_custom_tool_takes_one_text_and_its_call_goes_back(one):
    tools, text = [{"type": "custom", "name": "patch", "format": {"type": "text"}}], WAIT.replace("wait", "patch")
    response, events = respond(one, text.replace("{}", '{"input": "+a\\n"}'), input="Hello", tools=tools)
    (call,) = response.output
    assert (call.type, call.input, events[-3].input) == ("custom_tool_call", "+a\n", "+a\n")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    went_on = post(one, "responses", input=[*HELLO, {"id": call.id}, result], tools=tools, max_output_tokens=1)
    assert prompt_tokens(went_on) > response.usage.total_tokens


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_after_a_result_a_format_forces_no_call(one, four, backend):
    """The model likes a call's first token better than JSON's, and prose better still."""
    loop = ToolLoop("Be kind.", functions=FUNCTIONS)
    loop.add("wait", {}, "Done")
    (opening,) = json.loads(one.http("/tokenize", {"prompt": "<"})[1])["tokens"]
    body = loop.body("chat") | {"guided_json": PERSON, "reasoning_effort": "none", "logit_bias": {opening: 50}}
    body |= {"guided_decoding_backend": backend}
    for wanted, calls, content in [("The answer", 0, "{"), (ADA, 0, "{"), (WAIT, 1, "")]:
        keys = saying(one, "chat", wanted, **body)
        (said,) = {
            json.dumps(post(server, "chat", **body, **keys, max_tokens=200)["choices"]) for server in (one, four)
        }
        said = json.loads(said)[0]["message"]
        assert len(said.get("tool_calls", [])) == calls and (said["content"] or "")[:1] == content


def test_a_message_has_thinking_text_and_calls(one):
    said = message(one, WHOLE_REPLY, tools=MESSAGES_TOOLS, max_tokens=600)
    thinking, text, greet, wait = said.content
    assert (said.model, said.stop_reason, thinking.thinking, text.text) == (
        "claude-x",
        "tool_use",
        "Hm\u2028é.",
        "On it.",
    )
    assert (greet.name, greet.input, wait.input) == ("greet", json.loads(ADA), {}) and greet.id != wait.id

    hidden = message(one, WHOLE_REPLY, tools=MESSAGES_TOOLS, thinking={"type": "adaptive", "display": "omitted"})
    results = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": greet.id, "content": "Done"}]}
    count = one.anthropic.messages.count_tokens
    shown, omitted, without = (
        count(model="ours", messages=[*HELLO, {"role": "assistant", "content": blocks}, results]).input_tokens
        for blocks in (said.content, hidden.content, said.content[1:])
    )
    assert hidden.content[0].thinking == "" and shown == omitted > without
    assert count(model="ours", messages=HELLO, tools=MESSAGES_TOOLS).input_tokens == said.usage.input_tokens


def test_a_message_says_why_it_ended(one):
    said = message(one, "One, two, three", stop_sequences=[" two"])
    assert (said.content[0].text, said.stop_reason, said.stop_sequence) == ("One,", "stop_sequence", " two")
    cut = message(one, GREET, tools=MESSAGES_TOOLS, max_tokens=62)
    assert (cut.stop_reason, cut.content[0].input["name"]) == ("max_tokens", "Ada")
    assert (
        post(one, "messages", messages=HELLO, max_tokens=10**6, **saying(one, "messages", "Hi", messages=HELLO))[
            "stop_reason"
        ]
        == "end_turn"
    )
    long = [{"role": "user", "content": "x" * 16340}]
    assert (
        post(one, "messages", messages=long, max_tokens=999, ignore_eos=True)["stop_reason"]
        == "model_context_window_exceeded"
    )
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        one.anthropic.messages.create(model="ours", messages=long * 2, max_tokens=9)


def test_a_prefilled_turn_is_continued(one):
    sampled = {
        "messages": [*HELLO, {"role": "assistant", "content": "It is "}],
        "seed": 3,
        "max_tokens": 9,
        "return_token_ids": True,
    }
    tokens = json.loads(one.http("/tokenize", {"messages": sampled["messages"], "continue_final_message": True})[1])[
        "tokens"
    ]
    assert json.loads(one.http("/detokenize", {"tokens": tokens})[1])["prompt"].endswith("</think>\n\nIt is ")
    chat = post(one, "chat", **sampled, continue_final_message=True)
    assert post(one, "messages", **sampled)["token_ids"] == chat["choices"][0]["token_ids"]


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_a_budget_closes_the_reasoning_and_the_answer_follows(one, backend):
    thinks = {"messages": HELLO, "guided_decoding_backend": backend}
    for budget, thought in [(0, ""), (7, "é"), (8, "éé"), (9, "éé")]:  # 8 tokens end inside a character
        keys = saying(one, "chat", "<think>" + "é" * 9, **thinks)
        said = post(one, "chat", **thinks, **keys, thinking_token_budget=budget, guided_regex="Done", max_tokens=99)
        assert (
            said["choices"][0]["message"].get("reasoning_content", ""),
            said["choices"][0]["message"]["content"],
        ) == (thought, "Done")
    said = message(one, "<think>" + "x" * 99, thinking={"type": "enabled", "budget_tokens": 10}, max_tokens=40)
    assert (said.content[0].thinking, said.content[1].type) == ("xxxxx", "text")
    assert (
        message(one, "No need to think.", thinking={"type": "enabled", "budget_tokens": 2}).content[0].text
        == "No need to think."
    )


def token_ids(answer):
    return answer["choices"][0]["token_ids"] if "choices" in answer else answer["token_ids"]


@pytest.mark.parametrize("more", [{}, {"thinking_token_budget": 12, "guided_regex": "[a-z ]+"}, {"verbosity": "low"}])
def test_one_conversation_gives_the_same_tokens_through_every_api_and_cluster(one, four, more):
    loop = ToolLoop("Be kind.", functions=FUNCTIONS)
    loop.add("greet", json.loads(ADA), "Grüße", reasoning="Hm.", remark="On it.")
    loop.add("wait", {}, "Done")
    sampled = {"seed": 5, "max_tokens": 40, "return_token_ids": True, "ignore_eos": True, **more}
    answers = [post(server, api, **loop.body(api), **sampled) for server in (one, four) for api in APIS]
    assert len({(prompt_tokens(answer), *token_ids(answer)) for answer in answers}) == 1


@pytest.mark.parametrize("api", APIS)
def test_each_turn_of_a_tool_loop_prefills_only_what_it_added(four, api):
    loop, rng, last = ToolLoop(f"Use {api}."), random.Random(api), 0
    for turn in range(20):
        before = four.total("prompt_tokens_computed")
        answer = post(four, api, **loop.body(api), max_tokens=4, ignore_eos=True)
        prefilled, usage = four.total("prompt_tokens_computed") - before, answer["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        assert prefilled <= prompt_tokens(answer) - last + 2 * 32
        assert prefilled == prompt_tokens(answer) - (
            details["cached_tokens"] if details else usage["cache_read_input_tokens"]
        )
        last = prompt_tokens(answer)
        loop.add("read_page", {"page": turn}, rng.randbytes(rng.choice([2, 20, 200, 600])).hex())


def test_a_billing_line_that_changes_does_not_reach_the_prompt(one):
    def count(*texts):
        system = [{"type": "text", "text": text} for text in texts]
        return one.anthropic.messages.count_tokens(model="ours", messages=HELLO, system=system).input_tokens

    assert count("x-anthropic-billing-header: cch=1;", "Be kind.") == count("Be kind.") > count()


IMAGE = {"role": "user", "content": [{"type": "image", "source": {}}]}


@pytest.mark.parametrize(
    ("api", "body", "named"),
    [
        ("responses", {"tools": [{"type": "web_search"}]}, "tools.0: the type 'web_search' is not supported"),
        ("responses", {"tool_choice": {"type": "file_search"}}, "'file_search' is not supported"),
        ("responses", {"tools": TOOLS}, "not in 'function'"),
        (
            "responses",
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input.0.content.0: a field of this input_image is missing",
        ),
        ("responses", {"input": [{"type": "function_call", "name": "f"}]}, "this function_call is missing"),
        ("responses", {"input": []}, "input is missing"),
        ("responses", {"background": True}, "background"),
        ("responses", {"conversation": "c"}, "conversation"),
        ("responses", {"truncation": "auto"}, "truncation"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ("responses", {"tools": [{"type": "namespace", "name": "", "tools": [{"type": "function"}]}]}, "missing"),
        ("responses", {"min_tokens": 3, "max_output_tokens": 2}, "min_tokens"),
        ("responses", {"n": 2}, "no place for n"),
        (
            "messages",
            {"tools": [{"type": "web_search_20250305", "name": "s"}]},
            "'web_search_20250305' is not supported",
        ),
        ("messages", {"messages": [IMAGE]}, "messages.0.content.0.source: must be an object with a type"),
        ("messages", {"tool_choice": {"type": "tool", "name": "x"}}, "'x', which is not among"),
        ("messages", {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        ("messages", {"mcp_servers": [{}]}, "mcp_servers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_served_is_refused_by_name(one, api, body, named):
    status, text = one.http(APIS[api], ({"input": "Hi"} if api == "responses" else {"messages": HELLO}) | body)
    assert status == 400 and named in json.loads(text)["error"]["message"]


def test_each_client_gets_errors_in_its_own_shape(one):
    ask = {"model": "ours", "messages": HELLO, "max_tokens": 9}
    with pytest.raises(anthropic.AuthenticationError) as refused:
        one.anthropic.with_options(api_key="wrong").messages.create(**ask)
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.NotFoundError, match="has 'ours', 'claude-x'"):
        one.anthropic.messages.create(**{**ask, "model": "other"})
    assert [model.id for model in one.client.models.list()] == ["ours", "claude-x"]

    failing = {"response_format": {"type": "json", "schema": {"minProperties": 2, "type": "object"}}}
    text = '{"a": 1, "a": 2}'  # the grammar counts a repeated key, and the validator does not
    with pytest.raises(anthropic.APIStatusError, match="does not satisfy"):
        list(
            one.anthropic.messages.create(
                **{**ask, "max_tokens": 99}, stream=True, extra_body=failing | saying(one, "messages", text, **ask)
            )
        )
    body = {"input": "Hello", **failing, **saying(one, "responses", text, input="Hello")}
    with pytest.raises(openai.APIError, match="does not satisfy"):
        list(one.client.responses.create(stream=True, extra_body=body))
    last = json.loads(list(one.events("/v1/responses", **body))[-1])
    assert (
        last["type"] == "response.failed" and one.client.responses.retrieve(last["response"]["id"]).status == "failed"
    )
