"""Request bodies that several tests send."""

import base64
import json

import safetensors.torch

from baton.grammars.tree import json_of
from baton.protocol.request import GrammarSpec
from tests.support.tiny_model import EOS

PERSON = {
    "type": "object",
    "properties": {
        "name": {"enum": ["Ada", "Grace", "Édouard"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [
    {"type": "function", "function": {"name": "greet", "description": "Grüßt <b>", "parameters": PERSON}},
    {"type": "function", "function": {"name": "wait"}},
]
EXACT = {"logprobs": 3, "return_token_ids": True}


def guided_by(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def spec_of(node, backend="auto", lenient=False):
    return GrammarSpec(json.dumps(node), backend, lenient)


def schema_spec(schema, backend="auto"):
    return spec_of(json_of(schema), backend)


def scripted(server, body, text):
    """Returns `body` with a processor that makes the model write `text` where its grammar allows, and then stop."""
    asked = {
        key: value
        for key, value in body.items()
        if key in ("prompt", "messages", "tools", "tool_choice", "chat_template_kwargs")
    }
    return {
        "seed": 0,
        "max_tokens": 600,
        **body,
        **script(server, json.loads(server.http("/tokenize", asked)[1])["count"], text),
    }


def script(server, prompt_tokens, text):
    tokens = json.loads(server.http("/tokenize", {"prompt": text})[1])["tokens"]
    label = f"{prompt_tokens}:" + "".join(chr(256 + token) for token in [*tokens, EOS])
    return {"request_id": label, "logits_processors": ["parrot"]}


def as_base64(table):
    return base64.b64encode(safetensors.torch.save({"table": table})).decode()


def bits(answer):
    """Returns the parts of an answer that must be the same bits on any cluster."""
    usage = {key: count for key, count in answer["usage"].items() if key != "prompt_tokens_details"}
    return {"usage": usage, **{key: answer[key] for key in ("choices", "seed", "system_fingerprint")}}


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]
