import pytest

from baton.ctx_worker.phase import ContextPhase
from baton.gen_worker import phase
from baton.protocol import messages as m
from baton.protocol.request import Request, Sampling, Token
from baton.router.placement import Role
from tests.handoff.simulation import World
from tests.support import fake_model
from tests.support.fake_model import expected_tokens, random_request

C, G = Role.CONTEXT, Role.GENERATION
LAYOUTS = [[[C], [G]], [[C], [C], [G], [G]], [[C], [C, G], [G]]]


def simulate(seed, trouble):
    """Returns the surviving workers' loads."""
    world = World(
        seed,
        LAYOUTS[seed % len(LAYOUTS)],
        trouble,
        fake_model.LAYOUTS[seed // 3 % 3],
        overcommits=seed % 5 < 2,
        reuses_blocks=seed % 7 > 1,
    )
    rng, answers, cancelled = world.rng, [], set()
    for index in range(30):
        request, received = random_request(rng, f"r{index}", [request for request, _ in answers]), []
        answers.append((request, received))
        flight = world.lifecycle.submit(request, received.append)
        if world.unlucky():
            cancelled.update((request.id, choice) for choice in range(request.params.n))
            world.after(rng.uniform(0, 1), lambda flight=flight: world.lifecycle.cancel(flight))
        elif rng.random() < 0.3 and request.params.n > 1 and not request.params.beam_width:
            cancelled.add((request.id, 1))
            world.after(rng.uniform(0, 1), lambda flight=flight: world.lifecycle.end_choice(flight, 1))
        if index == 15 and trouble and seed % 2:
            world.kill(rng.choice(list(world.workers)))
        world.run_for(rng.uniform(0, 0.3))
    world.run_for(10)
    world.trouble = 0
    world.run_for(30)

    for request, received in answers:
        for choice, expected in enumerate(expected_tokens(request)):
            tokens = [token for token in received if isinstance(token, Token) and token.choice == choice]
            is_cut = (request.id, choice) in cancelled
            assert [token.id for token in tokens] == (expected[: len(tokens)] if is_cut else expected)
            assert is_cut or [bool(token.finish_reason) for token in tokens[::-1]].index(True) == 0
    assert not world.lifecycle.flights
    assert all(worker.requests == 0 for worker in world.lifecycle.workers.values())
    cores = [worker.core for worker in world.workers.values() if worker.is_alive]
    for core in cores:
        core.engine.pool.audit()
        core.engine.tables.index.audit()
        assert core.load().used_blocks == core.load().active_requests == len(core.generation.handoffs) == 0
    return [core.load() for core in cores]


@pytest.mark.parametrize("seed", range(18))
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


def handed_over(world, name, prompt, **sampling):
    """How many blocks the generation worker pulled for this request."""
    generation = world.workers["w1"].core.generation
    before = generation.blocks_received
    world.lifecycle.submit(Request(name, prompt, Sampling(3, **sampling)), [].append)
    world.run_for(2)
    assert not world.lifecycle.flights and generation.recomputed_requests == 0
    return generation.blocks_received - before


@pytest.mark.parametrize(
    ("layout", "pulled"), [*zip(fake_model.LAYOUTS, [[8, 1, 3], [2, 1, 2], [14, 3, 9]], strict=True)]
)
def test_a_generation_worker_pulls_only_what_it_lacks_and_will_read(layout, pulled):
    world, prompt = World(0, [[C], [G]], 0, layout), list(range(1, 31))
    prompts = [prompt, prompt, [*prompt[:21], *[7] * 9]]
    assert [handed_over(world, str(index), prompt) for index, prompt in enumerate(prompts)] == pulled


@pytest.mark.parametrize("several", [{"n": 4}, {"n": 2, "beam_width": 4}])
def test_several_outputs_are_prefilled_and_transferred_once(several):
    world = World(0, [[C], [G]], 0)
    assert handed_over(world, "r", list(range(1, 31)), **several) == 8
    assert [worker.core.load().prompt_tokens_computed for worker in world.workers.values()] == [30, 0]


def test_kv_of_other_numerics_is_decoded_from_but_never_cached():
    world = World(0, [[C], [G]], 0)
    world.lifecycle.workers["w0"].peer = m.Peer("w0", "w0", 0, b"", "another")
    assert [handed_over(world, name, [1] * 30) for name in "ab"] == [8, 8]
    assert world.workers["w1"].core.load().cached_blocks == 0


def test_a_worker_frees_the_requests_of_a_silent_router():
    world = World(0, [[C], [G]], trouble=0)
    world.lifecycle.submit(Request("r", [1] * 30, Sampling(20)), [].append)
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
    flight = world.lifecycle.submit(Request("r", [1] * 60, Sampling(2)), [].append)
    context = world.workers["w0"].core.context
    world.run_for(0.1)
    assert context.on_message("stranger", m.Confirm(flight.wire_id), world.now) == m.Lapsed(flight.wire_id)
    assert context.on_message("w1", m.Confirm(flight.wire_id), world.now) == m.Confirmed(flight.wire_id)
