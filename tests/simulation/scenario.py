"""One seed's run of the simulation: random requests and faults, then calm, then an audit of everything.

`python -m tests.simulation.scenario 10000` runs that many seeds.
"""

import logging
import random
import sys
from collections import Counter
from dataclasses import replace
from itertools import pairwise

from tqdm import trange

from baton.observe.explanation import time_spent
from baton.observe.records import record_of
from baton.protocol.request import BATCH_PRIORITY, Failure, Token
from baton.router.lifecycle import LifecycleListener
from baton.router.settings import ROLE_NAMES, Role, RouterSettings, Routing, Slo
from baton.runner.settings import LoraSettings, ParallelSettings, SpeculationSettings, TierSettings
from tests.simulation.operator import Operator
from tests.simulation.world import World
from tests.support import fake_model
from tests.support.audits import audit_kv, routing_keys_of
from tests.support.fake_images import fake_vision, with_images
from tests.support.fake_model import expected_tokens, random_request

C, G = Role.CONTEXT, Role.GENERATION
POLICIES = [Routing(), Routing("round_robin"), Routing("load_balancing"), Routing("load_balancing", True)]
ENGINE_KNOBS = {
    "overcommits": [False, True],
    "reuses_blocks": [False, True, True],
    "overlaps": [False, True],
    "parallel": [
        ParallelSettings(1, 1),
        ParallelSettings(1, 1),
        ParallelSettings(1, 2),
        ParallelSettings(2, 1, 1, True),
    ],
    "speculation": [None, SpeculationSettings("NGram", 3)],
    "max_batch_size": [3, 6, 16],
    "tiers": [TierSettings(uses_peers=False), TierSettings(), TierSettings(50), TierSettings(400, always_loads=True)],
    "folders": [0, 1, 2],
    "encoder_cache_bytes": [0, 60],
    "lora": [None, LoraSettings(1), LoraSettings(2)],
}
FAULTS = [
    *("lost_messages", "late_messages", "broken_reads", "late_reads"),
    *("kills", "drains", "freezes", "cut_offs", "role_changes"),
    *("cancels", "slow_clients"),
    *("bad_disks", "slow_disks", "cache_resets"),
    *("swaps", "pauses"),
]
# A value that is listed twice is drawn twice as often.
KNOBS = {
    "roles": [((C,), (G,)), ((C,), (C,), (G,), (G,)), ((C,), (C, G), (G,))],
    "kv_layout": [*fake_model.LAYOUTS, fake_model.HYBRID],
    "context_routing": POLICIES,
    "generation_routing": POLICIES,
    "max_local_prefill_length": [None, None, 0, 5],
    "lend_idle_workers": [False, True, None, None],
    "slo": [Slo(), Slo(0.1, 0.02), Slo(0.5, 0.04), Slo(0.2, 1)],
    "priorities": [[0], [-1, 0, 0, 7], [0, BATCH_PRIORITY, BATCH_PRIORITY]],
    "clients": ["a", "abc"],
    "grammar_share": [0, 0.5],
    "stop_string_share": [0, 0.3],
    "vision": [None, fake_vision(is_bidirectional=False), fake_vision(is_bidirectional=True)],
    "encoders": [0, 0, 1, 2],
    **ENGINE_KNOBS,
    **{fault: [False, True, True] for fault in FAULTS},
}
LOAD_COUNTS = "recomputed_requests", "blocks_received", "pauses", "accepted_draft_tokens", "overlapped_steps"
LOAD_COUNTS += "adapter_loads", "crops_encoded", "crops_received", "crop_cache_hits"


class Ends(LifecycleListener):
    def __init__(self):
        self.records = []

    def on_end(self, routed, now):
        self.records.append(record_of(routed, now, now))


def knobs_of(seed):
    """Each knob has a generator of its own, so no knob depends on another, or changes when one is added."""
    return {name: random.Random(f"{name} {seed}").choice(values) for name, values in KNOBS.items()}


def simulate(seed, **pinned):
    """Returns counts of what happened. `pinned` knobs replace the seed's."""
    knobs = knobs_of(seed) | pinned
    router = RouterSettings(
        {C: knobs["context_routing"], G: knobs["generation_routing"]},
        max_local_prefill_length=knobs["max_local_prefill_length"],
        lend_idle_workers=knobs["lend_idle_workers"],
        slo=knobs["slo"],
        max_retries=100,
        worker_timeout_seconds=4,
    )
    roles = [*knobs["roles"], *[(Role.ENCODER,)] * (knobs["encoders"] if knobs["vision"] else 0)]
    world = World(seed, roles, knobs["kv_layout"], router, **{name: knobs[name] for name in (*ENGINE_KNOBS, "vision")})
    world.faults = {fault for fault in FAULTS if knobs[fault]}
    rng, answers, cut, routed_requests = world.rng, [], set(), []
    operator, ended = Operator(world), Ends()
    world.lifecycle.listener = ended
    for index in range(30):
        request = random_request(rng, f"r{index}", [request for request, _ in answers], 24, knobs["grammar_share"])
        request = replace(
            request,
            priority=rng.choice(knobs["priorities"]),
            address=rng.choice(knobs["clients"]),
            user=rng.choice(knobs["clients"]),
            adapter=operator.some_adapter() if knobs["lora"] else "",
        )
        if knobs["vision"] and rng.random() < 0.7:
            request = with_images(rng, request)
        operator.act()
        request = replace(request, weights=world.lifecycle.versions.current.id)
        if world.lifecycle.open_workers:  # otherwise the router is not ready, and takes no request
            answers.append((request, received := []))
            routed_requests.append(world.submit(request, received.append))
            disturb_client(world, routed_requests[-1], knobs["stop_string_share"], cut)
        disturb_worker(world, f"w{rng.randrange(len(roles))}")
        world.run_for(rng.uniform(0, 0.3))
    world.run_for(5)
    world.faults = set()
    world.run_for(13)  # the longest freeze
    operator.wait_until_done()
    settle(world)
    for request, received in answers:
        assert_answered(request, received, cut)
    audit(world)
    audit_records(ended.records)
    loads = [worker.core.load() for worker in world.workers_by_id.values()]
    counts = {key: sum(getattr(load, key) for load in loads) for key in LOAD_COUNTS}
    for worker in world.workers_by_id.values():
        loader = worker.core.engine.loader
        counts |= {f"from {name}": counts.get(f"from {name}", 0) + size for name, size in loader.loaded_bytes.items()}
        counts |= {f"{each.name} {kind}": 1 for each in loader.sources for kind in each.faults.counts}
    counts |= Counter(str(each.decision.reason) for routed in routed_requests for each in routed.timeline.attempts)
    counts |= operator.counts | {"sleeps": sum(worker.model.sleeps for worker in world.workers_by_id.values())}
    return Counter(counts, failovers=world.lifecycle.failovers, moves=world.lifecycle.moves, deaths=world.deaths)


def disturb_worker(world, name):
    rng, lifecycle = world.rng, world.lifecycle
    if world.suffers("kills", 0.2):
        world.kill(name)
    if world.suffers("drains", 0.2):
        world.drain(name)
    if world.suffers("freezes", 0.2):
        world.freeze(name, rng.uniform(0, 12))
    if world.suffers("cut_offs", 0.2):
        world.cut_off(name, rng.uniform(0, 12))
    if world.suffers("cache_resets", 0.2) and lifecycle.workers:
        world.registry.resets.begin(lambda: None)
    if world.suffers("role_changes", 0.5) and lifecycle.open_workers:
        lifecycle.assign(rng.choice(lifecycle.open_workers), rng.choice(list(ROLE_NAMES.values())), world.now)


def disturb_client(world, routed, stop_string_share, cut):
    """Adds to `cut` each choice that it will end early."""
    rng, request, lifecycle = world.rng, routed.request, world.lifecycle
    if world.suffers("cancels"):
        cut.update((request.id, choice) for choice in range(request.params.n))
        world.after(rng.uniform(0, 1), lambda: lifecycle.cancel(routed, world.now))
    if rng.random() < stop_string_share and not request.params.beam_width:
        cut.add((request.id, choice := rng.randrange(request.params.n)))
        world.after(rng.uniform(0, 1), lambda: lifecycle.end_choice(routed, choice, world.now))
    if world.suffers("slow_clients"):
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
    assert not lifecycle.pixels.held_bytes, "the router has kept pixels"
    for worker in world.workers.values():
        core, load = worker.core, worker.core.load()
        audit_kv(core.engine)
        assert load.used_blocks == load.active_requests == len(core.generation.handoffs) == 0, "a block never came back"
        if seen := lifecycle.workers.get(worker.id):
            books = [seen.cache.expected]
            for own in seen, seen.batch:
                books += own.requests, own.prompt_tokens, own.backlog.tokens, own.backlog.pairs
                books += own.decoding, own.stream_tokens, own.prompts, own.streams
            assert not any(books) and not seen.suspect, "the router's books do not balance"
            assert {*seen.cache.cached} == routing_keys_of(core.engine)
            assert not worker.folder or {*seen.folder.cached} == {*worker.folder.routing_keys()}
        assert not (core.engine.loader.is_loading or core.prefix_pulls.pulls or core.prefix_pulls.sources)
        assert worker.model.weights == {lifecycle.versions.current.id}, "a worker has the wrong weights in memory"
        assert not core.fetcher.fetches, "an adapter never arrived"
        assert not (core.images.fetches or core.encoder_jobs.jobs or core.engine.images._in_use), "a crop was kept"
        assert not any(tier.is_saving for tier in core.engine.kv.tiers), "a save never ended"
    assert not world.registry.resets._open, "a reset never ended"


def audit_records(records):
    """A request's waits follow each other, and with its stages they account for no more than its latency."""
    for record in records:
        moments = [0, *(moment for wait in record.waits for moment in (wait.start, wait.end)), record.latency]
        assert all(earlier <= later + 1e-9 for earlier, later in pairwise(moments)), record
        assert min(seconds for _, seconds in time_spent(record)) > -1e-9, record


def run_seeds(seeds, **pinned):
    total = Counter()
    for seed in seeds:
        try:
            total += simulate(seed, **pinned)
        except BaseException as error:
            error.add_note(f"seed {seed}: {knobs_of(seed) | pinned}")
            raise
    return total


if __name__ == "__main__":
    logging.disable()
    print(dict(run_seeds(trange(int(sys.argv[1]), disable=None))))
