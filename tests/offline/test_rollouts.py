"""What a trainer needs of a rollout: the same log-probabilities when it is scored, and the experts that it used."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from baton import LLM, SamplingParams
from tests.support.families import SHORT_CONTEXT, keys_of, write_family
from tests.support.prediction import guessing_well, write_predicting
from tests.support.requests import PERSON, guided_by
from tests.support.tiny_model import some_tokens

STEM = some_tokens(150)
KINDS = [
    {"temperature": 1.3, "top_p": 0.8, "top_k": 50},
    {"repetition_penalty": 1.4, "frequency_penalty": 0.5, "logit_bias": {5: 3}},
    {"response_format": guided_by(PERSON), "ignore_eos": False},
    {"n": 3},
    {"temperature": 0, "allowed_token_ids": [64, 65]},  # it repeats itself, so drafts are accepted
    {"use_beam_search": True, "best_of": 3, "n": 2},
]
PROMPTS = [STEM[:length] for length in (150, 33, 70, 140, 1, 20)]
NGRAM = {"speculative_config": {"decoding_type": "NGram", "adaptive_draft_len": False}}
SMALL_POOL = {"max_num_tokens": 23, "max_seq_len": 256, "kv_cache_config": {"max_tokens": 400, "tokens_per_block": 16}}


def roll_out(llm, **fields):
    """Runs each kind of request twice in one batch. Only the first of the two has the `fields`."""
    kinds = [{"max_tokens": 30, "ignore_eos": True, "seed": 1, "logprobs": 2} | kind for kind in KINDS]
    params = [SamplingParams(**kind, **own) for kind in kinds for own in (fields, {})]
    results = llm.generate([prompt for prompt in PROMPTS for _ in range(2)], params)
    assert [result.error for result in results] == [None] * len(results)
    assert [each.outputs for each in results[::2]] == [each.outputs for each in results[1::2]]
    return results[::2]


def score(llm, result, output, **fields):
    """Returns the scored rollout, and the log-probabilities that it has for the output's tokens."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=2, **fields)
    (scored,) = llm.generate(result.prompt_token_ids + output.token_ids, params)
    entries = scored.prompt_logprobs[len(result.prompt_token_ids) :]
    return scored, [entry[token] for entry, token in zip(entries, output.token_ids, strict=True)]


def engine_of(llm):
    return llm._opened().driver.engine


def experts_of(results):
    return [output.routed_experts.tolist() for result in results for output in result.outputs]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("granite", {}),
        ("granite", {"kv_cache_config": {"dtype": "fp8"}, **NGRAM}),
        ("gpt_oss", {"kv_cache_config": {"dtype": "int8"}}),
        ("qwen3_next", NGRAM),
    ],
    ids=["dense", "fp8 KV and drafts", "a mixture with int8 KV", "recurrent with drafts"],
)
def test_scoring_gives_the_log_probabilities_of_sampling(tmp_path, name, keys):
    with LLM(write_family(tmp_path, name), num_threads=1, **keys) as llm:
        for result in roll_out(llm):
            for output in result.outputs:
                assert score(llm, result, output)[1] == output.logprobs
        assert bool(engine_of(llm).accepted_draft_tokens) == ("speculative_config" in keys)


def test_long_context_scores_a_rollout_that_could_have_been_long(tmp_path):
    with LLM(write_family(tmp_path, "phi3"), num_threads=1) as llm:

        def is_exact(sampling, scoring):
            (result,) = llm.generate(STEM[:20], SamplingParams(seed=1, logprobs=0, ignore_eos=True, **sampling))
            return score(llm, result, result.outputs[0], **scoring)[1] == result.outputs[0].logprobs

        room, forced = SHORT_CONTEXT - 20, {"long_context": True}
        assert is_exact({"max_tokens": room}, {}) and is_exact({"max_tokens": room + 2}, {})
        stops_early = {"max_tokens": 200, "guided_regex": "[a-z]{9}"}
        for sampling in stops_early, {"max_tokens": room + 1}:  # only scoring runs the latter's last token
            assert not is_exact(sampling, {})
            assert is_exact(sampling | forced, forced)


@pytest.mark.parametrize(("name", "router"), [("glm4_moe", "mlp.gate"), ("gemma4_moe", "router")])
def test_the_routed_experts_are_those_of_transformers(tmp_path, name, router):
    folder = write_family(tmp_path, name, dtype="float32")
    with LLM(folder, num_threads=1, max_num_tokens=40) as llm:
        params = SamplingParams(max_tokens=20, ignore_eos=True, seed=1, return_routed_experts=True)
        with llm.stream(STEM, params) as stream:
            parts = [part.routed_experts for part in stream]
            (output,) = stream.result().outputs
    peer, chosen = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager"), []
    for path, module in peer.named_modules():
        if path.endswith(router):
            module.register_forward_hook(lambda _, __, result: chosen.append(result[2].sort().values))
    peer(torch.tensor([STEM + output.token_ids[:-1]]))
    assert output.routed_experts.tolist() == np.concatenate(parts).tolist() == torch.stack(chosen, 1).tolist()
    assert output.routed_experts.dtype == np.uint8


def test_the_ids_of_more_than_256_experts_take_two_bytes(tmp_path):
    folder = write_family(tmp_path, "qwen3_moe", num_experts=300, num_hidden_layers=1, moe_intermediate_size=4)
    with LLM(folder, num_threads=1) as llm:
        (result,) = llm.generate(STEM, SamplingParams(max_tokens=3, ignore_eos=True, return_routed_experts=True))
    ids = result.outputs[0].routed_experts
    assert ids.shape == (152, 1, 4) and ids.dtype == np.uint16 and 255 < ids.max() < 300


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """A mixture with a prediction layer, and the experts of `roll_out`, which are those of scoring each output."""
    changes = {"first_k_dense_replace": 0}
    folder = write_predicting(tmp_path_factory.mktemp("mixture"), "glm4_moe", **changes)
    with LLM(guessing_well(folder, keys_of("glm4_moe", **changes)), num_threads=1) as llm:
        results = roll_out(llm, return_routed_experts=True)
        for result in results:
            for output in result.outputs:
                scored, _ = score(llm, result, output, return_routed_experts=True)
                assert scored.outputs[0].routed_experts[:-1].tolist() == output.routed_experts.tolist()
    return folder, experts_of(results)


def test_the_routed_experts_through_chunks_preemption_drafts_and_a_warm_cache(mixture):
    folder, expected = mixture
    with LLM(folder, num_threads=2, **SMALL_POOL, **NGRAM) as llm:
        for _ in range(2):
            assert experts_of(roll_out(llm, return_routed_experts=True)) == expected
        assert engine_of(llm).scheduler.preemptions and engine_of(llm).accepted_draft_tokens


def test_the_routed_experts_where_a_draft_head_makes_the_last_layer_keep_every_row(mixture):
    folder, expected = mixture
    with LLM(folder, num_threads=1, speculative_config={"decoding_type": "MTP", "adaptive_draft_len": False}) as llm:
        assert experts_of(roll_out(llm, return_routed_experts=True)) == expected
        assert engine_of(llm).accepted_draft_tokens


@pytest.mark.parametrize(
    "keys",
    [
        {"pipeline_parallel_size": 3, **NGRAM},
        pytest.param({"tensor_parallel_size": 2, "moe_expert_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param(
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_attention_dp": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["pipeline", "experts", "attention DP"],
)
def test_the_routed_experts_of_a_divided_model(mixture, keys):
    folder, expected = mixture
    with LLM(folder, num_threads=1, **keys) as llm:
        assert experts_of(roll_out(llm, return_routed_experts=True)) == expected
