"""Any body gets an answer or a 4xx, and the same one from a split as from one plain worker."""

import contextlib
import json

from baton.api.adapters.chat import ChatBody
from baton.api.adapters.completions import CompletionBody
from baton.api.messages_input import MessagesBody
from baton.api.responses_input import ResponsesBody
from tests.support.conversations import APIS, ToolLoop
from tests.support.mutations import ODD, damage, fuzz, mutate
from tests.support.requests import HELLO, PERSON, TOOLS, as_base64, guided_by
from tests.support.tiny_model import CONFIG, noise

MOST_TOKENS = 12
CALL = {"id": "c", "type": "function", "function": {"name": "greet", "arguments": '{"name": "Ada"}'}}
TALK = [
    *HELLO,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": [{"type": "text", "text": "a"}]},
]
TAG = {"type": "tag", "begin": "<a>", "content": {"type": "regex", "pattern": "[0-9]+"}, "end": "</a>"}
TAGS = {"type": "structural_tag", "format": {"type": "triggered_tags", "triggers": ["<a"], "tags": [TAG]}}
BODIES = [
    {"prompt": "Hi", "temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "logprobs": 2, "echo": True},
    {"prompt": [[1, 2], [3]], "n": 2, "stop": ["ab"], "stop_token_ids": [7], "min_tokens": 2, "stream": True},
    {"prompt": [5, 6], "logit_bias": {"7": 3}, "repetition_penalty": 1.5, "frequency_penalty": 1, "prompt_logprobs": 1},
    {"prompt": "Hi", "use_beam_search": True, "best_of": 3, "length_penalty": 2, "request_id": "r", "cache_salt": "s"},
    {"prompt": "Hi", "prompt_adapter": "pirate", "logits_processors": ["ramp"], "truncate_prompt_tokens": 1},
    {"prompt": "Hi", "prompt_embedding_table": as_base64(noise(1, CONFIG["hidden_size"]))},
    {"prompt": "Hi", "guided_json": json.dumps(PERSON)},
    {"prompt": "Hi", "guided_choice": ["yes", "no"]},
    {"prompt": "Hi", "response_format": TAGS},
    {"messages": HELLO, "response_format": guided_by(PERSON), "logprobs": True, "top_logprobs": 2},
    {
        "messages": TALK,
        "tools": TOOLS,
        "tool_choice": "required",
        "chat_template_kwargs": {"strftime_now": "2030-01-01"},
    },
    {"messages": HELLO, "tools": TOOLS[1:], "stream": True, "stream_options": {"include_usage": True}},
]
KEYS = sorted({*ChatBody.model_fields, *CompletionBody.model_fields} - {"request_timeout"})
KEYS += ["$ref", "$defs", "allOf", "anyOf", "const", "pattern", "format", "multipleOf", "minLength", "prefixItems"]
JSON_PIECES = [
    b"\\ud800",
    b"\\u0000",
    b"1e999",
    b"NaN",
    b"9" * 5000,
    b"\xed\xa0\x80",
    b"\xef\xbb\xbf",
    b'"',
    b"[" * 2000,
]


def some_request(rng):
    body = mutate(rng, BODIES, KEYS, [*ODD, 10**400, '"\\ud800"', '{"a": NaN}', "1e999"])
    path = rng.choices(["/v1/chat/completions" if "messages" in body else "/v1/completions", "/tokenize"], [30, 1])[0]
    raw = json.dumps(body).encode()
    raw = damage(rng, raw, JSON_PIECES) if rng.random() < 0.15 else raw
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(raw), dict) and path != "/tokenize":
            fixed = {"seed": fields.get("seed") or 1, "max_tokens": MOST_TOKENS, "max_completion_tokens": None}
            raw = raw.rstrip()[:-1] + b"," * bool(fields) + json.dumps(fixed)[1:].encode()  # the last of two keys wins
    return path, raw


def choices(text):
    """Returns the choices of a whole answer or of a stream, sorted by index."""
    events = [line[6:] for line in text.split("\n") if line.startswith("data: {")] or [text]
    found = [choice for event in events for choice in json.loads(event).get("choices", [])]
    return sorted(found, key=lambda choice: choice["index"])


def test_bodies(split, plain):
    before = [worker["pid"] for worker in split.workers()]

    def check(case):
        status, text = split.http(*case)
        assert status in (200, 400, 404, 422), f"{status} {text}"
        expected_status, expected = plain.http(*case)
        assert (status, choices(text)) == (expected_status, choices(expected)), f"differs: {text} {expected}"
        assert status == 200 or json.loads(text)["error"]["message"]
        return status

    assert fuzz(250, some_request, check).keys() >= {200, 400}
    assert [worker["pid"] for worker in split.workers()] == before
    split.wait_until_idle()


def test_agents_bodies(split):
    loop = ToolLoop("Be kind.")
    loop.add("read_page", {"page": 1}, "A page", reasoning="Hm.", remark="On it.")
    wanted, namespace = (
        {"type": "json_schema", "schema": PERSON},
        {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]},
    )
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "read_page"}]}
    stored = json.loads(split.http(APIS["responses"], {"input": "Hi", "max_output_tokens": 2, "seed": 1})[1])
    reference = {"type": "item_reference", "id": stored["output"][0]["id"]}
    more = {
        "responses": [
            {"tool_choice": allowed, "reasoning": {"effort": "low"}, "stream": True, "top_logprobs": 1},
            {"text": {"format": wanted, "verbosity": "low"}, "tools": [namespace], "metadata": {"a": "b"}},
            {"previous_response_id": stored["id"], "input": [reference, *HELLO]},
        ],
        "messages": [
            {"tool_choice": {"type": "tool", "name": "read_page"}, "stop_sequences": ["a"], "stream": True},
            {"output_config": {"format": wanted, "effort": "low"}, "thinking": {"type": "enabled", "budget_tokens": 3}},
        ],
    }
    keys = sorted(
        {*ResponsesBody.model_fields, *MessagesBody.model_fields, "type", "role", "content", "name", "id"}
        - {"request_timeout"}
    )

    def some_body(rng):
        api = rng.choice(sorted(more))
        body = mutate(rng, [loop.body(api) | each for each in more[api]], keys, ODD)
        raw = json.dumps(body | {"seed": body.get("seed") or 1, "max_tokens": MOST_TOKENS}).encode()
        return APIS[api], damage(rng, raw, JSON_PIECES) if rng.random() < 0.1 else raw

    def check(case):
        status, text = split.http(*case)
        assert status in (200, 400, 404, 422), f"{status} {text}"
        return status

    assert fuzz(250, some_body, check).keys() >= {200, 400}
    split.wait_until_idle()
