"""The configs of mixtures and their kin: sizes, refusals, and how ranks divide them."""

import itertools
import json
import pickle
import re

import pytest

from baton.config.plan import make_plan
from baton.config.schema import ClusterConfig, validate
from baton.config.summary import describe_plan
from baton.errors import SetupError
from baton.evals.targets import split_target
from baton.host import Host
from baton.models.config import parse_model_config
from baton.models.parts import divide
from baton.observe.prometheus import _expert_tokens
from baton.planner import roofline
from baton.planner.costs import keys_seen
from baton.runner.settings import ParallelSettings
from baton.transfer.reslice import slices_between
from tests.end_to_end.commands import run
from tests.support.families import SAVED_FAMILIES, YARN, keys_of
from tests.support.tiny_model import CONFIG, write_tokenizer


def shape(architecture, vocabulary, hidden, inner, layers, heads, kv_heads, head_dim, **more):
    keys = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
    sizes = vocabulary, hidden, inner, layers, heads, kv_heads, head_dim
    return {"architectures": [f"{architecture}ForCausalLM"], **dict(zip(keys.split(), sizes, strict=True)), **more}


GPT_OSS = shape("GptOss", 201088, 2880, 2880, 24, 64, 8, 64, num_local_experts=32)
GPT_OSS |= {"quantization_config": {"quant_method": "mxfp4"}}
QWEN3 = shape("Qwen3Moe", 151936, 2048, 6144, 48, 32, 4, 128, num_experts=128, moe_intermediate_size=768)
QWEN3 |= {"torch_dtype": "bfloat16"}
GLM = shape("Glm4Moe", 151552, 4096, 10944, 46, 96, 8, 128, n_routed_experts=128, moe_intermediate_size=1408)
E2B = shape("Gemma4", 262144, 1536, 6144, 35, 8, 1, 256, num_kv_shared_layers=20, use_double_wide_mlp=True)
E2B |= {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}


@pytest.mark.parametrize(
    ("keys", "billions", "active"),
    [
        (GPT_OSS, 20.9, 3.6 + 0.58),  # its makers leave the embedding out of the second
        (QWEN3, 30.5, 3.3),
        (shape("Mixtral", 32000, 4096, 14336, 32, 32, 8, 128, num_local_experts=8), 46.7, 12.9),
        (GLM, 106, 12 + 1.24),  # and these the output head too
    ],
)
def test_published_shapes_have_their_published_sizes(tmp_path, keys, billions, active):
    config = parse_model_config(keys, tmp_path)
    assert config.parameters == pytest.approx(billions * 1e9, rel=0.01)
    assert config.active_parameters == pytest.approx(active * 1e9, rel=0.02)


def test_only_the_experts_of_gpt_oss_count_as_four_bits(tmp_path):
    config = parse_model_config(GPT_OSS, tmp_path)
    assert config.weight_bytes(config.dtype) == pytest.approx(12.8 * 2**30, rel=0.01)  # its checkpoint's size


def test_the_planner_counts_the_experts_that_a_step_uses(tmp_path):
    def steps(keys):
        return roofline.estimate("H100", "", parse_model_config(keys, tmp_path), "bfloat16", "bfloat16", 1).steps

    dense = QWEN3 | {"architectures": ["Qwen3ForCausalLM"]}
    mixture, active, whole = map(steps, [QWEN3, dense, dense | {"intermediate_size": 128 * 768}])
    assert mixture.decode[0][1] == pytest.approx(active.decode[0][1], rel=0.02)
    assert mixture.prefill[-1][1] == pytest.approx(active.prefill[-1][1], rel=0.02)
    assert dict(mixture.decode)[64] == pytest.approx(dict(whole.decode)[64], rel=0.03)


def test_layers_that_share_kv_take_no_cache_and_stay_with_their_sources(tmp_path):
    config = parse_model_config(E2B, tmp_path)
    assert [spec.head_dim for spec in config.cache_specs] == [256, 256, 256, 256, 512] * 3
    assert [part.layers for part in divide(config, 1, 3)] == [range(7), range(7, 13), range(13, 35)]
    with pytest.raises(SetupError, match="only 14 that can be apart"):
        divide(config, 1, 15)


def test_ranks_read_each_byte_once_where_layers_differ_in_kv_heads(tmp_path):
    keys = keys_of("gemma4_moe", num_attention_heads=16, num_key_value_heads=8, num_global_key_value_heads=2)
    config = parse_model_config(keys, tmp_path)
    whole, every = config.kv_layout(16, "bfloat16"), [divide(config, ranks) for ranks in (1, 2, 3, 5, 11, 16)]
    for parts, count in itertools.product(every, (2, 8)):
        for part in parts:  # the kernels give each of a rank's KV heads as many queries, in order
            each = len(part.heads) // len(part.kv_heads(count))
            assert [head * count // 16 for head in part.heads] == sorted([*part.kv_heads(count)] * each)
    for sources, targets in itertools.permutations([[part.of_layout(whole) for part in parts] for parts in every], 2):
        slices = slices_between(sources, targets)
        for rank, target in enumerate(targets):
            held = 2 * sum(map(target.layer_elements, range(config.layers)))
            cuts = [piece.cut for piece in slices if piece.target_rank == rank]
            assert cuts == [None] or sum(cut.target.layers * cut.target.bytes for cut in cuts) == held


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5, and a token has only 4"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts is above the limit"),
        ("mixtral", {"norm_topk_prob": False}, "norm_topk_prob is not supported"),
        ("qwen3_moe", {"scoring_func": "sigmoid"}, "scoring_func is not supported"),
        ("qwen3_moe", {"mlp_only_layers": "0"}, "mlp_only_layers must be a list"),
        ("qwen3_moe", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("granitemoe", {"shared_intermediate_size": 64}, "shared_intermediate_size is not supported"),
        ("granite", {"position_embedding_type": "nope"}, "position_embedding_type is not supported"),
        ("glm4_moe", {"n_group": 5}, "n_group must divide"),
        ("glm4_moe", {"topk_method": "greedy"}, "topk_method is not supported"),
        ("glm4_moe", {"partial_rotary_factor": 0.3}, "partial_rotary_factor must leave an even number"),
        ("gpt_oss", {"hidden_act": "gelu_pytorch_tanh"}, "hidden_act is not supported"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is not supported"),
        ("gemma4", {"attn_logit_softcapping": 50}, "attn_logit_softcapping is not supported"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers leaves no layer"),
        ("gemma4", {"per_layer_config": {"2": {"intermediate_size": 8}}}, "per_layer_config may only"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "short_factor must be"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must have"),
    ],
)
def test_a_key_that_is_not_honoured_is_refused_by_name(tmp_path, name, changes, named):
    with pytest.raises(SetupError, match=re.escape(named)):
        parse_model_config(keys_of(name, **changes), tmp_path)


@pytest.mark.parametrize("name", SAVED_FAMILIES)
def test_any_key_with_a_strange_value_is_read_or_refused(tmp_path, name):
    config, refused = parse_model_config(keys := keys_of(name), tmp_path), 0
    assert pickle.loads(pickle.dumps(config)) == config
    for key, value in itertools.product(keys, [None, 0, -1, 1.5, "x", [], [[]], {"a": 1}, 10**30, True]):
        try:
            assert parse_model_config(keys | {key: value}, tmp_path).layers
        except SetupError:
            refused += 1
    assert refused > len(keys)


def test_turning_yarn_on_lengthens_the_context(tmp_path):
    assert parse_model_config(CONFIG | {"rope_scaling": YARN | {"factor": 64}}, tmp_path).max_positions == 65536


def planned(folder, keys, settings):
    (folder / "config.json").write_text(json.dumps(keys))
    return make_plan(validate(ClusterConfig, {"model": "m", **settings}, "", set()), folder, Host(4, 1 << 36), set())


def test_each_side_of_a_split_divides_the_experts_in_its_own_way(tmp_path):
    sides = {"context_servers": {"moe_expert_parallel_size": 4}, "generation_servers": {"moe_tensor_parallel_size": 2}}
    plan = planned(tmp_path, keys_of("mixtral"), {"tensor_parallel_size": 4, **sides})
    assert [each.settings.engine.parallel for each in plan.launched] == [ParallelSettings(4, 1, n) for n in (4, 2)]
    assert re.search(r"M active, 2 of 4 experts.*tp4pp1ep4.*tp4pp1ep2", describe_plan(plan), re.DOTALL)
    dense = planned(tmp_path, CONFIG, sides)
    assert "no effect: moe_expert_parallel_size, moe_tensor_parallel_size" in dense.notes[0]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"moe_expert_parallel_size": 2}, "which is 1, but moe_expert_parallel_size is 2"),
        ({"tp_size": 4, "moe_tensor_parallel_size": 3}, "which is 4, but moe_tensor_parallel_size is 3"),
        ({"tp_size": 6, "moe_expert_parallel_size": 6}, "a layer has 4 experts"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(tmp_path, settings, named):
    with pytest.raises(SetupError, match=named):
        planned(tmp_path, keys_of("mixtral"), settings)


@pytest.mark.parametrize(("split", "expected"), [("agg", [1]), ("tp4xtp4ep4", [2, 4]), ("tp2xtp2ep2", [1, 2])])
def test_a_split_keeps_the_files_expert_sizes_where_they_fit(tmp_path, split, expected):
    written = {"model": "m", "tp_size": 4, "moe_expert_parallel_size": 2, "moe_tensor_parallel_size": 2}
    plan = planned(tmp_path, keys_of("mixtral"), split_target(split, written).settings)
    assert [each.settings.engine.parallel.expert for each in plan.launched] == expected


def test_dual_chunk_attention_limits_a_request_to_one_chunk(tmp_path):
    keys = CONFIG | {"dual_chunk_attention_config": {"chunk_size": 512, "local_size": 16}}
    assert parse_model_config(keys, tmp_path).max_positions == 512


def test_the_experts_metric_adds_up_the_layers_where_they_are_too_many():
    load = {layer: list(range(128)) for layer in range(94)}
    assert len(dict(_expert_tokens({"a": load, "b": load}))) == 2 * 94 * 128
    series = dict(_expert_tokens({"a": load, "b": load, "c": load, "dense": {}}))
    assert len(series) == 3 * 128 and series["c", "all", "2"] == 2 * 94


def test_a_decode_counts_each_layers_keys_by_their_bytes(tmp_path):
    assert keys_seen(parse_model_config(E2B, tmp_path), 9999, 10000, by_bytes=True) == pytest.approx(
        (2 * 512 + 10000) / 3
    )


def test_check_gives_the_size_of_a_model_that_this_machine_cannot_hold(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3 | {"num_hidden_layers": 4000}))
    write_tokenizer(tmp_path)
    (tmp_path / "cluster.yaml").write_text("device: cpu")
    done = run("check", "-c", tmp_path / "cluster.yaml", "--model", tmp_path)
    assert done.returncode and "too little memory" in done.stderr and "active, 8 of 128 experts" in done.stdout
