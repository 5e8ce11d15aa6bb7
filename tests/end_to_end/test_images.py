"""Images through real clusters: each API, the split, encoder workers, downloads, and the real SmolVLM."""

import asyncio
import base64
import http.server
import json
import os
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from baton import LLM, SamplingParams
from baton.errors import RequestError
from baton.frontend.images import sources
from tests.end_to_end.operator_calls import ADMIN_KEY, admin, call, wait_for_state
from tests.support.batch_files import bodies_of, read_results
from tests.support.servers import BATON, Server, wait_until
from tests.support.vision_models import (
    NEAR_TIE,
    SMOLVLM,
    data_url,
    http_question,
    picture,
    question,
    real_pictures,
    saved,
    shortfalls,
    write_vision_model,
)

ONE, OTHER = picture(70, 50), picture(70, 50, seed=1)
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
CALLED = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
CASES = {
    "greedy": {"messages": [http_question(ONE, "What is this?")], **GREEDY},
    "another picture": {"messages": [http_question(OTHER, "What is this?")], **GREEDY},
    "choices": {"messages": [http_question("Both:", ONE, picture(20, 80, 2))], "n": 2, "seed": 1, "max_tokens": 9},
    "grammar": {"messages": [http_question(ONE, "Which?")], "guided_regex": "[a-f]{9}", "seed": 2},
    "a call": {
        "messages": [http_question(OTHER)],
        "tools": [TOOL],
        "tool_choice": "required",
        "seed": 3,
        "max_tokens": 60,
    },
    "a result": {
        "messages": [http_question("Look."), CALLED, http_question(ONE, role="tool")],
        "tools": [TOOL],
        **GREEDY,
    },
    "one token": {"messages": [http_question(picture(seed=5))], "max_tokens": 1, "seed": 4},
}
DRAFTS = {"decoding_type": "NGram", "max_draft_len": 3, "adaptive_draft_len": False}


def choices(server, body):
    return server.complete(**body, logprobs=True, top_logprobs=2)["choices"]


def all_choices(server):
    with ThreadPoolExecutor(len(CASES)) as threads:
        return list(threads.map(lambda body: choices(server, body), CASES.values()))


def about(seed, **more):
    return {"messages": [http_question(picture(seed=seed), "Well?")], **GREEDY, **more}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("idefics3"), "idefics3")


@pytest.fixture(scope="module")
def oracle(model, registered, tmp_path_factory):
    keys = {"kv_cache_config": {"enable_block_reuse": False}, "encoder_cache_size": 0, **registered}
    with Server.serve(
        tmp_path_factory.mktemp("oracle"), model, "--num_threads", 1, "--max-num-tokens", 16384, **keys
    ) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def cluster(model, tmp_path_factory):
    keys = {"max_num_tokens": 100, "speculative_config": DRAFTS, "allowed_media_domains": ["127.0.0.1"]}
    with Server.cluster(tmp_path_factory.mktemp("cluster"), model, admin_key=ADMIN_KEY, **keys) as server:
        yield server.ready()


def test_a_split_gives_one_workers_bits_and_its_generation_worker_gets_no_pixel(cluster, oracle):
    expected = [choices(oracle, body) for body in CASES.values()]
    assert all_choices(cluster) == all_choices(cluster) == expected and expected[0] != expected[1]
    assert expected[4][0]["message"]["tool_calls"]
    (generation,) = cluster.workers("generation")
    assert generation["blocks_received"] > generation["pixel_bytes_received"] == generation["crops_encoded"] == 0
    cluster.wait_until_idle()


def test_a_second_question_costs_no_pixel_and_no_encoding_until_the_caches_are_reset(cluster):
    def cost_of(text):
        counters = "pixel_bytes_received", "crops_encoded", "prompt_tokens_computed"
        before = list(map(cluster.total, counters))
        cluster.complete(messages=[http_question(picture(seed=9), text)], **GREEDY)
        return [cluster.total(counter) - old for counter, old in zip(counters, before, strict=True)]

    def reset(path):
        assert call(cluster, path, {}, Authorization=f"Bearer {ADMIN_KEY}")[0] == 200

    assert cost_of("First?")[:2] == [10 * 32 * 32 * 3, 10]
    assert cost_of("Next?") == [0, 0, len("Next?|\n|assistant\n")]
    reset("/reset_encoder_cache")
    assert cost_of("Third?")[1] == 0  # its KV is still there
    reset("/reset_prefix_cache")
    assert cost_of("Fourth?")[1] == 10


def test_every_api_shows_the_model_the_same(cluster):
    chat = cluster.complete(messages=[http_question("See", ONE, OTHER, "Which?")], **GREEDY)
    text, count = chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]
    keys = {"model": cluster.model, "extra_body": {"ignore_eos": True, "temperature": 0}}

    images = [{"type": "input_image", "image_url": data_url(each), "detail": "auto"} for each in (ONE, OTHER)]
    parts = [{"type": "input_text", "text": "See"}, *images, {"type": "input_text", "text": "Which?"}]
    response = cluster.client.responses.create(input=[{"role": "user", "content": parts}], max_output_tokens=12, **keys)
    assert (response.output_text, response.usage.input_tokens) == (text, count)
    later = cluster.client.responses.create(input="And?", previous_response_id=response.id, max_output_tokens=1, **keys)
    assert later.usage.input_tokens_details.cached_tokens >= count

    files = (base64.b64encode(saved(each)).decode() for each in (ONE, OTHER))
    blocks = [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": each}} for each in files
    ]
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "See"}, *blocks, {"type": "text", "text": "Which?"}]}
    ]
    client = anthropic.Anthropic(base_url=cluster.url, api_key="none")
    assert client.messages.create(messages=turns, max_tokens=12, **keys).content[0].text == text
    assert client.messages.count_tokens(model=cluster.model, messages=turns).input_tokens == count
    tokens = call(cluster, "/tokenize", {"messages": [http_question("See", ONE, OTHER, "Which?")]})[1]
    assert tokens["count"] == count


def test_a_tools_result_may_be_a_screenshot(cluster):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved(ONE)).decode()}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": source}]}
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    turns = [{"role": "user", "content": "Look."}, used, {"role": "user", "content": [result]}]
    tools = [{"name": "look", "input_schema": TOOL["function"]["parameters"]}]
    counted = call(cluster, "/v1/messages/count_tokens", {"messages": turns, "tools": tools})[1]["input_tokens"]
    assert counted == cluster.complete(**CASES["a result"])["usage"]["prompt_tokens"]


def test_the_routers_own_process_decodes_no_picture(cluster):
    def peak_bytes():
        status = Path(f"/proc/{cluster.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10

    before, file = peak_bytes(), saved(Image.new("RGBA", (8192, 8192), (9, 0, 0, 128)))
    assert choices(cluster, {"messages": [http_question(file)], **GREEDY})
    assert len(file) < 1 << 19 and peak_bytes() - before < 100 << 20


def test_a_large_body_gives_the_same_bits(cluster):
    padded = saved(ONE) + bytes(2 << 20)
    body = CASES["greedy"] | {"messages": [http_question(padded, "What is this?")]}
    assert choices(cluster, body) == choices(cluster, CASES["greedy"])


class _Pictures(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        places = {
            "/moved": "/one?sig=%7E%2F%3A",
            "/away": f"http://localhost:{self.server.server_port}/away-one",
            "/loop": "/loop",
        }
        status = 302 if self.path in places else 404 if self.path == "/gone" else 200
        self.send_response(status)
        self.send_header("Location", places.get(self.path, ""))
        self.end_headers()
        try:
            if self.path == "/slow":
                self.server.has_ended.wait()
            self.wfile.write(bytes(sources.MAX_IMAGE_BYTES + 1) if self.path == "/large" else saved(ONE))
        except OSError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Pictures) as server:
        server.paths, server.has_ended, server.url = [], threading.Event(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.has_ended.set()
        server.shutdown()


def at_url(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    return {"messages": [{"role": "user", "content": parts}], **GREEDY}


def test_only_allowed_hosts_are_called_even_after_a_redirect(cluster, oracle, site):
    def refusal(server, path):
        status, answer, _ = call(server, "/v1/chat/completions", at_url(site.url + path))
        assert status == 400
        return answer["error"]["message"]

    assert "'127.0.0.1' is not in allowed_media_domains" in refusal(oracle, "/one") and not site.paths
    assert choices(cluster, at_url(f"{site.url}/moved")) == choices(cluster, CASES["greedy"])
    assert "'localhost' is not in allowed_media_domains" in refusal(cluster, "/away")
    assert site.paths == ["/moved", "/one?sig=%7E%2F%3A", "/away"]
    assert "redirects more than 5 times" in refusal(cluster, "/loop")
    assert "status 404" in refusal(cluster, "/gone")
    assert "larger than the limit of 20 MiB" in refusal(cluster, "/large")


def test_the_python_api_takes_every_kind_of_source(model, oracle, site, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "DOWNLOAD_SECONDS", 0.2)
    with pytest.raises(RequestError, match=r"downloads may take 0\.2 s"):
        asyncio.run(sources.download([f"{site.url}/slow"], ["127.0.0.1"]))
    monkeypatch.undo()
    monkeypatch.setattr(sources, "MAX_DOWNLOAD_BYTES", len(saved(ONE)))
    with pytest.raises(RequestError, match="MiB in all"):
        asyncio.run(sources.download([f"{site.url}/one", f"{site.url}/two"], ["127.0.0.1"]))
    monkeypatch.undo()
    ONE.save(path := tmp_path / "one.png")
    kinds = [
        ONE,
        saved(ONE),
        path,
        str(path),
        path.as_uri(),
        data_url(ONE),
        f"{site.url}/one",
        tmp_path / "none.png",
        5,
    ]
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": each}, {"type": "text", "text": "What is this?"}]}]
        for each in kinds
    ]
    with LLM(model, allowed_media_domains=["127.0.0.1"], max_seq_len=1024) as llm:
        *results, missing, number = llm.generate(chats, SamplingParams(**GREEDY))
    assert {result.outputs[0].text for result in results} == {choices(oracle, CASES["greedy"])[0]["message"]["content"]}
    assert "none.png': No such file" in missing.error and "not int" in number.error


def test_baton_generate_takes_images_by_flag_and_in_files(model, oracle, tmp_path):
    (tmp_path / "set").mkdir()
    ONE.save(tmp_path / "one.png"), OTHER.save(tmp_path / "set" / "other.png")
    lines = [{"prompt": text, "image": "other.png"} for text in ("B", "")]
    lines += (
        {"messages": [{"role": "user", "content": [{"type": "image", "image": "other.png"}]}]},
        {"prompt": "C", "images": ["x"]},
    )
    (tmp_path / "set" / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--image", "one.png", "--input", "set/in.jsonl", "--max_new_tokens", "12"]
    ran = subprocess.run([*BATON, "generate", model, "A", *flags], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 1 and "cannot read the image 'set/x'" in ran.stderr
    job = [*BATON, "generate", oracle.model, "A", *flags, "--url", oracle.url, "--output", "out", "--resume"]
    subprocess.run(job, cwd=tmp_path, check=False)
    *answered, failed = read_results((tmp_path / "out").read_text())
    assert "line 4: cannot read the image 'set/x'" in failed["error"]["message"]
    ONE.save(tmp_path / "set" / "other.png")
    assert b"line 1 is different, as are 2 later" in subprocess.run(job, cwd=tmp_path, capture_output=True).stderr
    for number, parts in enumerate([(ONE, "A"), (ONE, OTHER, "B"), (ONE, OTHER), (ONE, OTHER)]):
        (expected,) = choices(oracle, {"messages": [http_question(*parts)], "max_tokens": 12, "temperature": 0})
        assert (tmp_path / f"gen_{number}.txt").read_bytes().decode() == expected["message"]["content"]
        assert bodies_of(answered)[number]["choices"][0]["message"] == expected["message"]


def test_encoder_workers_do_the_encoding_and_their_loss_changes_no_bit(model, oracle, tmp_path):
    keys = {"encoder_servers": {"num_instances": 2}, "admin_key": ADMIN_KEY}
    with Server.cluster(tmp_path, model, **keys) as server:
        assert all_choices(server.ready()) == all_choices(oracle)
        encoders = server.workers("encoder")
        assert server.total("pixel_bytes_received") == server.total("crops_encoded") == 0
        assert server.total("crops_received") == server.total("crops_encoded", "encoder")
        assert all(each["crops_encoded"] > each["prompt_tokens_computed"] == 0 for each in encoders)
        assert "only encodes images" in admin(server, "/encoder-0/role", {"role": "context"}, expect=409)

        admin(server, "/encoder-1/drain")
        wait_for_state(server, "encoder-1", "drained")
        with ThreadPoolExecutor(1) as thread:
            os.kill(encoders[0]["pid"], signal.SIGSTOP)
            asked = thread.submit(choices, server, about(20))
            wait_until(lambda: server.total("active_requests", "context"), "the prompt waits for the encoder")
            os.kill(encoders[0]["pid"], signal.SIGKILL)
            assert asked.result() == choices(oracle, about(20))
        assert server.total("crops_encoded", "context") > 0
        server.wait_until_idle()


def test_a_router_learns_its_workers_keys_and_takes_an_encoder_at_run_time(model, oracle, tmp_path):
    keys = {"mm_processor_kwargs": {"do_image_splitting": False}, "limit_mm_per_prompt": {"image": 1}}
    with Server.serve(tmp_path / "worker", model, **keys) as worker:
        groups = {"context_servers": {"num_instances": 0}, "generation_servers": {"urls": [worker.ready().url]}}
        (tmp_path / "router.yaml").write_text(json.dumps({"port": 0, "admin_key": ADMIN_KEY, **groups}))
        with Server(tmp_path, "disaggregated", "-c", "router.yaml") as router:
            assert "by the url" in admin(router.ready(), "", {"role": "encoder"}, expect=400)
            admin(router, "", {"role": "encoder", "url": oracle.url})
            wait_for_state(router, oracle.url.removeprefix("http://"), "active")
            assert choices(router, about(40)) == choices(worker, about(40)) != choices(oracle, about(40))
            assert router.total("crops_received", "generation") == 1
            assert "may have 1" in call(router, "/v1/chat/completions", CASES["choices"])[1]["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_each_tower_crosses_a_split_and_survives_the_loss_of_both_workers(name, registered, tmp_path):
    model, keys = write_vision_model(tmp_path / "model", name), {"logits_processors": registered["logits_processors"]}
    long = about(30, max_tokens=40, logits_processors=["gate"])
    with Server.serve(tmp_path / "oracle", model, "--num_threads", 1, **keys) as oracle:
        expected, whole = all_choices(oracle.ready()), oracle.complete(**long, logprobs=True, top_logprobs=2)
    groups = {"context_servers": {"tensor_parallel_size": 2, "max_num_tokens": 64}, "speculative_config": DRAFTS}
    with Server.cluster(tmp_path / "split", model, **groups, **keys) as server, ThreadPoolExecutor(1) as thread:
        assert all_choices(server.ready()) == expected
        generated, workers = server.total("tokens_generated"), server.workers()
        (gate := tmp_path / "split" / f"gate-{whole['usage']['prompt_tokens'] + 20}").touch()
        asked = thread.submit(choices, server, long)
        wait_until(lambda: server.total("tokens_generated") >= generated + 16, "the answer is under way")
        for worker in workers:
            os.kill(worker["pid"], signal.SIGKILL)
        gate.unlink()
        assert asked.result() == whole["choices"] and server.router_info()["failovers"]


@pytest.mark.slow
def test_smolvlm_gives_the_greedy_answers_of_transformers():
    """Each of our tokens is theirs in fp32, or is nearly tied with theirs. One pass checks a whole answer."""
    processor = AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    theirs = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    pictures, size = real_pictures(), {"longest_edge": 1024}  # a quarter of the tiles, as CI has little time
    chats = [[question(*pictures[name])] for name in ("sign", "flower", "shapes")]
    with LLM(SMOLVLM, mm_processor_kwargs={"size": size}) as llm:
        results = llm.generate(chats, SamplingParams(max_tokens=16, temperature=0))
    for chat, result in zip(chats, results, strict=True):
        assert max(shortfalls(theirs, processor, chat, result, size=size)) < NEAR_TIE
    assert "2718" in results[0].outputs[0].text and "orange" in results[1].outputs[0].text.lower()
