"""The latency policy's decisions, and what they gain, on the planner's simulated cluster."""

import math
from collections import Counter

import numpy as np
import pytest

from baton.evals.load.metrics import SLO
from baton.evals.load.workloads import Call, UserSession, Workload
from baton.observe.records import record_of
from baton.planner.simulation import Simulation
from baton.router.forecast import Forecast
from baton.router.lifecycle import LifecycleListener
from tests.planner.deployments import deployment_of

LIMITS = SLO(1000, 60, "p99")
POLICY = {"lend_idle_workers": None, "slo": {"ttft_ms": LIMITS.ttft_ms, "itl_ms": LIMITS.itl_ms}}


class Played(LifecycleListener):
    def __init__(self, tiny, shapes, rate, counts=(1, 1), **keys):
        deployment, self.records = deployment_of(tiny, POLICY | keys), []
        self.cluster = Simulation(deployment, deployment.layout(*counts))
        self.cluster.registry.lifecycle.listener = self
        parts = [
            shape if isinstance(shape[0], tuple) else (((f"p{n}", shape[0]),), shape[1])
            for n, shape in enumerate(shapes)
        ]
        sessions = tuple(UserSession((Call(*part),), number / rate) for number, part in enumerate(parts))
        self.timings = self.cluster.play(Workload(sessions)).timings
        self.good_share = sum(map(LIMITS.are_met, self.timings)) / len(self.timings)
        self.reasons = Counter(each.reason for record in self.records for each in record.decisions)

    def on_end(self, routed, now):
        self.records.append(record_of(routed, now, now))


def test_a_quiet_cluster_hands_long_prompts_off_and_keeps_short_ones(tiny):
    long, short = Played(tiny, [(500, 4), (10, 4)], 0.1).records
    assert [(each.reason, each.ctx_server, each.tail_tokens) for each in long.decisions] == [
        ("handoff", "context-0", 0)
    ]
    assert [(each.reason, each.ctx_server) for each in short.decisions] == [("short_prompt", None)]
    assert long.decisions[0].expected_wait == pytest.approx(long.time_to_first_token, rel=0.05)


def test_the_generation_worker_samples_the_first_token_if_a_handoff_would_make_the_second_late(tiny):
    played = Played(tiny, [(500, 4)], 1, slo={"itl_ms": 14})
    ((record,), (context, generation)) = played.records, played.cluster.workers_by_id.values()
    assert (played.reasons, record.decisions[0].tail_tokens, record.output_tokens) == ({"first_gap": 1}, 1, 4)
    counts = [
        (each.core.load().prompt_tokens_computed, each.core.load().tokens_generated) for each in (context, generation)
    ]
    assert counts == [(499, 0), (1, 4)]


def test_only_a_busy_generation_worker_adds_a_step_to_the_first_gap(tiny):
    played = Played(tiny, [(500, 200), (500, 4)], 1, slo={"itl_ms": 20})
    beside_a_stream, alone = played.records
    assert (alone.decisions[0].reason, beside_a_stream.decisions[0].reason) == ("handoff", "first_gap")


@pytest.mark.parametrize(("shares_cores", "reason"), [(False, "even_queues"), (True, "handoff")])
def test_a_short_queue_cuts_no_prompt_on_shared_cores(tiny, monkeypatch, shares_cores, reason):
    """The second prompt waits for a third of the target."""
    monkeypatch.setattr(Forecast, "shares_cores_with", lambda *_: np.full(2, shares_cores))
    played = Played(tiny, [(600, 4), (700, 4)], 1000, slo={"ttft_ms": 1900, "itl_ms": 60})
    assert [record.decisions[0].reason for record in played.records] == ["handoff", reason]


@pytest.mark.parametrize(("added", "max_tokens"), [(300, 4), (300, 1), (5000, 4)])
def test_a_chats_next_turn_stays_where_it_is_cached(tiny, added, max_tokens):
    turns = [(("a", 2000),), (("a", 2000), ("b", added))]
    played = Played(
        tiny,
        [(turns[0], 4), (turns[1], max_tokens)],
        0.1,
        context_servers={"kv_cache_config": {"enable_block_reuse": False}},
    )
    assert [record.decisions[0].reason for record in played.records] == ["handoff", "cached"]


def test_each_turn_of_an_agent_prefills_only_what_it_added(tiny):
    added = [200, 20, 850, 70, 10, 10, 3000, 50, 600, 30, 2000, 130, 20, 800, 40, 40, 40, 1500, 10, 370]
    turns = [(tuple((f"turn {turn}", added[turn]) for turn in range(end + 1)), 4) for end in range(len(added))]
    prefilled = [
        each.call.prompt_tokens - (each.cached_tokens or 0) for each in Played(tiny, turns, 0.02, (2, 2)).timings
    ]
    assert max(done - new for done, new in zip(prefilled, added, strict=True)) <= 64


def test_too_many_prompts_spill_to_the_generation_worker_and_most_are_still_handed_off(tiny):
    load = tiny, [(300, 6)] * 60, 4.5  # one worker prefills 3 a second
    policy, fixed = Played(*load), Played(*load, lend_idle_workers=False)
    assert policy.good_share > 0.95 and fixed.good_share < 0.7 and set(fixed.reasons) == {"handoff"}
    assert (
        policy.reasons["even_queues"]
        and sum(bool(each.decisions[-1].ctx_server is not None) for each in policy.records) > 30
    )


def test_too_many_streams_spill_to_the_context_worker(tiny):
    load = tiny, [(8, 60)] * 120, 13
    policy, fixed = Played(*load), Played(*load, lend_idle_workers=False)
    assert policy.good_share > 0.9 > 0.5 > fixed.good_share and policy.reasons["streams_slow"]


def test_streams_return_when_the_context_worker_is_needed_again(tiny):
    played = Played(tiny, [(8, 60)] * 30 + [(8, 400)] * 4 + [(1500, 2)] * 4, 25)
    assert played.reasons["streams_slow"] and played.reasons["returned"]
    assert played.cluster.traffic.recomputes == 0


@pytest.mark.parametrize("length", [0, 20])
def test_max_local_prefill_length_alone_says_which_prompts_stay(tiny, length):
    played = Played(tiny, [(10, 4), (300, 4)] * 20, 12, conditional_disagg_config={"max_local_prefill_length": length})
    local = {record.prompt_tokens for record in played.records if record.decisions[-1].ctx_server is None}
    assert local == ({10} if length else set())
    assert not any(each.tail_tokens for record in played.records for each in record.decisions)


def test_default_targets_follow_the_step_costs(tiny):
    targets = Played(tiny, [(4, 2)], 1, slo=None).cluster.registry.lifecycle.targets
    assert (targets.ttft_seconds, targets.itl_seconds) == pytest.approx((200 * 0.0115, 3 * 0.0115))


@pytest.mark.parametrize(
    ("counts", "slo", "longest_seconds"),
    [((1, 1), None, 0.1), ((0, 1), None, math.inf), ((1, 1), {"itl_ms": 30}, 0.03)],
)
def test_how_far_a_gap_may_stretch(tiny, counts, slo, longest_seconds):
    targets = Played(tiny, [(4, 2)], 1, counts, slo=slo).cluster.registry.lifecycle.targets
    assert targets.itl_seconds * targets.most_stretch == pytest.approx(longest_seconds)
