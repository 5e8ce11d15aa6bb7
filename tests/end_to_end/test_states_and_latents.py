"""Recurrent state, latent attention and attention data parallelism as users serve them."""

import sys

import pytest

from tests.end_to_end.cases import (
    assert_every_feature_crosses,
)
from tests.support.prediction import write_predicting
from tests.support.requests import EXACT, bits, cached_tokens
from tests.support.servers import Server
from tests.support.tiny_model import some_tokens

BLOCK = 32
MTP = {"decoding_type": "MTP", "num_nextn_predict_layers": 2, "adaptive_draft_len": False}
BY_HEADS, BY_LAYERS = {"tp_size": 2, "max_num_tokens": 50}, {"pp_size": 2}
BY_REQUESTS = {"tp_size": 2, "enable_attention_dp": True}
NIXL = "nixl" if sys.platform == "linux" else "zmq"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "context", "generation", "transport"),
    [
        ("qwen3_5_moe", BY_HEADS, BY_REQUESTS, NIXL),
        ("qwen3_5", BY_REQUESTS, BY_LAYERS, "zmq"),
        ("deepseek_v3", BY_REQUESTS | {"moe_expert_parallel_size": 2}, BY_REQUESTS | BY_LAYERS, "zmq"),
    ],
    ids=["heads to requests", "requests to layers", "requests to requests"],
)
def test_every_feature_between_unlike_layouts(registered, tmp_path, name, context, generation, transport):
    model, keys = write_predicting(tmp_path / "model", name), {"cache_transceiver_config": {"backend": transport}}
    keys |= {"context_servers": context, "generation_servers": generation, "speculative_config": MTP}
    output = assert_every_feature_crosses(tmp_path, model, registered, **keys)
    assert "attention data parallelism: 2 such pools" in output


def test_each_turn_of_a_chat_goes_to_the_worker_that_has_the_last_ones_snapshot(tmp_path):
    model, keys = write_predicting(tmp_path / "model", "qwen3_5"), {**EXACT, "ignore_eos": True, "seed": 1}
    with Server.cluster(tmp_path, model, lend_idle_workers=None) as server:

        def ask(prompt, max_tokens=1):
            """Returns the prompt with its answer, and how many of its tokens were found."""
            answer, fresh = (
                server.ready().complete(**keys, prompt=prompt, max_tokens=max_tokens, cache_salt=salt)
                for salt in ("shared", str(hash(tuple(prompt))))
            )
            assert bits(answer) == bits(fresh) and not cached_tokens(fresh)
            return prompt + answer["choices"][0]["token_ids"], cached_tokens(answer)

        chat, _ = ask(some_tokens(330), 150)
        for turn, (asked, answered) in enumerate([(20, 93), (700, 5), (1, 64), (9, 1)]):
            before = len(chat)
            chat, found = ask(chat + some_tokens(asked, 1 + turn), answered)
            assert found >= before - 2 * BLOCK, turn
