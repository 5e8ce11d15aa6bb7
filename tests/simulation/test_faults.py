import itertools

import pytest

from baton.ctx_worker.phase import ContextPhase
from baton.engine import adapter_cache
from baton.kv_cache.block_pool import Holder, Reservation
from baton.kv_cache.tier import Tier
from baton.protocol import messages as m
from baton.protocol.prefix_keys import ROOT_KEY_FIELDS
from baton.protocol.request import Request, Sampling
from baton.router.registry import WorkerRegistry
from baton.router.versions import WeightVersions
from tests.simulation.scenario import FAULTS, KNOBS, LOAD_COUNTS, C, G, assert_answered, audit, knobs_of, run_seeds
from tests.simulation.world import World
from tests.support import fake_model

SEEDS = range(200)


def test_every_pair_of_knob_values_occurs_among_the_seeds():
    drawn = [knobs_of(seed) for seed in SEEDS]
    for one, other in itertools.combinations(KNOBS, 2):
        for pair in itertools.product(KNOBS[one], KNOBS[other]):
            assert any((knobs[one], knobs[other]) == pair for knobs in drawn), (one, other, pair)


def test_without_faults_nothing_is_recomputed():
    counts = run_seeds(range(16), **dict.fromkeys(FAULTS, False))
    assert counts["recomputed_requests"] == counts["failovers"] == 0 < counts["blocks_received"]


@pytest.mark.parametrize("first", SEEDS[::50])
def test_under_faults_every_answer_is_right_and_every_block_returns(first):
    counts = run_seeds(range(first, first + 50))
    reasons = "handoff", "first_gap", "even_queues", "short_prompt", "prompts_late", "streams_slow", "returned"
    assert set(counts) >= {*LOAD_COUNTS, "failovers", "moves", "deaths", *reasons}, "something never happened"
    assert set(counts) >= {"from host", "from disk", "from peer", "disk corrupt", "disk full", "disk timeout"}
    assert set(counts) >= {"swaps beside open requests", "refused swaps", "sleeps"}


def assert_caught(fault="decoded from the wrong KV|began from the wrong state"):
    with pytest.raises(AssertionError, match=fault):
        run_seeds(SEEDS)


def test_the_simulation_catches_a_leak(monkeypatch):
    monkeypatch.setattr(ContextPhase, "expire", lambda self, now: None)
    assert_caught("a block never came back|a request never ended|a wrong answer")


def test_the_simulation_catches_a_lost_report_that_goes_unnoticed(monkeypatch):
    honest = WorkerRegistry.on_message

    def trusting(self, session, message, now):
        session.reports = message.number - 1 if isinstance(message, m.Report) else getattr(message, "reports", 0)
        honest(self, session, message, now)

    monkeypatch.setattr(WorkerRegistry, "on_message", trusting)
    assert_caught("a wrong answer|loses no report|cannot become")


def test_the_simulation_catches_a_lapsed_lease_that_is_confirmed(monkeypatch):
    honest = ContextPhase.on_message

    def always_confirm(self, sender, message, now):
        honest(self, sender, message, now)
        return m.Confirmed(message.request_id) if isinstance(message, m.Confirm) else None

    monkeypatch.setattr(ContextPhase, "on_message", always_confirm)
    assert_caught()


def test_the_simulation_catches_blocks_that_are_not_quarantined(monkeypatch):
    for name in ("hold", "release"):
        honest = getattr(Reservation, name)
        monkeypatch.setattr(
            Reservation, name, lambda self, holder, honest=honest: holder is Holder.LOAD or honest(self, holder)
        )
    assert_caught()


def test_the_simulation_catches_a_save_of_a_block_that_was_reused_meanwhile(monkeypatch):
    monkeypatch.setattr(Tier, "_intact", lambda self, batch: dict.fromkeys(batch, False))
    assert_caught("decoded from the wrong KV|began from the wrong state")


@pytest.mark.parametrize("field", ["weights", "adapter"])
def test_the_simulation_catches_kv_of_other_weights_or_of_another_adapter(monkeypatch, field):
    monkeypatch.delitem(ROOT_KEY_FIELDS, field)
    assert_caught("decoded from the wrong KV|began from the wrong state")


def test_the_simulation_catches_weights_that_are_dropped_under_an_open_request(monkeypatch):
    monkeypatch.setattr(WeightVersions, "pin", lambda self, weights_id: None)
    monkeypatch.setattr(WeightVersions, "unpin", lambda self, weights_id: None)
    assert_caught("a request was lost|a wrong answer")


def test_the_simulation_catches_an_adapter_that_is_evicted_under_a_step(monkeypatch):
    monkeypatch.setattr(adapter_cache, "_USES", {Holder.REQUEST})
    assert_caught("ran on the wrong adapter")


def handed_over(world, name, prompt, **sampling):
    """Runs a request, and returns how many blocks the generation worker pulled for it."""
    generation = world.workers["w1"].core.generation
    before = generation.blocks_received
    world.submit(Request(name, prompt, Sampling(3, **sampling)))
    world.run_for(2)
    assert not world.lifecycle.routed_requests and generation.recomputed_requests == 0
    return generation.blocks_received - before


@pytest.mark.parametrize(
    ("layout", "pulled"), [*zip(fake_model.LAYOUTS, [[8, 1, 3], [2, 1, 2], [14, 3, 9]], strict=True)]
)
def test_a_generation_worker_pulls_only_what_it_lacks_and_will_read(layout, pulled):
    world, prompt = World(0, [[C], [G]], layout), list(range(1, 31))
    prompts = [prompt, prompt, [*prompt[:21], *[7] * 9]]
    assert [handed_over(world, str(index), prompt) for index, prompt in enumerate(prompts)] == pulled


@pytest.mark.parametrize("several", [{"n": 4}, {"n": 2, "beam_width": 4}])
def test_several_outputs_are_prefilled_and_transferred_once(several):
    world = World(0, [[C], [G]])
    assert handed_over(world, "r", list(range(1, 31)), **several) == 8
    assert [worker.core.load().prompt_tokens_computed for worker in world.workers.values()] == [30, 0]


def test_kv_of_other_numerics_is_decoded_from_but_never_cached():
    world = World(0, [[C], [G]])
    world.lifecycle.workers["w0.0"].peer = m.Peer("w0.0", "", 0, b"", "another")
    assert [handed_over(world, name, [1] * 30) for name in "ab"] == [8, 8]
    assert world.workers["w1"].core.load().cached_blocks == 0


@pytest.mark.parametrize("is_awake", [True, False])
def test_a_worker_frees_the_requests_of_a_silent_router_unless_it_was_stopped_itself(is_awake):
    world = World(0, [[G]])
    world.submit(Request("r", [1] * 30, Sampling(20)))
    world.run_for(0.1)
    core, end = world.workers["w0"].core, int(m.SILENCE_SECONDS) + 2
    assert core.load().used_blocks
    for seconds in range(end + 1) if is_awake else (0, end):
        core.tick(world.now + seconds)
    assert core.load().active_requests == (0 if is_awake else 1)


def test_only_its_own_reader_can_read_or_confirm_a_lease():
    world = World(0, [[C], [G]])
    name, reader = world.submit(Request("r", [1] * 60, Sampling(2))).wire_id, world.workers["w1"].id
    context = world.workers["w0"].core.context
    world.run_for(0.1)
    assert context.may_read(reader, name, range(2))
    assert not context.may_read("stranger", name, range(2)) and not context.may_read(reader, name, range(30))
    assert context.on_message("stranger", m.Confirm(name), world.now) == m.Lapsed(name)
    assert context.on_message(reader, m.Confirm(name), world.now) == m.Confirmed(name)
    assert not context.may_read(reader, name, range(2))


@pytest.mark.parametrize("short_of", [{"max_batch_size": 2}, {"num_blocks": 12}], ids=["batch slots", "blocks"])
@pytest.mark.parametrize("overcommits", [False, True])
def test_routers_that_give_workers_opposite_roles_do_not_wait_on_each_other(short_of, overcommits):
    world = World(0, [[C], [G]], overcommits=overcommits, **short_of)
    routers, answers = [world.lifecycle, world.add_router([[G], [C]])], []
    for number in range(24):
        request, received = Request(f"r{number}", [1 + number] * 14, Sampling(6)), []
        answers.append((request, received))
        routers[number % 2].submit(request, received.append, world.now)
    world.run_for(30)
    for request, received in answers:
        assert_answered(request, received)
    audit(world)
