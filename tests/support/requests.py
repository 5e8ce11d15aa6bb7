"""Request bodies that several tests send."""

import base64

import safetensors.torch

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
EXACT = {"logprobs": 3, "return_token_ids": True}


def guided_by(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def as_base64(table):
    return base64.b64encode(safetensors.torch.save({"table": table})).decode()


def bits(answer):
    """All of an answer that the promise covers."""
    usage = {key: count for key, count in answer["usage"].items() if key != "prompt_tokens_details"}
    return {"usage": usage, **{key: answer[key] for key in ("choices", "seed", "system_fingerprint")}}


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]
