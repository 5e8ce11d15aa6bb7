"""The simulated cluster with a fake model, and with faults drawn from a seed."""

import itertools
import random
from collections import defaultdict
from concurrent.futures import Future
from functools import partial

from baton.engine.chunk_budget import Pacing
from baton.engine.step_times import StepTimes
from baton.protocol import messages as m
from baton.protocol.request import HOST
from baton.protocol.step_costs import StepCosts
from baton.router.registry import WorkerRegistry
from baton.router.settings import RouterSettings
from baton.simulation import SimulatedCluster, SimulatedLink, SimulatedWorker
from baton.worker.stats_recorder import StatsRecorder
from tests.support.fake_images import pixels_of
from tests.support.fake_model import BLOCK, LAYOUTS, FakeModel, fake_grammar
from tests.support.fake_tiers import FakeFolder, run_copy, stores_for
from tests.support.fake_weights import FIRST_WEIGHTS, FakeLoader
from tests.support.in_process import engine_settings

LEASE_SECONDS = 1.0
FAULT_CHANCE = 0.15
# What the workers say that they cost. A step's real time is drawn at random, so every prediction is wrong.
COSTS = StepCosts([(1, 0.01), (9, 0.026)], [(1, 0.01), (9, 0.034)], 1e-6, 1e-5)


class World(SimulatedCluster):
    """`faults` names what may go wrong, each time with `FAULT_CHANCE`. A router's messages have a tenth of that."""

    def __init__(self, seed, roles, layout=LAYOUTS[0], router=None, folders=0, vision=None, **settings):
        self.vision = vision
        self.folders = [FakeFolder(60 * layout.groups, f"folder {number}") for number in range(folders)]
        self.router = router or RouterSettings(lend_idle_workers=False)
        super().__init__(self.router)
        self.rng, self.faults = random.Random(seed), set()
        self.lifecycle, self._registries = self.registry.lifecycle, [self.registry]
        self.poison = None  # the id of a request that kills any worker that samples for it
        self.deaths = 0
        self.checkpoints = {}  # the id of the weights at each path
        self.workers = {}  # the living, by name
        self.after = self.clock.after
        self._link_ids, self._link_free_at = itertools.count(), defaultdict(float)
        self._make_worker = partial(FaultyWorker, self, layout=layout, changes=settings)
        for index, worker_roles in enumerate(roles):
            self._start(f"w{index}", frozenset(worker_roles))
        self._tick()
        self.run_for(0.03)

    @property
    def now(self):
        return self.clock.now

    def run_for(self, seconds):
        end = self.now + seconds
        while self.clock._events and self.clock._events[0][0] <= end:
            self.clock.advance()
        self.clock.now = end

    def submit(self, request, deliver=lambda _: None):
        return self.lifecycle.submit(request, deliver, self.now, pixels=pixels_of(request))

    def suffers(self, fault, share=1.0):
        return fault in self.faults and self.rng.random() < FAULT_CHANCE * share

    def kill(self, name):
        if worker := self.workers.pop(name, None):
            worker.is_alive, self.deaths = False, self.deaths + 1
            if session := self.registry.sessions.get(worker.id):
                self.after(self.rng.uniform(0, 0.5), lambda: self.registry.end(session, self.now))
            self.after(self.rng.uniform(1, 3), self._start, name, worker.roles)

    def freeze(self, name, seconds):
        if worker := self.workers.get(name):
            worker.frozen_until = max(worker.frozen_until, self.now + seconds)

    def cut_off(self, name, seconds):
        """The worker runs on, but no message or read reaches it or leaves it."""
        if worker := self.workers.get(name):
            worker.cut_off_until = self.now + seconds

    def drain(self, name):
        if worker := self.workers.get(name):
            worker.handle(lambda now: worker.core.drain(now + 20))

    def send(self, sender, receiver, deliver, *args):
        """Each link keeps its order, and may stall or lose a message."""
        ends = [self.workers_by_id[end] for end in (sender, receiver) if end in self.workers_by_id]
        share = 1.0 if len(ends) == 2 else 0.1
        if self.suffers("lost_messages", share) or any(self.now < worker.cut_off_until for worker in ends):
            return
        delay = self.rng.uniform(0, 3 * LEASE_SECONDS if self.suffers("late_messages", share) else 0.01)
        arrival = self._link_free_at[sender, receiver] = max(self._link_free_at[sender, receiver], self.now + delay)
        self.clock.at(arrival, deliver, *args)

    def add_router(self, roles):
        """Adds another router of the same workers, with these roles for them. Returns its lifecycle."""
        self._registries.append(registry := WorkerRegistry(self.router))
        for worker, own in zip(self.workers.values(), roles, strict=True):
            self._connect(worker, registry, frozenset(own))
        self.run_for(0.03)
        return registry.lifecycle

    def _start(self, name, roles):
        self.workers[name] = self._make_worker(name, f"{name}.{len(self.workers_by_id)}", roles)
        self._connect(self.workers[name], self.registry, roles)

    def _connect(self, worker, registry, roles):
        """Like a real router, opens a new link for each session, and tries again if no `Welcome` comes."""
        if not worker.is_alive:
            return
        again, link_id = partial(self._connect, worker, registry, roles), f"link {next(self._link_ids)}"
        on_end = partial(self.after, 0.1, again)
        link = SimulatedLink(link_id, self, registry, worker, worker.name, roles, on_end, registry.on_message)

        def give_up():
            if not link.session:
                link.is_closed = True
                again()

        link.send(m.Hello(f"router {self._registries.index(registry)}"))
        self.after(2, give_up)

    def _tick(self):
        for registry in self._registries:
            registry.tick(self.now)
        for worker in list(self.workers.values()):
            if self.now >= worker.frozen_until:
                worker.handle(worker.core.tick)
        self.after(LEASE_SECONDS / 8, self._tick)


class FaultyWorker(SimulatedWorker):
    timeout_in_leases = 2  # so that a lease can lapse while its reader still waits
    model_id = FIRST_WEIGHTS

    def __init__(self, world, name, worker_id, roles, layout, changes):
        self.world, self.name, self.roles = world, name, roles
        self.is_alive, self.frozen_until, self.cut_off_until = True, 0.0, 0.0
        self.model, self._missed = FakeModel(layout, world.vision), []
        self.loader = FakeLoader(self)
        self.folder = world.folders[int(name[1:]) % len(world.folders)] if world.folders else None
        self._slots, self._host_free_at, self._copies = {}, 0.0, {}
        defaults = {
            "num_blocks": 46 * layout.groups + 5 * layout.state_blocks(3),
            "state_snapshot_interval": 12,
            "max_batch_size": 6,
            "max_num_tokens": 9,
        }
        settings = engine_settings(tokens_per_block=BLOCK, **defaults | changes)
        pacing = Pacing(StepTimes(COSTS)) if world.router.places_by_latency else None
        super().__init__(world, worker_id, settings, self.model, LEASE_SECONDS, pacing)
        self.core._stats = stats = StatsRecorder(self.core.engine, dict)
        self.core.generation.on_handoff = stats.on_handoff

    def handle(self, event, *args):
        self._missed.append((event, args))
        self._catch_up()

    def begin_step(self, chunks):
        self.world.after(self.world.rng.uniform(0.001, 0.05), self.handle, self._run_step)

    def start(self, read):
        """The bytes move as the read ends, so blocks that were given away too early are overwritten."""
        world, source = self.world, self.world.workers_by_id[read.source.id]

        def copy():
            if world.now < (until := max(source.frozen_until, source.cut_off_until, self.cut_off_until)):
                world.after(until - world.now + 0.01, copy)
                return
            error = "broken" if world.suffers("broken_reads") or not source.is_alive else None
            for theirs, ours in zip(read.source_blocks, read.target_blocks, strict=True):
                self.model.memory[ours] = ["garbage"] * BLOCK if error else list(source.model.memory[theirs])
            self.handle(self.core.on_read_end, read, error)

        world.after(world.rng.uniform(0, 4 * LEASE_SECONDS if world.suffers("late_reads") else 0.02), copy)

    def open_stores(self, settings, layout):
        return stores_for(settings, self.folder)

    def start_copy(self, copy, on_end):
        """The bytes move as the copy ends. Those of host memory keep their order, and a disk may hang for a while."""
        world = self.world
        self._copies[copy] = on_end
        if copy.store == HOST:
            ends = self._host_free_at = max(self._host_free_at, world.now) + world.rng.uniform(0, 0.02)
        else:
            ends = world.now + world.rng.uniform(0, 4 * LEASE_SECONDS if world.suffers("slow_disks", 3) else 0.05)
        self.clock.at(ends, self.handle, self._end_copy, copy)

    def abandon_copy(self, copy):
        on_end = self._copies.pop(copy)
        self.world.after(0, self.handle, lambda _: on_end({}))

    def _end_copy(self, copy, now):
        if on_end := self._copies.pop(copy, None):
            fails = partial(self.world.suffers, "bad_disks", 0.3)
            on_end(run_copy(copy, self.model.memory, self._slots, self.folder, fails))

    def _catch_up(self):
        """A frozen worker handles its events, in order, once it thaws."""
        if self.world.now < self.frozen_until:
            self.clock.at(self.frozen_until, self._catch_up)
            return
        while self._missed and self.is_alive:
            event, args = self._missed.pop(0)
            super().handle(event, *args)
            if self.is_alive and self.core.is_drained(self.world.now):
                self.world.kill(self.name)

    def _queue_steps(self, steps):
        super()._queue_steps(map(self.model.note, steps))

    def _run_step(self, now):
        chunks = self.steps[0]
        if any(chunk.samplers and chunk.req_state.request.id.split(".")[0] == self.world.poison for chunk in chunks):
            self.world.kill(self.name)
        else:
            self.end_step(self.model.run(), now)

    def compile_grammar(self, spec):
        compiling = Future()
        self.world.after(
            self.world.rng.uniform(0, 0.2), self.handle, lambda _: compiling.set_result(fake_grammar(spec))
        )
        return compiling
