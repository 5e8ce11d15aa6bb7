"""One seed's run of the simulation: random requests and faults, then calm, then an audit of everything.

`python -m tests.simulation.scenario 10000` runs that many seeds.
"""

import logging
import sys
from collections import Counter
from functools import partial

from tqdm import trange

from baton.protocol.prefix_keys import SHORT_KEY_BYTES
from baton.protocol.request import Failure, Token
from baton.router.settings import Role, RouterSettings, Routing
from baton.runner.settings import ParallelSettings, SpeculationSettings
from tests.simulation.world import World
from tests.support import fake_model
from tests.support.fake_model import BLOCK, expected_tokens, random_request

C, G = Role.CONTEXT, Role.GENERATION
LAYOUTS = [[[C], [G]], [[C], [C], [G], [G]], [[C], [C, G], [G]]]
POLICIES = [Routing(), Routing("round_robin"), Routing("load_balancing"), Routing("load_balancing", True)]
TROUBLE = 0.15


def simulate(seed, trouble):
    """Returns counts of what happened."""
    router = RouterSettings(
        dict.fromkeys(Role, POLICIES[seed % 4]),
        max_local_prefill_length=5 * (seed % 11 < 3),
        lend_idle_workers=seed % 13 < 5,
        max_retries=100,
        worker_timeout_seconds=4,
    )
    settings = {"overcommits": seed % 5 < 2, "reuses_blocks": seed % 7 > 1}
    settings |= {"overlaps": seed % 11 < 4, "parallel": ParallelSettings(1, 1 + (seed % 11 > 8))}
    settings |= {"speculation": SpeculationSettings("NGram", 3) if seed % 13 < 5 else None}
    world = World(seed, LAYOUTS[seed % 3], trouble, fake_model.LAYOUTS[seed // 3 % 3], router, **settings)
    rng, answers, cut = world.rng, [], set()
    for index in range(30):
        request, received = random_request(rng, f"r{index}", [request for request, _ in answers], most_tokens=24), []
        if world.lifecycle.open_workers:  # otherwise the router is not ready, and takes no request
            answers.append((request, received))
            disturb_client(world, world.submit(request, received.append), cut)
        if world.unlucky(0.5):
            freeze, cut_off = (partial(fault, seconds=rng.uniform(0, 12)) for fault in (world.freeze, world.cut_off))
            rng.choice([world.kill, world.drain, freeze, cut_off])(f"w{rng.randrange(len(LAYOUTS[seed % 3]))}")
        world.run_for(rng.uniform(0, 0.3))
    world.run_for(5)
    world.trouble = 0
    world.run_for(13)  # the longest freeze
    settle(world)
    for request, received in answers:
        assert_answered(request, received, cut)
    audit(world)
    loads = [worker.core.load() for worker in world.everyone.values()]
    counts = {key: sum(getattr(load, key) for load in loads) for key in ("recomputed_requests", "blocks_received")}
    return Counter(counts, failovers=world.lifecycle.failovers, moves=world.lifecycle.moves, deaths=world.deaths)


def disturb_client(world, routed, cut):
    rng, request, lifecycle = world.rng, routed.request, world.lifecycle
    if world.unlucky():
        cut.update((request.id, choice) for choice in range(request.params.n))
        world.after(rng.uniform(0, 1), lambda: lifecycle.cancel(routed, world.now))
    elif rng.random() < 0.3 and request.params.n > 1 and not request.params.beam_width:
        cut.add((request.id, 1))
        world.after(rng.uniform(0, 1), lambda: lifecycle.end_choice(routed, 1, world.now))
    if world.unlucky():
        world.after(pause := rng.uniform(0, 1), lambda: lifecycle.pause(routed, world.now))
        world.after(pause + rng.uniform(0, 1), lambda: lifecycle.resume(routed, world.now))


def settle(world):
    for _ in range(60):
        world.run_for(2)
        cores = [worker.core for worker in world.workers.values()]
        is_busy = (
            world.lifecycle.routed_requests or world.lifecycle.waiting or any(core.load().used_blocks for core in cores)
        )
        if not is_busy:
            break
    world.run_for(2)


def assert_answered(request, received, cut=()):
    failures = [outcome for outcome in received if isinstance(outcome, Failure)]
    assert not failures, f"a request was lost: {failures}"
    tokens = [token for token in received if isinstance(token, Token)]
    assert tokens == sorted(tokens, key=lambda token: (token.index, token.choice)), "choices did not take turns"
    for choice, expected in enumerate(expected_tokens(request)):
        own = [token for token in tokens if token.choice == choice]
        is_cut = (request.id, choice) in cut
        assert [token.id for token in own] == (expected[: len(own)] if is_cut else expected), "a wrong answer"
        assert [bool(token.finish_reason) for token in own] == [i == len(expected) - 1 for i in range(len(own))]


def audit(world):
    lifecycle = world.lifecycle
    assert not (lifecycle.routed_requests or lifecycle.waiting or lifecycle.paused), "a request never ended"
    for worker in world.workers.values():
        core, load = worker.core, worker.core.load()
        core.engine.pool.audit()
        core.engine.tables.index.audit()
        assert load.used_blocks == load.active_requests == len(core.generation.handoffs) == 0, "a block never came back"
        if seen := lifecycle.workers.get(worker.id):
            books = (
                seen.requests,
                seen.prompt_tokens,
                seen.backlog.tokens,
                seen.prompts,
                seen.streams,
                seen.cache.expected,
            )
            assert not any(books) and not seen.on_trial, "the router's books do not balance"
            stretches = core.engine.tables.index.by_key.values()
            assert {*seen.cache.cached} == {
                each.key[:SHORT_KEY_BYTES] for each in stretches if len(each.tokens) == BLOCK
            }


def run_seeds(seeds):
    total = Counter()
    for seed in seeds:
        try:
            total += simulate(seed, TROUBLE)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    return total


if __name__ == "__main__":
    logging.disable()
    print(dict(run_seeds(trange(int(sys.argv[1]), disable=None))))
