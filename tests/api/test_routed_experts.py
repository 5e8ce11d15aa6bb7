"""The requests for routed experts that are refused."""

import json

from baton.api import routed_experts
from tests.api.harness import ScriptedServer
from tests.support.families import keys_of
from tests.support.requests import HELLO
from tests.support.tiny_model import write_tokenizer


def refusal(server, path, **body):
    status, text = server.post(path, {**body, "return_routed_experts": True})
    assert status == 400 and not server.received
    return json.loads(text)["error"]["message"]


def test_a_dense_model_has_no_routed_experts(tiny):
    assert "this model is dense" in refusal(ScriptedServer(tiny), "/v1/chat/completions", messages=HELLO)


def test_an_answer_must_have_a_place_and_room_for_the_routed_experts(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(keys_of("glm4_moe")))
    write_tokenizer(tmp_path)
    server = ScriptedServer(tmp_path)
    assert "no place for return_routed_experts" in refusal(server, "/v1/responses", input="Hello")
    monkeypatch.setattr(routed_experts, "MAX_PROMPT_EXPERT_BYTES", 10 * 4 * 2 * 3 - 1)
    assert "lower n" in refusal(server, "/v1/completions", prompt=[5] * 10, n=4)
