"""The simulated cluster beside arithmetic and queueing theory, and the probes beside the costs to be found."""

import asyncio
import statistics
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from baton.evals.load import workloads
from baton.evals.load.metrics import SLO
from baton.evals.load.workloads import REQUESTS, Call, UserSession, Workload
from baton.models.config import read_model_config
from baton.planner.costs import Costs, Work, keys_seen
from baton.planner.probes import Probed, Prober
from baton.planner.simulation import Simulation, block_factor_for
from baton.router.settings import Role
from tests.planner import deployments
from tests.planner.deployments import DRAW, HANDOFF, KEY, PAIR, REQUEST, ROW, STEP, deployment_of, predictor_of


def timings(deployment, layout, sessions, **others):
    played = Simulation(deployment, deployment.layout(*layout)).play(Workload(sessions, **others))
    return sorted(played.timings, key=lambda timing: timing.due)


def first_token(timing):
    return timing.arrivals[0] - timing.due


@pytest.mark.parametrize("layout", [(0, 1), (1, 1)])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_lone_request_takes_the_sum_of_its_steps(tiny, layout, overlaps):
    deployment = deployment_of(tiny, {"max_num_tokens": 256, "disable_overlap_scheduler": not overlaps})
    (timing,) = timings(deployment, layout, workloads.synthetic(1, 640, 5))
    prefill = 3 * (STEP + DRAW) + 640 * ROW + PAIR * 640 * 641 / 2
    assert first_token(timing) == pytest.approx(REQUEST + prefill, abs=3e-4)
    gaps = [STEP + ROW + DRAW + KEY * (641 + n) for n in range(4)]
    gaps[0] += layout[0] * (
        HANDOFF + 128 * deployments.TOKEN_BYTES / deployments.BYTES_PER_SECOND
    )  # the last chunk's KV
    assert np.diff(timing.arrivals) == pytest.approx(gaps, abs=1e-5)


def test_prompts_wait_as_in_a_queue_with_fixed_service_times(tiny):
    deployment = deployment_of(tiny, {"max_num_tokens": 64, "kv_cache_config": {"enable_block_reuse": False}})
    service, load = STEP + DRAW + 64 * ROW + PAIR * 64 * 65 / 2, 0.6
    prediction = predictor_of(deployment, 64, 1, requests=2000).at_rate(deployment.layout(0, 1), load / service)
    wait = prediction.trial.groups[REQUESTS].ttft_ms.mean / 1000 - service - REQUEST
    assert wait == pytest.approx(service * load / (2 * (1 - load)), rel=0.15)
    assert prediction.load == pytest.approx(load, rel=0.01) and prediction.fullest == "max_num_tokens"


@pytest.mark.parametrize(
    ("workers", "costs", "slowdown"),
    [(2, {"cores": 2}, 1), (3, {"cores": 2}, 1.5), (2, {"cores": 2, "crowding": (0.1, 0.4)}, 1.4)]
    + [(2, {"cores": cores, "router": Work(token=0.00115)}, slowdown) for cores, slowdown in [(2, 1.1), (3, 1)]],
)
def test_workers_of_one_machine_share_its_cores_and_memory(tiny, workers, costs, slowdown):
    for timing in timings(deployment_of(tiny, **costs), (0, workers), workloads.synthetic(workers, 2, 20)):
        assert np.median(np.diff(timing.arrivals)) == pytest.approx(slowdown * (STEP + ROW + DRAW), rel=0.01)


def test_the_real_router_sends_each_turn_to_its_cache_and_refuses_what_would_wait(tiny):
    chats = workloads.arriving(workloads.synthetic(12, 64, 4, turns=3), 5, 1, 0)
    for routing, is_cached in ("kv_cache_aware", True), ("round_robin", False):
        done = timings(deployment_of(tiny, {"router": {"type": routing}}), (3, 1), chats, think_seconds=1)
        assert (sum(timing.cached_tokens for timing in done) >= 4 * (64 + 132)) == is_cached
    burst = timings(deployment_of(tiny, {"max_queued_requests": 4}), (1, 1), workloads.synthetic(20, 64, 4, turns=2))
    kinds = [timing.failure.kind for timing in burst if timing.failure]
    assert len(burst) == 20 and kinds.count("HTTP 429") == kinds.count("not sent") == 6


def test_a_slow_network_between_machines_ends_in_recomputes(tiny):
    deployment = replace(deployment_of(tiny), workers_per_machine=1, network_bytes_per_second=1000)
    simulation = Simulation(deployment, deployment.layout(1, 1))
    (timing,) = simulation.play(Workload(workloads.synthetic(1, 64, 3))).timings
    assert simulation.traffic.recomputes == 1 and 10 < np.diff(timing.arrivals)[0] < 11


def test_coarser_blocks_change_little(tiny):
    deployment = deployment_of(tiny)
    layout, sessions = deployment.layout(2, 1), workloads.arriving(workloads.synthetic(8, 2100, 4, 2048, 2), 0.3, 1, 0)
    assert block_factor_for(layout, sessions) == 4
    found, events = [], []
    for simulation in Simulation(deployment, layout), Simulation(deployment, layout, 4):
        mean = statistics.fmean(map(first_token, simulation.play(Workload(sessions)).timings))
        events.append(simulation.traffic.cache_events)
        found.append((mean, simulation.traffic.usage[Role.GENERATION].pulled_bytes))
    assert found[1] == pytest.approx(found[0], rel=0.05)
    assert events[1] == pytest.approx(events[0], rel=0.25)  # a prompt's first checkpoints fall within one block


def test_tiers_save_prefill_at_their_own_rates_and_only_where_that_is_faster(tiny):
    def play(disk_bytes_per_second=1e9, rate=0.01, **cache):
        deployment = deployment_of(tiny, {"kv_cache_config": {"max_tokens": 2200, **cache}})
        deployment = replace(deployment, disk_bytes_per_second=disk_bytes_per_second)
        simulation = Simulation(deployment, deployment.layout(0, 1))
        sessions = workloads.arriving(workloads.synthetic(12, 32, 2, 2048, 3), rate, 0, 0)
        return first_token(simulation.play(Workload(sessions)).timings[-1]), simulation.traffic.hit_shares

    (cold, none), (warm, from_disk) = play(), play(disk_cache_path="kv")
    assert cold > 10 * warm and none.get("pool", 0) < 0.05 and from_disk["disk"] == pytest.approx(0.73, abs=0.03)
    assert play(2e6, disk_cache_path="kv")[0] == pytest.approx(warm + 2048 * deployments.TOKEN_BYTES / 2e6, rel=0.05)
    assert play(host_cache_size="10MB")[1]["host"] == pytest.approx(0.73, abs=0.03)
    assert play(1e5, disk_cache_path="kv", rate=0.2)[1].get("disk", 0) < 0.2


def test_a_rate_that_cannot_be_kept_up_passes_only_as_a_short_trial(tiny):
    deployment, limits = deployment_of(tiny), SLO(3000, 1000)
    lasting, short = (
        predictor_of(deployment, 100, 1, limits, must_last=must_last).goodput(deployment.layout(0, 1)).goodput
        for must_last in (True, False)
    )
    assert 0.8 / (100 * ROW) < lasting < 1 / (100 * ROW) < 0.7 * short


def test_sliding_layers_see_only_their_window(tiny):
    model = replace(read_model_config(tiny), window=5, sliding_layers=(0,))
    for start, end in (0, 3), (2, 9), (7, 8):
        assert keys_seen(model, start, end) == sum((n + 1 + min(n + 1, 5)) / 2 for n in range(start, end))


def test_probes_find_the_costs_of_a_simulated_cluster(tiny):
    router = Work(request=4e-4, report=1e-4, token=2e-5)
    deployment = deployment_of(tiny, {"max_num_tokens": 128}, router=router, crowding=(0.1, 0.3))
    cluster = Simulation(deployment, deployment.layout(1, 1))

    async def play(workload, is_crowded):
        if is_crowded:
            (call,) = workload.sessions[0].calls
            twins = tuple(UserSession((Call(((name, call.prompt_tokens),), call.output_tokens),)) for name in "ab")
            return Probed(
                timings(deployment, (0, 2), twins) if call.output_tokens > 1 else timings(deployment, (2, 1), twins)
            )
        before = cluster.traffic.router_seconds
        return Probed(cluster.play(workload).timings, cluster.traffic.router_seconds - before)

    prober, done = Prober(play, deployment.model, 128, 8, deployments.TOKEN_BYTES, True, 62), []
    prober.on_probe = lambda: done.append(1)
    true = deployment.costs
    found = asyncio.run(prober.measure(2, partial(Costs, 1, "measured", "", "", "", "", true.hardware)))
    assert len(done) == prober.probes(2)
    for step in (100, 0, 5000, 0), (0, 6, 0, 3000), (120, 8, 40_000, 800), (0, 32, 0, 0):
        assert found.steps.as_costs().seconds(*step) == pytest.approx(true.steps.as_costs().seconds(*step), rel=0.02)
    assert (found.request_seconds, found.handoff_seconds) == pytest.approx((REQUEST, HANDOFF), rel=0.1)
    assert found.transfer_bytes_per_second == pytest.approx(deployments.BYTES_PER_SECOND, rel=0.4)
    assert (found.crowding.prefill, found.crowding.decode) == pytest.approx((0.1, 0.3), abs=0.02)
    assert (found.router.report, found.router.token) == pytest.approx((router.report, router.token), rel=0.2)


@pytest.mark.parametrize("stalls", [1, 100])
def test_probes_do_not_take_tokens_that_arrive_in_one_read_for_free_steps(tiny, stalls):
    deployment, stalled = deployment_of(tiny, {"max_num_tokens": 128}), []
    cluster = Simulation(deployment, deployment.layout(1, 1))

    async def play(workload, is_crowded):
        played = cluster.play(workload).timings
        if len(played) == 1 and len(arrivals := played[0].arrivals) > 8 and len(stalled) < stalls:
            arrivals[:] = [arrivals[-1]] * len(arrivals)
            stalled.append(arrivals)
        return Probed(played)

    prober, true = Prober(play, deployment.model, 128, 8, deployments.TOKEN_BYTES, True, 62), deployment.costs
    found = asyncio.run(prober.measure(1, partial(Costs, 1, "measured", "", "", "", "", true.hardware)))
    assert stalled and found.steps.as_costs().seconds(0, 1, 0, 100) == pytest.approx(
        true.steps.as_costs().seconds(0, 1, 0, 100), rel=0.02
    )
