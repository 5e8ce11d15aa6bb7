"""TensorRT-LLM's keys and flags, over its releases: each is mapped, listed as having no effect, or refused by name."""

import re
from pathlib import Path

import click
import pytest

from baton.cli.main import baton
from baton.config import gpus, trtllm_keys
from baton.config.gpus import Gpu
from baton.config.plan import make_plan
from baton.config.schema import ClusterConfig, validate
from baton.config.url_plan import plan_urls
from baton.config.yaml_file import parse_yaml
from baton.errors import SetupError
from baton.host import Host, this_host

ROOT = Path(__file__).parents[2]
GIB = 1 << 30
NGRAM = "speculative_config: {decoding_type: NGram, %s}"


def read(text, no_effect=None):
    return validate(ClusterConfig, parse_yaml(text, "file"), "file", set() if no_effect is None else no_effect)


SPELLINGS = [
    (
        "pytorch_backend_config: {use_cuda_graph: true, cuda_graph_batch_sizes: [1, 8], kv_cache_dtype: half,"
        " cuda_graph_padding_enabled: false, load_format: AUTO}",
        "use_cuda_graph: true\ncuda_graph_config: {batch_sizes: [1, 8], enable_padding: false}\n"
        "kv_cache_config: {dtype: float16}",
    ),
    (
        "context_servers: {cuda_graph_max_batch_size: '8'}",
        "context_servers: {cuda_graph_config: {max_batch_size: 8}}",
    ),
    ("cuda_graph_config: {padding_enabled: 'False'}", "cuda_graph_config: {enable_padding: false}"),
    (
        "kv_cache_dtype: fp32\nkv_cache_config: {max_tokens: 64}",
        "kv_cache_config: {dtype: float32, max_tokens: 64}",
    ),
    ("kv_cache_dtype: FP8", "kv_cache_config: {dtype: fp8}"),
    ("kv_cache_dtype: FP16\nkv_cache_config: {dtype: float16}", "kv_cache_config: {dtype: float16}"),
    (
        "build_config: {max_seq_len: 99, max_input_len: 9, plugin_config: {tokens_per_block: 64}}",
        "max_seq_len: 99\nkv_cache_config: {tokens_per_block: 64}",
    ),
    ("disable_mm_encoder: true", "limit_mm_per_prompt: {image: 0}"),
    ("disable_mm_encoder: false\nmultimodal_config: {encoder_cache_max_bytes: 9}", "encoder_cache_size: 9"),
    ("tp_size: 2\npp_size: '4'", "tensor_parallel_size: 2\npipeline_parallel_size: 4"),
    ("hf_revision: 0123456\nserved_model_name: 3.10", "revision: '0123456'\nserved_model_name: '3.10'"),
    ("tool_parser: Qwen3\nreasoning_parser: DeepSeek-R1", "tool_parser: hermes\nreasoning_parser: think"),
    ("cache_transceiver_config: {backend: Ucx}", "cache_transceiver_config: {backend: default}"),
    ("max_seq_len: none\ndtype: 'NULL'\npytorch_backend_config: None\nkv_cache_dtype:", ""),
    ("enable_prompt_adapter: 'false'\nquant_config: {quant_algo: None}\ncheckpoint_format: HF", ""),
    ("context_servers: {urls: [' HTTP://A:1/', 'https://b:2']}", "context_servers: {urls: ['a:1', 'b:2']}"),
    (NGRAM % "prompt_lookup_num_tokens: 4, is_use_oldest: true", NGRAM % "max_draft_len: 4"),
    (
        "speculative_config: {decoding_type: Draft_Target, speculative_model_dir: d}",
        "speculative_config: {decoding_type: DraftTarget, speculative_model: d}",
    ),
    (
        "speculative_config: {decoding_type: EAGLE, pytorch_weights_path: d, eagle3_one_model: 'no',"
        " greedy_sampling: true, dynamic_tree_max_topK: 4}",
        "speculative_config: {decoding_type: Eagle3, speculative_model: d, eagle3_one_model: false}",
    ),
]


@pytest.mark.parametrize(("theirs", "ours"), SPELLINGS, ids=lambda text: text[:24])
def test_another_spelling_reads_like_ours(theirs, ours):
    assert read(theirs).model_dump(exclude_unset=True) == read(ours).model_dump(exclude_unset=True)


def test_none_in_lower_case_does_not_turn_the_api_key_off():
    assert read("api_key: none").api_key == "none"


def test_keys_without_effect_are_listed_once_wherever_they_stand(tiny):
    text = """
        model: m
        pytorch_backend_config: {autotuner_enabled: false}
        print_iter_log: true
        cache_transceiver_config: {kv_transfer_timeout_ms: 600000, max_tokens_in_buffer: 8}
        context_servers: &group
          enable_lm_head_tp_in_adp: true
          moe_config: {backend: CUTLASS}
          kv_cache_config: {onboard_blocks: true}
          speculative_config: {decoding_type: ngram, is_keep_all: true}
        generation_servers: *group
    """
    plan = make_plan(read(text, no_effect := set()), tiny, Host(2, 16 * GIB), no_effect)
    assert plan.notes == [
        "these keys have no effect: autotuner_enabled, enable_lm_head_tp_in_adp, is_keep_all, "
        "kv_transfer_timeout_ms beyond 240000, max_tokens_in_buffer, moe_config, onboard_blocks, print_iter_log"
    ]
    assert plan.launched[0].settings.transfer_timeout_seconds == 240


def test_a_groups_drafter_and_graphs_replace_the_top_levels():
    config = read(
        NGRAM
        % "max_matching_ngram_size: 3"
        + "\ncuda_graph_config: null\ncontext_servers: {speculative_config: null}\ngeneration_servers:"
        " {speculative_config: {decoding_type: Eagle3, speculative_model: d}, cuda_graph_config: {max_batch_size: 8}}"
    )
    context, generation = (group.over(config) for group in config.groups.values())
    assert (context.speculative_config, context.cuda_graph_config.batch_sizes) == (None, [])
    assert (generation.speculative_config.decoding_type, generation.cuda_graph_config.batch_sizes) == ("Eagle3", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("speculative_config: {max_window_size: 1, decoding_type: Lookahead}", "'Lookahead' is not supported, only"),
        ("speculative_config: {decoding_type: MTP, num_nextn_predict_layers: 1, max_draft_len: 2}", "they differ"),
        (NGRAM % "num_nextn_predict_layers: 1", "num_nextn_predict_layers is for MTP"),
        ("context_servers: {speculative_config: {decoding_type: Medusa}}", "decoding_type 'Medusa' is not supported"),
        ("speculative_config: {decoding_type: ngrams}", "did you mean 'ngram'?"),
        ("speculative_config: {decoding_type: [a]}", "decoding_type ['a'] is not supported"),
        ("speculative_config: {max_draft_len: 3}", "decoding_type is missing"),
        ("speculative_config: NGram", "speculative_config should be a section"),
        ("speculative_config: {decoding_type: Eagle3}", "Eagle3 needs speculative_model,"),
        (NGRAM % "max_draft_len: 0", "max_draft_len should be greater than or equal to 1"),
        (NGRAM % "max_matching_ngram_size: 65", "less than or equal to 64"),
        (NGRAM % "max_draft_length: 3", "did you mean 'max_draft_len'?"),
        (NGRAM % "speculative_model_dir: d", "is for DraftTarget or Eagle3, and decoding_type is NGram"),
        (NGRAM % "max_draft_len: 3, prompt_lookup_num_tokens: 4", "another name for max_draft_len, and the two differ"),
        (NGRAM % "greedy_sampling: false", "greedy_sampling False is not supported"),
        ("max_draft_len: 3", "it belongs under speculative_config"),
        ("quant_config: {quant_algo: FP8}", "quant_config is not supported; serve a quantized checkpoint"),
        ("generation_servers: {grpc: true}", "generation_servers: grpc is not supported"),
        ("pytorch_backend_config: {load_format: dummy}", "load_format 'dummy' is not supported"),
        (
            "kv_cache_dtype: nvfp4",
            "kv_cache_config.dtype should be 'auto', 'bfloat16', 'float16', 'float32', 'int8' or 'fp8', not 'nvfp4'",
        ),
        ("kv_cache_config: {max_attention_window: [512]}", "max_attention_window is not supported"),
        ("disagg_cluster: {cluster_uri: unused}", "list the workers under urls"),
        ("pytorch_backend_config: {use_cuda_grpah: true}", "did you mean 'use_cuda_graph'?"),
        ("enable_autotunner: true", "'enable_autotunner'; `baton schema` lists the keys"),
        ("pytorch_backend_config: true", "pytorch_backend_config must be a section"),
        ("pytorch_backend_config: &a {pytorch_backend_config: *a}", "unknown key 'pytorch_backend_config'"),
        ("kv_cache_config: 3\nkv_cache_dtype: auto", "kv_cache_config must be a section"),
        ("use_cuda_graph: true\npytorch_backend_config: {use_cuda_graph: false}", "the two differ"),
        ("context_servers: {urls: ['a:99999']}", "should be host:port"),
    ],
    ids=lambda text: text[:40],
)
def test_a_refusal_names_its_cause(text, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        read(text)


@pytest.mark.parametrize("start", ["serve org/m", "org/m"])
def test_the_flags_of_a_workers_script(command, start):
    config, no_effect = command(
        f"{start} --host localhost --port 8001 --backend pytorch --tp_size 2 --pipeline_parallel_size 3 --ep_size 2"
        " --max_batch_size 8 --max-beam-width 1 --free_gpu_memory_fraction 0.3 --kv_cache_dtype auto --hf_revision r"
        " --trust_remote_code --enable_chunked_prefill --no-telemetry --num_postprocess_workers 4 --log_level info"
        " --generation-config trtllm --server_role CONTEXT --extra_llm_api_options f.yaml"
        " --set kv_cache_config.max_tokens=640 --set max_batch_size=4 --set print_iter_log=true",
        "tensor_parallel_size: 8\nmax_seq_len: 77\nkv_cache_config: {free_gpu_memory_fraction: 0.9, dtype: fp32}",
    )
    assert (config.model, config.port, config.revision, config.server_role) == ("org/m", 8001, "r", "context")
    assert (config.tensor_parallel_size, config.pipeline_parallel_size, config.log_level) == (2, 3, "info")
    assert config.moe_expert_parallel_size == 2
    assert (config.max_batch_size, config.max_seq_len, config.free_gpu_memory_fraction) == (4, 77, 0.3)
    assert config.kv_cache_config.model_dump(exclude_unset=True) == {"dtype": "auto", "max_tokens": 640}
    assert " ".join(sorted(no_effect)) == (
        "backend enable_chunked_prefill max_beam_width "
        "num_postprocess_workers print_iter_log telemetry trust_remote_code"
    )


def test_the_flags_of_a_routers_script(command):
    line = "disaggregated --config_file f.yaml -t 9 -r 7 -l debug -s generation_first --metrics-log-interval 0"
    config, no_effect = command(line, "model: m")
    assert (config.request_timeout, config.log_level, no_effect) == (
        7,
        "debug",
        {"schedule_style", "metrics_log_interval"},
    )


def test_every_hidden_flag_is_a_key_that_is_sorted():
    known = {*trtllm_keys.NO_EFFECT, *trtllm_keys.UNSUPPORTED, *trtllm_keys.RENAMED}
    options = [option for name in ("serve", "disaggregated") for option in baton.commands[name].params]
    hidden = {option.name for option in options if getattr(option, "hidden", False)}
    assert len(hidden) > 30 and hidden <= known


@pytest.mark.parametrize(
    ("line", "file", "message"),
    [
        ("serve m --grpc", "", "command line: grpc is not supported"),
        ("serve m --generation_config mine", "", "generation_config should be 'auto' or 'trtllm'"),
        ("serve m --kv_cache_dtype nvfp4", "", "not 'nvfp4'"),
        ("serve m --server_role MM_ENCODER", "", "'generation' or 'encoder'"),
        ("serve m --tp_size 16 --config f.yaml", "pp_size: 8", "128, above the limit of 64 ranks"),
        ("serve m --set max_batch_size", "", "--set takes KEY=VALUE"),
        ("serve m --set max_batchsize=1", "", "--set: unknown key 'max_batchsize'"),
        ("sevre m", "", "No such command"),
        ("disaggregated -c f.yaml -m etcd.yaml", "model: m", "metadata_server_config_file is not supported"),
        ("disaggregated -c f.yaml", "", "names no model; add"),
        ("check -c f.yaml --launch", "context_servers: {urls: ['localhost:1']}", "names no model to launch"),
        ("check -c f.yaml --revision r", "context_servers: {urls: ['localhost:1']}", "workers choose the revision"),
    ],
)
def test_a_command_line_that_cannot_work(command, line, file, message):
    with pytest.raises((SetupError, click.UsageError), match=re.escape(message)):
        command(line, file)


@pytest.mark.parametrize(("more", "file"), [("--server_role generation", ""), ("", "cache_transceiver_config: {}")])
def test_a_server_meant_for_one_role_may_fill_its_step_with_decodes(command, tiny, more, file):
    def plan(more, file):
        config, _ = command(f"serve m --max_batch_size 64 --max_num_tokens 64 --config f.yaml {more}", file)
        return make_plan(config, tiny, Host(2, 16 * GIB), set(), joinable=True)

    assert plan(more, file).notes == []
    with pytest.raises(SetupError, match="no room for prefill"):
        plan("", "")


def test_check_says_what_it_can_without_a_model(command, capsys):
    command("check -c f.yaml", "backend: pytorch\ngeneration_servers: {urls: ['localhost:1', 'localhost:2']}")
    printed = capsys.readouterr().out
    for part in ("whichever localhost:1 serves", "starts 1", "joins localhost:1, localhost:2", "no effect: backend"):
        assert part in printed


def test_launched_servers_share_the_machine_and_agree(tiny, monkeypatch):
    monkeypatch.setattr("baton.config.plan.this_host", lambda: Host(6, 16 * GIB))
    monkeypatch.setattr("baton.config.url_plan.is_local", lambda host: host == "localhost")
    config = read(f"""
        model: {tiny}
        api_key: k
        use_cuda_graph: false
        context_servers: {{urls: ['localhost:1', 'localhost:2'], max_seq_len: 64}}
        generation_servers:
          urls: ['localhost:2', 'localhost:3', 'far.invalid:4']
          kv_cache_config: {{tokens_per_block: 16, max_tokens: 1000000000}}
    """)
    made = plan_urls(config, no_effect := set(), with_weights=False)
    servers = [ClusterConfig.model_validate(keys) for keys in made.servers.values()]
    assert [(s.port, s.max_seq_len, s.num_threads) for s in servers] == [(1, 64, 2), (2, None, 2), (3, None, 2)]
    assert {(s.api_key, s.kv_cache_config.tokens_per_block) for s in servers} == {("k", 16)}
    token_bytes = make_plan(config, tiny, this_host(), set()).model.kv_layout(16, "bfloat16").block_bytes // 16
    assert 4 * GIB < sum(server.kv_cache_config.max_tokens for server in servers) * token_bytes < 16 * GIB
    assert "localhost:2: free memory cuts" in made.summary and no_effect == {"use_cuda_graph"}
    (note,) = make_plan(made.router, tiny, this_host(), set()).notes
    assert note.startswith("generation_servers are joined, and keep their own")


def test_the_gpu_example_gives_each_worker_a_card_however_it_is_started(tiny, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(gpus, "find_gpus", lambda: [Gpu(0, "card", 40 * GIB), Gpu(1, "card", 40 * GIB)])
    keys = parse_yaml((ROOT / "configs" / "gpu.yaml").read_text(), "gpu.yaml") | {"model": str(tiny)}
    plan = make_plan(validate(ClusterConfig, keys, "file", set()), tiny, Host(2, 16 * GIB), set())
    devices = [worker.settings.engine.device for worker in plan.launched]
    assert [(device.gpu, max(device.graph_sizes, default=0)) for device in devices] == [(0, 0), (1, 128)]
    keys["generation_servers"]["urls"] = ["localhost:1"]
    made = plan_urls(validate(ClusterConfig, keys, "file", set()), set(), with_weights=False)
    assert (made.router.context_servers.gpus, made.servers["localhost", 1]["gpus"]) == ([0], [1])
