"""The real roster, lifecycle and worker cores on a simulated clock and network, with a fake model."""

import heapq
import itertools
import random
from collections import defaultdict
from functools import partial

from baton.ctx_worker.phase import ContextPhase
from baton.engine.engine import Engine
from baton.gen_worker.phase import GenerationPhase
from baton.protocol import messages as m
from baton.router.registry import Session, WorkerRegistry
from baton.router.settings import RouterSettings
from baton.router.state import WorkerState
from baton.worker.core import WorkerCore
from tests.support.fake_model import BLOCK, LAYOUTS, FakeModel
from tests.support.in_process import engine_settings

TIMEOUT = 1.0


class World:
    """`trouble` is the chance that a message between workers, or a read, goes wrong. A router's have a tenth of it."""

    def __init__(self, seed, roles, trouble, layout=LAYOUTS[0], router=None, **settings):
        self.rng, self.now, self.trouble = random.Random(seed), 0.0, 0
        self._events, self._order, self._link_free_at = [], itertools.count(), defaultdict(float)
        self.registry = WorkerRegistry(router or RouterSettings())
        self.lifecycle, self._rosters = self.registry.lifecycle, [self.registry]
        self.poison = None  # the id of a request that kills any worker that samples for it
        self.deaths = 0
        self.workers, self.everyone = {}, {}  # the living by name, and all there have been by id
        self._make_worker = partial(Worker, self, layout=layout, changes=settings)
        for index, worker_roles in enumerate(roles):
            self._start(f"w{index}", frozenset(worker_roles))
        self._tick()
        self.run_for(0.03)
        self.trouble = trouble

    def submit(self, request, deliver=lambda _: None):
        return self.lifecycle.submit(request, deliver, self.now)

    def unlucky(self, share=1.0):
        return self.rng.random() < self.trouble * share

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run_for(self, seconds):
        end = self.now + seconds
        while self._events[0][0] <= end:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = end

    def kill(self, name):
        if worker := self.workers.pop(name, None):
            worker.is_alive, self.deaths = False, self.deaths + 1
            if session := self.registry.sessions.get(worker.id):
                self.after(self.rng.uniform(0, 0.5), lambda: self.registry.end(session, self.now))
            self.after(self.rng.uniform(1, 3), lambda: self._start(name, worker.roles))

    def freeze(self, name, seconds):
        if worker := self.workers.get(name):
            worker.frozen_until = max(worker.frozen_until, self.now + seconds)

    def cut_off(self, name, seconds):
        """It runs on, and nothing reaches it or leaves it."""
        if worker := self.workers.get(name):
            worker.cut_off_until = self.now + seconds

    def drain(self, name):
        if worker := self.workers.get(name):
            worker.turn(lambda now: worker.core.drain(now + 20))

    def send(self, sender, receiver, deliver):
        """Each link keeps its order, and may stall or lose a message."""
        ends = [self.everyone[end] for end in (sender, receiver) if end in self.everyone]
        share = 1.0 if len(ends) == 2 else 0.1
        if self.unlucky(share) or any(self.now < worker.cut_off_until for worker in ends):
            return
        delay = self.rng.uniform(0, 3 * TIMEOUT if self.unlucky(share) else 0.01)
        arrival = self._link_free_at[sender, receiver] = max(self._link_free_at[sender, receiver], self.now + delay)
        heapq.heappush(self._events, (arrival, next(self._order), deliver))

    def send_to_peer(self, sender, receiver, message):
        worker, reply = self.everyone[receiver], partial(self.send_to_peer, receiver, sender)
        self.send(sender, receiver, lambda: worker.turn(worker.core.on_message, sender, message, reply))

    def _start(self, name, roles):
        worker = self._make_worker(name, f"{name}.{len(self.everyone)}", roles)
        self.workers[name] = self.everyone[worker.id] = worker
        self._join(worker, self.registry, roles)

    def add_router(self, roles):
        """Another router of the same workers, with these roles for them. Returns its lifecycle."""
        self._rosters.append(registry := WorkerRegistry(RouterSettings()))
        for worker, own in zip(self.workers.values(), roles, strict=True):
            self._join(worker, registry, frozenset(own))
        self.run_for(0.03)
        return registry.lifecycle

    def _join(self, worker, registry, roles):
        """As the fleet and the supervisor do: a new link for each session, and another try if it comes to nothing."""
        if not worker.is_alive:
            return
        link, state, again = f"link {next(self._order)}", {}, partial(self._join, worker, registry, roles)

        def send(message):
            self.send(link, worker.id, lambda: worker.turn(worker.core.on_message, link, message, reply))

        def reply(message):
            self.send(worker.id, link, lambda: receive(message))

        def receive(message):
            if state.get("session"):
                registry.on_message(state["session"], message, self.now)
            elif isinstance(message, m.Welcome) and not state and worker.is_alive:
                candidate = WorkerState(m.Peer(worker.id, "", 0, b""), roles, message)
                state["session"] = Session(worker.name, candidate, send, lambda: self.after(0.1, again))
                registry.begin(state["session"], self.now)

        def give_up():
            if not state:
                state["session"] = None
                again()

        send(m.Hello(f"router {self._rosters.index(registry)}"))
        self.after(2, give_up)

    def _tick(self):
        for registry in self._rosters:
            registry.tick(self.now)
        for worker in list(self.workers.values()):
            if self.now >= worker.frozen_until:
                worker.turn(worker.core.tick)
        self.after(TIMEOUT / 8, self._tick)


class Worker:
    """Also its own transceiver. Like NIXL, it cannot stop a read, however late."""

    def __init__(self, world, name, worker_id, roles, layout, changes):
        self.world, self.name, self.id, self.roles = world, name, worker_id, roles
        self.is_alive, self.frozen_until, self.cut_off_until = True, 0.0, 0.0
        self._steps = []
        self._missed = []
        self.model = FakeModel(layout)
        self.memory = self.model.memory
        defaults = {"num_blocks": 46 * layout.groups, "max_batch_size": 6, "max_num_tokens": 9}
        settings = engine_settings(tokens_per_block=BLOCK, **{**defaults, **changes})
        engine = Engine(settings, self.model, None)
        generation = GenerationPhase(
            engine, self, lambda peer, message: world.send_to_peer(worker_id, peer.id, message), 2 * TIMEOUT
        )
        limits = engine.longest_request, settings.num_blocks, settings.max_num_tokens, settings.max_batch_size
        welcome = m.Welcome(0, "", "", "", "", "", BLOCK, "", b"", *limits, settings.reuses_blocks)
        self.core = WorkerCore(engine, ContextPhase(engine, TIMEOUT), generation, welcome)

    def turn(self, event=None, *args):
        if event:
            self._missed.append((event, args))
        if self.world.now < self.frozen_until:
            self.world.after(self.frozen_until - self.world.now + 1e-6, self.turn)
            return
        while self._missed and self.is_alive:
            event, args = self._missed.pop(0)
            event(*args, self.world.now)
            self.core.admit()
            while chunks := self.core.engine.plan():
                self._steps.append(chunks)
                self.world.after(self.world.rng.uniform(0.001, 0.05), partial(self.turn, self._end_step))
            if self.is_alive:
                self.core.send_reports()
                if self.core.is_drained(self.world.now):
                    self.world.kill(self.name)

    def start(self, read):
        world, source = self.world, self.world.everyone[read.source.id]

        def copy():
            if world.now < (until := max(source.frozen_until, source.cut_off_until, self.cut_off_until)):
                world.after(until - world.now + 0.01, copy)
                return
            error = "broken" if world.unlucky() or not source.is_alive else None
            for theirs, ours in zip(read.source_blocks, read.target_blocks, strict=True):
                self.memory[ours] = ["garbage"] * BLOCK if error else list(source.memory[theirs])
            self.turn(self.core.generation.on_read_end, read, error)

        world.after(world.rng.uniform(0, 4 * TIMEOUT if world.unlucky() else 0.02), copy)

    def abandon(self, read):
        pass

    def _end_step(self, now):
        chunks = self._steps.pop(0)
        if any(chunk.samplers and chunk.req_state.request.id.split(".")[0] == self.world.poison for chunk in chunks):
            self.world.kill(self.name)
            return
        self.core.apply(chunks, self.model.run(chunks), now)
