"""Several models on one port: their answers, their routes, and failures that stay with one of them."""

import json
import os
import re
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import yaml
from playwright.sync_api import expect
from safetensors.torch import load_file, save_file

from tests.end_to_end.commands import run, run_here
from tests.end_to_end.operator_calls import ADMIN_KEY, API_KEY, Metrics, call, operate
from tests.end_to_end.test_dashboard import browser, send, unlock  # noqa: F401
from tests.support.batch_files import bodies_of, results_in, submit, wait_for_job
from tests.support.hub import Hub
from tests.support.servers import FORCED_HANDOFF, PATIENCE_SECONDS, Server, is_gone, wait_until
from tests.support.tiny_encoders import TEXTS
from tests.support.tiny_model import some_tokens

ONE_WORKER = {"context_servers": {"num_instances": 0}}
ORIGIN = "https://app.example"
HELLO = [{"role": "user", "content": "Hello"}]


def entry(name, model, **keys):
    return {"model": str(model), "served_model_name": name, **keys}


def write_file(folder, *models, **keys):
    (path := folder / "models.yaml").write_text(yaml.safe_dump({"port": 0, **keys, "models": list(models)}))
    return path


def lose_a_tensor(folder):
    """Damages a checkpoint in a way that only a worker notices."""
    tensors = load_file(path := folder / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if "word_embeddings" not in name}
    path.unlink()
    save_file(kept, path)
    return folder


@pytest.fixture
def nobody():
    """The keys of a model whose start hangs: its one worker is at a port that nothing listens on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield ONE_WORKER | {"generation_servers": {"urls": [f"127.0.0.1:{held.getsockname()[1]}"]}}


@pytest.fixture(scope="module")
def server(tiny, bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    path = write_file(
        folder,
        entry("broken", lose_a_tensor(shutil.copytree(bert, folder / "broken")), **ONE_WORKER),
        entry(["chat", "alias"], Hub.REPO, enable_lora=True, **FORCED_HANDOFF),
        entry("embed", bert, **ONE_WORKER),
        entry("absent", folder / "absent"),
        api_key=API_KEY,
        admin_key=ADMIN_KEY,
        cors_origins=[ORIGIN],
        request_log="requests.jsonl",
        log_level="info",
    )
    with Hub(folder, {"main": tiny}) as hub, Server(folder, "disaggregated", "-c", path, env=hub.env) as server:
        yield server.ready(API_KEY)


def test_answers_have_the_bits_of_a_model_that_is_served_alone(server, plain, alone):
    bodies = [
        {"prompt": some_tokens(70), "seed": 1, "logprobs": 2, "max_tokens": 12},
        {"messages": HELLO, "seed": 2, "logprobs": True, "max_tokens": 12},
    ]
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(server.complete, **body, model="alias") for body in bodies]
        embedded = server.client.embeddings.create(model="embed", input=TEXTS)
    for body, answer in zip(bodies, answers, strict=True):
        assert answer.result()["choices"] == plain.complete(**body)["choices"]
    assert np.array_equal(np.float32([each.embedding for each in embedded.data]), alone.embed(TEXTS))
    streamed = "".join(json.loads(event)["choices"][0]["text"] for event in server.events(**bodies[0]))
    assert streamed == answers[0].result()["choices"][0]["text"]


def test_a_batch_job_reaches_its_model_whatever_has_become_of_the_others(server, alone):
    bodies = [{"input": TEXTS, "model": name} for name in ("embed", "chat", None)]
    job = wait_for_job(server, submit(server, bodies, "/v1/embeddings"))
    (answer,) = bodies_of(results_in(server, job.output_file_id))
    assert np.array_equal(np.float32([each["embedding"] for each in answer["data"]]), alone.embed(TEXTS))
    codes = [result["error"]["code"] for result in results_in(server, job.error_file_id)]
    assert codes == ["model_not_supported", "model_required"]


def test_every_api_reaches_its_model(server):
    assert [card.id for card in server.client.models.list()] == ["broken", "chat", "alias", "embed", "absent"]
    status, answer, headers = call(server, "/v1/messages", {"messages": HELLO, "max_tokens": 2}, Origin=ORIGIN)
    assert (status, answer["model"], headers.get_all("Vary")) == (200, "chat", ["Origin"])
    tokens = [
        call(server, "/tokenize", {"model": name, "prompt": "the cat"})[1]["tokens"] for name in ("chat", "embed")
    ]
    assert tokens[0] != tokens[1]
    assert call(server, "/v1/embeddings", {"model": "chat", "input": "a"})[1]["error"]["code"] == "model_not_supported"
    large = {"input": "a", "metadata": "x" * (2 << 20), "model": "embed"}
    assert call(server, "/v1/embeddings", large)[1]["model"] == "embed"

    responses, short = server.client.responses, {"model": "chat", "input": "Hello", "max_output_tokens": 16}
    first = responses.create(**short)
    assert responses.retrieve(first.id).output_text == first.output_text
    assert responses.create(**short, previous_response_id=first.id).usage.input_tokens > first.usage.input_tokens
    responses.delete(first.id)
    assert call(server, f"/v1/responses/{first.id}")[0] == 404


def test_an_adapter_belongs_to_its_model_and_takes_no_other_models_name(server, loras):
    def load(name, expect=200):
        body = {"lora_name": name, "lora_path": loras["small"]}
        return operate(server, "/v1/load_lora_adapter?model=chat", body, expect)

    load("tuned")
    assert server.client.models.retrieve("tuned").parent == "chat"
    tuned, base = (server.complete(prompt="the", seed=1, model=name)["choices"] for name in ("tuned", "chat"))
    assert tuned != base and "'embed'" in load("embed", 400)
    operate(server, "/v1/unload_lora_adapter?model=chat", {"lora_name": "tuned"})


def test_a_model_that_failed_at_the_start_names_the_cause(server):
    health = call(server, "/health")[1]
    assert health["status"] == "degraded"
    for name, cause in {"broken": "word_embeddings", "absent": "is not a folder"}.items():
        assert cause in health["models"][name]["cause"]
        assert re.search(rf"ERROR {name}: router: it has failed.*{cause}", server.output)
        for path, body in ("/v1/embeddings", {"model": name, "input": "a"}), (f"/cluster_info?model={name}", None):
            status, text = server.http(path, body)
            assert status == 503 and cause in text


def test_each_model_has_its_own_workers_metrics_and_log_lines(server):
    server.complete(model="chat", prompt="a", request_id="to-chat")
    assert call(server, "/v1/embeddings", {"model": "embed", "input": "a"})[0] == 200
    operator = {"Authorization": f"Bearer {ADMIN_KEY}"}
    counts = [len(call(server, f"/admin/workers?model={name}", **operator)[1]["workers"]) for name in ("chat", "embed")]
    assert counts == [2, 1]
    assert call(server, "/cluster_info?model=chat", **operator)[0] == 401
    found = [len(call(server, f"/perf_metrics?request_id=to-chat&model={name}")[1]) for name in ("chat", "embed")]
    assert found == [1, 0]

    declared = re.findall(r"(?m)^# TYPE (\S+)", server.http("/metrics")[1])
    assert len(declared) == len(set(declared))
    metrics = Metrics(server)
    assert [metrics("workers", model_name=name) for name in ("chat", "embed", "broken")] == [2, 1, 0]
    assert [metrics("model_ready", model_name=name) for name in ("chat", "embed", "broken", "absent")] == [1, 1, 0, 0]

    server.wait_for_output("(?s)INFO chat: router: request to-chat ended.*INFO embed: router: request ")
    server.http("/v1/completions", {"model": "nobody's", "prompt": "a", "request_id": "unclaimed"})
    (unclaimed,) = wait_until(lambda: call(server, "/requests?model=chat&search=unclaimed")[1]["requests"], "listed")
    assert unclaimed["status"] == 404
    done = run_here("status", server.url, "--api_key", API_KEY)
    states = sorted(re.findall(r"(?m)^\w+: (?:ready|unavailable)$", done.stdout))
    assert states == ["absent: unavailable", "broken: unavailable", "chat: ready", "embed: ready"]
    assert done.returncode == 3 and "is not a folder" in done.stdout
    log = server.folder / "requests.jsonl"
    wait_until(lambda: '"to-chat"' in (text := log.read_text()) and '"embed"' in text, "both are logged")


@pytest.mark.slow
def test_the_dashboard_offers_a_choice_of_model(server, browser):  # noqa: F811
    with browser.new_context() as context:
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        page.goto(f"{server.url}/dashboard")
        unlock(page, API_KEY)
        expect(page.get_by_label("Model")).to_have_value("chat")
        expect(page.locator("#status")).to_have_text("Degraded")
        expect(page.locator("#problems")).to_contain_text("Another model, broken, has failed.")
        send(page, "Hello", "")
        expect(page.locator("#verdict")).to_contain_text("finish reason")
        page.get_by_label("Model").select_option("embed")
        expect(page.locator("#context")).to_contain_text("None")
        page.get_by_label("Model").select_option("absent")
        expect(page.locator("#limit")).to_contain_text("is not a folder")
        assert not problems


def test_a_hung_start_a_crash_loop_and_a_bug_leave_another_model_to_serve_and_drain(
    tiny, bert, nobody, registered, tmp_path
):
    models = entry("hung", tiny, **nobody), entry("chat", tiny, **registered), entry("embed", "embed")
    shutil.copytree(bert, tmp_path / "embed")
    path = write_file(tmp_path, *models, **ONE_WORKER, report_addr="address")
    with Server(tmp_path, "disaggregated", "-c", path, command=[sys.executable, "-m", "router_bug"]) as server:
        for name in ("chat", "embed"):
            server.wait_for_output(f"{name} takes requests")
        server.url = f"http://{(tmp_path / 'address').read_text().strip()}"
        assert "'hung' is starting" in server.http("/v1/completions", {"model": "hung", "prompt": "a"})[1]

        def embedding_is_refused_for(cause):
            status, text = server.http("/v1/embeddings", {"input": "a"})
            return status == 503 and cause in text

        lose_a_tensor(tmp_path / "embed")
        (worker,) = call(server, "/cluster_info?model=embed")[1]["current_workers"]["generation_servers"]
        os.kill(worker["pid"], signal.SIGKILL)
        server.wait_for_output("embed: router: .*word_embeddings.*starting it again")
        assert embedding_is_refused_for("word_embeddings")
        (tmp_path / "bug-embed").touch()
        wait_until(lambda: embedding_is_refused_for("KeyError: 'on purpose'"), "the bug has struck")

        (gate := tmp_path / "gate-2").touch()
        body = {"model": "chat", "prompt": "a", "max_tokens": 5, "ignore_eos": True, "temperature": 0, "logprobs": 1}
        events, children = server.events(**body, logits_processors=["gate"]), server.children()
        next(events)
        server.process.terminate()
        server.wait_for_output("chat: router: finishing 1 open request")
        assert server.http("/health")[0] == server.http("/v1/completions", body)[0] == 503
        gate.unlink()
        assert json.loads(list(events)[-1])["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(PATIENCE_SECONDS) == 0 and "Ready at" not in server.output
        wait_until(lambda: all(map(is_gone, children)), "no process is left")


def test_the_command_fails_once_every_model_has(tiny, nobody, tmp_path):
    shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    path = write_file(tmp_path, entry("hung", tiny, **nobody), entry("bare", tmp_path / "bare"))
    done = run("disaggregated", "-c", path, "--server_start_timeout", 1)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(r"every model has failed: 'hung': not ready after 1 s.*'bare': .* has no model\.saf", done.stderr)
