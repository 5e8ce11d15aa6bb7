"""A parameter that is declared once reaches the worker's request, from HTTP and from Python."""

import dataclasses
import json

import pytest

from baton import SamplingParams
from baton.frontend.parameters import SAMPLING_FIELDS, Parameters, PromptOptions
from baton.offline.prompt_files import read_prompts
from baton.protocol.request import Sampling
from tests.api.harness import ScriptedServer
from tests.support.requests import HELLO

# Parameters that become another part of the request, or that only the output processor reads.
USED_IN_FRONTEND = {
    *PromptOptions.model_fields,
    *("truncate_prompt_tokens", "prompt_adapter", "cache_salt", "request_id", "use_beam_search", "best_of"),
    *("response_format", "guided_decoding_backend", "guided_decoding_lenient"),
    *("priority", "stop", "include_stop_str_in_output", "skip_special_tokens"),
    *("cache_prompt", "prompt_cache_key", "thinking_token_budget", "long_context"),
}
# Fields that are worked out, or that HTTP and Python spell differently.
SET_BY_CALLER = {"beam_width", "logprobs", "logits_processors", "context_logits", "generation_logits"}
# By the type of a parameter's default: another value, and how `Sampling` holds it.
OTHER_VALUES = {float: (0.5, 0.5), list: ([7], (7,)), dict: ({7: 1.0}, ((7, 1.0),))}
OWN_VALUES = {"allowed_token_ids": ([7], (7,)), "bad_words": (["the"], ((257,), (258,)))}
FOR_DENSE_MODELS = [name for name in SAMPLING_FIELDS if name != "return_routed_experts"]


def example(name):
    if name in OWN_VALUES:
        return {"max_tokens": 5, name: OWN_VALUES[name][0]}, OWN_VALUES[name][1]
    default = Parameters.model_fields[name].default
    given, carried = (not default,) * 2 if isinstance(default, bool) else OTHER_VALUES.get(type(default), (3, 3))
    return {"max_tokens": 5, "use_beam_search": name == "length_penalty", name: given}, carried


def test_no_parameter_is_declared_and_then_dropped():
    assert Parameters.model_fields.keys() - set(SAMPLING_FIELDS) == USED_IN_FRONTEND
    assert {field.name for field in dataclasses.fields(Sampling)} - set(SAMPLING_FIELDS) == SET_BY_CALLER


@pytest.mark.parametrize("name", FOR_DENSE_MODELS)
def test_a_parameter_reaches_the_worker_over_http(tiny, name):
    server, (fields, carried) = ScriptedServer(tiny), example(name)
    server.post("/v1/completions", {"prompt": "a", **fields})
    server.post("/v1/chat/completions", {"messages": HELLO, **fields})
    assert [getattr(request.params, name) for request in server.received] == [carried, carried]


@pytest.mark.parametrize("name", FOR_DENSE_MODELS)
def test_a_parameter_reaches_the_engine_from_python(llm, name):
    fields, carried = example(name)
    (submitted,) = llm._opened().submit([("a", SamplingParams(**fields))])
    assert submitted.result().error is None
    assert getattr(submitted.output_processor.request.params, name) == carried


@pytest.mark.parametrize("name", sorted(set(FOR_DENSE_MODELS) - {"n", "prompt_logprobs"}))  # a file holds one text
def test_a_parameter_is_read_from_a_prompt_file(tmp_path, name):
    fields, carried = example(name)
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "a", **fields}))
    (line,) = read_prompts(str(tmp_path / "in.jsonl"))
    assert SamplingParams(**line.parameters) == SamplingParams(**fields)
    if name != "bad_words":  # which stay texts until there is a tokenizer
        assert SamplingParams(**line.parameters).sampling_fields()[name] == carried


def test_a_prompt_cache_key_gives_its_requests_one_affinity(tiny):
    server = ScriptedServer(tiny)
    for key in None, "a", "a", "b":
        server.post("/v1/chat/completions", {"messages": HELLO, "prompt_cache_key": key})
    none, first, again, other = (request.affinity for request in server.received)
    assert none == 0 and first == again and len({none, first, other}) == 3


def test_a_priority_and_a_client_reach_the_worker_and_a_users_name_does_not(tiny):
    server = ScriptedServer(tiny)
    for fields in {}, {"user": "ada"}, {"user": "ada", "priority": -3}, {"safety_identifier": "bob"}, {"user": 7}:
        assert server.post("/v1/completions", {"prompt": "a", **fields})[0] == 200
    clients = [request.user for request in server.received]
    assert [request.priority for request in server.received] == [0, 0, -3, 0, 0]
    assert clients[1] == clients[2] and len(set(clients)) == 4 and {len(client) for client in clients} == {16}
    status, text = server.post("/v1/completions", {"prompt": "a", "priority": 0.5})
    assert status == 400 and "priority" in text
