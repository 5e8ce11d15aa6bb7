"""One cache for the cluster: prefixes that come from peers and folders, and what routers are told of them."""

import random

import pytest

from baton.protocol.request import Request, Sampling
from baton.router.settings import RouterSettings, Routing
from baton.runner.settings import TierSettings
from tests.simulation.scenario import C, G, assert_answered, audit
from tests.simulation.world import World
from tests.support.fake_model import HYBRID, LAYOUTS, expected_tokens

PROMPT = [1 + position % 47 for position in range(30)]
IN_TURN = RouterSettings({C: Routing("round_robin"), G: Routing("round_robin")}, lend_idle_workers=False)


def run(world, prompt, max_tokens=3, meanwhile=lambda: None, **fields):
    """Runs a request to its end, and returns it."""
    request, received = Request(f"r{world.now}", prompt, Sampling(max_tokens), **fields), []
    routed = world.submit(request, received.append)
    meanwhile()
    world.run_for(8)
    assert_answered(request, received)
    return routed


def loaded(world):
    """Returns the sources that the living workers have loaded from."""
    return {(name, source) for name, each in world.workers.items() for source in each.core.engine.loader.loaded_bytes}


def computed(world):
    return sum(worker.core.engine.prompt_tokens_computed for worker in world.workers.values())


@pytest.mark.parametrize("layout", [*LAYOUTS, HYBRID])
def test_a_context_worker_pulls_the_last_answer_from_the_generation_worker(layout):
    world = World(0, [[C], [G]], layout)
    prompt = next(p for n in range(9) if len(expected_tokens(Request("", p := [*PROMPT, n], Sampling(30)))[0]) == 30)
    chat = prompt + expected_tokens(run(world, prompt, 30).request)[0]
    before = computed(world)
    run(world, [*chat, 1, 2, 3])
    assert loaded(world) == {("w0", "peer")} and computed(world) - before == 4
    audit(world)


def test_a_peer_gives_a_prefix_from_its_tiers():
    world = World(0, [[G], [G]], router=IN_TURN, folders=2)
    run(world, PROMPT)
    world.workers["w0"].core.engine.kv.managers[0].index.clear()
    world.run_for(1)
    assert run(world, PROMPT).route.generation.peer.id == "w1.1" and computed(world) == 30 + 2
    assert loaded(world) == {("w0", "disk"), ("w1", "peer")}
    audit(world)


@pytest.mark.parametrize("why", ["salt", "numerics", "turned off", "evicted meanwhile"])
def test_no_prefix_is_pulled_where_it_may_not_or_cannot_be(why):
    world = World(0, [[G], [G]], router=IN_TURN, tiers=TierSettings(uses_peers=why != "turned off"))
    run(world, PROMPT)
    if why == "numerics":
        world.lifecycle.workers["w0.0"].limits.kernel_family = "another"
    index = world.workers["w0"].core.engine.kv.managers[0].index
    evict = index.clear if why == "evicted meanwhile" else lambda: None
    run(world, PROMPT, meanwhile=evict, cache_salt="tenant" * (why == "salt"))
    assert computed(world) == 60 and not loaded(world)
    audit(world)


def test_a_prefix_whose_lease_lapsed_during_the_read_is_not_used():
    world = World(0, [[G], [G]], router=IN_TURN)
    run(world, PROMPT)
    source, reader = world.workers.values()
    start = reader.start

    def start_late(read):
        source.core.context.end_lease(read.lease)
        source.model.memory.clear()
        source.core.engine.kv.managers[0].index.clear()
        start(read)

    reader.start = start_late
    run(world, PROMPT)
    assert computed(world) == 60 and reader.core.prefix_pulls.faults.counts == {"timeout": 1}
    audit(world)


def test_the_router_prefers_a_pool_to_a_disk_and_a_disk_to_nothing_even_after_a_restart():
    world = World(0, [[G], [G], [G], [G]], folders=2, tiers=TierSettings(uses_peers=False))
    (holder,) = {run(world, PROMPT).route.generation.peer.id for _ in range(4)}
    sharers = [name for name, worker in world.workers.items() if worker.folder is world.workers_by_id[holder].folder]
    for name in sharers:
        world.kill(name)
    world.run_for(5)
    for name in sharers:  # so that it is not their turn
        world.lifecycle.workers[world.workers[name].id].last_chosen = 99
    assert run(world, PROMPT).route.generation.peer.id[:2] in sharers
    assert {source for _, source in loaded(world)} == {"disk"}
    audit(world)


def test_each_folders_events_come_from_one_worker_and_then_from_another():
    world = World(0, [[G], [G], [G]], folders=1)

    def watchers():
        return [name for name, w in world.workers.items() if any(s.watches_folder for s in w.core._sessions.values())]

    run(world, PROMPT)
    (first,) = watchers()
    world.kill(first)
    world.run_for(5)
    run(world, [7] * 30)
    assert len(watchers()) == 1 and first not in watchers()
    audit(world)


def test_routers_hear_of_under_a_tenth_of_the_blocks_and_still_know_where_a_chat_ended():
    world = World(0, [[G]], num_blocks=2000, max_seq_len=4000, max_num_tokens=4000)
    rng, chat = random.Random(0), []
    for _ in range(4):
        chat += rng.choices(range(1, 50), k=rng.randint(300, 600))
        chat += expected_tokens(run(world, list(chat), 9).request)[0]
        probe = world.submit(Request("probe", [*chat, 1], Sampling(1)))
        assert probe.uncomputed_tokens <= 1 + 4
        world.lifecycle.cancel(probe, world.now)
    (worker,) = world.lifecycle.workers.values()
    assert 10 * len(worker.cache.cached) < world.workers["w0"].core.load().cached_blocks


def test_a_reset_names_the_worker_that_did_not_do_it():
    world, ends = World(0, [[C], [G]], folders=1), []
    run(world, PROMPT)
    world.kill("w1")
    results = world.registry.resets.begin(lambda: ends.append(True))
    world.run_for(5)
    assert ends and results == {"w0": None, "w1": "it was lost before it answered"}
    assert not world.folders[0].held and not any(worker.cache.cached for worker in world.lifecycle.workers.values())
