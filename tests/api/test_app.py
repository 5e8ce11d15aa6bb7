"""What the server does whatever the format: bad JSON, and the fingerprint."""

import json
import time

import pytest

from tests.api.harness import ScriptedServer
from tests.support.requests import HELLO


def nested(depth, inner=1, wrap=lambda inner: [inner]):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


@pytest.fixture(scope="module")
def server(tiny):
    return ScriptedServer(tiny)


@pytest.mark.parametrize(
    ("body", "words", "param"),
    [
        (b"[" * 100_000, "recursion limit", None),
        ({"prompt": "a", "metadata": nested(200)}, "nested 200 levels", None),
        (b'{"prompt": "\\udc00"}', "surrogate in hex escape", None),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON", None),
        ({"prompt": [1.5]}, "prompt: must be a string", "prompt"),
        ({"prompt": "a", "stop": ["a", ""]}, "stop.1: String should have at least 1", "stop.1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_refused_with_its_cause(server, body, words, param):
    status, text = server.post("/v1/completions", body)
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, param) and words in error["message"]


def test_an_error_names_no_class(server):
    error = json.loads(server.post("/v1/chat/completions", {"messages": [5]})[1])["error"]
    assert error["message"] == "messages.0: Input should be a valid dictionary"


def test_the_deepest_bodies_overflow_no_stack(server):
    schema = nested(190, {"type": "null"}, lambda inner: {"type": "array", "items": inner})
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": schema}}}}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": nested(190)}}}]}
    tags = nested(190, {"type": "any_text"}, lambda inner: {"type": "tag", "begin": "<", "content": inner, "end": ">"})
    for more in (
        {"metadata": nested(199)},
        {"guided_json": schema},
        {"tools": [tool]},
        {"messages": [*HELLO, call]},
        {"response_format": {"type": "structural_tag", "format": tags}},
    ):
        status, text = server.post("/v1/chat/completions", {"messages": HELLO, "truncate_prompt_tokens": 9, **more})
        assert status == 200, text


def test_the_fingerprint_joins_the_numerics_ids_of_workers_that_differ(tiny):
    server = ScriptedServer(tiny)

    def fingerprint():
        return json.loads(server.post("/v1/completions", {"prompt": "a"})[1])["system_fingerprint"]

    assert fingerprint() == "first"
    server.add_worker("another")
    assert fingerprint() == "another+first"
    server.lifecycle.worker_lost("first", False, time.monotonic())
    server.lifecycle.worker_answered(server.lifecycle.workers["another"], time.monotonic())
    assert fingerprint() == "another"
