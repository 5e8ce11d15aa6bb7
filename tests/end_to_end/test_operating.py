"""A real cluster as its operator sees and changes it. The tests share it, and each leaves it as it was."""

import contextlib
import json
import os
import signal
import stat
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.models.config import read_model_config
from tests.end_to_end.commands import assert_one_line, run_here
from tests.end_to_end.operator_calls import ADMIN_KEY, API_KEY, Metrics, admin, call, timeline, wait_for_state
from tests.end_to_end.sabotage import prompt_tokens, stream
from tests.support.collector import attributes
from tests.support.requests import EXACT, HELLO, PERSON, bits, guided_by
from tests.support.servers import Server, free_port_range, frozen, wait_until
from tests.support.tiny_model import some_tokens


def pid_of(server, name):
    return next(worker["pid"] for worker in server.workers() if worker["name"] == name)


def test_metrics_count_what_was_served(watched, tiny):
    before, body = Metrics(watched), {"prompt": some_tokens(100, 7), "max_tokens": 20, "ignore_eos": True}
    watched.complete(**body, cache_salt="metrics")
    watched.complete(**body, cache_salt="metrics", logit_bias={"5": 100}, request_id="repeats")
    assert watched.http("/v1/completions", {"prompt": "x", "n": 0})[0] == 400
    after = Metrics(watched)

    def rise(name, **labels):
        with contextlib.suppress(AssertionError):
            return after(name, **labels) - before(name, **labels)
        return after(name, **labels)

    assert rise("time_to_first_token_seconds_count") == rise("requests_total", finished_reason="length") == 2
    assert rise("inter_token_latency_seconds_count") == rise("inter_token_latency_seconds_bucket", le="+Inf") == 38
    assert (rise("prompt_tokens_total"), rise("generation_tokens_total")) == (200, 40)
    assert rise("refusals_total", status="400") == 1 and after("num_requests_waiting") == 0
    assert rise("worker_prefix_cache_queries_total", worker="context-0") == 200
    assert rise("worker_prefix_cache_hits_total", worker="context-0") == rise("cached_prompt_tokens_total") == 99
    config = read_model_config(tiny)
    assert rise("worker_kv_transfer_bytes_total") == (4 + 1) * config.kv_layout(32, config.dtype).block_bytes
    assert rise("worker_kv_transfer_seconds_count") == rise("worker_time_to_first_token_seconds_count") == 2
    assert 0 < rise("worker_kv_transfer_seconds_sum") < rise("e2e_request_latency_seconds_sum")
    repeats = timeline(watched, "repeats")
    assert 0 < repeats["accepted_draft_tokens"] <= rise("worker_spec_decode_num_accepted_tokens_total")
    assert repeats["cached_tokens"] == 99 and after("workers", role="generation") == 2
    assert watched.http("/prometheus/metrics")[1].startswith("# HELP baton_")


def test_a_timeline_is_right_though_every_clock_differs(watched):
    """Each token takes 50 ms or more, and so does the prefill, which draws the first."""
    body = {"prompt": some_tokens(600, 8), "max_tokens": 5, "ignore_eos": True, "logits_processors": ["slow"]}
    with ThreadPoolExecutor(1) as client:
        with frozen(pid_of(watched, "context-0")):
            sent, answer = time.time(), client.submit(watched.complete, **body, request_id="skew")
            (live,) = wait_until(lambda: call(watched, "/request_stats")[1], "it is open")
            time.sleep(0.2)
            thawed = time.time()
        record = timeline(watched, answer.result()["id"])
    assert live["request_id"] == "skew" and [span["name"] for span in live["spans"]] == ["queued"]
    queued, prefill, transfer, decode = record["spans"]
    finisher = record["gen_server"]
    assert [(span["name"], span["worker"]) for span in record["spans"]] == [
        ("queued", None),
        ("prefill", "context-0"),
        ("transfer", finisher),
        ("decode", finisher),
    ]
    assert sent <= record["arrival_time"] < thawed <= record["arrival_time"] + prefill["start"] + 0.001
    # A converted time is late by a message's way, so two workers' times may tie. An unconverted one empties its span.
    assert queued["start"] == 0 and queued["end"] == prefill["start"] <= transfer["start"] < transfer["end"]
    assert prefill["start"] < prefill["end"] == record["time_to_first_token"]
    assert prefill["end"] <= decode["start"] < decode["end"] == record["latency"]

    steps = call(watched, "/iteration_stats?limit=2")[1]
    assert [step["num_context_tokens"] for step in steps["context-0"]] == [512, 88]
    last = steps[finisher][-1]
    assert last["num_generation_sequences"] == 1 and last["seconds"] >= 0.05
    assert thawed < steps["context-0"][-1]["timestamp"] < time.time() and thawed < last["timestamp"] < time.time()
    assert [call(watched, f"/perf_metrics?limit={bad}")[0] for bad in ("0", "x", "10001", "%D9%A3")] == [400] * 4


def test_status_needs_the_key_and_tells_of_a_worker_that_has_stopped_answering(watched):
    assert_one_line(run_here("status", watched.url, "--api_key", "wrong"), "BATON_API_KEY")
    with ThreadPoolExecutor(1) as client, frozen(pid_of(watched, "context-0")):
        client.submit(watched.complete, prompt="a", max_tokens=2)
        wait_until(lambda: "stopped answering" in call(watched, "/status")[1]["limit"], "the silence is noticed")
        done = run_here("status", watched.url, "--api_key", API_KEY)
    assert done.returncode == 3 and ": degraded\ncontext-0 limits the cluster: it has stopped" in done.stdout


def test_a_trace_continues_the_clients(watched, collector):
    trace, parent = "ab" * 16, "cd" * 8
    body = {"prompt": some_tokens(40, 9), "max_tokens": 4, "ignore_eos": True, "request_id": "traced"}
    assert call(watched, "/v1/completions", body, traceparent="nonsense")[0] == 200
    call(watched, "/v1/completions", body, traceparent=f"00-{trace}-{parent}-01")

    def spans():
        found = {span.name: span for span in collector.spans if span.trace_id.hex() == trace}
        return "llm_request" in found and found

    root = (found := wait_until(spans, "the trace has arrived")).pop("llm_request")
    assert root.parent_span_id.hex() == parent and list(found) == ["queued", "prefill", "transfer", "decode"]
    assert attributes(root).items() >= {"gen_ai.request.id": "traced", "gen_ai.usage.completion_tokens": 4}.items()
    assert attributes(found["prefill"]) == {"baton.worker": "context-0"}
    assert abs(root.start_time_unix_nano / 1e9 - timeline(watched, "traced")["arrival_time"]) < 1e-3
    for span in found.values():
        assert span.parent_span_id == root.span_id
        assert root.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= root.end_time_unix_nano


def test_a_line_of_the_request_log_gives_the_same_answer_on_another_server(watched, plain):
    log = watched.folder / "requests.jsonl"
    bodies = [
        {**EXACT, "prompt": ["Grüße\n\u2028", "b"], "n": 2},
        {"messages": HELLO, "logprobs": True, "response_format": guided_by(PERSON)},
        {**EXACT, "prompt": some_tokens(50), "truncate_prompt_tokens": -1, "prompt_adapter": "pirate"},
    ]
    answers = [watched.complete(**body) for body in bodies]
    wait_until(lambda: answers[-1]["id"].removeprefix("cmpl-") in log.read_text(), "the lines are written")
    lines = list(map(json.loads, log.read_text().splitlines()[-3:]))
    for line, answer in zip(lines, answers, strict=True):
        again = json.loads(plain.http(line["path"], line["body"])[1])
        assert bits(again) == bits(answer) and again["id"] == answer["id"]
        assert (line["version"], line["system_fingerprint"]) == (1, answer["system_fingerprint"])
    assert len(call(watched, f"/perf_metrics?request_id={answers[0]['id']}")[1]) == 2
    assert lines[1]["body"]["guided_decoding_backend"] != "auto" and lines[1]["body"]["max_tokens"] > 1000
    assert stat.S_IMODE(log.stat().st_mode) == 0o600 and API_KEY not in log.read_text()


def test_logs_and_headers_carry_the_request_id_as_text(watched):
    body = {"prompt": "a secret prompt", "ignore_eos": True, "request_id": "é\r\nbaton: forged"}
    for extra in ({}, {"logits_processors": ["broken"]}):
        _, answer, headers = call(watched, "/v1/completions", body | extra)
        assert ("error" in answer) == bool(extra) and headers["x-request-id"] == "%C3%A9%0D%0Abaton%3A%20forged"
    watched.wait_for_output(r"request é\\r\\nbaton: forged ended \(200, \w+\): .* \d+ prompt tokens .* on context-0")
    watched.wait_for_output(r"request é\\r\\nbaton: forged failed \(500\): .*broken")
    assert "\nbaton: forged" not in watched.output and "a secret prompt" not in watched.output


def test_each_key_opens_only_its_own_routes(watched, plain):
    def status(path, key, method="GET"):
        return call(watched, path, method=method, Authorization=f"Bearer {key}")[0]

    for path in (
        "/metrics",
        "/prometheus/metrics",
        "/perf_metrics",
        "/request_stats",
        "/iteration_stats",
        "/status",
        "/requests",
    ):
        assert status(path, "wrong") == status(path, ADMIN_KEY) == 401
    assert status("/admin/workers", API_KEY) == status("/admin/workers/context-0/drain", "", "POST") == 401
    refusal = call(plain, "/admin/workers")
    assert refusal[0] == 403 and "BATON_ADMIN_KEY" in refusal[1]["error"]["message"]
    assert ADMIN_KEY not in watched.output


def test_a_bad_admin_call_is_refused_by_name_and_changes_nothing(watched, plain):
    before = admin(watched)
    for path, body, method, status, words in [
        ("/absent/drain", None, None, 404, "no worker is named 'absent'"),
        ("/context-0/explode", None, None, 404, "Not Found"),
        ("/context-0/role", {"role": "chef"}, None, 400, "'context', 'generation' or 'both'"),
        ("/context-0", None, "DELETE", 409, "drained but not removed"),
        ("", {"role": "context"}, None, 400, "only under Ray"),
        ("", {"role": "context", "url": "nowhere"}, None, 400, "host:port"),
        ("", {"role": "context", "url": f"127.0.0.1:{free_port_range(1)}"}, None, 400, "no `baton serve` is ready"),
        ("", {"role": "context", "url": watched.url}, None, 400, "is not a `baton serve`"),
    ]:
        assert words in admin(watched, path, body, method, status)
    assert admin(watched) == before


@contextlib.contextmanager
def mid_stream(server, plain, name, worker):
    """The block runs while `worker` is stopped early in a stream, which has to come out as a plain worker's."""
    pid, events = pid_of(server, worker), stream(server, name, salt=str(time.time()))
    (gate := server.folder / f"gate-{prompt_tokens(server, name) + 20}").touch()
    seen = [next(events) for _ in range(6)]  # more than the context worker draws, so the router has heard from `worker`
    with frozen(pid):
        gate.unlink()
        yield
    assert seen + list(events) == list(stream(plain, name))


def test_roles_change_and_workers_drain_in_the_middle_of_a_stream(watched, plain):
    pids, failovers = {worker["pid"] for worker in watched.workers()}, watched.router_info()["failovers"]
    assert admin(watched, "/generation-1/drain")["generation-1"]["state"] == "drained"
    with mid_stream(watched, plain, "guided", "generation-0"):
        admin(watched, "/context-0/role", {"role": "Generation"})
        admin(watched, "/generation-0/role", {"role": "context"})
    record = timeline(watched, "guided")
    assert (record["ctx_server"], record["gen_server"], record["attempts"]) == ("generation-0", "context-0", 2)
    assert [span["worker"] for span in record["spans"] if span["name"] == "decode"] == ["generation-0", "context-0"]
    assert [worker["name"] for worker in watched.workers("context")] == ["generation-0"]

    with mid_stream(watched, plain, "n", "context-0"):
        admin(watched, "/generation-1/resume")
        admin(watched, "/context-0/drain")
    assert timeline(watched, "n")["gen_server"] == "generation-1"
    admin(watched, "/generation-0/drain")
    assert "last worker" in admin(watched, "/generation-1/drain", expect=409)

    for name in ("context-0", "generation-0"):
        admin(watched, f"/{name}/role", {"role": name[:-2]})
        admin(watched, f"/{name}/resume")
    watched.wait_until_idle()
    assert {worker["pid"] for worker in watched.workers()} == pids and watched.router_info()["failovers"] == failovers
    assert Metrics(watched)("role_changes_total") == 4
    told = {(event["kind"], event["message"]) for event in call(watched, "/status")[1]["events"]}
    assert told >= {
        ("role_changed", "context-0 takes the role generation: an operator asked"),
        ("drained", "context-0 is drained: an operator asked"),
        ("moved", "1 request moved off context-0, since that worker was draining"),
    }


def test_a_server_joins_takes_a_stream_and_leaves(watched, plain):
    name, received = plain.url.removeprefix("http://"), Metrics(plain)("worker_kv_transfer_bytes_total")
    admin(watched, "/generation-1/drain")
    with mid_stream(watched, plain, "sampled", "generation-0"):
        admin(watched, "", {"url": plain.url, "role": "generation"})
        wait_for_state(watched, name, "active")
        admin(watched, "/generation-0/drain")
    assert timeline(watched, "sampled")["gen_server"] == name
    assert Metrics(plain)("worker_kv_transfer_bytes_total") > received  # a worker's own port tells of it too
    assert "already" in admin(watched, "", {"url": name, "role": "context"}, expect=409)
    alias = name.replace("localhost", "127.0.0.1")
    assert "the same worker" in admin(watched, "", {"url": alias, "role": "context"}, expect=400)

    for own in ("generation-0", "generation-1"):
        admin(watched, f"/{own}/resume")
    admin(watched, f"/{name}", method="DELETE")
    wait_for_state(watched, name, None)
    assert "taken for lost" not in watched.output and plain.http("/health")[0] == 200
    status = call(watched, "/status")[1]
    assert status["state"] == "ready" and [event["kind"] for event in status["events"]].count("scaled") == 2


def test_a_worker_that_is_started_again_keeps_its_role_and_its_loss_is_counted(watched, plain):
    admin(watched, "/generation-1/role", {"role": "context"})
    before = Metrics(watched)("failovers_total")
    with mid_stream(watched, plain, "tools", "generation-0"):
        for name in ("generation-1", "generation-0"):
            os.kill(pid_of(watched, name), signal.SIGKILL)
            watched.wait_for_output(f"{name} .*; starting it again")
    assert timeline(watched, "tools")["failovers"] == Metrics(watched)("failovers_total") - before == 1
    assert "request tools moves off generation-0, since that worker was lost" in watched.output
    for name in ("generation-0", "generation-1"):
        wait_for_state(watched, name, "active")
    assert admin(watched)["generation-1"]["role"] == "context"
    admin(watched, "/generation-1/role", {"role": "generation"})


@pytest.mark.slow
def test_the_autoscaler_gives_slow_streams_an_idle_context_worker(tiny, plain, tmp_path):
    """A token takes 50 ms for each stream of its worker, so four streams miss a target of 60 ms."""
    body = {**EXACT, "prompt": "x", "max_tokens": 60, "ignore_eos": True, "seed": 1}
    keys = {"autoscaling": {"ttft_ms": 600_000, "itl_ms": 60, "window_seconds": 2}, "worker_timeout_seconds": 240}
    keys |= {"context_servers": {"num_instances": 2}, "logits_processors": {"slow": "skewed_clock:slow"}}
    with Server.cluster(tmp_path, tiny, **keys) as server, ThreadPoolExecutor(4) as clients:
        server.ready()
        answers = [clients.submit(server.complete, **body, logits_processors=["slow"]) for _ in range(4)]
        assert [bits(answer.result()) for answer in answers] == [bits(plain.complete(**body))] * 4
        assert Counter(record["gen_server"] for record in call(server, "/perf_metrics")[1]) == {
            "generation-0": 2,
            "context-1": 2,
        }
        assert server.output.count("takes the role") == 1 and server.total("recomputed_requests") == 0
