"""A file that lists models: its keys, and how the models share a machine."""

import shutil
from pathlib import Path

import pytest
import yaml

from baton.config import gpus
from baton.config.gpus import Gpu
from baton.config.joint_plan import plan_models
from baton.config.model_list import MAX_MODELS, SHARED_KEYS, read_model_list
from baton.config.overrides import Overrides
from baton.config.plan import make_plan
from baton.config.schema import ClusterConfig
from baton.config.yaml_file import parse_yaml
from baton.errors import SetupError
from baton.host import Host
from tests.end_to_end.commands import assert_one_line, run_here
from tests.support.mutations import ODD, fuzz, mutate

GIB = 1 << 30
EXAMPLE = Path(__file__).parents[2] / "configs" / "models.yaml"
VAST = {"kv_cache_config": {"max_tokens": 10**10}}  # so that memory decides a pool's size
ONE_WORKER = {"context_servers": {"num_instances": 0}}
MERGED = """
max_batch_size: 8
tp_size: 2
disable_overlap_scheduler: true
kv_cache_config: {dtype: fp16, tokens_per_block: 16, free_gpu_memory_fraction: 0.5}
speculative_config: {decoding_type: NGram, max_draft_len: 3, max_matching_ngram_size: 5}
generation_servers: {num_instances: 3, max_num_tokens: 100, max_seq_len: 99}
models:
  - model: a
  - model: b
    tensor_parallel_size: 1
    max_batch_size: null
    max_num_tokens: 200
    enable_overlap_scheduler: true
    free_gpu_memory_fraction: 0.25
    kv_cache_dtype: fp32
    speculative_config: {decoding_type: NGram, max_draft_len: 2}
    generation_servers: {urls: ["localhost:8002"]}
"""


def read(text, **flags):
    return Overrides.of(flags).read(read_model_list, parse_yaml(text, "c.yaml"), "c.yaml")


def test_an_entry_is_merged_over_the_top_level():
    a, b = (entry.config for entry in read(MERGED))
    assert (a.generation_servers.size, b.generation_servers.size) == (3, 1)
    a, b = (config.generation_servers.over(config) for config in (a, b))
    assert (a.max_batch_size, a.tensor_parallel_size, a.max_num_tokens, a.max_seq_len) == (8, 2, 100, 99)
    assert (b.max_batch_size, b.tensor_parallel_size, b.max_num_tokens, b.max_seq_len) == (None, 1, 200, 99)
    assert (a.kv_cache_config.dtype, a.kv_memory_fraction, a.overlaps(True)) == ("float16", 0.5, False)
    assert (b.kv_cache_config.dtype, b.kv_memory_fraction, b.overlaps(False)) == ("float32", 0.25, True)
    assert b.kv_cache_config.tokens_per_block == 16
    assert [each.speculative_config.max_matching_ngram_size for each in (a, b)] == [5, None]


def test_flags_win_over_every_entry():
    entries = read("port: 1\nmodels: [{model: a, request_timeout: 5}, {model: b}]", port=2, request_timeout=7)
    assert [(entry.config.port, entry.config.request_timeout) for entry in entries] == [(2, 7), (2, 7)]


@pytest.mark.parametrize("key", SHARED_KEYS)
def test_a_key_of_the_port_is_refused_in_an_entry(key):
    assert key in ClusterConfig.model_fields
    with pytest.raises(SetupError, match=rf"entry 2 \('b'\): all the models share {key}; move it to the top level"):
        read(f"models: [{{model: a}}, {{model: b, {key}: 1}}]")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("models: []", "should be a list"),
        ("models: {model: a}", "should be a list"),
        ("models: [a]", "entry 1 should be a section"),
        ("models: [{served_model_name: x}]", "entry 1 ('x') names no model"),
        ("models: [{model: []}]", "entry 1: model should be a valid string"),
        ("models: [{model: a, max_batch: 1}]", "entry 1 ('a'): unknown key 'max_batch'"),
        ("max_batch: 1\nmodels: [{model: a}]", "c.yaml: unknown key 'max_batch'"),
        ("models: [{model: a, models: []}]", "models of its own"),
        ("models: [{model: a, server_role: context}]", "server_role is for"),
        ("models: [{model: a}, {model: b, served_model_name: [c, a]}]", "entries 1 and 2 are both served as 'a'"),
        ("models: [{model: a, lora_modules: {b: x}}, {model: b}]", "name 'b' is also served by entry 2"),
        ("lora_config: {lora_dir: x/y}\nmodels: [{model: a}, {model: b}]", "name 'y' is also served by entry 1"),
        ("model: a\nmodels: [{model: b}]", "model cannot stand beside models"),
        ("hf_revision: a\nmodels: [{model: b}]", "revision cannot stand beside models"),
        ("launcher: Ray\nmodels: [{model: a}]", "does not go with `launcher: ray`"),
        (yaml.safe_dump({"models": [{}] * (MAX_MODELS + 1)}), f"above the limit of {MAX_MODELS}"),
    ],
    ids=range(16),
)
def test_mistakes_are_named(text, named):
    with pytest.raises(SetupError) as error:
        read(text)
    assert named in str(error.value)


def test_a_damaged_list_is_read_or_refused():
    corpus, keys = [yaml.safe_load(MERGED), yaml.safe_load(EXAMPLE.read_text())], [*ClusterConfig.model_fields]

    def check(settings):
        try:
            return "read" if "models" in settings and read_model_list(settings, "c.yaml") else "refused"
        except SetupError:
            return "refused"

    assert fuzz(400, lambda rng: mutate(rng, corpus, keys, ODD), check).keys() == {"read", "refused"}


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["check", "--model", "x"], "--model is for one model"),
        (["disaggregated", "--served_model_name", "x"], "--served_model_name is for one model"),
        (["disaggregated", "--launch"], "--launch does not go with models"),
        (["disaggregated", "--launcher", "ray"], "does not go with `launcher: ray`"),
        (["bench"], "give its --url and the model's name"),
        (["eval"], "give its --url and the model's name"),
        (["plan", "--gpu", "H100", "--rate", 1], "only `baton disaggregated` and `baton check` take a list"),
    ],
)
def test_what_is_for_one_model_says_so(args, named):
    assert_one_line(run_here(*args, "-c", EXAMPLE), named)


def test_check_prints_every_plan_of_the_example_and_names_an_unreadable_model(tiny, bert, tmp_path):
    settings, path = yaml.safe_load(EXAMPLE.read_text()), tmp_path / "c.yaml"
    chat, embed = settings["models"]
    chat["model"], embed["model"], embed["trust_remote_code"] = str(tiny), str(bert), True
    path.write_text(yaml.safe_dump(settings))
    done = run_here("check", "-c", path)
    first, second = done.stdout.split("\n\n")
    assert done.returncode == 0 and "chat: " in first and "embed: " in second
    assert "trust_remote_code" in second and "trust_remote_code" not in first
    embed["model"] = str(tmp_path / "absent")
    path.write_text(yaml.safe_dump(settings))
    assert_one_line(run_here("check", "-c", path), "entry 2 ('embed'): model ")


def plan(*models, host=Host(8, 16 * GIB, shares_cores=True), **defaults):  # noqa: B008
    listed = [{**keys, "model": str(model), "served_model_name": f"m{at}"} for at, (model, keys) in enumerate(models)]
    return plan_models(read_model_list({"models": listed, **defaults}, "c.yaml"), host)


def settings(models):
    return [worker.settings for model in models for worker in model.plan.launched]


def pool_bytes(plan):
    engines = [worker.settings.engine for worker in plan.launched]
    return [e.num_blocks * plan.model.kv_layout(e.tokens_per_block, e.kv_dtype).block_bytes for e in engines]


def test_one_entry_is_planned_as_its_own_file_would_be(tiny):
    (model,) = plan((tiny, VAST))
    alone = make_plan(model.entry.config, tiny, model.host, set())
    assert [each.engine for each in settings([model])] == [each.settings.engine for each in alone.launched]


def test_the_workers_that_keep_kv_share_memory_evenly(tiny, deep, bert):
    models = plan((tiny, VAST), (deep, VAST | ONE_WORKER), (bert, ONE_WORKER), free_gpu_memory_fraction=1)
    *pools, encoder = (size for model in models for size in pool_bytes(model.plan))
    assert len(pools) == 3 and max(pools) - min(pools) < 1 << 20 and encoder == 0
    assert 12 * GIB < sum(pools) < 13 * GIB  # seven processes' libraries take the rest


def test_host_tiers_come_out_of_the_same_memory(tiny):
    def with_tier(size):
        return ONE_WORKER | {"kv_cache_config": {"max_tokens": 10**10, "host_cache_size": size}}

    assert [s.engine.tiers.host_bytes for s in settings(plan((tiny, with_tier(8 * GIB)), (tiny, ONE_WORKER)))] == [
        8 * GIB,
        0,
    ]
    models = plan((tiny, with_tier(30 * GIB)), (tiny, with_tier(10 * GIB)))
    first, second = (each.engine.tiers.host_bytes for each in settings(models))
    assert first == pytest.approx(3 * second)
    assert 13 * GIB < first + second + sum(size for model in models for size in pool_bytes(model.plan)) < 14 * GIB


def test_models_that_fit_only_one_at_a_time_are_refused(tiny):
    small = Host(8, 2 * GIB)
    assert plan((tiny, {}), host=small)
    with pytest.raises(SetupError, match=r"too little memory: the models need .*'m0' 1\.\d+ GiB, 'm1' 1\.\d+ GiB"):
        plan((tiny, {}), (tiny, {}), host=small)


def test_gpus_are_shared_only_once_each_is_taken(tiny, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(gpus, "find_gpus", lambda: [Gpu(index, "H100", 40 * GIB) for index in range(3)])
    models = plan((tiny, VAST), (tiny, VAST | ONE_WORKER | {"gpus": [0]}))
    assert [each.engine.device.gpu for each in settings(models)] == [1, 2, 0]
    models = plan((tiny, VAST), (tiny, VAST))
    assert [each.engine.device.gpu for each in settings(models)] == [0, 1, 2, 0]
    first, alone, _, last = (size for model in models for size in pool_bytes(model.plan))
    assert first == last and first + last < alone < 40 * GIB
    with pytest.raises(SetupError, match=r"entry 2 \('m1'\): gpus lists 3"):
        plan((tiny, {}), (tiny, {"gpus": [3]}))


def test_cores_are_lent_on_one_board_or_else_divided(tiny):
    def cores(*keys, **host):
        models = plan(*((tiny, each) for each in keys), host=Host(8, 64 * GIB, **host))
        return [(each.threads, each.shares_cores, each.numa_node) for each in settings(models)]

    assert cores({}, {}) == [(2, False, None)] * 4
    numa = {"shares_cores": True, "numa_cores": {0: 4, 1: 4}}
    assert cores({}, {}, **numa) == [(8, True, None)] * 4
    two = ONE_WORKER | {"generation_servers": {"num_instances": 2}}
    assert cores(two, two, **numa) == [(4, True, 0), (4, True, 1)] * 2


def test_models_keep_out_of_each_others_folders(tiny, tmp_path):
    models = plan((tiny, {}), (tiny, {}), debug_config={"output_dir": str(tmp_path), "profile_layers": True})
    assert len({each.engine.debug.folder for each in settings(models)}) == 4
    with pytest.raises(SetupError, match=r"entry 2 .* one folder has one limit"):
        other = {"kv_cache_config": {"disk_cache_size": "1GB"}}
        plan((tiny, {}), (tiny, other), kv_cache_config={"disk_cache_path": str(tmp_path)})


def test_damaged_files_cost_one_model_and_a_bad_key_the_launch(tiny, bert, tmp_path):
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (shutil.copytree(tiny, tmp_path / name) / name).write_text("damaged")
        good, bad = plan((tiny, {}), (tmp_path / name, {}))
        assert good.plan.launched and name in bad.problem
    with pytest.raises(SetupError, match=r"entry 2 \('m1'\): speculative_config is for models that generate"):
        plan((tiny, {}), (bert, {}), speculative_config={"decoding_type": "NGram", "max_draft_len": 2})
