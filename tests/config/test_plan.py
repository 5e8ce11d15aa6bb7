"""From YAML to a plan."""

import json
import re
from dataclasses import astuple

import pytest

from baton.cli.common import read_cluster_file
from baton.cluster.secret import cluster_secret
from baton.config.plan import make_plan
from baton.config.summary import describe_plan
from baton.core_board import can_share_cores
from baton.errors import SetupError
from baton.host import Host, numa_cpus, this_host
from baton.router.settings import PHASES, Role
from baton.shared_memory import can_share
from tests.support.tiny_model import CONFIG

GIB = 1 << 30
CLEAN = """\
port: 9000
kv_cache_config:
  dtype: float16
cache_transceiver_config:
  backend: zmq
context_servers:
  num_instances: 2
generation_servers:
  urls:
    - localhost:8002
"""


@pytest.fixture
def plan(tmp_path, tiny):
    def plan(text, cores=8, free_bytes=16 * GIB, model=tiny, **host):
        path, no_effect = tmp_path / "cluster.yaml", set()
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return make_plan(
            read_cluster_file(path, no_effect, model="tiny"), model, Host(cores, free_bytes, **host), no_effect
        )

    return plan


def engines(plan):
    return [worker.settings.engine for worker in plan.launched]


def test_the_defaults_are_1x1_on_loopback(plan):
    made = plan("")
    assert (made.http.hostname, made.http.port) == ("localhost", 8000)
    assert [(w.settings.name, w.settings.host) for w in made.launched] == [
        ("context-0", "127.0.0.1"),
        ("generation-0", "127.0.0.1"),
    ]
    assert engines(made)[0].max_seq_len == CONFIG["max_position_embeddings"]


def test_launched_workers_stay_on_loopback_behind_a_public_router(plan):
    assert {worker.settings.host for worker in plan("hostname: 0.0.0.0").launched} == {"127.0.0.1"}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.upper(),
        CLEAN.replace("9000", '"9000"').replace("float16", "FP16").replace("localhost:8002", "http://localhost:8002/"),
        "---\n" + CLEAN + "max_seq_len: None\nmax_batch_size:\n",
        CLEAN.replace("  num_instances: 2", "  <<: {num_instances: 3}\n  num_instances: 2"),
    ],
    ids=["BOM", "UTF-16", "CRLF and blank lines", "capitals", "spellings", "nulls", "merge key"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(plan, saved):
    assert plan(saved) == plan(CLEAN)


def test_a_groups_own_value_wins_key_by_key(plan):
    context, generation = engines(
        plan(
            "max_batch_size: 8\nkv_cache_config: {max_tokens: 640, tokens_per_block: 64}\n"
            "generation_servers: {max_batch_size: 2, kv_cache_config: {max_tokens: 128}}"
        )
    )
    assert (context.max_batch_size, context.num_blocks, context.tokens_per_block) == (8, 10, 64)
    assert (generation.max_batch_size, generation.num_blocks, generation.tokens_per_block) == (2, 2, 64)


def test_a_default_bends_to_an_explicit_setting(plan):
    context, generation = engines(
        plan("generation_servers: {max_batch_size: 1000, kv_cache_config: {tokens_per_block: 16}}")
    )
    assert context.tokens_per_block == 16 and generation.max_num_tokens > 1000


@pytest.mark.parametrize(
    ("text", "cores", "threads"),
    [
        ("", 8, [4, 4]),
        ("context_servers: {num_instances: 2}", 8, [3, 3, 2]),
        ("context_servers: {num_instances: 3}", 2, [1, 1, 1, 1]),
        ("context_servers: {num_instances: 0}", 8, [8]),
        ("context_servers: {num_threads: 6}", 8, [6, 2]),
    ],
)
def test_the_cores_are_shared_out(plan, text, cores, threads):
    assert [worker.settings.threads for worker in plan(text, cores).launched] == threads


def test_the_pools_together_fit_in_memory_and_a_vast_model_does_not(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, "num_hidden_layers": 500}))
    made = plan("generation_servers: {num_instances: 3}", model=tmp_path)
    block_bytes = made.model.kv_layout(32, "bfloat16").block_bytes
    assert 10 * GIB < sum(engine.num_blocks for engine in engines(made)) * block_bytes < 14 * GIB
    with pytest.raises(SetupError, match=r"too little memory.*1\.00 GiB is available"):
        plan("", free_bytes=GIB, model=tmp_path)


def test_a_url_in_both_groups_is_one_worker_with_both_roles(plan):
    made = plan("context_servers: {urls: ['a:1']}\ngeneration_servers: {urls: ['a:1', '[::1]:2']}")
    assert [(w.address, w.roles) for w in made.joined] == [(("a", 1), set(PHASES)), (("::1", 2), {Role.GENERATION})]


@pytest.mark.parametrize(
    ("text", "limits", "is_warned"),
    [
        ("", (64, 512), False),
        ("max_num_tokens: 64", (16, 64), False),
        ("max_num_tokens: 1", (1, 1), False),
        ("max_batch_size: 1000", (1000, 4000), False),
        ("max_batch_size: 16\nmax_num_tokens: 64", (16, 64), False),
        ("max_batch_size: 17\nmax_num_tokens: 64", (17, 64), True),
    ],
)
def test_a_mixed_worker_keeps_room_for_prefill(plan, text, limits, is_warned):
    made = plan("context_servers: {num_instances: 0}\n" + text)
    assert [(engine.max_batch_size, engine.max_num_tokens) for engine in engines(made)] == [limits]
    assert any("over a quarter" in note for note in made.notes) == is_warned


def test_the_default_batch_bends_to_the_rows_for_prompt_tables(plan, registered):
    made = plan(f"max_prompt_embedding_table_size: 100\nprompt_adapters: {registered['prompt_adapters']}")
    assert {(engine.max_batch_size, engine.max_prompt_table_rows) for engine in engines(made)} == {(14, 7)}


def test_a_worker_of_one_role_may_fill_its_step_with_decodes(plan):
    assert plan("max_batch_size: 64\nmax_num_tokens: 64").notes == []


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("kv_cache_config: {max_tokens: 1000000000}", "free memory cuts kv_cache_config.max_tokens"),
        (
            "kv_cache_config: {max_tokens: 40000}\nscheduler_config: {capacity_scheduler_policy: GUARANTEED_NO_EVICT}",
            "2 chat(s) at once without a max_tokens",
        ),
        ("ucx_devices: eth0", "no effect: ucx_devices"),
        ("dtype: fp32\ngeneration_servers: {urls: ['a:1'], max_seq_len: 9}", "keep their own dtype, max_seq_len"),
    ],
)
def test_a_setting_that_does_less_than_it_says_gets_a_note(plan, text, note):
    assert note in describe_plan(plan(text))


def test_keys_without_effect_are_listed_once(plan):
    made = plan("backend: pytorch\ncontext_servers: {backend: pytorch, enable_autotuner: false}")
    assert made.notes == ["these keys have no effect: backend, enable_autotuner"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("contxt_servers: {}", "unknown key 'contxt_servers'; did you mean 'context_servers'?"),
        (
            "context_servers: {max_batchsize: 1}",
            "context_servers: unknown key 'max_batchsize'; did you mean 'max_batch_size'?",
        ),
        ("tokens_per_block: 32", "it belongs under kv_cache_config"),
        ("host: a", "did you mean 'hostname'?"),
        ("port: 1\nPort: 2", "line 2: the key 'port' appears twice"),
        ("port: !!bool 32", "line 1: '32' cannot be read as YAML's bool"),
        ("port: 2001-02-30", "line 1: '2001-02-30' cannot be read as YAML's timestamp"),
        ('debug_config: {output_dir: "a\\0"}', "output_dir should hold no NUL character"),
        pytest.param(f"port: 0x{'f' * 5000}", "cannot be read as YAML's int", id="a vast number"),
        ("port: many", "port should be a valid integer, not 'many'"),
        ("autoscaling: {ttft: 1, itl_ms: 1}", "autoscaling: unknown key 'ttft'; did you mean 'ttft_ms'?"),
        ("slo: {itl: 1}", "slo: unknown key 'itl'; did you mean 'itl_ms'?"),
        ("router_replicas: 2", "it belongs under ray"),
        ("1: a", "unknown key '1'"),
        ("max_num_tokens: 2000000", "should be less than or equal to 1048576, not 2000000"),
        ("request_timeout: 0", "request_timeout should be greater than 0, not 0"),
        ("port: yes", "port should be a number"),
        ("context_servers: 2", "context_servers should be a section"),
        ("context_servers:\n\tnum_instances: 2", "line 2"),
        ("cache_transceiver_config: {backend: pigeon}", "'default', 'nixl' or 'zmq', not 'pigeon'"),
        ("kv_cache_config: {tokens_per_block: 24}", "16, 32, 64 or 128"),
        ("tensor_parallel_size: 0", "tensor_parallel_size should be greater than or equal to 1"),
        ("tensor_parallel_size: 16\ncontext_servers: {pipeline_parallel_size: 8}", "128, above the limit of 64 ranks"),
        ("speculative_config: {decoding_type: MTP}", "prediction layer, and LlamaForCausalLM has none"),
        ("generation_servers: {num_instances: 0}", "at least 1"),
        ("generation_servers: {num_instances: 2, urls: ['a:1']}", "num_instances is 2, but urls lists 1"),
        ("generation_servers: {urls: [nowhere]}", "should be host:port"),
        (
            "context_servers: {dtype: fp16}\ngeneration_servers: {dtype: bf16}",
            "float16 for context_servers and bfloat16",
        ),
        ("hostname: localhost:8000", "with no scheme or port"),
        ("hostname: http://localhost", "with no scheme or port"),
        ("scheduler_config: {capacity_scheduler_policy: STATIC_BATCH}", "'guaranteed_no_evict' or 'max_utilization'"),
        ("context_servers: {num_instances: 0}\nmax_batch_size: 64\nmax_num_tokens: 64", "no room for prefill"),
        ("context_servers: {logits_processors: {a: b}}", "it belongs at the top level"),
        ("cors_origins: example.com", "like https://app.example.com"),
        ("ssl_keyfile: key.pem", "needs ssl_certfile"),
        ("ssl_certfile: /no/such.pem", "No such file"),
        ("guided_decoding_backend: outlines", "'auto', 'xgrammar' or 'llguidance'"),
        ("- a list", "key: value"),
        ("a: " + "[" * 5000, "nested too deeply"),
        (b"model: caf\xe9", "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named_in_one_line(plan, text, message):
    with pytest.raises(SetupError, match=re.escape(message)) as caught:
        plan(text)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "shares"),
    [
        ("", [(8, True, None)] * 2),  # one worker of a role would be kept to half of the machine
        ("context_servers: {num_threads: 3}", [(3, False, None), (8, True, None)]),
        ("context_servers: {tensor_parallel_size: 2}", [(3, False, None), (8, True, None)]),
        (
            "context_servers: {num_instances: 2}\ngeneration_servers: {num_instances: 2}",
            [(5, True, 0), (3, True, 2)] * 2,
        ),
    ],
)
def test_workers_share_the_cores_of_a_host_or_of_a_numa_node(plan, text, shares):
    launched = plan(text, shares_cores=True, numa_cores={0: 5, 2: 3}).launched
    assert [(w.settings.threads, w.settings.shares_cores, w.settings.numa_node) for w in launched] == shares


@pytest.mark.parametrize(
    ("text", "nodes"),
    [
        ("tp_size: 2", (0, 2)),
        ("tp_size: 2\npp_size: 2", (0, 0, 2, 2)),
        ("tp_size: 3", ()),
        ("tp_size: 2\nnum_threads: 5", ()),
    ],
)
def test_ranks_keep_to_numa_nodes_if_they_divide_among_them_and_fit(plan, text, nodes):
    made = plan(f"{text}\ncontext_servers: {{num_instances: 0}}", numa_cores={0: 4, 2: 4})
    assert made.launched[0].settings.engine.device.numa_nodes == nodes
    assert ("a rank on NUMA nodes 0+2" in describe_plan(made)) == bool(nodes)


def test_numa_nodes_count_only_the_cpus_that_may_be_used(tmp_path, monkeypatch):
    for node, cpu in (0, 0), (0, 1), (1, 2), (1, 3), (2, 4):
        (tmp_path / f"node{node}" / f"cpu{cpu}").mkdir(parents=True)
        (tmp_path / f"node{node}" / "cpulist").touch()
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 3})
    assert numa_cpus(tmp_path) == {0: {0, 1}, 1: {3}}


@pytest.mark.parametrize(
    ("text", "slo", "scaling"),
    [
        ("slo: {itl_ms: 50}\nautoscaling: {}", (None, 0.05), (None, None)),
        ("slo: {itl_ms: 50}\nautoscaling: {ttft_ms: 900, itl_ms: 40}", (0.9, 0.05), (0.9, 0.04)),
    ],
)
def test_the_autoscaler_and_the_policy_share_targets_unless_each_has_its_own(plan, text, slo, scaling):
    router = plan(text).router
    assert astuple(router.slo) == slo and astuple(router.autoscaling)[:2] == scaling


def test_a_containers_limits_count(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("3000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 1500\n")
    assert this_host(tmp_path) == Host(1, 2000, can_share(), can_share_cores(), this_host(tmp_path).numa_cores)
    (tmp_path / "memory.max").write_text("max\n")
    assert this_host(tmp_path).free_bytes > 3000


def test_an_unknown_home_is_a_missing_file():
    with pytest.raises(SetupError, match="cannot read ~nobody-at-all/secret: No such file"):
        cluster_secret(True, "~nobody-at-all/secret")


@pytest.mark.parametrize("word", ["none", "None", "off", "false"])
def test_a_parser_can_be_turned_off(plan, word):
    files = plan(f"reasoning_parser: {word}\ntool_parser: {word}").files
    assert (files.reasoning_parser, files.tool_parser) == ("off", "off")
    assert plan("reasoning_parser: null").files.reasoning_parser == "auto"


def test_smaller_limits_do_not_shrink_the_prefix_cache(plan):
    usual, small = (engines(plan(text))[0] for text in ("", "max_batch_size: 1\nmax_seq_len: 64"))
    assert small.num_blocks == usual.num_blocks and usual.overcommits


@pytest.mark.parametrize("where", ["router", "context_servers:\n  router"])
def test_use_tokens_is_refused_where_it_could_have_no_effect(plan, where):
    with pytest.raises(SetupError, match="use_tokens would have no effect"):
        plan(f"{where}: {{type: round_robin, use_tokens: true}}")


@pytest.mark.parametrize("key", ["api_key", "admin_key"])
@pytest.mark.parametrize("value", ["*hunter2", "!hunter2"])
def test_a_key_that_yaml_cannot_read_is_not_shown(plan, key, value):
    with pytest.raises(SetupError, match=f"{key} should be given once, in quotes$"):
        plan(f"{key}: {value}")


def tiers_of(cluster):
    return [astuple(worker.settings.engine.tiers)[:3] for worker in cluster.launched]


def test_tiers_are_off_unless_asked_for_and_take_sizes_as_people_write_them(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tiers_of(plan("port: 0")) == [(0, "", 0)] * 2
    keys = "kv_cache_config: {host_cache_size: 1.5 gib, disk_cache_path: kv}\n"
    keys += "context_servers: {kv_cache_config: {host_cache_size: 2e6}}"
    assert tiers_of(plan(keys)) == [(size, str(tmp_path / "kv"), 16 * GIB) for size in (2_000_000, 3 * GIB // 2)]
    assert not (tmp_path / "kv").exists()


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ("disk_cache_size: 5GB", "disk_cache_size has no effect without disk_cache_path"),
        ("disk_cache_path: kv, enable_block_reuse: false", "these keys have no effect: disk_cache_path"),
        ("disk_cache_path: kv, disk_cache_size: 0", "disk_cache_path has no effect, since disk_cache_size is 0"),
        ("host_cache_size: 0.5", "host_cache_size is 1 bytes, which holds nothing"),
        ("host_cache_size: 100", "host_cache_size is 100 bytes, which holds nothing"),
        ("host_cache_size: 100GB", "free memory cuts host_cache_size to 6.40 GiB"),
    ],
)
def test_a_tier_that_cannot_be_as_written_gets_a_note(plan, keys, note):
    cluster = plan(f"kv_cache_config: {{{keys}}}")
    assert note in describe_plan(cluster) and not any(path for _, path, _ in tiers_of(cluster))


@pytest.mark.parametrize("size", ["lots", "-1", "true", "[1]", ".inf", "5 parsecs"])
def test_a_bad_size_of_a_tier_is_refused(plan, size):
    with pytest.raises(SetupError, match="host_cache_size"):
        plan(f"kv_cache_config: {{host_cache_size: {size}}}")


def test_one_folder_has_one_limit(plan):
    with pytest.raises(SetupError, match="one folder has one limit"):
        plan("kv_cache_config: {disk_cache_path: kv}\ncontext_servers: {kv_cache_config: {disk_cache_size: 1GB}}")


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_a_pool_of_quantized_kv_has_more_blocks_in_the_same_memory(plan, dtype):
    usual, small = (plan(f"kv_cache_config: {{dtype: {each}}}", free_bytes=3 * GIB // 2) for each in ("auto", dtype))
    fewer, more = (each.launched[0].settings.engine.num_blocks for each in (usual, small))
    assert more / fewer == pytest.approx(4 * CONFIG["head_dim"] / (2 * CONFIG["head_dim"] + 4), rel=1e-3)
    sizes = [re.search(r"KV pool: .* in (\w+), up to ([\d.]+)", describe_plan(each)) for each in (usual, small)]
    assert sizes[1].groups() == (dtype, sizes[0][2])


def test_an_encoder_has_no_kv_to_quantize_and_says_so(plan, bert):
    planned = plan("kv_cache_config: {dtype: int8}", model=bert)
    assert {each.settings.engine.kv_dtype for each in planned.launched} == {planned.model.dtype}
    assert "kv_cache_config.dtype: int8 has no effect" in describe_plan(planned)
