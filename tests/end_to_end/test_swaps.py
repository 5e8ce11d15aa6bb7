"""Adapters and weights that change under a running cluster, and its pauses and sleep."""

import base64
import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import anthropic
import psutil
import pytest
import torch

from tests.end_to_end.operator_calls import ADMIN_KEY, API_KEY, call, operate
from tests.end_to_end.sabotage import BODIES, pids, stream
from tests.support.adapters import write_lora
from tests.support.families import rewrite
from tests.support.hub import Hub
from tests.support.requests import EXACT, HELLO, bits, cached_tokens
from tests.support.servers import Server, free_port_range, frozen, listening, wait_until
from tests.support.tiny_model import CONFIG, some_tokens, write_tiny_model

BODY = {**EXACT, "prompt": some_tokens(100), "max_tokens": 12, "seed": 1, "ignore_eos": True}
LONG = BODIES["sampled"]


@pytest.fixture(scope="module")
def cluster(tiny, loras, registered, tmp_path_factory):
    keys = {"lora_modules": {"whole": loras["whole"]}, "api_key": API_KEY, "admin_key": ADMIN_KEY}
    with Server.cluster(
        tmp_path_factory.mktemp("swaps"), tiny, worker_timeout_seconds=240, **keys, **registered
    ) as each:
        yield each.ready(API_KEY)
        assert "Traceback" not in each.output


@pytest.fixture
def server(cluster, tiny):
    """The cluster, awake and on its first weights."""
    operate(cluster, "/wake_up")
    swap(cluster, tiny)
    return cluster


def swap(server, folder, expect=200, **fields):
    return operate(server, "/admin/weights", {"model": str(folder), **fields}, expect)


def load(server, name, folder, expect=200, **fields):
    return operate(server, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), **fields}, expect)


def state(server):
    return operate(server, "/admin/weights", method="GET")


def answer(server, **changes):
    return bits(server.complete(**BODY | changes))


def kill(server, role):
    os.kill(pid := pids(server)[role], signal.SIGKILL)
    wait_until(lambda: all(worker["pid"] != pid for worker in server.workers()), "the router has noticed")


@contextmanager
def held_midway(server, work):
    """Runs `work`, whose request the generation worker holds 50 tokens into its answer until the block ends."""
    (gate := server.folder / f"gate-{len(LONG['prompt']) + 50}").touch()
    before = server.total("tokens_generated")
    running = (client := ThreadPoolExecutor(1)).submit(work)
    try:
        wait_until(lambda: server.total("tokens_generated") >= before + 50, "it is under way")
        yield running
    finally:
        gate.unlink()
        client.shutdown(wait=False)


def test_every_trainers_route_needs_the_admin_key(server, split):
    for path in "/admin/weights", "/v1/load_lora_adapter", "/pause", "/sleep", "/update_weights_from_disk", "/wake_up":
        assert call(server, path, {})[0] == 401 and call(split, path, {})[0] == 403
    password = base64.b64encode(f"trainer:{ADMIN_KEY}".encode()).decode()
    info = call(server, "/server_info?config_format=json", Authorization=f"Basic {password}")[1]
    assert info["vllm_config"]["lora_config"] == {"max_loras": 8, "max_lora_rank": 64}
    assert info["vllm_config"]["model_config"]["logprobs_mode"] == "raw_logprobs"
    assert call(server, "/is_paused", Authorization="Basic ?")[0] == 401


def test_a_rollout_has_the_token_ids_that_trainers_ask_for(server):
    (choice,) = server.complete(**BODY, return_tokens_as_token_ids=True)["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    assert choice["prompt_token_ids"] == BODY["prompt"]
    chat = server.complete(
        messages=HELLO, logprobs=True, return_tokens_as_token_ids=True, return_token_ids=True, max_tokens=2
    )
    assert chat["prompt_token_ids"] == call(server, "/tokenize", {"messages": HELLO}, **server.headers)[1]["tokens"]
    assert chat["choices"][0]["logprobs"]["content"][0]["token"] == f"token_id:{chat['choices'][0]['token_ids'][0]}"


def test_an_adapter_is_listed_and_chosen_in_every_api(server):
    assert [(card.id, getattr(card, "parent", None)) for card in server.client.models.list()][1:] == [
        ("whole", server.model)
    ]
    assert {card.max_model_len for card in server.client.models.list()} == {CONFIG["max_position_embeddings"]}
    claude = anthropic.Anthropic(base_url=server.url, api_key=API_KEY)

    def texts(model):
        chat = server.client.chat.completions.create(model=model, messages=HELLO, max_tokens=20, temperature=0)
        response = server.client.responses.create(model=model, input=HELLO, max_output_tokens=20, temperature=0)
        message = claude.messages.create(model=model, messages=HELLO, max_tokens=20, extra_body={"temperature": 0})
        assert chat.model == response.model == message.model == model
        assert claude.messages.count_tokens(model=model, messages=HELLO).input_tokens == chat.usage.prompt_tokens
        return {chat.choices[0].message.content, response.output_text, message.content[0].text}

    (adapted,), (base,) = texts("whole"), texts(server.model)
    assert adapted != base
    padded = json.dumps(BODY | {"model": "whole"}).encode() + b" " * (2 << 20)  # which a helper process reads
    assert bits(json.loads(server.http("/v1/completions", padded)[1])) == answer(server, model="whole")


def test_other_weights_under_an_old_name_get_none_of_its_kv(server, trained, loras, retrained, tmp_path):
    swap(server, trained)
    shutil.copytree(loras["small"], folder := tmp_path / "adapter")
    assert load(server, "policy", folder) == "Success: LoRA adapter 'policy' added successfully."
    assert answer(server, model="policy") == answer(retrained, model="small")
    assert cached_tokens(server.complete(**BODY, model="policy")) > 0
    shutil.copytree(loras["tall"], folder, dirs_exist_ok=True)
    assert "unload it first" in load(server, "policy", folder, 400)
    assert answer(server, model="policy") == answer(retrained, model="small")
    load(server, "policy", folder, load_inplace=True)
    fresh = server.complete(**BODY, model="policy")
    assert cached_tokens(fresh) == 0 and bits(fresh) == answer(retrained, model="tall")
    operate(server, "/unload_lora_adapter", {"lora_name": "policy"})
    assert server.http("/v1/completions", BODY | {"model": "policy"})[0] == 404
    assert "no adapter is named" in operate(server, "/v1/unload_lora_adapter", {"lora_name": "policy"}, 404)


@pytest.mark.slow
def test_an_adapter_comes_from_the_hub_at_the_start_and_later(trained, loras, retrained, tmp_path):
    with Hub(tmp_path, {"main": Path(loras["small"])}) as hub:
        env = hub.env | {"BATON_ADMIN_KEY": ADMIN_KEY}
        with Server.serve(tmp_path, trained, "--lora-modules", f"first={Hub.REPO}", env=env) as server:
            load(server.ready(), "later", Hub.REPO)
            assert answer(server, model="first") == answer(server, model="later") == answer(retrained, model="small")


def test_a_bad_adapter_is_refused_with_its_cause(server, tiny, tmp_path):
    assert "is not a folder" in load(server, "a", tmp_path / "absent", 404)
    assert "use_dora" in load(server, "a", write_lora(tiny, tmp_path, use_dora=True), 400)
    assert "above the limit of 64" in load(server, "a", write_lora(tiny, tmp_path, rank=65), 400)
    assert "as the model itself is" in load(server, server.model, write_lora(tiny, tmp_path), 400)
    assert "printable" in load(server, "a\nb", tmp_path, 400)
    assert [card.id for card in server.client.models.list()][1:] == ["whole"]


def test_a_bad_checkpoint_leaves_the_old_weights_serving(server, plain, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"

    def changed(change):
        return rewrite(write_tiny_model(tmp_path / "changed", seed=2), change)

    os.truncate(write_tiny_model(tmp_path / "cut", seed=2) / "model.safetensors", 90_000)
    assert "is not a folder" in swap(server, tmp_path / "absent", 400)
    assert "cut short" in swap(server, tmp_path / "cut", 400)
    assert "its layers is 3, and the served one's is 2" in swap(
        server, write_tiny_model(tmp_path / "deep", num_hidden_layers=3), 400, abort=True
    )
    assert f"has no tensor {name}" in swap(server, changed(lambda all: {k: all[k] for k in all.keys() - {name}}), 400)
    assert "has shape (100, 72)" in swap(server, changed(lambda all: all | {name: all[name][1:]}), 400)
    assert "not finite" in swap(server, changed(lambda all: all | {name: all[name] * torch.inf}), 400)
    assert answer(server) == answer(plain)
    wait_until(lambda: [each["versions"] for each in state(server)["workers"]] == [1, 1], "only one version is left")


def test_an_open_request_keeps_its_weights_and_adapter_though_its_worker_dies(
    server, tiny, trained, loras, plain, retrained, tmp_path
):
    swap(server, trained)
    load(server, "brief", shutil.copytree(loras["tall"], tmp_path / "adapter"))
    with held_midway(server, lambda: server.complete(**LONG, model="brief")) as running:
        shutil.rmtree(tmp_path / "adapter")
        operate(server, "/v1/unload_lora_adapter", {"lora_name": "brief"})
        assert swap(server, tiny)["system_fingerprint"] == answer(plain)["system_fingerprint"]
        assert answer(server, max_tokens=1) == answer(plain, max_tokens=1)
        assert [each["versions"] for each in state(server)["workers"]] == [2, 2]
        kill(server, "context")
        kill(server, "generation")
    assert bits(running.result()) == bits(retrained.complete(**LONG, model="tall"))
    wait_until(lambda: [each["versions"] for each in state(server)["workers"]] == [1, 1], "the old weights are gone")
    assert answer(server) == answer(plain)


def test_a_swap_outlives_a_worker_which_then_catches_up(server, trained, retrained):
    with ThreadPoolExecutor(1) as operator:
        with frozen(pid := pids(server)["generation"]):
            swapping = operator.submit(swap, server, trained)
            wait_until(lambda: state(server)["workers"][0]["versions"] == 2, "the other worker has loaded them")
            assert "are being loaded" in swap(server, trained, 409) and not swapping.done()
            os.kill(pid, signal.SIGKILL)
        swapping.result()
    assert answer(server, model="whole") == answer(retrained, model="whole")
    wait_until(lambda: [each["has_weights"] for each in state(server)["workers"]] == [True] * 2, "both have them")
    assert answer(server, model="whole", seed=5) == answer(retrained, model="whole", seed=5)
    assert server.total("tokens_generated", "generation") > 0


def test_a_swap_can_abort_the_open_requests(server, trained, retrained):
    with held_midway(server, lambda: server.http("/v1/completions", LONG)) as running:
        operate(server, "/update_weights_from_disk", {"model_path": str(trained), "abort_all_requests": True})
        status, text = running.result()
    assert status == 503 and "aborted" in text and answer(server) == answer(retrained)


def test_a_pause_keeps_open_requests_on_their_weights_and_gives_new_ones_the_next(server, trained, retrained, expected):
    with ThreadPoolExecutor(1) as client:
        with held_midway(server, lambda: list(stream(server, "sampled"))) as running:
            assert operate(server, "/pause?mode=keep&clear_cache=false") == {"status": "paused"}
            later = client.submit(answer, server)
            wait_until(lambda: server.router_info()["open_prompts"] == 2, "the new request waits")
        swap(server, trained)
        operate(server, "/sleep?level=1&mode=keep")
        assert all(each["is_asleep"] for each in state(server)["workers"]) and not (running.done() or later.done())
        assert "asleep" in operate(server, "/resume", expect=409)
        assert "level 2" in operate(server, "/sleep?level=2&mode=keep", expect=400)
        status, text = server.http("/v1/completions", BODY | {"request_timeout": 0.05})
        assert status == 504 and "paused" in text
        assert len(re.findall(r"(?m)^baton_(is_paused|sleep_level)\S* 1\.0$", server.http("/metrics")[1])) == 2
        assert server.http("/v1/completions", BODY | {"max_tokens": -1})[0] == 400
        operate(server, "/wake_up")
        assert running.result() == expected["sampled"] and later.result() == answer(retrained)


def test_a_pause_waits_for_the_open_requests_or_aborts_them(server, plain):
    with ThreadPoolExecutor(1) as operator:
        with held_midway(server, lambda: server.complete(**LONG)) as running:
            pausing = operator.submit(operate, server, "/pause?mode=wait")
            wait_until(lambda: operate(server, "/is_paused", method="GET")["is_paused"], "it has begun")
            assert not pausing.done()
        pausing.result()
    assert server.total("active_requests") == 0 and bits(running.result()) == bits(plain.complete(**LONG))
    operate(server, "/continue_generation", {})
    with held_midway(server, lambda: server.http("/v1/completions", LONG)) as running:
        operate(server, "/pause_generation", {"mode": "abort"})
        assert running.result()[0] == 503
    assert "mode" in operate(server, "/pause?mode=sometimes", expect=400)


def test_sleep_frees_memory_and_waking_needs_weights_that_are_still_there(server, trained, plain, retrained, tmp_path):
    server.complete(prompt=[some_tokens(8000, seed) for seed in range(3)], max_tokens=1)
    worker = psutil.Process(pids(server)["context"])
    before = worker.memory_info().rss
    operate(server, "/sleep")
    assert before - worker.memory_info().rss > 8 << 20 and server.http("/health")[0] == 200
    operate(server, "/wake_up")
    assert answer(server) == answer(plain)

    swap(server, folder := shutil.copytree(trained, tmp_path / "latest"))
    operate(server, "/release_memory_occupation", {})
    assert [each["versions"] for each in state(server)["workers"]] == [0, 0]
    assert operate(server, "/wake_up?tags=weights")["status"] == "sleeping"
    assert operate(server, "/wake_up?tags=kv_cache")["status"] == "awake" and answer(server) == answer(retrained)

    operate(server, "/sleep?level=2")
    write_tiny_model(folder)  # as a trainer does that has one folder
    assert "no longer holds the weights" in operate(server, "/wake_up", expect=409)
    status, text = server.http("/v1/completions", BODY)
    assert status == server.http("/health")[0] == 503 and "no longer holds the weights" in text
    swap(server, folder)
    assert answer(server) == answer(plain) and server.http("/health")[0] == 200


@pytest.mark.slow
def test_a_lone_worker_restarts_during_a_pause_though_the_first_weights_are_gone(tiny, trained, retrained, tmp_path):
    first = shutil.copytree(tiny, tmp_path / "first")
    with Server.serve(tmp_path, first, env={"BATON_ADMIN_KEY": ADMIN_KEY}) as server, ThreadPoolExecutor(1) as client:
        swap(server.ready(), trained)
        (first / "model.safetensors").unlink()
        operate(server, "/pause")
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: not server.workers(), "the router has noticed")
        waiting = client.submit(answer, server)
        wait_until(lambda: server.router_info()["open_prompts"] == 1 and server.workers(), "a worker is back")
        operate(server, "/resume")
        assert waiting.result() == answer(retrained)


@pytest.mark.slow
def test_joined_workers_serve_each_router_its_own_weights(tiny, trained, loras, plain, retrained, tmp_path):
    address = retrained.url.removeprefix("http://")
    keys = {"generation_servers": {"urls": [address]}, "context_servers": {"num_instances": 0}, "admin_key": ADMIN_KEY}
    with Server.cluster(tmp_path, trained, lora_modules={"mine": loras["small"]}, **keys) as router:
        own = answer(retrained)
        assert answer(router.ready(), model="mine") == answer(retrained, model="small")
        swap(router, tiny)
        assert answer(router) == answer(plain) and answer(retrained) == own
        operate(router, "/sleep?level=2")
        assert answer(retrained) == own and not state(router)["workers"][0]["is_asleep"]


@pytest.mark.slow
def test_every_router_on_ray_has_a_change_once_its_call_returns(tiny, trained, loras, plain, retrained, tmp_path):
    port = free_port_range(4)
    keys = {
        "launcher": "ray",
        "ray": {"router_replicas": 2, "direct_ingress_ports": [port + 1, port + 3]},
        "port": port,
    }
    with Server.cluster(tmp_path, tiny, enable_lora=True, admin_key=ADMIN_KEY, num_threads=1, **keys) as server:
        server.ready()

        def answers(**changes):
            """Asks each router at its own port."""
            found = []
            for _, own in listening(server.children()):
                if port < own <= port + 3:
                    server.url = f"http://localhost:{own}"
                    found.append(answer(server, **changes))
            return found

        assert answers() == [answer(plain)] * 2
        swap(server, trained)
        assert answers() == [answer(retrained)] * 2
        load(server, "added", loras["tall"])
        assert answers(model="added") == [answer(retrained, model="tall")] * 2
        operate(server, "/sleep?level=2")
        assert [(each["is_asleep"], each["versions"]) for each in state(server)["workers"]] == [(True, 0)] * 2
        operate(server, "/wake_up")

        def routers():
            with suppress(psutil.Error):  # a process has ended meanwhile
                return [each for each in server.children() if "outer" in " ".join(each.cmdline()[:1])]

        first, _ = wait_until(routers, "both are found")
        first.kill()
        wait_until(lambda: len(found := routers() or ()) == 2 and first not in found, "it has been replaced")

        def both_answer():
            with suppress(OSError, AssertionError):
                return len(found := answers(model="added")) == 2 and found

        assert wait_until(both_answer, "both routers answer") == [answer(retrained, model="tall")] * 2
