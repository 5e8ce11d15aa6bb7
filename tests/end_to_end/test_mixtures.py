"""Mixtures and their kin as users serve them: across a split, through a failure, and with the real Granite."""

import json
import signal

import pytest
import tokenizers
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from baton.models.locate import locate_model
from benchmarks.perplexity import perplexities
from tests.end_to_end.cases import (
    assert_every_feature_crosses,
    plain_server,
)
from tests.evals import harness
from tests.evals.public_sets import write_sets
from tests.support.families import SAVED_FAMILIES, write_family
from tests.support.requests import EXACT, bits
from tests.support.servers import Server, wait_until
from tests.support.tiny_model import PROSE, some_tokens

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DRAFTS = {"speculative_config": {"decoding_type": "NGram", "adaptive_draft_len": False}}


def expert_tokens(server):
    families = text_string_to_metric_families(server.http("/metrics")[1])
    samples = [each for family in families for each in family.samples if "expert_tokens" in each.name]
    return {
        (each.labels["worker"], int(each.labels["layer"]), int(each.labels["expert"])): each.value for each in samples
    }


@pytest.mark.slow
def test_every_feature_with_the_experts_divided_otherwise_on_each_side(registered, tmp_path):
    model = write_family(tmp_path / "model", "glm4_moe")
    context = {"tensor_parallel_size": 2, "moe_expert_parallel_size": 2, "max_num_tokens": 50}
    sides = {"context_servers": context, "generation_servers": {"tp_size": 2, "moe_tensor_parallel_size": 2, **DRAFTS}}
    output = assert_every_feature_crosses(tmp_path, model, registered, **sides)
    assert "tp2pp1ep2" in output


def test_each_experts_load_is_that_of_transformers_in_every_stage(tmp_path):
    model, prompt = (
        write_family(tmp_path / "model", "glm4_moe", dtype="float32", first_k_dense_replace=0),
        some_tokens(60),
    )
    peer, chosen = transformers.AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager"), []
    for layer in peer.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, result: chosen.append(result[2]))
    peer(torch.tensor([prompt]))
    chosen[-1] = chosen[-1][-1:]  # the last layer's MLP runs only where logits are needed
    counts = [ids.flatten().bincount(minlength=12).tolist() for ids in chosen]
    expected = {("worker", layer, at): count for layer, own in enumerate(counts) for at, count in enumerate(own)}
    with Server.serve(tmp_path, model, "--pp_size", 2) as server:
        server.ready().complete(prompt=prompt, max_tokens=1)
        wait_until(lambda: sum(expert_tokens(server).values()) >= 3 * 121, "both stages have reported")
        assert expert_tokens(server) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVED_FAMILIES)
def test_a_family_across_a_split_and_a_failover(registered, tmp_path, name):
    model = write_family(tmp_path / "model", name)
    body = {**EXACT, "temperature": 1, "seed": 1, "ignore_eos": True, "logits_processors": ["sabotage"]}
    bodies = [
        {**body, "prompt": some_tokens(length), "max_tokens": count} for length, count in [(40, 9), (40, 60), (150, 40)]
    ]
    generation = DRAFTS | ({"tensor_parallel_size": 2} if name.startswith("gemma4") else {})
    settings = {"context_servers": {"max_num_tokens": 24}, "generation_servers": generation, **registered}
    with plain_server(tmp_path, model, registered) as plain, Server.cluster(tmp_path, model, **settings) as server:
        expected = [bits(plain.ready().complete(**body)) for body in bodies]
        assert [bits(server.ready().complete(**body)) for body in bodies] == expected
        assert server.total("recomputed_requests") == 0 < server.total("blocks_received")
        (worker,) = server.workers("generation")
        (tmp_path / "sabotage-doomed.json").write_text(json.dumps([50, worker["pid"], signal.SIGKILL]))
        assert bits(server.complete(**bodies[1], request_id="doomed")) == expected[1]
        assert server.router_info()["failovers"]


@pytest.mark.slow
def test_granites_perplexity_is_that_of_transformers():
    folder, text = locate_model(GRANITE), PROSE.read_text()
    tokens = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    ours, theirs = perplexities(folder, folder, [tokens[first : first + 512] for first in range(0, 2048, 512)])
    assert ours == pytest.approx(theirs, rel=0.005)


@pytest.mark.slow
def test_granite_answers_alike_across_splits(tmp_path):
    flags = ["--splits", "1x1,tp2ep2x1", "--tasks", "piqa,mmlu", "--data_dir", write_sets(tmp_path / "data")]
    (file := tmp_path / "granite.yaml").write_text(json.dumps({"model": GRANITE, "max_seq_len": 4096}))
    ran = harness.run("eval", tmp_path / "out", "-c", file, *flags)
    assert ran.code == 0 and ran.printed.count("100% identical") == 4, ran.printed
