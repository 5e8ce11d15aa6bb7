import pytest

from baton.ctx_worker.phase import ContextPhase
from baton.gen_worker import phase
from baton.protocol import messages as m
from baton.protocol.request import Request, SamplingParams
from baton.router.placement import Role
from tests.handoff.simulation import World, expected_tokens

C, G = Role.CONTEXT, Role.GENERATION
LAYOUTS = [[[C], [G]], [[C], [C], [G], [G]], [[C], [C, G], [G]]]


def simulate(seed, trouble):
    """Returns the surviving workers' loads."""
    world = World(seed, LAYOUTS[seed % len(LAYOUTS)], trouble)
    rng, answers, cancelled = world.rng, [], set()
    for index in range(30):
        prompt = [rng.randrange(50) for _ in range(rng.randint(1, 40))]
        request, received = Request(f"r{index}", prompt, SamplingParams(rng.randint(1, 20))), []
        answers.append((request, received))
        flight = world.lifecycle.submit(request, received.append)
        if world.unlucky():
            cancelled.add(request.id)
            world.after(rng.uniform(0, 1), lambda flight=flight: world.lifecycle.cancel(flight))
        if index == 15 and trouble and seed % 2:
            world.kill(rng.choice(list(world.workers)))
        world.run_for(rng.uniform(0, 0.3))
    world.run_for(10)
    world.trouble = 0
    world.run_for(30)

    for request, received in answers:
        expected = expected_tokens(request)
        assert [token.id for token in received] == (expected[: len(received)] if request.id in cancelled else expected)
        assert request.id in cancelled or [bool(token.finish_reason) for token in received[::-1]].index(True) == 0
    assert not world.lifecycle.flights
    assert all(worker.requests == 0 for worker in world.lifecycle.workers.values())
    cores = [worker.core for worker in world.workers.values() if worker.is_alive]
    for core in cores:
        core.engine.pool.audit()
        assert core.load().used_blocks == core.load().active_requests == len(core.generation.handoffs) == 0
    return [core.load() for core in cores]


@pytest.mark.parametrize("seed", range(6))
def test_without_faults_nothing_is_recomputed(seed):
    loads = simulate(seed, trouble=0)
    assert sum(load.recomputed_requests for load in loads) == 0 < sum(load.blocks_received for load in loads)


@pytest.mark.parametrize("seed", range(90))
def test_under_faults_every_answer_is_right_and_every_block_returns(seed):
    loads = simulate(seed, trouble=0.15)
    assert seed % 2 or sum(load.recomputed_requests for load in loads) > 0


def assert_caught():
    with pytest.raises(AssertionError, match="decoded from the wrong KV"):
        for seed in range(90):
            simulate(seed, trouble=0.15)


def test_the_simulation_catches_a_lapsed_lease_that_is_confirmed(monkeypatch):
    honest = ContextPhase.on_message

    def always_confirm(self, sender, message, now):
        honest(self, sender, message, now)
        return m.Confirmed(message.request_id) if isinstance(message, m.Confirm) else None

    monkeypatch.setattr(ContextPhase, "on_message", always_confirm)
    assert_caught()


def test_the_simulation_catches_blocks_that_are_not_quarantined(monkeypatch):
    from baton.engine.blocks import Reservation

    for name in ("hold", "release"):
        honest = getattr(Reservation, name)
        monkeypatch.setattr(
            Reservation, name, lambda self, holder, honest=honest: holder is phase.Holder.PULL or honest(self, holder)
        )
    assert_caught()


def test_a_worker_frees_the_requests_of_a_silent_router():
    world = World(0, [[C], [G]], trouble=0)
    world.lifecycle.submit(Request("r", [1] * 30, SamplingParams(20)), [].append)
    world.run_for(0.1)
    cores = [worker.core for worker in world.workers.values()]
    assert all(core.load().used_blocks for core in cores)
    for core in cores:
        core.tick(world.now + m.SILENCE_SECONDS + 1)
        assert core.load().active_requests == 0
        replies = []
        core.on_message("router", m.Ping(1), replies.append, world.now)
        assert replies == [m.Unregistered()]


def test_only_its_own_reader_can_confirm_a_lease():
    world = World(0, [[C], [G]], trouble=0)
    flight = world.lifecycle.submit(Request("r", [1] * 60, SamplingParams(2)), [].append)
    context = world.workers["w0"].core.context
    world.run_for(0.1)
    assert context.on_message("stranger", m.Confirm(flight.wire_id), world.now) == m.Lapsed(flight.wire_id)
    assert context.on_message("w1", m.Confirm(flight.wire_id), world.now) == m.Confirmed(flight.wire_id)
