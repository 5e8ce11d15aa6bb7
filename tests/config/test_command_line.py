"""`--help`, `--set`, vLLM's flags, and `baton check` where there is no GPU."""

import re
from pathlib import Path

import click
import pytest
import yaml
from click.testing import CliRunner

from baton.cli import measuring
from baton.cli.disaggregated import read_file
from baton.cli.main import baton
from baton.config import gpus, vllm_keys
from baton.config.gpus import Gpu
from baton.config.plan import plan_and_fetch
from baton.errors import SetupError

GROUPS = """
model: m
tp_size: 2
disable_overlap_scheduler: true
kv_cache_config: {dtype: fp16, free_gpu_memory_fraction: 0.5}
context_servers: {max_batch_size: 3, free_gpu_memory_fraction: 0.1}
generation_servers:
  max_batch_size: 5
  kv_cache_config: {max_tokens: 64, enable_block_reuse: true}
  speculative_config: {decoding_type: NGram, max_draft_len: 2}
speculative_config: {decoding_type: NGram, max_draft_len: 6}
"""
MODELS = """
generation_servers: {max_batch_size: 2}
speculative_config: {decoding_type: NGram}
models:
  - {model: org/a, served_model_name: Chat, max_batch_size: 3}
  - {model: org/b, generation_servers: {max_batch_size: 4}}
"""


def workers(config):
    return [group.over(config) for group in config.groups.values()]


def refusal(command, line, file=""):
    with pytest.raises((SetupError, click.UsageError)) as raised:
        command(line, file)
    return str(raised.value)


@pytest.mark.parametrize("columns", [80, 50])
def test_help_has_every_summary_whole(columns):
    printed = CliRunner().invoke(baton, ["--help"], terminal_width=columns).stdout
    assert max(map(len, printed.splitlines())) <= columns
    for name, command in baton.commands.items():
        assert " ".join([name, *command.help.split("\n\n")[0].split()]) in " ".join(printed.split())


def test_every_command_that_takes_a_file_takes_set():
    flags = [{flag for option in command.params for flag in option.opts} for command in baton.commands.values()]
    assert {"--set" in each for each in flags if "--config" in each} == {True}


def test_set_reaches_a_nested_key_and_keeps_its_neighbours(command):
    config, _ = command("disaggregated -c f.yaml --set generation_servers.kv_cache_config.max_tokens=4096", GROUPS)
    caches = [worker.kv_cache_config for worker in workers(config)]
    assert [(cache.max_tokens, cache.dtype) for cache in caches] == [(None, "float16"), (4096, "float16")]


@pytest.mark.parametrize(
    ("flags", "value_of", "expected"),
    [
        ("--max-num-seqs 8", lambda w: w.max_batch_size, [8, 8]),
        ("--set max_batch_size=9 --max-num-seqs 8", lambda w: w.max_batch_size, [9, 9]),
        ("--set context_servers.max_batch_size=7 --set MAX_BATCH_SIZE=9", lambda w: w.max_batch_size, [7, 9]),
        ("--set max_batch_size=null", lambda w: w.max_batch_size, [None, None]),
        ("-tp 4", lambda w: w.tensor_parallel_size, [4, 4]),
        ("--set generation_servers.tp_size=1", lambda w: w.tensor_parallel_size, [2, 1]),
        ("--gpu-memory-utilization 0.7", lambda w: w.kv_memory_fraction, [0.7, 0.7]),
        ("--set kv_cache_config.free_gpu_memory_fraction=0.7", lambda w: w.kv_memory_fraction, [0.7, 0.7]),
        ("--no-enable-prefix-caching", lambda w: w.kv_cache_config.enable_block_reuse, [False, False]),
        ("--async-scheduling", lambda w: w.overlaps(False), [True, True]),
        ("--set speculative_config.max_draft_len=4", lambda w: w.draft_tokens, [4, 4]),
        ("--set speculative_config=null", lambda w: w.draft_tokens, [0, 0]),
        ("--set 'gpus=[1, 2]'", lambda w: w.gpus, [[1, 2], [1, 2]]),
    ],
)
def test_the_command_line_wins_over_every_level_of_the_file(command, flags, value_of, expected):
    config, _ = command(f"disaggregated -c f.yaml {flags}", GROUPS)
    assert list(map(value_of, workers(config))) == expected


def test_set_keeps_names_as_written(command):
    config, _ = command("disaggregated -c f.yaml --set lora_modules.My-v1.2=a --set revision=0123", "model: m")
    assert (config.lora_modules, config.revision) == ({"My-v1.2": "a"}, "0123")


@pytest.mark.parametrize(
    ("assignments", "sizes"),
    [
        ([], [3, 4]),
        (["max_batch_size=9", "port=1", "speculative_config.max_draft_len=2"], [9, 9]),
        (["generation_servers.max_batch_size=9"], [9, 9]),
        (["models.Chat.max_batch_size=7", "max_batch_size=9"], [7, 9]),
        (["models.2.max_batch_size=7"], [3, 7]),
        (["models.org/b.generation_servers.max_batch_size=7"], [3, 7]),
    ],
)
def test_set_in_a_list_of_models(tmp_path, assignments, sizes):
    (path := tmp_path / "f.yaml").write_text(MODELS)
    entries = read_file(path, set(), False, assignments)
    assert [workers(entry.config)[1].max_batch_size for entry in entries] == sizes


def test_eval_and_bench_start_their_splits_from_what_is_set(tmp_path):
    (path := tmp_path / "f.yaml").write_text(GROUPS)
    flags = {"path": path, "splits": ["1x1"], "urls": [], "model": None, "api_key": None}
    (target,) = measuring.targets_of(flags | {"assignments": ["max_batch_size=9"]})
    assert target.settings["max_batch_size"] == 9 and "max_batch_size" not in target.settings["generation_servers"]


@pytest.mark.parametrize(
    ("line", "file", "message"),
    [
        ("check -c f.yaml --set max_batchsize=1", GROUPS, "--set: unknown key 'max_batchsize'; did you mean"),
        ("check -c f.yaml --set port=1 --block-size 7", GROUPS, "command line: kv_cache_config.tokens_per_block"),
        ("check -c f.yaml --set port=1", "prot: 1", "f.yaml: unknown key 'prot'"),
        ("check -c f.yaml --set model.name=a", GROUPS, "cannot set model.name, since model is not a section"),
        ("check -c f.yaml --set 'port=1\nhostname: a'", GROUPS, "--set port takes one value"),
        ("check -c f.yaml --set models.1.port=1", GROUPS, "--set models.1.port needs a file that lists models"),
        ("check -c f.yaml --set models.3.dtype=fp16", MODELS, "--set models.3.dtype should be models.ENTRY.KEY"),
        ("check -c f.yaml --set models.1.port=1", MODELS, "--set: models entry 1 ('Chat'): all the models share port"),
        ("check -c f.yaml --set revision=a", MODELS, "--set revision is for one model"),
        ("bench --url localhost:1 --set port=1", "", "--set needs a cluster's file"),
        ("generate m hi --set max_batchsize=1", "", "--set: unknown key 'max_batchsize'"),
        ("generate m hi --output o --url localhost:1 --set port=1", "", "--set does not go with --url"),
    ],
)
def test_a_mistake_is_blamed_on_where_it_was_made(command, line, file, message):
    assert refusal(command, line, file).startswith(message)


@pytest.mark.parametrize("start", ["serve m", "disaggregated -c f.yaml"])
def test_vllms_flags(command, start):
    config, no_effect = command(
        f"{start} --max-model-len 32K --max-num-seqs 16 --max-num-batched-tokens 2.5k --gpu-memory-utilization 0.8 "
        "-tp 2 -pp 3 -q fp8 --block-size 16 --no-enable-prefix-caching --enforce-eager --no-async-scheduling "
        "--enable-auto-tool-choice --tool-call-parser llama3_json",
        "model: m",
    )
    worker, cache = workers(config)[1], config.kv_cache_config
    assert (worker.max_seq_len, worker.max_batch_size, worker.max_num_tokens) == (32768, 16, 2500)
    assert (worker.kv_memory_fraction, cache.tokens_per_block, cache.enable_block_reuse) == (0.8, 16, False)
    assert (worker.tensor_parallel_size, worker.pipeline_parallel_size, worker.quantization) == (2, 3, "fp8")
    assert (worker.use_cuda_graph, worker.overlaps(True), config.tool_parser) == (False, False, "llama3")
    assert not no_effect


def test_vllms_flags_can_undo_a_files_keys(command):
    line = "serve m --config f.yaml --max-model-len -1 --no-enforce-eager --enable-auto-tool-choice"
    config, _ = command(line, "{max_seq_len: 9, use_cuda_graph: false, tool_parser: off}")
    assert (config.max_seq_len, config.use_cuda_graph, config.tool_parser) == (None, True, "auto")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve m --allowed-origins x", "use --set cors_origins=VALUE"),
        ("serve m --limit-mm-per-prompt.image 1", "use --set limit_mm_per_prompt.image=VALUE"),
        ("serve m --speculative-config {}", "use --set speculative_config.decoding_type=TYPE"),
        ("serve m --swap-space=4", "`kv_cache_config.host_cache_size`"),
        ("serve m --no-enable-chunked-prefill", "prefill is always chunked"),
        ("serve m --no-enable-lora", "use --set enable_lora=false"),
        ("serve m --max-logprobs 5", "there is no such setting"),
        ("serve m --max-num-partial-prefills 2", "no key has that name either"),
        ("serve m --max-num-seq 2", "did you mean --max_num_seqs?"),
        ("serve m --launcher ray", "launcher is a key of a cluster's file"),
        ("serve --model m", "give the model first"),
        ("serve m -dp 2", "`num_instances`"),
        ("serve m -O3", "torch.compile is not used"),
        ("disaggregated -c f.yaml -cc {}", "torch.compile is not used"),
        ("disaggregated -c f.yaml --trust-remote-code", "it would have no effect"),
        ("check -c f.yaml --num-instances 2", "use --set generation_servers.num_instances=VALUE"),
        ("bench -c f.yaml --max-model-len 9", "use --set max_seq_len=VALUE"),
        ("eval -c f.yaml -q fp8", "use --quantization"),
        ("generate m hi --kv-cache-dtype fp8", "use --kv_storage_dtype"),
    ],
)
def test_another_flag_names_ours_or_says_that_there_is_none(command, line, advice):
    assert advice in refusal(command, line)


def test_no_flag_of_vllms_is_taken_for_a_typo(command):
    flags = {flag for option in baton.commands["serve"].params for flag in (*option.opts, *option.secondary_opts)}
    others = "max_num_active_seqs ssl_ciphers ssl_cert_reqs allowed_headers enable_lora_bias tool_server model_weights"
    names = {*vllm_keys.RENAMED, *vllm_keys.ADVICE, *others.split(), "quantization_config", "reasoning_parser_plugin"}
    lines = [f"serve m --{name}" for name in names if f"--{name}" not in flags]
    assert [line for line in lines if "did you mean" in refusal(command, line)] == []


@pytest.fixture
def check(command, tiny, monkeypatch, capsys):
    """Returns what `baton check` prints for a file's keys, on a machine with no driver."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(gpus, "find_gpus", list)

    def check(keys, flags=""):
        listed = {"models": [{"model": str(tiny), **entry} for entry in keys.get("models", [])]}
        command(
            f"check -c f.yaml {flags}", yaml.safe_dump(keys | (listed if "models" in keys else {"model": str(tiny)}))
        )
        return capsys.readouterr().out

    return check


@pytest.mark.parametrize(
    ("keys", "flags", "shown"),
    [
        ({"device": "cuda", "tp_size": 2}, "", "tp2pp1, GPU 2+3"),
        ({"generation_servers": {"gpus": [10**9]}, "kv_cache_config": {"max_tokens": 10**12}}, "", "GPU 1000000000"),
        ({"device": "cuda", "generation_servers": {"urls": ["localhost:1"]}}, "--launch", "localhost:1   GPU 1"),
        ({"models": [{"served_model_name": "a", "device": "cuda"}, {"served_model_name": "b"}]}, "", "GPU 3"),
        ({"launcher": "ray", "device": "cuda"}, "", "a Ray actor"),
    ],
)
def test_a_file_for_gpus_is_checked_without_one_and_gets_no_memory_figures(check, keys, flags, shown):
    printed = check(keys, flags)
    assert shown in printed and "not checked" in printed and not re.search(r"GiB|\d blocks|memory cuts", printed)


def test_a_file_for_cpus_is_checked_in_full(check):
    assert "GiB" in (printed := check({})) and "not checked" not in printed


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tp_size": 64}, "attention heads"),
        ({"context_servers": {"dtype": "fp16"}, "generation_servers": {"dtype": "bf16"}}, "they must agree"),
        ({"launcher": "ray", "gpus": [0]}, "Ray chooses the GPUs"),
        ({"models": [{"pp_size": 64}]}, "pipeline_parallel_size is 64"),
    ],
)
def test_a_mistake_in_a_file_for_gpus_still_fails(check, keys, message):
    with pytest.raises(SetupError, match=message):
        check({"device": "cuda", **keys})


def test_cards_that_are_visible_are_never_assumed(check, monkeypatch):
    monkeypatch.setattr(gpus, "find_gpus", lambda: [Gpu(0, "card", 40 << 30)])
    assert "not checked" not in check({"device": "cuda"})
    with pytest.raises(SetupError, match="the visible GPUs are 0 to 0"):
        check({"gpus": [1]})


def test_a_file_that_was_checked_without_its_gpus_does_not_start(check):
    check({"device": "cuda"})
    with pytest.raises(SetupError, match="no NVIDIA driver"):
        plan_and_fetch(read_file(Path("f.yaml"), set(), launch=False), set())
