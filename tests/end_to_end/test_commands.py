"""The `baton` command as an operator meets it."""

import json
import os
import shlex
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
import trustme

from tests.end_to_end.commands import assert_one_line, run, run_here
from tests.support.hub import Hub
from tests.support.requests import EXACT, bits
from tests.support.servers import Server, free_port_range, is_gone, wait_until
from tests.support.tiny_encoders import write_encoder
from tests.support.tiny_model import CONFIG, write_tiny_model

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


@pytest.mark.parametrize("config", [path for path in CONFIGS if path.stem != "models"], ids=lambda path: path.name)
def test_check_prints_the_plan_of_every_example(config, tiny):
    done = run_here("check", "-c", config, "--model", tiny)
    assert done.returncode == 0 and str(tiny) in done.stdout and "http://localhost:8000" in done.stdout


def test_a_name_that_the_terminal_cannot_show(tiny, tmp_path):
    (tmp_path / "c.yaml").write_bytes("served_model_name: Zoë".encode())
    done = run("check", "-c", tmp_path / "c.yaml", "--model", tiny, env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "Zo\\xeb" in done.stdout


def test_a_taken_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(run("serve", tiny, "--port", taken.getsockname()[1]), "already in use")


def test_a_missing_model(tmp_path):
    assert_one_line(run_here("serve", tmp_path / "absent", "--port", 0), "is not a folder")
    with Hub(tmp_path) as hub:
        assert_one_line(
            run("serve", "nobody/nothing", "--port", 0, env=hub.env), "'nobody/nothing' is neither a folder"
        )


def test_ctrl_c_ends_a_download(tiny, tmp_path):
    with Hub(tmp_path, {"main": tiny}, stalls="model.safetensors") as hub:
        server = Server(tmp_path, "serve", Hub.REPO, "--port", 0, env=hub.env)
        wait_until(hub.is_stalling.is_set, "the weights are being fetched")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == -signal.SIGINT and "Traceback" not in server.output


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_download_cut_short_is_finished_and_then_needs_no_hub(tiny, tmp_path, is_mirror):
    check = ["check", "-c", CONFIGS[0], "--model", Hub.REPO]
    with Hub(tmp_path, {"main": tiny}, is_mirror=is_mirror) as hub:
        hub.broken = "generation_config.json"
        assert_one_line(run(*check, env=hub.env), "the hub did not supply it")
        hub.broken, hub.asked = None, []
        assert "2 layers" in run(*check, env=hub.env).stdout and "generation_config.json" in hub.asked
        hub.asked = []
        assert "2 layers" in run(*check, env=hub.env).stdout and not hub.asked


def forget(hub, *names):
    """Leaves the cache as another program would have, that never asked for these files."""
    cache = Path(hub.env["HF_HUB_CACHE"])
    for name in names:
        next(cache.glob(f"*/snapshots/*/{name}")).unlink()
    for marks in cache.glob("*/.no_exist"):
        shutil.rmtree(marks)


def test_a_partly_filled_cache_is_completed_or_says_what_it_lacks(tmp_path):
    model = write_tiny_model(tmp_path / "model", shards=2)
    (model / "generation_config.json").write_text("{}")
    locate = [sys.executable, "-c", f"from baton.models.locate import locate_model; print(locate_model({Hub.REPO!r}))"]

    def located(**env):
        return subprocess.run(locate, env={**os.environ, **hub.env, **env}, capture_output=True, text=True)

    with Hub(tmp_path, {"main": model}) as hub:
        snapshot = Path(located().stdout.strip())
        forget(hub, "generation_config.json", "model.safetensors.index.json", "model-1.safetensors")
        assert "the cache has no generation_config.json" in located(HF_HUB_OFFLINE="1").stderr
        assert located().returncode == 0 and sorted(os.listdir(snapshot)) == sorted(os.listdir(model))
        forget(hub)
        assert located(HF_HUB_OFFLINE="1").returncode == 0


def test_a_cross_encoder_that_another_program_cached_needs_no_hub(tmp_path):
    check = ["check", "-c", CONFIGS[0], "--model", Hub.REPO]
    model = write_encoder(tmp_path / "model", "BertForSequenceClassification")
    (model / "tokenizer_config.json").write_text("{}")
    with Hub(tmp_path, {"main": model}) as hub:
        assert run(*check, env=hub.env).returncode == 0
        forget(hub)
        assert "it gives scores" in run(*check, env={**hub.env, "HF_HUB_OFFLINE": "1"}).stdout


def test_a_repository_that_is_no_model(tmp_path):
    (empty := tmp_path / "empty").mkdir()
    with Hub(tmp_path, {"main": empty}) as hub:
        assert_one_line(run("serve", Hub.REPO, "--port", 0, env=hub.env), "'someone/tiny' has no config.json")


def test_a_revision_and_a_gated_model(tiny, tmp_path):
    revisions = {"main": tiny, "deep": write_tiny_model(tmp_path / "deep", num_hidden_layers=3, shards=2)}
    with Hub(tmp_path, revisions, token="hf_secret") as hub:
        check, env = ["check", "-c", CONFIGS[0], "--model", Hub.REPO], {**hub.env, "HF_TOKEN": "hf_secret"}
        assert "is gated" in run(*check, env=hub.env).stderr
        assert "2 layers" in run(*check, env=env).stdout
        assert "3 layers" in run(*check, "--revision", "deep", env=env).stdout
        assert "has no revision 'old'" in run(*check, "--revision", "old", env=env).stderr
        generate = ["generate", "hi", "--temperature", 1, "--out_prefix"]
        assert run(generate[0], Hub.REPO, *generate[1:], tmp_path / "a", "--revision", "deep", env=env).returncode == 0
    assert run_here(generate[0], revisions["deep"], *generate[1:], tmp_path / "b").returncode == 0
    assert (tmp_path / "a_0.txt").read_bytes() == (tmp_path / "b_0.txt").read_bytes() != b""
    assert_one_line(run_here("check", "-c", CONFIGS[0], "--model", tiny, "--revision", "deep"), "is a folder")


@pytest.mark.parametrize(
    ("changes", "named"),
    [({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"), ({"hidden_size": 10**10}, "too little memory")],
)
def test_a_model_that_cannot_be_served(tmp_path, changes, named):
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, **changes}))
    assert_one_line(run_here("serve", tmp_path, "--port", 0), named)


def test_weights_that_are_broken(tmp_path):
    (write_tiny_model(tmp_path) / "model.safetensors").write_bytes(b"cut short")
    assert_one_line(run("disaggregated", "-c", CONFIGS[0], "--model", tmp_path, "--port", 0), "model.safetensors")
    (write_tiny_model(tmp_path) / "config.json").write_text(json.dumps({**CONFIG, "num_hidden_layers": 3}))
    assert_one_line(run("serve", tmp_path, "--port", 0), "no tensor")


def test_mistyped_flags_keys_and_files(tiny, tmp_path):
    (tmp_path / "worker.yaml").write_text("max_num_token: 5")
    assert_one_line(run_here("serve", tiny, "--extra_llm_api_options", tmp_path / "worker.yaml"), "'max_num_tokens'?")
    assert_one_line(run("serve", tiny, "--max_batchsize", 1), "--max_batch_size")
    assert_one_line(run_here("serve", tiny, "--tp-size", 0), "tensor_parallel_size")
    assert_one_line(run_here("check", "-c", tmp_path / "two\nlines"), "No such file")


def test_it_prints_what_it_started_and_a_curl_line_that_works(split):
    for worker in split.workers():
        assert f"pid {worker['pid']}, {worker['host']}:{worker['port']}" in split.output
    assert ["transport", "nixl" if sys.platform == "linux" else "zmq"] in [
        line.split()[:2] for line in split.output.splitlines()
    ]
    _, url, *_, body = shlex.split(split.output.split("Try:\n")[1].splitlines()[0])
    assert split.http(url.removeprefix(split.url), body.encode())[0] == 200


def test_two_clusters_run_side_by_side_on_loopback_alone(split, plain):
    for server in (split, plain):
        server.complete(prompt="x")
        processes = [psutil.Process(server.process.pid), *server.children()]
        listening = [link for process in processes for link in process.net_connections() if link.status == "LISTEN"]
        assert {link.laddr.ip for link in listening} <= {"127.0.0.1", "::1"}
        assert len({link.laddr for link in listening}) > 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_workers_load_torch(split):
    split.complete(prompt="x", guided_regex="only workers", guided_decoding_backend="xgrammar")
    processes = [psutil.Process(split.process.pid), *split.children()]
    with_torch = {each.pid for each in processes if any("libtorch" in mapped.path for mapped in each.memory_maps())}
    assert with_torch == {worker["pid"] for worker in split.workers()}


def assert_nothing_is_left(server, how):
    children = server.children()
    os.killpg(server.process.pid, how)  # as a terminal does
    assert server.process.wait() == (-how if how == signal.SIGKILL else 0)
    wait_until(lambda: all(map(is_gone, children)), "every child is gone")
    assert "Traceback" not in server.output


def test_health_is_503_until_a_request_can_be_served_and_a_second_start_compiles_nothing(tiny, plain, tmp_path):
    port = free_port_range(1)
    with Server(
        tmp_path, "serve", tiny, "--port", port, env={"NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1"}
    ) as server:
        server.wait_for_output("Starting")
        server.url = f"http://localhost:{port}"
        assert server.http("/health")[0] == server.http("/v1/completions", {"prompt": "x"})[0] == 503
        assert not json.loads(server.http("/cluster_info")[1])["is_ready"]
        wait_until(lambda: server.http("/health")[0] == 200, "it is healthy")
        assert (loaded := server.output.count("data loaded from"))
        server.complete(prompt="x", top_p=0.5, logprobs=2, response_format={"type": "json_object"})
        assert server.output.count("data loaded from") == loaded and "saved to" not in server.output
        assert_nothing_is_left(server, signal.SIGINT)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_no_process_is_left_by_a_signal_during_the_start(tiny, tmp_path, how):
    with Server.cluster(tmp_path, tiny) as server:
        wait_until(lambda: len(server.children()) >= 3, "its children have started")
        assert_nothing_is_left(server, how)


def test_the_aggregated_example_moves_no_kv_and_leaves_no_process_when_killed(tiny, plain, tmp_path):
    file, body = CONFIGS[0].with_name("aggregated.yaml"), {**EXACT, "prompt": "whole " * 20, "seed": 1}
    with Server(tmp_path, "disaggregated", "-c", file, "--model", tiny, "--port", 0) as server:
        assert bits(server.ready().complete(**body)) == bits(plain.complete(**body))
        assert len(server.workers()) == 2 and server.total("blocks_received") == 0
        assert_nothing_is_left(server, signal.SIGKILL)


def test_tls(tiny, plain, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    authority.configure_trust(context := ssl.create_default_context())
    with Server.router(tmp_path, tiny, plain.url, plain.url, ssl_certfile="both.pem") as server:
        url = server.wait_for_output(r"Ready at (https://\S+)")[1]
        with urllib.request.urlopen(f"{url}/v1/completions", b'{"prompt": "x"}', context=context) as answer:
            assert json.load(answer)["usage"]["prompt_tokens"] == 1


def test_a_url_that_does_not_answer_is_named(tiny, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{closed.getsockname()[1]}"
        with Server.router(tmp_path, tiny, url, url) as router:
            assert router.wait_for_output(r"Still waiting for (.*)\.")[1] == url


def test_a_worker_that_does_not_match_is_refused_with_both_values(tiny, plain, split, tmp_path):
    def join(url, env=None, model=tiny):
        with Server.router(tmp_path, model, url, url, env) as router:
            assert router.process.wait() == 1
            return router.output.splitlines()[-1]

    launched = {"context_servers": {"urls": [plain.url]}, "kv_cache_config": {"tokens_per_block": 16}}
    with Server.cluster(tmp_path, tiny, **launched) as router:
        assert router.process.wait() == 1 and "tokens_per_block is 16, and the cluster's is 32" in router.output
    assert "another cluster secret" in join(plain.url, {"BATON_CLUSTER_SECRET": "not the secret of the others"})
    deeper, retokenized = write_tiny_model(tmp_path / "a", num_hidden_layers=3), write_tiny_model(tmp_path / "b")
    (retokenized / "tokenizer.json").write_text((tiny / "tokenizer.json").read_text().replace('"x":', '"xx":'))
    said = join(plain.url, model=deeper)
    assert "its model config is" in said and f"of {str(tiny)!r}, and the router's" in said and repr(str(deeper)) in said
    assert "its tokenizer is" in join(plain.url, model=retokenized)
    assert "is not a `baton serve`" in join(split.url)
