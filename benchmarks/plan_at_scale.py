"""1,000 workers on the Mooncake trace, sped up to the rate that `baton plan` estimates for them.

First the plan, for Llama 3.1 8B on H100s. Then a real router's registry, placement and codec take the trace, with that
layout's workers played by a script, and their caches full. Only the router's own calls are timed: no HTTP, no
detokenizing and no sockets.
"""

import argparse
import gc
import json
import random
import tempfile
import time
import tracemalloc
from collections import Counter, defaultdict
from functools import partial, wraps
from pathlib import Path

import numpy as np
import zmq

from baton.evals.load import workloads
from baton.evals.load.metrics import SLO
from baton.evals.load.prompts import Prompts
from baton.evals.load.traces import read_trace
from baton.evals.output import say, table
from baton.gpu_check import engines
from baton.host import allow_many_sockets
from baton.planner.command import answer, open_deployment
from baton.planner.costs import keys_seen
from baton.planner.predictions import LoadDemand, Predictor
from baton.planner.report import describe
from baton.protocol import messages as m
from baton.protocol.codec import Codec
from baton.protocol.prefix_keys import SHORT_KEY_BYTES, checkpoints
from baton.protocol.request import Request, Sampling, Token
from baton.router import admission, state
from baton.router.cache_index import WorkerCache
from baton.router.lifecycle import Lifecycle
from baton.router.link_trials import LinkTrialTracker
from baton.router.registry import Session, WorkerRegistry
from baton.router.state import WorkerState
from baton.simulation import Clock

LLAMA_8B = engines.LLAMA_8B | {"dtype": "bfloat16"}
BLOCKS_A_ROUTING_KEY = 12
DECISION, HASHING, EVENTS = "routing decisions", "hashing prompts", "cache events"
REQUESTS, TOKENS, HEARTBEATS = "admission, commands and handoffs", "tokens", "heartbeats"


class Stopwatch:
    """The CPU time of each kind of call, without that of other timed calls inside it."""

    def __init__(self):
        self.seconds, self.counts, self._inner = defaultdict(list), Counter(), 0.0

    def around(self, kind, function):
        @wraps(function)
        def timed(*args):
            outer, self._inner, began = self._inner, 0.0, time.thread_time()
            result = function(*args)
            elapsed = time.thread_time() - began
            self.seconds[kind].append(elapsed - self._inner)
            self._inner = outer + elapsed
            return result

        return timed


class ScriptedWorker:
    """A worker that prefills one prompt at a time, takes any number of streams, and evicts its oldest blocks."""

    def __init__(self, replay, number, role, engine):
        self.replay, self.engine, self.streams, self.reports, self.free_at = replay, engine, {}, 0, 0.0
        self.costs = replay.deployment.costs.steps.as_costs()
        limits = engine.max_seq_len, engine.num_blocks, engine.max_num_tokens, engine.max_batch_size, True
        welcome = m.Welcome(
            0, "", "", "", "", "", engine.tokens_per_block, "", b"", *limits, shares_prefixes=True, costs=self.costs
        )
        self.state = WorkerState(m.Peer(f"{number:032x}", "10.0.0.1", 20000, b""), frozenset([role]), welcome)
        self.session = Session(f"{role}-{number}", self.state, self.on_command, lambda: None)
        self.key_count = engine.num_blocks // BLOCKS_A_ROUTING_KEY
        self.keys = bytearray(random.Random(number).randbytes(SHORT_KEY_BYTES * self.key_count))  # oldest first

    def oldest(self, count):
        keys = bytes(self.keys[: count * SHORT_KEY_BYTES])
        return [keys[at : at + SHORT_KEY_BYTES] for at in range(0, len(keys), SHORT_KEY_BYTES)]

    def on_command(self, message):
        self.replay.watch.counts["bytes sent"] += len(self.replay.codec.encode(message))
        self.replay.clock.after(0, self.obey, message)

    def is_current(self, request_id):
        return request_id in self.replay.registry.lifecycle.routed_requests

    def obey(self, message):
        match message:
            case m.Ping():
                self.replay.receive(
                    HEARTBEATS, self.session, m.Status(message.number, m.Load(), self.reports, costs=self.costs)
                )
            case m.Cancel(request_id):
                self.streams.pop(request_id, None)
            case m.Reserve(request) if self.is_current(request.id):
                held = self.state.cache.hit_blocks(self.keys_of(request.id))
                self.report(REQUESTS, reserved=[(request.id, held)])
            case m.Prefill(request) | m.Generate(request) if self.is_current(request.id):
                self.prefill(message)
            case m.Decode(request_id) if self.is_current(request_id):
                self.begin_stream(request_id, self.cache(self.routing_keys(request_id)))

    def keys_of(self, request_id):
        return self.replay.registry.lifecycle.routed_requests[request_id].cache_keys(self.state)

    def routing_keys(self, request_id, blocks=None):
        keys = self.keys_of(request_id)
        ends = {*checkpoints(len(keys), self.engine.tokens_per_block), len(keys)} - {0}
        return [keys[end - 1] for end in sorted(ends) if blocks is None or end <= blocks]

    def cache(self, keys):
        new = [key for key in keys if key not in self.state.cache.cached]
        events = dict.fromkeys(self.oldest(len(new)), False) | dict.fromkeys(new, True)
        self.keys += b"".join(new)
        del self.keys[: len(new) * SHORT_KEY_BYTES]
        self.replay.watch.counts[EVENTS] += len(events)
        return events

    def prefill(self, order):
        replay, tokens, chunk = self.replay, len(order.request.prompt), self.engine.max_num_tokens
        cached = tokens - replay.registry.lifecycle.routed_requests[order.request.id].uncomputed_tokens
        self.free_at, first = max(self.free_at, replay.clock.now), getattr(order, "held", 0)
        for start in range(cached, tokens, chunk):
            end = min(tokens, start + chunk)
            self.free_at += self.costs.seconds(end - start, 0, keys_seen(replay.deployment.model, start, end), 0)
            last = end // self.engine.tokens_per_block
            replay.clock.after(self.free_at - replay.clock.now, self.end_chunk, order, first, last, end == tokens)
            first = max(first, last)

    def end_chunk(self, order, first, last, is_last):
        request, is_split = order.request, isinstance(order, m.Prefill)
        if not self.is_current(request.id):
            return
        index = len(order.generated[0])
        offers = [m.Offer(request.id, first, last, list(range(first, last)), 10)] * (is_split and last > first)
        events = self.cache(self.routing_keys(request.id, last))
        tokens = [Token(request.id, index, 0, "length" if request.params.max_tokens == index + 1 else None)] * is_last
        self.report(REQUESTS, cache=events, offers=offers, tokens=tokens)
        if is_last and not is_split and self.is_current(request.id):
            self.begin_stream(request.id, {})

    def begin_stream(self, request_id, events):
        if not self.streams:
            self.replay.clock.after(self.replay.gap_seconds, self.decode)
        routed = self.replay.registry.lifecycle.routed_requests[request_id]
        self.streams[request_id] = [len(routed.generated[0]), routed.request.params.max_tokens]
        self.report(REQUESTS, cache=events, under_way=[request_id])

    def decode(self):
        tokens, keys = [], []
        for request_id, stream in list(self.streams.items()):
            stream[0] += 1
            tokens.append(Token(request_id, stream[0] - 1, 0, "length" if stream[0] == stream[1] else None))
            if stream[0] == stream[1] or stream[0] % (16 * self.engine.tokens_per_block) == 0:
                keys.append(random.randbytes(SHORT_KEY_BYTES))
            if stream[0] == stream[1]:
                del self.streams[request_id]
        self.replay.watch.counts[TOKENS] += len(tokens)
        self.report(TOKENS, tokens=tokens, cache=self.cache(keys) if keys else {})
        if self.streams:
            self.replay.clock.after(self.replay.gap_seconds, self.decode)

    def report(self, kind, **fields):
        self.reports += 1
        self.replay.receive(kind, self.session, m.Report(self.reports, **fields))


class Replay:
    def __init__(self, deployment, layout, gap_seconds):
        self.deployment, self.settings, self.gap_seconds = deployment, layout.router, gap_seconds
        self.clock, self.watch, self.codec, self.registry = (
            Clock(),
            Stopwatch(),
            Codec("secret"),
            WorkerRegistry(layout.router),
        )
        roles = [role for role, count in layout.counts.items() for _ in range(count)]
        self.workers = [ScriptedWorker(self, n, role, layout.engines[role]) for n, role in enumerate(roles)]
        self._receive = {kind: self.watch.around(kind, self._decode) for kind in (REQUESTS, TOKENS, HEARTBEATS)}
        self._submit = self.watch.around(REQUESTS, self._admit)

    def fill_caches(self):
        for worker in self.workers:
            self.registry.begin(worker.session, 0)
            self.registry.lifecycle._placement._table._index.register(worker.state.cache)
            worker.state.cache.on_events(dict.fromkeys(worker.oldest(worker.key_count), True))

    def receive(self, kind, session, message):
        self.watch.counts["bytes received"] += len(frame := self.codec.encode(message))
        self._receive[kind](session, frame)

    def play(self, sessions, seconds):
        """Returns the requests and the cluster's seconds of its second half, to which it cuts the stopwatch."""
        watch, prompts, began, half = self.watch, Prompts(range(1, 128000), ""), time.monotonic(), None
        Lifecycle._route = watch.around(DECISION, Lifecycle._route)
        state.short_keys = watch.around(HASHING, state.short_keys)
        WorkerCache.on_events = watch.around(EVENTS, WorkerCache.on_events)
        self._tick()
        for number, session in enumerate(sessions):
            while self.clock.now < session.at_seconds:
                self.clock.advance()
            share = max((time.monotonic() - began) / seconds, (number + 1) / len(sessions))
            if share >= 1:
                break
            if share > 0.5 and not half:
                half = number, self.clock.now
                watch.seconds.clear()
                watch.counts.clear()
            (call,) = session.calls
            self._submit(Request(f"{number:032x}", prompts.tokens(call), Sampling(call.output_tokens)))
        assert len(self.registry.sessions) == len(self.workers)
        return number - half[0], self.clock.now - half[1]

    def _admit(self, request):
        admission.check_length(self.registry.lifecycle, self.settings, 1, self.clock.now)
        self.registry.lifecycle.submit(request, lambda _: None, self.clock.now)

    def _decode(self, session, frame):
        self.registry.on_message(session, self.codec.decode(frame)[1], self.clock.now)

    def _tick(self):
        self.watch.around(HEARTBEATS, self.registry.tick)(self.clock.now)
        self.clock.after(0.5, self._tick)


def seconds_of(work):
    began = time.thread_time()
    work()
    return time.thread_time() - began


def poll_seconds(links):
    """Returns how long a worker's loop takes to poll that many idle links."""
    allow_many_sockets()
    with zmq.Context() as context:
        context.set(zmq.MAX_SOCKETS, links + 1)
        poller, sockets = zmq.Poller(), [context.socket(zmq.DEALER) for _ in range(links)]
        for each in sockets:
            poller.register(each, zmq.POLLIN)
        seconds = np.median([seconds_of(partial(poller.poll, 0)) for _ in range(50)])
        context.destroy(0)
    return seconds


def report(replay, rate, requests, seconds):
    watch, workers = replay.watch, len(replay.workers)
    streams = len(replay.registry.lifecycle.routed_requests)
    print(f"\nOne router, {workers:,} workers: the last {requests:,} requests, with {streams:,} open at the end")
    spreads = {DECISION: watch.seconds[DECISION], HASHING: watch.seconds[HASHING]}
    rows = [[kind, *(f"{1000 * x:.3f}" for x in np.percentile(own, [50, 90, 99]))] for kind, own in spreads.items()]
    print(table([["ms for a request", "p50", "p90", "p99"], *rows], numeric=(1, 2, 3)))
    # Its streams were still building up, so each cost is taken for one unit, and the units are those of a steady state.
    units = {EVENTS: watch.counts[EVENTS], TOKENS: watch.counts[TOKENS], HEARTBEATS: seconds * workers}
    steady = {EVENTS: rate[EVENTS], TOKENS: rate[TOKENS], HEARTBEATS: workers}
    rows, total = [], 0.0
    for kind in DECISION, HASHING, REQUESTS, EVENTS, TOKENS, HEARTBEATS:
        each, count = sum(watch.seconds[kind]) / units.get(kind, requests), steady.get(kind, rate[REQUESTS])
        rows.append([kind, f"{count:,.0f}", f"{1e6 * each:,.2f}", f"{each * count:.2f}"])
        total += each * count
    print()
    print(table([["router CPU", "a second", "µs each", "cores"], *rows, ["all", "", "", f"{total:.2f}"]], (1, 2, 3)))
    print("Every router gets all the cache events and heartbeats. Routers share out the rest.")
    sent, received = (8e-9 * watch.counts[f"bytes {way}"] / requests * rate[REQUESTS] for way in ("sent", "received"))
    print(f"Between router and workers: {sent:.2f} Gbit/s out, {received:.2f} in")
    print(f"A full garbage collection stops the router for {1000 * seconds_of(gc.collect):.0f} ms")
    links = LinkTrialTracker(replay.registry.lifecycle.workers, lambda _, message: replay.codec.encode(message))
    joining = seconds_of(partial(links.worker_joined, replay.workers[0].state.peer.id))
    print(f"Ordering the link trials of the last worker to join takes the router {1000 * joining:.0f} ms")
    print(f"With links to all other workers, a worker's loop polls for {1000 * poll_seconds(workers):.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, required=True, help="mooncake_conversation_trace.jsonl")
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--gpu", default="H100")
    parser.add_argument("--ttft_ms", type=float, default=5000)
    parser.add_argument("--itl_ms", type=float, default=30)
    parser.add_argument("--requests", type=int, default=300, help="in each of the plan's trials")
    parser.add_argument("--seconds", type=float, default=30, help="for the router's replay")
    args = parser.parse_args()
    trace = read_trace(args.trace)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "Llama-3.1-8B")).mkdir()
        (folder / "config.json").write_text(json.dumps(LLAMA_8B))
        slo = {"ttft_ms": args.ttft_ms, "itl_ms": args.itl_ms}
        deployment = open_deployment({"model": str(folder), "max_queued_requests": 1 << 20, "slo": slo}, args.gpu)
        demand = LoadDemand(lambda count: trace[:count], SLO(args.ttft_ms, args.itl_ms), requests=args.requests)
        plan = answer(Predictor(deployment, demand, precision=0.1), None, args.workers)
        halves = deployment.layout(args.workers // 2, args.workers - args.workers // 2)
    print(describe(plan), flush=True)
    if not plan.needs:
        return
    say("Filling the caches")
    gc.collect()
    gc.freeze()  # a router holds neither torch nor the plan
    layout, simulated = plan.choice.layout, plan.choice.simulated.best.trial.groups[workloads.REQUESTS]
    if not layout.is_split:  # a split gives the router more to do
        layout = halves
    replay = Replay(deployment, layout, simulated.itl_ms.p50 / 1000)
    tracemalloc.start()
    replay.fill_caches()
    gibibytes = tracemalloc.get_traced_memory()[0] / 2**30
    tracemalloc.stop()
    blocks = sum(count * layout.engines[role].num_blocks for role, count in layout.counts.items() if count)
    print(f"\nThe keys of {blocks:,} cached blocks take {gibibytes:.2f} GiB of a router")
    say("Replaying the trace")
    rate = plan.choice.goodput
    tokens = rate * simulated.output_tokens / simulated.requests
    rates = {REQUESTS: rate, EVENTS: plan.needs.cache_events_per_second, TOKENS: tokens}
    report(replay, rates, *replay.play(workloads.at_rate(trace, rate), args.seconds))


if __name__ == "__main__":
    main()
