"""Records a worker's steps and handoffs for its routers' statistics. No I/O, no clock."""

import math
from collections import Counter, deque
from collections.abc import Callable
from itertools import islice
from typing import Any

from baton.engine.engine import Engine
from baton.engine.request_state import ChunkOutput, RequestState, ScheduledChunk
from baton.gen_worker.phase import Handoff
from baton.protocol import messages as m
from baton.protocol.request import POOL, tokens_by_source
from baton.worker.wait_watcher import WaitWatcher

_LEAST_STALL_SECONDS = 0.01  # a shorter step is not worth a note to each of its streams


class StatsRecorder:
    def __init__(self, engine: Engine, expert_load: Callable[[], dict[int, list[int]]]) -> None:
        self.notes: deque[m.Note] = deque()  # for the routers that own their requests
        self.now = -math.inf  # of the last event; a clock may read below zero
        self.timings = m.Timings()
        self._engine, self._expert_load = engine, expert_load
        self._waits = WaitWatcher(engine, self.notes.append)
        self._iterations: deque[m.Iteration] = deque(maxlen=m.MAX_ITERATIONS)
        self._step_began = 0.0
        self._unbegun: dict[str, float | None] = {}  # arrival times; None if the prefill is elsewhere
        self._unsampled: dict[str, float] = {}  # arrival times, until the first token
        self._queried_tokens = self._bytes_received = 0
        self._hit_tokens: Counter[str] = Counter()  # by source

    def counts(self) -> dict[str, Any]:
        """Returns the recorder's fields of `Load`."""
        return {
            "prefix_cache_queries": self._queried_tokens,
            "prefix_cache_hits": self._hit_tokens.total(),
            "bytes_received": self._bytes_received,
            "cache_tiers": self._sources(),
        }

    def _sources(self) -> dict[str, m.SourceLoad]:
        """Under attention data parallelism a tier has several pools, which may share its store."""
        loader, tiers = self._engine.loader, self._engine.kv.tiers
        names = [POOL, *(source.name for source in loader.sources)]
        loads = {name: m.SourceLoad(self._hit_tokens[name], loader.loaded_bytes[name]) for name in names}
        for faults, name in {source.faults: source.name for source in loader.sources}.items():
            loads[name].faults = dict(faults.counts + Counter(loads[name].faults))
        for store in {tier.store for tier in tiers}:
            loads[store.name].used_bytes += len(store.held) * store.block_bytes
            loads[store.name].max_bytes += store.capacity * store.block_bytes
        for tier in tiers:
            loads[tier.name].saved_blocks += tier.saved_blocks
            loads[tier.name].skipped_blocks += tier.skipped_blocks
            loads[tier.name].is_saving |= tier.is_saving
        return loads

    def add_to(self, status: m.Status, iterations: int) -> None:
        status.timings, status.iterations = self.timings, list(islice(reversed(self._iterations), iterations))[::-1]
        status.expert_load, status.live_requests = self._expert_load(), self._waits.counts()

    def on_submission(self, command: m.Submission, now: float) -> None:
        self._waits.on_submission(command, now)
        if isinstance(command, m.Reserve):
            self._unbegun[command.request.id] = None
        else:
            self._unbegun[command.request.id] = now
            if not command.request.is_batch:
                self._unsampled[command.request.id] = now

    def on_reservation(self, req_state: RequestState) -> None:
        self._queried_tokens += req_state.context_tokens
        self._hit_tokens[POOL] += req_state.lead.computed

    def on_handoff(self, handoff: Handoff, has_kv: bool) -> None:
        size = handoff.pulled_blocks * self._engine.layout.block_bytes if has_kv else 0
        self._bytes_received += size
        self.now = max(self.now, handoff.last_read_at)
        if size:
            self.timings.transfer.add(handoff.read_seconds)
        times = (handoff.first_read_at, handoff.last_read_at) if size else None
        self.notes.append(m.Pulled(handoff.id, times, handoff.read_seconds, size, has_kv))

    def on_wake(self, now: float) -> None:
        """Notes that the model is idle, so the next step begins now. One planned ahead begins as the last ends."""
        self._step_began = now

    def on_plan(self, now: float) -> None:
        self.now = max(self.now, now)
        self._waits.look(now)

    def on_step(self, chunks: list[ScheduledChunk], outputs: list[ChunkOutput], now: float) -> None:
        """Records a step. Call it before the engine applies that step."""
        engine, began = self._engine, self._step_began
        self.now = self._step_began = now
        step = m.Iteration(engine.steps, began, now - began, len(engine.req_states), engine.scheduler.queued)
        step.used_blocks, step.cached_blocks = engine.kv.reserved_blocks, engine.kv.cached_blocks
        streams = []
        for chunk, (_, drafted, accepted, _) in zip(chunks, outputs, strict=True):
            if chunk.end - chunk.start > 1 or chunk.start < len(chunk.req_state.request.prompt):
                step.num_context_requests += 1
                step.num_context_tokens += chunk.end - chunk.start
            else:
                step.num_generation_sequences += chunk.end - chunk.start
                streams.append(chunk.req_state)
            if drafted:
                step.num_draft_tokens += drafted
                step.num_accepted_tokens += accepted
                self.notes.append(m.Drafted(chunk.req_state.request.id, drafted, accepted))
        for chunk in chunks if self._unbegun or self._unsampled else ():
            self._note_firsts(chunk, began, now)
        if step.num_context_tokens > 1 and step.seconds >= _LEAST_STALL_SECONDS:
            self.notes.extend(m.Stalled(each.request.id, step.seconds) for each in dict.fromkeys(streams))
        self._iterations.append(step)
        self.timings.iteration.add(now - began)

    def forget(self, request_id: str) -> None:
        self._unbegun.pop(request_id, None)
        self._unsampled.pop(request_id, None)
        self._waits.forget(request_id)

    def _note_firsts(self, chunk: ScheduledChunk, began: float, now: float) -> None:
        if (request_id := chunk.req_state.request.id) in self._unbegun:
            self.notes.append(m.Began(request_id, began, chunk.start, chunk.req_state.cache_loads))
            self._waits.on_began(request_id)
            if (arrived := self._unbegun.pop(request_id)) is not None:
                if not chunk.req_state.request.is_batch:
                    self.timings.queue.add(max(0.0, began - arrived))
                self._queried_tokens += chunk.req_state.context_tokens
                self._hit_tokens.update(tokens_by_source(chunk.start, chunk.req_state.cache_loads))
        if chunk.samplers and request_id in self._unsampled:
            self.timings.first_token.add(now - self._unsampled.pop(request_id))
