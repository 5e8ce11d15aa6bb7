"""Changes of role, samples and timelines, on the real lifecycle with a simulated clock."""

import pytest

from baton.engine.engine import Engine
from baton.gen_worker.phase import Handoff
from baton.protocol.request import Request, Sampling
from baton.router.scaling.samples import LoadSampler
from baton.router.settings import ROLE_NAMES, RouterSettings
from baton.router.timeline import MAX_ATTEMPTS, Decision, Origin, Timeline, WorkerClock
from baton.worker.stats_recorder import StatsRecorder
from tests.simulation.scenario import C, Ends, G, assert_answered, audit, settle
from tests.simulation.test_decisions import Cluster
from tests.simulation.world import World
from tests.support.fake_model import BLOCK, FakeModel, random_request
from tests.support.in_process import engine_settings


def worker(world, name):
    return world.registry.sessions[world.workers[name].id].worker


@pytest.mark.parametrize(("contexts", "generations"), [(1, 1), (1, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize("lends", [False, True, None])
@pytest.mark.parametrize("seed", range(2))
def test_roles_may_change_at_any_moment_on_full_workers(seed, lends, contexts, generations):
    router = RouterSettings(lend_idle_workers=lends)
    world = World(seed, [[C]] * contexts + [[G]] * generations, router=router, max_batch_size=2)
    rng, answers, world.lifecycle.listener = world.rng, [], Ends()
    for index in range(40):
        answers.append((random_request(rng, f"r{index}", [request for request, _ in answers], most_tokens=24), []))
        world.submit(answers[-1][0], answers[-1][1].append)
        if rng.random() < 0.4:
            roles = rng.choice(list(ROLE_NAMES.values()))
            world.lifecycle.assign(rng.choice(world.lifecycle.open_workers), roles, world.now)
        world.run_for(rng.uniform(0, 0.1))
    settle(world)
    for answer in answers:
        assert_answered(*answer)
    audit(world)
    records = world.lifecycle.listener.records
    assert len({record.request_id for record in records}) == len(records) == 40 and world.lifecycle.moves
    assert all(0 <= span.start <= span.end <= record.latency for record in records for span in record.spans)


@pytest.mark.parametrize("seconds", [0, 0.04])
def test_a_new_context_worker_takes_half_of_the_queue(seconds):
    cluster = Cluster([[C], [G], [G]], engine={"max_batch_size": 20})
    for stem in range(9):
        cluster.ask([stem] * 40)
    cluster.run_for(seconds)
    cluster.lifecycle.assign(worker(cluster, "w2"), frozenset([C]), cluster.now)
    assert sorted(len(worker(cluster, name).prompts) for name in ("w0", "w2")) == [4, 5]
    cluster.finish()


def test_a_new_generation_worker_takes_half_of_the_streams_and_computes_none_again():
    cluster = Cluster([[C], [C], [G]])
    for stem in range(4):
        cluster.ask([stem] * 3, max_tokens=40)
    cluster.run_for(0.4)
    before = sum(cluster.counts("prompt_tokens_computed"))
    cluster.lifecycle.assign(worker(cluster, "w1"), frozenset([G]), cluster.now)
    assert [len(worker(cluster, name).streams) for name in ("w1", "w2")] == [2, 2]
    cluster.finish()
    assert sum(cluster.counts("prompt_tokens_computed")) == before


@pytest.mark.parametrize(("prompt_tokens", "max_tokens", "awaits_slot"), [(200, 2, False), (2, 40, True)])
def test_a_wait_for_a_batch_slot_is_put_down_to_the_role_that_causes_it(prompt_tokens, max_tokens, awaits_slot):
    cluster = Cluster([[C], [G]], engine={"max_batch_size": 2})
    for stem in range(5):
        cluster.ask([stem] * prompt_tokens, max_tokens)
    cluster.run_for(0.3)
    sample = LoadSampler(cluster.registry).take(cluster.now)
    expected = (3, 0, 2) if awaits_slot else (0, 2, 0)
    assert (sample.awaiting_slot["w1"], sample.prefilling["w0"], sample.decoding["w1"]) == expected
    assert sample.longest_wait == pytest.approx(0.3) and bool(sample.gaps) == awaits_slot


def test_a_sample_tells_beam_searches_from_streams():
    cluster = Cluster([[C], [G]])
    cluster.ask([1, 2], max_tokens=40)
    cluster.submit(Request("beams", [3, 4], Sampling(40, beam_width=2, ignore_eos=True)), print)
    cluster.run_for(0.3)
    sample = LoadSampler(cluster.registry).take(cluster.now)
    assert (sample.decoding["w1"], sample.searching) == (2, 1)


@pytest.mark.parametrize("rate", [1 - 2e-4, 1, 1 + 2e-4])
def test_a_clock_that_is_out_and_drifts_is_read_to_within_the_quickest_message(rate):
    clock = WorkerClock()
    for second in range(3600):
        clock.observe(rate * second - 1e6, second + (0.001 if second % 5 == 0 else 0.4))
    assert 0 <= clock.ours(rate * 3599 - 1e6) - 3599 < 0.005


@pytest.mark.parametrize("moment", [-1e6, 1e6])
def test_a_worker_whose_first_event_is_a_handoff_reports_its_own_clock(moment):
    engine = Engine(engine_settings(tokens_per_block=BLOCK), FakeModel(), None)
    recorder, req_state = StatsRecorder(engine, dict), engine.add(Request("a", [1, 2], Sampling(2)))
    recorder.on_handoff(Handoff(req_state, 1, pulled_blocks=1, first_read_at=moment - 1, last_read_at=moment), True)
    assert recorder.now == moment


def test_a_request_that_moves_without_end_keeps_a_bounded_timeline():
    timeline = Timeline(Origin(0), 0)
    for second in range(1000):
        timeline.on_dispatch(Decision(second, "drain", None, "w"))
        timeline.attempts[-1].ended = second + 1
    spans = timeline.spans(1000)
    assert len(spans) == MAX_ATTEMPTS and all(span.end - span.start == 1 for span in spans) and spans[-1].end == 1000
