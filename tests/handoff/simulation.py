"""The real router lifecycle and worker cores on a simulated clock and network, with a fake model.

The fake KV of a position is the request's name and token. A step checks every position that it attends to, so
decoding from stale, missing or overwritten blocks fails at once.
"""

import heapq
import itertools
import random
import zlib
from collections import defaultdict

from baton.ctx_worker.phase import ContextPhase
from baton.engine.engine import Engine
from baton.gen_worker.phase import GenerationPhase
from baton.kernels.kv_layout import KVLayout
from baton.protocol import messages as m
from baton.protocol.request import Token
from baton.router.lifecycle import Lifecycle
from baton.router.placement import Candidate
from baton.worker.core import WorkerCore
from tests.support.in_process import engine_settings

BLOCK = 4
TIMEOUT = 1.0


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 50


def expected_tokens(request):
    tokens = []
    while len(tokens) < request.params.max_tokens and tokens[-1:] != [0]:
        tokens.append(next_token(request.prompt + tokens))
    return tokens


class World:
    def __init__(self, seed, roles, trouble):
        self.rng, self.now, self.trouble = random.Random(seed), 0.0, trouble
        self._events, self._order, self._link_free_at = [], itertools.count(), defaultdict(float)
        self.lifecycle = Lifecycle(lambda worker, message: self.send("router", worker, message))
        self.workers = {f"w{index}": Worker(self, f"w{index}") for index in range(len(roles))}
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

    def __init__(self, world, name):
        self.world, self.is_alive, self.is_stepping = world, True, False
        self.memory = defaultdict(lambda: [None] * BLOCK)
        settings = engine_settings(tokens_per_block=BLOCK, num_blocks=40, max_batch_size=4, max_num_tokens=9)
        engine = Engine(settings, KVLayout(1, 1, 2, BLOCK, "float32"), 50, None)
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
        self.core.apply(chunks, [self._compute(chunk) for chunk in chunks], now)

    def _compute(self, chunk):
        sequence, request = chunk.sequence, chunk.sequence.request
        for position in range(chunk.end):
            block = self.memory[sequence.reservation.blocks[position // BLOCK]]
            kv = (request.id, position, sequence.tokens[position])
            if position >= chunk.start:
                block[position % BLOCK] = kv
            assert block[position % BLOCK] == kv, "decoded from the wrong KV"
        if not chunk.samples:
            return None
        token, count = next_token(sequence.tokens), sequence.generated_count
        reason = "stop" if token == 0 else "length" if count + 1 == request.params.max_tokens else None
        return Token(request.id, count, token, reason)
