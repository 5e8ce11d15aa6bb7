"""Streams that trigger a fault at an exact token, and what a client sees of them."""

import json
import re

from tests.support.requests import HELLO, TOOLS, guided_by
from tests.support.servers import wait_until
from tests.support.tiny_model import some_tokens

NUMBERS = {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 5000}
_LONG_TOOL = {
    "type": "function",
    "function": {
        "name": "add",
        "parameters": {"type": "object", "properties": {"terms": NUMBERS}, "required": ["terms"]},
    },
}
_COMMON = {"seed": 2, "max_tokens": 300, "logits_processors": ["sabotage", "gate"], "return_token_ids": True}
BODIES = {
    "sampled": {**_COMMON, "prompt": some_tokens(500), "ignore_eos": True, "logprobs": 2, "frequency_penalty": 0.3},
    "guided": {**_COMMON, "prompt": some_tokens(500, 1), "response_format": guided_by(NUMBERS)},
    "n": {**_COMMON, "prompt": some_tokens(500, 2), "ignore_eos": True, "n": 3},
    "tools": {
        **_COMMON,
        "messages": HELLO,
        "tools": [_LONG_TOOL, *TOOLS[1:]],
        "tool_choice": {"type": "function", "function": {"name": "add"}},
    },
}


def stream(server, name, salt=""):
    """Yields the events of the named stream, byte for byte but for the time."""
    for event in server.events(**BODIES[name], request_id=name, cache_salt=salt):
        yield re.sub(rb'"created":\d+', b"", event)


def prompt_tokens(server, name):
    body = BODIES[name]
    asked = {key: body[key] for key in ("messages", "tools", "tool_choice") if key in body}
    return json.loads(server.http("/tokenize", asked)[1])["count"] if asked else len(body["prompt"])


def arm(server, name, after_tokens, pid, signal_number=0):
    """Makes the named stream signal `pid` after that many tokens. With no pid, its worker hangs instead."""
    plan = [prompt_tokens(server, name) + after_tokens, pid, signal_number]
    (server.folder / f"sabotage-{name}.json").write_text(json.dumps(plan))


def pids(server):
    """Waits for both workers of a 1x1 cluster, and returns their pids by role."""

    def found():
        groups = {role: server.workers(role) for role in ("context", "generation")}
        is_whole = all(workers and not workers[0]["is_draining"] for workers in groups.values())
        return is_whole and {role: workers[0]["pid"] for role, workers in groups.items()}

    return wait_until(found, "both workers have joined")
