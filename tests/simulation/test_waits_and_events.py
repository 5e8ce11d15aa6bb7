"""What a request is said to have waited for, and what is said to have happened, on the simulated clock."""

import re
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from baton.observe.explanation import explain, time_spent
from baton.observe.observer import Observer
from baton.observe.records import record_of
from baton.observe.search import Query, find_requests
from baton.observe.status import ClusterView
from baton.protocol.request import GrammarSpec, Request, Sampling, Targets
from baton.router import events
from baton.router.admission import RequestSlots
from baton.router.scaling.members import Member
from baton.router.serving import ServingControl
from baton.router.settings import Observing
from baton.router.timeline import Origin
from baton.router.waits import MAX_WAITS, Waits
from baton.runner.settings import LoraSettings
from tests.simulation.scenario import C, G, settle
from tests.simulation.test_decisions import Cluster
from tests.support.fake_model import VOCABULARY, fake_grammar
from tests.support.fake_weights import FakeAdapter


class Watched(Cluster):
    def __init__(self, monkeypatch, roles, **engine):
        super().__init__(roles, engine=engine)
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now)
        monkeypatch.setattr("tests.support.fake_model.STOP_TOKEN", VOCABULARY)  # so that every stream runs to its end
        for module in ("status", "search", "observer"):
            monkeypatch.setattr(f"baton.observe.{module}.time", clock)
        self.observer = self.lifecycle.listener = Observer(Observing(), "model", self.lifecycle)
        members = {name: Member(worker.roles) for name, worker in self.workers.items()}
        connections = SimpleNamespace(registry=self.registry, lifecycle=self.lifecycle, members=members)
        serving = ServingControl(self.lifecycle, None)
        self._view = ClusterView(connections, self.observer, RequestSlots(int), "model", serving)

    def submit(self, request, deliver=lambda _: None):
        return self.lifecycle.submit(request, deliver, self.now, Origin(self.now, request.id))

    def stream(self, name, tokens=60, **fields):
        return self.submit(Request(name, [len(name), 2, 3], Sampling(tokens), **fields))

    def status(self):
        return self._view.status(is_open=True)

    def record(self, routed, targets=None):
        return record_of(routed, self.now, self.now, targets)

    def find(self, show="all", text="", limit=20):
        found = find_requests(self.lifecycle, self.observer, Query(frozenset([text]), show, None, limit))
        return [row["request_id"] for row in found["requests"]]

    def lose(self, name):
        session = self.registry.sessions[self.workers[name].id]
        self.kill(name)
        self.registry.end(session, self.now, "its connection closed")


@pytest.mark.parametrize(("roles", "holder"), [([[C], [G]], "w1"), ([[C, G]], "w0")])
@pytest.mark.parametrize(
    ("engine", "awaits", "words", "limit"),
    [
        ({"max_batch_size": 1}, "batch_slot", "a batch slot", "Batch slots limit"),
        ({"num_blocks": 20, "overcommits": False}, "kv_blocks", "KV blocks", "KV memory limits"),
        ({"lora": LoraSettings(1)}, "adapter", "its adapter", "Adapters limit"),
    ],
)
def test_a_queued_request_says_what_it_awaits_and_where(monkeypatch, roles, holder, engine, awaits, words, limit):
    cluster = Watched(monkeypatch, roles, **engine)
    adapters = [FakeAdapter("a"), FakeAdapter("b")] if "lora" in engine else []
    cluster.lifecycle.adapter_files |= {each.id: each for each in adapters}
    cluster.stream("first", adapter="a" if adapters else "")
    cluster.run_for(0.4)
    second = cluster.stream("second", 20, adapter="b" if adapters else "")
    cluster.run_for(0.3)
    assert [(span.name, span.awaits) for span in cluster.record(second).spans] == [("queued", awaits)]
    sentence = cluster.status()["limit"]
    assert sentence.startswith(limit) and "1 request " in sentence and f" on {holder} " in sentence
    settle(cluster)
    first, second = cluster.observer.recent
    assert f"waiting for {words} on {holder}" in explain(second)
    longest = max(second.waits, key=lambda wait: wait.end - wait.start)
    assert second.arrival_time + longest.end == pytest.approx(first.arrival_time + first.latency, abs=0.15)
    assert cluster.status()["limit"] == "Nothing limits the cluster: it is idle."


def test_a_prompt_behind_another_waits_for_its_turn(monkeypatch):
    cluster = Watched(monkeypatch, [[C], [G]])
    _, second = cluster.ask([1] * 200), cluster.ask([2] * 20)
    cluster.run_for(0.3)
    assert [span.awaits for span in cluster.record(second).spans] == ["turn"]
    assert cluster.status()["limit"] == "Prefill limits the cluster, with 1 request waiting behind other prompts on w0."


def test_a_first_step_that_never_ends_counts_as_prefill(monkeypatch):
    cluster = Watched(monkeypatch, [[C], [G]])
    cluster.workers["w0"].begin_step = lambda chunks: None
    stuck = cluster.stream("stuck")
    cluster.run_for(6)
    assert " s in prefill on w0" in explain(cluster.record(stuck)).split(",")[0]


def test_a_grammar_that_compiles_at_the_generation_worker_is_a_wait_in_mid_stream(monkeypatch):
    cluster = Watched(monkeypatch, [[C], [G]])
    worker, compiled, spec = cluster.workers["w1"], Future(), GrammarSpec("a")
    worker.core.engine._compile_grammar = lambda _: compiled
    cluster.after(2, worker.handle, lambda _: compiled.set_result(fake_grammar(spec)))
    cluster.stream("guided", 5, grammar=spec)
    settle(cluster)
    (record,) = cluster.observer.recent
    assert record.time_to_first_token < 0.5 and record.longest_gap > 1.5
    assert " s waiting for its grammar to compile on w1" in explain(record).split(",")[0]


def test_a_preempted_stream_waits_for_blocks(monkeypatch):
    cluster = Watched(monkeypatch, [[C, G]], num_blocks=20, overcommits=True, reuses_blocks=False)
    cluster.stream("a"), cluster.stream("bb")
    settle(cluster)
    late = cluster.observer.recent[-1]
    assert cluster.status()["totals"]["preemptions"] and "waiting for KV blocks on w0" in explain(late)
    assert max(wait.start for wait in late.waits) > late.time_to_first_token


def test_a_stream_that_shares_steps_with_a_prompt_says_so(monkeypatch):
    cluster = Watched(monkeypatch, [[C, G]])
    stream = cluster.stream("stream", 30)
    cluster.run_for(0.2)
    assert cluster.record(stream).stalled_seconds == 0
    cluster.ask([1] * 300)
    settle(cluster)
    assert "decoding in steps shared with others' prompts" in explain(cluster.observer.recent[0]).split(",")[0]


def test_one_stall_shows_in_the_percentile_though_the_mean_hides_it(monkeypatch):
    cluster = Watched(monkeypatch, [[C], [G]])
    stream = cluster.stream("stream", 90)
    cluster.run_for(0.5)
    cluster.freeze("w1", 3.5)
    cluster.run_for(3.2)
    status, targets = cluster.status(), Targets(10, 0.1)
    assert status["state"] == "degraded" and status["limit"].startswith("w1 limits the cluster: it has stopped")
    assert cluster.record(stream, targets).missed_targets == {"itl": 0.1}
    while not cluster.observer.recent:
        cluster.run_for(0.01)
    record, gaps = cluster.record(stream, targets), cluster.status()["token_gaps"]
    assert record.time_per_output_token < 0.1 and record.missed_targets == {"itl": 0.1}
    assert re.match(r"slow: its gaps .* ms on average and 3.\d+ s at most \(target 100 ms\);", explain(record))
    assert gaps["median"] < 0.05 and gaps["p99"] == record.longest_gap == pytest.approx(3.5, abs=0.1)


def test_a_frozen_worker_is_blamed_for_the_time_until_it_was_lost(monkeypatch):
    cluster = Watched(monkeypatch, [[C], [G]])
    cluster.stream("held")
    cluster.run_for(0.5)
    cluster.freeze("w1", 30)
    cluster.run_for(15)
    said = explain(cluster.observer.recent[0])
    assert " s with no answer from w1" in said.split(",")[0] and "since that worker was lost" in said
    (problem,) = cluster.status()["problems"]
    assert re.fullmatch(r"w1 is absent; [78] s ago: w1 is taken for lost: it has been silent for 8 s", problem)


@pytest.mark.parametrize(("frozen", "has_begun"), [("w0", False), ("w1", False), ("w1", True)])
def test_a_freeze_that_ends_in_time_is_an_event_and_is_blamed_for_what_it_held_up(monkeypatch, frozen, has_begun):
    cluster = Watched(monkeypatch, [[C], [G]])
    if has_begun:
        cluster.stream("held")
        cluster.run_for(0.5)
    cluster.freeze(frozen, 5)
    if not has_begun:
        cluster.stream("held")
    settle(cluster)
    first, *rest = time_spent(record := cluster.observer.recent[0])
    assert first == (f"with no answer from {frozen}", pytest.approx(5, abs=0.2)) and not record.moves
    assert dict(rest)["decoding on w1"] > 1
    assert [event["kind"] for event in cluster.status()["events"]] == ["answering", "silent"]


def test_a_worker_that_left_is_not_given_the_cause_of_an_earlier_outage(monkeypatch):
    cluster = Watched(monkeypatch, [[C], [G]])
    cluster.lose("w1")
    cluster.run_for(5)
    session = cluster.registry.sessions[cluster.workers["w1"].id]
    session.worker.is_dismissed = True
    cluster.registry.end(session, cluster.now, "its connection closed")
    assert cluster.status()["problems"] == ["w1 is absent; 0 s ago: w1 has drained, and left"]


def test_the_sentence_counts_the_requests_of_other_routers(monkeypatch):
    cluster = Watched(monkeypatch, [[C, G]], max_batch_size=1)
    other = cluster.add_router([[C, G]])
    other.submit(Request("a", [1, 2], Sampling(400)), lambda _: None, cluster.now)
    cluster.run_for(5)
    assert re.match(r"The speed of w0 limits .* output tokens/s for 1 request\.", cluster.status()["limit"])
    other.submit(Request("b", [1, 2], Sampling(9)), lambda _: None, cluster.now)
    cluster.run_for(1.5)
    assert cluster.status()["limit"].startswith("Batch slots limit the cluster, with 1 request waiting for one on w0")


def test_a_refusal_is_told_in_the_past_tense_and_soon_forgotten(monkeypatch):
    cluster = Watched(monkeypatch, [[C], [G]])
    cluster.observer.last_overload = cluster.now, "it is full"
    cluster.run_for(3)
    assert (
        cluster.status()["limit"] == 'Admission limited the cluster: it refused a request 3 s ago, saying "it is full".'
    )
    cluster.run_for(3)
    assert cluster.status()["limit"].startswith("Nothing limits")


def test_a_loss_names_the_requests_that_moved_and_no_total_runs_backwards(monkeypatch):
    cluster = Watched(monkeypatch, [[C], [G]])
    cluster.stream("short", 2)
    cluster.stream("a", 200), cluster.stream("bb", 200)
    cluster.run_for(2)
    before = cluster.status()
    assert before["state"] == "ready" and before["totals"]["bytes_received"] > 0
    cluster.lose("w1")
    status = cluster.status()
    assert [(e["kind"], e["worker"], e["request_ids"]) for e in status["events"]] == [
        ("moved", "w1", ["a", "bb"]),
        ("lost", "w1", []),
    ]
    assert (status["state"], status["workers"][1]["state"], status["lost_workers"]) == ("degraded", "absent", 1)
    assert sorted(cluster.find("moved")) == ["a", "bb"] and status["totals"] == before["totals"]
    cluster.run_for(10)
    assert cluster.status()["state"] == "ready"
    assert cluster.status()["totals"]["bytes_received"] >= before["totals"]["bytes_received"]

    counted = cluster.status()["totals"]
    cluster.cut_off("w0", 10)  # it then joins again as the same process, with the counts that it had
    cluster.run_for(15)
    assert cluster.status()["totals"] == counted and cluster.status()["lost_workers"] == 2
    cluster.lose("w0"), cluster.lose("w1")
    assert cluster.status()["state"] == "unavailable" and "No worker takes requests" in cluster.status()["limit"]


def test_pauses_are_put_down_to_whoever_caused_them(monkeypatch):
    cluster = Watched(monkeypatch, [[C], [G]])
    stream, lifecycle = cluster.stream("stream"), cluster.lifecycle
    cluster.run_for(0.3)
    lifecycle.pause(stream, cluster.now)
    cluster.run_for(2)
    assert cluster.status()["limit"].startswith("Slow clients limit")
    lifecycle.hold(True, cluster.now), lifecycle.resume(stream, cluster.now)
    cluster.run_for(3)
    lifecycle.hold(False, cluster.now)
    settle(cluster)
    said = explain(record := cluster.observer.recent[0])
    assert "3 s waiting for an operator's pause to end, 2 s waiting for its client to read" in said
    assert record.longest_gap < 0.2
    assert explain(record, record.latency + 4) == f"{said}; the router then took 4 s to get the answer to its client"


def test_the_newest_requests_are_listed_however_many_are_open(monkeypatch):
    cluster = Watched(monkeypatch, [[C], [G]], max_batch_size=1)
    cluster.stream("Ended", 2)
    cluster.run_for(1)
    for number in range(30):
        cluster.stream(f"open {number}", 200)
        cluster.run_for(0.01)
    assert cluster.find(limit=4) == ["open 29", "open 28", "open 27", "Ended"]
    assert cluster.find("open", limit=2) == ["open 29", "open 28"] and cluster.find("failed") == []
    assert cluster.find(text="n 2", limit=99)[-2:] == ["open 20", "open 2"] and cluster.find(text="ended") == ["Ended"]
    cluster.lifecycle.fail_all("it is stopping", cluster.now)
    assert len(cluster.find("failed", limit=99)) == 30


def test_routine_moves_hide_no_loss_and_everything_is_bounded():
    log, waits = events.EventLog(), Waits()
    log.add("lost", "w", "w is lost", 0)
    for number in range(3000):
        log.add_move(f"r{number}", "w", "lost", 0)
    for number in range(3000):
        log.add_move(f"r{number}", "w", "returned", number)
        waits.begin("batch_slot" if number % 2 else "kv_blocks", "w", number if number < 10 else number + 99)
    moved, lost, *routine = log.newest_first()
    assert (lost.kind, moved.requests, len(moved.request_ids)) == ("lost", 3000, events.MAX_NAMED_REQUESTS)
    assert len(routine) == events.MAX_ROUTINE_EVENTS
    kept = waits.until(0)
    assert len(kept) == MAX_WAITS and max(wait.end - wait.start for wait in kept) == 100
