"""Placement decides as the plain rules do, and its work for a prompt does not grow with the workers."""

import gc
import random
from collections import Counter

import pytest

from baton.protocol import messages as m
from baton.protocol.prefix_keys import short_keys
from baton.protocol.request import Request, Sampling
from baton.router.cache_index import CacheIndex, WorkerCache
from baton.router.placement import Placement
from baton.router.settings import PHASES, Role, RouterSettings, Routing
from baton.router.state import RequestStage, RoutedRequest, WorkerState
from tests.router.plain_placement import plain_route

BLOCK = 4
ROUTINGS = [Routing()] * 4 + [
    Routing("round_robin"),
    Routing("load_balancing"),
    Routing("load_balancing", True),
    Routing(use_tokens=True),
]


def worker_state(roles, longest=10_000, batch_slots=8, reuses=True):
    welcome = m.Welcome(0, "", "", "", "", "", BLOCK, "", b"", longest, 1000, 64, batch_slots, reuses)
    return WorkerState(m.Peer("", "", 0, b""), frozenset(roles), welcome)


def any_worker(rng):
    roles = rng.choice([[Role.CONTEXT], [Role.GENERATION]] * 3 + [list(PHASES)])
    return worker_state(roles, rng.choice([40, 60, 999]), rng.choice([1, 2, 8]), rng.random() < 0.9)


@pytest.mark.parametrize("seed", range(30))
def test_decisions_are_those_of_the_plain_rules(seed):
    """Caches have holes, workers come, go and change roles, and requests are placed again with their tokens so far."""
    rng = random.Random(seed)
    routing = {role: rng.choice(ROUTINGS) for role in PHASES}
    settings = RouterSettings(routing, rng.choice([0, 0, 10]), max_queue_seconds=rng.choice([None, 0.5]))
    placement, workers = Placement(settings), [any_worker(rng) for _ in range(rng.choice([2, 5, 12, 40]))]
    prompts, placed = [[]], []
    for now in (step / 20 for step in range(150)):
        prompts.append((rng.choice(prompts)[: rng.randint(0, 70)] + rng.choices(range(3), k=rng.randint(1, 30)))[:70])
        params = Sampling(rng.choice([1, 2, 9]), n=rng.choice([1, 1, 2]), prompt_logprobs=rng.choice([None] * 9 + [0]))
        routed = RoutedRequest(Request("r", prompts[-1], params), print, now)
        routed.generated[0] += [1] * rng.choice([0, 0, params.max_tokens - 1])
        routed.refused_by.update(rng.sample(workers, rng.choice([0, 0, 0, 1])))
        offered = workers if rng.random() < 0.9 else rng.sample(workers, len(workers) // 2)
        route = placement.route(routed, offered, now)
        assert (route and (route.context, route.generation)) == plain_route(settings, routed, offered, now)
        if route:
            placement.note_taken(route)
            routed.dispatch(route, now)
            placed.append(routed)
        if len(placed) > rng.randint(0, 40):
            placed.pop(rng.randrange(len(placed))).move_to(RequestStage.ENDED, now)
        for worker in rng.sample(workers, 2):
            keys = short_keys(routed.request, rng.choice(prompts), BLOCK)
            worker.cache.on_events({key: rng.random() < 0.8 for key in keys})
        if routed.is_placed and rng.random() < 0.5:
            rng.choice([routed, *(each for each in placed if each.stage is not RequestStage.ENDED)]).note_offer(3, now)
        if rng.random() < 0.2:
            rng.choice(workers).roles = any_worker(rng).roles
        if rng.random() < 0.05:
            workers[rng.randrange(len(workers))] = any_worker(rng)


@pytest.mark.parametrize("wish", [{}, {"prompt_logprobs": 0}, {"return_routed_experts": True}], ids=str)
def test_a_prompt_that_is_reported_on_has_no_tail_and_expects_no_cache_hit(wish):
    routed = RoutedRequest(Request("r", list(range(40)), Sampling(9, **wish)), print, 0)
    assert routed.can_have_tail == bool(routed.reusable_keys(worker_state(PHASES))) == (not wish)


@pytest.mark.parametrize(("batch_slots", "in_a_row"), [(64, 9), (3, 3)])
def test_a_worker_that_holds_the_adapter_is_preferred_until_it_is_full_or_much_busier(batch_slots, in_a_row):
    placement, chosen = Placement(RouterSettings()), []
    workers = [worker_state([Role.GENERATION], batch_slots=batch_slots) for _ in range(3)]
    workers[1].adapters.add("mine")
    for token in range(in_a_row + 1):
        routed = RoutedRequest(Request("r", [token] * 9, Sampling(9), adapter="mine"), print, 0)
        routed.dispatch(route := placement.route(routed, workers, 0), 0)
        chosen.append(route.generation is workers[1])
    assert chosen == [True] * in_a_row + [False]


def test_a_thousand_caches_are_searched_together(monkeypatch):
    workers = [worker_state([role]) for role in PHASES for _ in range(500)]
    routed = RoutedRequest(Request("r", list(range(4000)), Sampling(9)), print, 0)
    keys = short_keys(routed.request, routed.request.prompt, BLOCK)
    for worker in workers:
        worker.cache.on_events(dict.fromkeys(keys[: 700 if worker in (workers[77], workers[888]) else 16], True))
    searches, search = [], WorkerCache.hit_blocks
    monkeypatch.setattr(WorkerCache, "hit_blocks", lambda *args: searches.append(1) or search(*args))
    route = Placement(RouterSettings()).route(routed, workers, 0)
    assert (route.context, route.generation, len(searches)) == (workers[77], workers[888], 0)


def test_a_lost_workers_slot_goes_to_the_next_without_its_keys():
    index, stays, leaves = CacheIndex(), worker_state(PHASES), worker_state(PHASES)
    for worker in (leaves, stays):
        index.register(worker.cache)
        worker.cache.on_events({b"a": True})
    leaves.cache.expect([b"a", b"b"])
    assert index.depths([b"a", b"b"], stays.cache).tolist() == [2, 1]
    del leaves
    gc.collect()
    index.register(newcomer := worker_state(PHASES).cache)
    assert newcomer.slot == 0 and index.depths([b"a", b"b"], stays.cache).tolist() == [0, 1]


@pytest.mark.parametrize("routing", [Routing(), Routing("round_robin"), Routing("load_balancing")])
def test_routers_agree_on_a_cache_keys_home_and_leave_it_when_it_is_busy(routing):
    def workers_of_a_router():
        workers = [worker_state([role]) for role in PHASES for _ in range(4)]
        for number, worker in enumerate(workers):
            worker.peer = m.Peer(f"worker {number}", "", 0, b"")
        return workers

    def place(key, workers, prompt=(1,)):
        routed = RoutedRequest(Request("r", list(prompt), Sampling(9), affinity=key), print, 0)
        placement.note_taken(route := placement.route(routed, workers, 0))
        return routed, route, (route.context.peer.id, route.generation.peer.id)

    placement, ours = Placement(RouterSettings(dict.fromkeys(PHASES, routing))), workers_of_a_router()
    homes = [place(key, ours)[2] for key in range(1, 200)]
    assert homes == [place(key, workers_of_a_router()[::-1])[2] for key in range(1, 200)]
    assert min(Counter(worker for home in homes for worker in home).values()) > 30

    if routing == Routing():  # a cached prompt counts for more than its key
        other = next(worker for worker in ours[:4] if worker.peer.id != homes[0][0])
        other.cache.on_events(dict.fromkeys(place(1, ours, range(9))[0].cache_keys(other), True))
        assert place(1, ours, range(9))[1].context is other
    generations = []
    for _ in range(3):
        routed, route, (_, generation) = place(1, ours)
        routed.dispatch(route, 0)
        generations.append(generation == homes[0][1])
    assert generations == [True, True, routing.type == "round_robin"]
