"""`trtllm-serve`'s way of working, with real processes: a server for each worker, and a router that joins them."""

import json
import shutil
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from baton.protocol.messages import PROTOCOL_VERSION
from benchmarks.trtllm_files import BODY, on_free_ports, try_file
from tests.support.requests import EXACT, HELLO, PERSON, bits, guided_by
from tests.support.servers import BATON, FORCED_HANDOFF, Server, free_port_range, is_gone, wait_until
from tests.support.tiny_model import write_tiny_model

CONFIGS = Path(__file__).parents[2] / "configs"
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
NEXT_VERSION = "import baton.protocol.messages as m; m.PROTOCOL_VERSION += 1; from baton.__main__ import main; main()"

# The keys that TensorRT-LLM's own test files use, saved on Windows.
WINDOWS_FILE = """\
model: some/other-model
backend: "PyTorch"
free_gpu_memory_fraction: "0.3"
use_cuda_graph: False
enable_autotuner: False
disable_overlap_scheduler: True
conditional_disagg_config: {max_local_prefill_length: 10}
context_servers:
  num_instances: 1
  max_batch_size: 1
  max_num_tokens: 100
  enable_attention_dp: false
  cuda_graph_config: {batch_sizes: [1, 5000], enable_padding: true}
  router: {type: load_balancing, use_tokens: True}
  cache_transceiver_config: {enable_cache_transceiver: True, backend: UCX}
  urls: ["http://localhost:9001"]
generation_servers:
  tensor_parallel_size: 1
  pipeline_parallel_size: 1
  max_seq_len: 2048
  print_iter_log: True
  cuda_graph_config: None
  kv_cache_config: {enable_block_reuse: False, enable_partial_reuse: False, event_buffer_max_size: 64}
  speculative_config:
    {decoding_type: NGram, prompt_lookup_num_tokens: 3, max_matching_ngram_size: 2, is_public_pool: False}
"""


def router(folder, context, generation, *flags, command=BATON, **keys):
    """Starts `baton disaggregated`. `context` and `generation` are each a list of URLs, or a group's keys."""
    groups = [{"urls": group} if isinstance(group, list) else group for group in (context, generation)]
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"port": 0, **FORCED_HANDOFF, "context_servers": groups[0], "generation_servers": groups[1], **keys}
    (folder / "disagg.yaml").write_text(yaml.safe_dump(settings))
    env = {} if "--launch" in flags or not isinstance(context, list) else {"BATON_CACHE_DIR": str(folder / "cache")}
    return Server(folder, "disaggregated", "-c", "disagg.yaml", *flags, command=command, env=env)


def refusal(server):
    with server:
        assert server.process.wait() == 1 and "Traceback" not in server.output
        return server.output.splitlines()[-1]


def test_a_router_that_starts_first_learns_the_model_from_its_workers(tiny, plain, tmp_path):
    router_port = free_port_range(2)
    port = router_port + 1
    own, url = shutil.copytree(tiny, tmp_path / "worker" / "model"), f"localhost:{port}"
    flags = ["--host", "localhost", "--port", port, "--backend", "pytorch", "--tp_size", 1, "--pp_size", 1]
    flags += ["--extra_llm_api_options", CONFIGS / "worker.yaml", "--chat_template", TEMPLATE]
    timeouts = ["--server_start_timeout", 600, "--request_timeout", 600]
    with router(tmp_path, [plain.url], [url], *timeouts, port=router_port) as first:
        first.wait_for_output(f"Waiting for {url}")
        first.url = f"http://localhost:{router_port}"
        assert first.http("/health")[0] == 503
        with Server(own.parent, "serve", "model", *flags, "--served_model_name", "Zoë") as worker:
            assert first.ready().model == "Zoë"
            assert bits(first.complete(**BODY)) == bits(plain.complete(**BODY))
            assert worker.ready().total("blocks_received") > 0 == worker.total("prompt_tokens_computed")
            chat = {
                **EXACT,
                "logprobs": True,
                "messages": HELLO,
                "seed": 2,
                "max_tokens": 60,
                "response_format": guided_by(PERSON),
            }
            assert bits(first.complete(**chat)) == bits(worker.complete(**chat)) != bits(plain.complete(**chat))

            (own / "tokenizer.json").unlink()
            said = refusal(router(tmp_path / "late", [url], [url]))
            assert "cannot send the files of 'Zoë'" in said and "tokenizer.json" in said and "pass --model" in said


def test_a_url_in_both_groups_is_a_mixed_worker_and_the_routers_own_keys_win(plain, tmp_path):
    keys = {"served_model_name": "ours", "chat_template": TEMPLATE}
    with router(tmp_path, [plain.url], [plain.url], "--report_addr", "address", **keys) as server:
        assert server.ready().model == "ours"
        assert f"http://{(tmp_path / 'address').read_text()}" == f"{server.url}\n"
        assert len(server.workers()) == 2 and len({worker["pid"] for worker in server.workers()}) == 1
        assert bits(server.complete(**BODY)) == bits(plain.complete(**BODY))
        assert server.http("/tokenize", {"messages": HELLO}) == server.http("/tokenize", {"prompt": "[Hello]"})


def test_another_protocol_version_is_refused_with_both(plain, tmp_path):
    said = refusal(router(tmp_path, [plain.url], [plain.url], command=[sys.executable, "-c", NEXT_VERSION]))
    assert f"protocol version {PROTOCOL_VERSION}, and this process version {PROTOCOL_VERSION + 1}" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "flags", "named"),
    [
        (1, [], ["its model (weights", "of 'other'", "of '{tiny}'"]),
        (0, ["--kv_cache_dtype", "float32"], ["its KV dtype is", "is float32", "is bfloat16"]),
    ],
    ids=["weights", "KV dtype"],
)
def test_workers_that_differ_are_refused_with_both_values(tiny, plain, tmp_path, seed, flags, named):
    write_tiny_model(tmp_path / "other", seed)
    with Server(tmp_path, "serve", "other", "--port", 0, *flags) as other:
        said = refusal(router(tmp_path / "router", [other.ready().url], [plain.url]))
    assert all(part.format(tiny=tiny) in said for part in named), said


def test_a_worker_that_never_says_its_model_is_named(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{closed.getsockname()[1]}"
        assert refusal(router(tmp_path, [url], [url], "-t", 1)).endswith(f"after 1 s (--server_start_timeout): {url}")


@pytest.mark.slow
def test_a_group_without_urls_is_started_from_the_learned_model(plain, tmp_path):
    with router(tmp_path, {"num_instances": 1}, [plain.url]) as server:
        body = {**BODY, "prompt": "started from what was learned " * 9}
        assert bits(server.ready().complete(**body)) == bits(plain.complete(**body))
        assert server.total("prompt_tokens_computed", "context") > 0


def test_launch_serves_at_each_url_and_leaves_nothing(tiny, plain, tmp_path):
    first = free_port_range(2)
    both, only = f"localhost:{first}", f"localhost:{first + 1}"
    generation = {"urls": [both, only], "max_batch_size": 8, "max_num_tokens": 8}
    with router(tmp_path, [both], generation, "--launch", "--model", tiny, api_key="k") as server:
        assert bits(server.ready("k").complete(**BODY)) == bits(plain.complete(**BODY))
        children, server.url = server.children(), f"http://{only}"
        assert bits(server.complete(**BODY)) == bits(plain.complete(**BODY))
        server.headers = {}
        assert server.http("/v1/models")[0] == 401
    assert server.process.returncode == 0 and "Traceback" not in server.output
    wait_until(lambda: all(map(is_gone, children)), "every child is gone")


@pytest.mark.slow
def test_a_launched_server_is_started_again_and_dies_with_the_launcher(tiny, plain, tmp_path):
    example = on_free_ports(CONFIGS / "joined.yaml") | FORCED_HANDOFF
    (url,) = example["context_servers"]["urls"]
    (tmp_path / "joined.yaml").write_text(yaml.safe_dump(example))
    with Server(tmp_path, "disaggregated", "-c", "joined.yaml", "--launch", "--model", tiny) as server:
        psutil.Process(server.ready().workers("context")[0]["pid"]).parent().kill()
        server.wait_for_output(f"{url} has restarted, and joined again")
        assert bits(server.complete(**BODY)) == bits(plain.complete(**BODY))
        assert server.total("blocks_received", "generation") > 0
        children = server.children()
        server.process.send_signal(signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, children)), "every child is gone")


@pytest.mark.slow
def test_launch_names_a_server_that_cannot_start(tmp_path):
    model, port = write_tiny_model(tmp_path / "model"), free_port_range(1)
    url, config = f"127.0.0.1:{port}", json.loads((model / "config.json").read_text())
    with socket.create_server(("127.0.0.1", port)):
        said = refusal(router(tmp_path, [url], [url], "--launch", "--model", model))
    assert f"--launch cannot start {url}" in said and "already in use" in said
    (model / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 3}))
    said = refusal(router(tmp_path, [url], [url], "--launch", "--model", model))
    assert said.startswith(f"baton: error: {url}: ") and "no tensor" in said


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parallel", "theirs"])
def test_an_example_answers_as_one_plain_worker(tiny, plain, tmp_path, name):
    (tmp_path / "theirs.yaml").write_text(WINDOWS_FILE, "utf-8-sig", newline="\r\n")
    verdict, detail = try_file(
        (tmp_path if name == "theirs" else CONFIGS) / f"{name}.yaml", tiny, bits(plain.complete(**BODY)), tmp_path
    )
    assert verdict == "served" and detail.startswith("2 worker(s)"), detail
    assert ", 0 blocks" not in detail
