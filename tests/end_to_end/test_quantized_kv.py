"""A cluster with 8-bit KV gives the bits of one plain worker that has the same."""

import sys

import pytest

from tests.end_to_end.cases import assert_every_feature_crosses, plain_server
from tests.end_to_end.test_drop_in import refusal, router
from tests.end_to_end.test_t5 import BODIES
from tests.support.prediction import write_predicting
from tests.support.requests import bits
from tests.support.servers import Server

NIXL = {"cache_transceiver_config": {"backend": "nixl" if sys.platform == "linux" else "zmq"}}
BY_HEADS = {"tp_size": 2, "max_num_tokens": 50}


def test_every_feature_crosses_from_two_ranks_to_one(tiny, registered, tmp_path):
    drafts = {"speculative_config": {"decoding_type": "NGram", "adaptive_draft_len": False}}
    keys = {"kv_cache_config": {"dtype": "int8"}, "context_servers": BY_HEADS, "generation_servers": drafts}
    assert "tokens in int8" in assert_every_feature_crosses(tmp_path, tiny, registered, **keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "context", "generation"),
    [
        ("qwen3_5", "fp8", {"pp_size": 2}, BY_HEADS),
        ("deepseek_v3", "int8", BY_HEADS, {"tp_size": 2, "enable_attention_dp": True}),
    ],
)
def test_states_latents_and_a_draft_head_cross_between_unlike_layouts(
    registered, tmp_path, name, dtype, context, generation
):
    model, keys = write_predicting(tmp_path / "model", name), {"kv_cache_config": {"dtype": dtype}, **NIXL}
    keys |= {"speculative_config": {"decoding_type": "MTP", "num_nextn_predict_layers": 2, "adaptive_draft_len": False}}
    keys |= {"context_servers": context, "generation_servers": generation}
    assert f"tokens in {dtype}" in assert_every_feature_crosses(tmp_path, model, registered, **keys)


@pytest.mark.slow
def test_t5_crosses_between_unlike_layouts(t5, registered, tmp_path):
    own = {"logits_processors": registered["logits_processors"]}
    keys = {
        "kv_cache_config": {"dtype": "fp8"},
        "context_servers": {"pp_size": 2},
        "generation_servers": {"tp_size": 2},
    }
    with plain_server(tmp_path, t5, own, "fp8") as plain, Server.cluster(tmp_path, t5, **keys, **own) as server:
        for name, body in BODIES.items():
            assert bits(server.ready().complete(**body)) == bits(plain.ready().complete(**body)), name
        assert server.total("recomputed_requests") == 0 < server.total("blocks_received")


@pytest.mark.slow
def test_int8_and_fp8_workers_do_not_pair_though_their_blocks_are_of_one_size(tiny, tmp_path):
    one, other = (Server.serve(tmp_path / dtype, tiny, "--kv_cache_dtype", dtype) for dtype in ("int8", "fp8"))
    with one, other:
        said = refusal(router(tmp_path / "router", [one.ready().url], [other.ready().url]))
    assert all(part in said for part in ("its KV dtype is", "is int8", "is fp8")), said
