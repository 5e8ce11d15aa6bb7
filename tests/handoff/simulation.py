"""The real router lifecycle and worker cores on a simulated clock and network, with a fake model."""

import heapq
import itertools
import random
from collections import defaultdict

from baton.ctx_worker.phase import ContextPhase
from baton.engine.engine import Engine
from baton.gen_worker.phase import GenerationPhase
from baton.protocol import messages as m
from baton.router.lifecycle import Lifecycle
from baton.router.placement import Candidate
from baton.worker.core import WorkerCore
from tests.support.fake_model import BLOCK, LAYOUTS, FakeModel
from tests.support.in_process import engine_settings

TIMEOUT = 1.0


class World:
    def __init__(self, seed, roles, trouble, layout=LAYOUTS[0], **settings):
        self.rng, self.now, self.trouble = random.Random(seed), 0.0, trouble
        self._events, self._order, self._link_free_at = [], itertools.count(), defaultdict(float)
        self.lifecycle = Lifecycle(lambda worker, message: self.send("router", worker, message))
        self.workers = {f"w{index}": Worker(self, f"w{index}", layout, settings) for index in range(len(roles))}
        for name, worker_roles in zip(self.workers, roles, strict=True):
            self.send("router", name, m.Hello())
            self.lifecycle.worker_joined(Candidate(m.Peer(name, name, 0, b""), frozenset(worker_roles), 64))
        self._tick()

    def unlucky(self):
        return self.rng.random() < self.trouble

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def send(self, sender, receiver, message):
        """Each link keeps its order. Those between workers may stall or lose a message."""
        between_workers = "router" not in (sender, receiver)
        if between_workers and self.unlucky():
            return
        delay = self.rng.uniform(0, 3 * TIMEOUT if between_workers and self.unlucky() else 0.01)
        arrival = self._link_free_at[sender, receiver] = max(self._link_free_at[sender, receiver], self.now + delay)
        heapq.heappush(self._events, (arrival, next(self._order), lambda: self._deliver(sender, receiver, message)))

    def kill(self, name):
        self.workers[name].is_alive = False
        self.after(self.rng.uniform(0, 0.5), lambda: self.lifecycle.worker_lost(name))

    def run_for(self, seconds):
        end = self.now + seconds
        while self._events[0][0] <= end:
            self.now, _, action = heapq.heappop(self._events)
            action()

    def _deliver(self, sender, receiver, message):
        if receiver != "router":
            worker = self.workers[receiver]
            worker.turn(worker.core.on_message, sender, message, lambda reply: self.send(receiver, sender, reply))
        elif isinstance(message, m.Report) and sender in self.lifecycle.workers:
            self.lifecycle.on_report(message)

    def _tick(self):
        for name, worker in self.workers.items():
            self.send("router", name, m.Ping(0))
            worker.turn(worker.core.tick)
        self.after(TIMEOUT / 8, self._tick)


class Worker:
    """Also its own transceiver. Like NIXL, it cannot stop a read, however late."""

    def __init__(self, world, name, layout, changes):
        self.world, self.is_alive, self.is_stepping = world, True, False
        self.model = FakeModel(layout)
        self.memory = self.model.memory
        settings = engine_settings(
            tokens_per_block=BLOCK, num_blocks=40 * layout.groups, max_batch_size=6, max_num_tokens=9, **changes
        )
        engine = Engine(settings, self.model, None)
        generation = GenerationPhase(
            engine, self, lambda peer, message: world.send(name, peer.id, message), 2 * TIMEOUT
        )
        self.core = WorkerCore(engine, ContextPhase(engine, TIMEOUT), generation, m.Unregistered(), lambda: 0)

    def turn(self, event, *args):
        if self.is_alive:
            event(*args, self.world.now)
            self.core.admit()
            if not self.is_stepping and (chunks := self.core.engine.plan()):
                self.is_stepping = True
                self.world.after(self.world.rng.uniform(0.001, 0.05), lambda: self.turn(self._end_step, chunks))
            self.core.send_reports()

    def start(self, read):
        world, source = self.world, self.world.workers[read.source.id]

        def copy():
            error = "broken" if world.unlucky() or not source.is_alive else None
            for theirs, ours in zip(read.source_blocks, read.target_blocks, strict=True):
                self.memory[ours] = ["garbage"] * BLOCK if error else list(source.memory[theirs])
            self.turn(self.core.generation.on_read_end, read, error)

        world.after(world.rng.uniform(0, 4 * TIMEOUT if world.unlucky() else 0.02), copy)

    def abandon(self, read):
        pass

    def _end_step(self, chunks, now):
        self.is_stepping = False
        self.core.apply(chunks, self.model.run(chunks), now)
