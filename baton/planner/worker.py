"""A worker's real core, engine and scheduler, with a model that only takes time and a link that only counts bytes."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from baton.ctx_worker.phase import ContextPhase
from baton.engine.chunk import ScheduledChunk
from baton.engine.engine import Engine
from baton.gen_worker.phase import GenerationPhase
from baton.kv_cache.layout import KVLayout
from baton.planner.costs import keys_seen
from baton.planner.deployment import Deployment
from baton.planner.machine import Clock, Machine
from baton.protocol import messages as m
from baton.protocol.request import GrammarSpec, Outcome, PromptOutput, Token
from baton.runner.settings import EngineSettings
from baton.transfer.interface import Read
from baton.worker.core import WorkerCore

MESSAGE_SECONDS = 100e-6  # from one process to another
VOCABULARY = 1 << 15
_CHUNK, _SEATS, _POOL = "max_num_tokens", "max_batch_size", "KV pool"


@dataclass
class Usage:
    """Of all the workers of one role."""

    # The time that each step's work would take as a part of full steps, under the limit that it came nearest to.
    full_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys([_CHUNK, _SEATS, _POOL], 0.0))
    pulled_bytes: int = 0


class _Model:
    """It always draws token 0."""

    vocab_size, hidden_size = VOCABULARY, 1

    def __init__(self, layout: KVLayout) -> None:
        self.layout = layout

    def copy_block(self, source: int, target: int) -> None:
        pass

    def expect_writes(self, blocks: range) -> None:
        pass

    def processors_named(self, names: tuple[str, ...]) -> list[Any]:
        return []

    def outcomes_of(self, chunk: ScheduledChunk) -> list[Outcome]:
        if not chunk.samplers:
            return []
        request, sequence = chunk.req_state.request, chunk.sequence
        index = len(sequence.seen) - len(request.prompt)
        sequence.seen.append(0)
        sequence.has_ended = index + 1 == request.params.max_tokens
        token = Token(request.id, index, 0, "length" if sequence.has_ended else None)
        return [token] if index else [PromptOutput(request.id, chunk.req_state.cached_tokens or 0, chunk.start), token]


def _no_grammars(spec: GrammarSpec) -> Future[Any]:
    raise AssertionError("a workload has no grammars")


class SimulatedWorker:
    """Also its own transceiver."""

    name, description = "simulated", b""

    def __init__(
        self,
        worker_id: str,
        site: Deployment,
        settings: EngineSettings,
        lease_seconds: float,
        clock: Clock,
        machine: Machine,
        peers: dict[str, "SimulatedWorker"],
        usage: Usage,
    ) -> None:
        self.id, self._site, self._settings, self._usage = worker_id, site, settings, usage
        self._clock, self._machine, self._peers = clock, machine, peers
        self._model = _Model(site.model.kv_layout(settings.tokens_per_block, settings.kv_dtype))
        self._batch_slots = min(settings.max_batch_size, settings.max_num_tokens)
        self._steps: deque[list[ScheduledChunk]] = deque()
        self._link_free_at = 0.0
        engine = Engine(settings, self._model, _no_grammars)
        self.welcome = m.Welcome(
            pid=0,
            config_id="",
            tokenizer_id="",
            model_id="",
            numerics_id="",
            kv_dtype=settings.kv_dtype,
            tokens_per_block=settings.tokens_per_block,
            transport=self.name,
            pool=b"",
            max_seq_len=engine.longest_request,
            pool_blocks=settings.num_blocks,
            max_num_tokens=settings.max_num_tokens,
            max_batch_size=self._batch_slots,
            reuses_blocks=settings.reuses_blocks,
        )
        generation = GenerationPhase(engine, self, lambda peer, message: self._send(peer.id, message), lease_seconds)
        self.core = WorkerCore(engine, ContextPhase(engine, lease_seconds), generation, self.welcome)

    def receive(self, sender: str, message: m.Message, reply: Callable[[m.Message], None]) -> None:
        self.core.on_message(sender, message, reply, self._clock.now)
        self._turn()

    def tick(self) -> None:
        self.core.tick(self._clock.now)
        self._turn()

    def start(self, read: Read) -> None:
        """Each worker's link carries one read at a time."""
        site, source, now = self._site, self._peers[read.source.id], self._clock.now
        size, rate = len(read.target_blocks) * self._model.layout.block_bytes, site.costs.transfer_bytes_per_second
        if site.network_bytes_per_second and source._machine is not self._machine:
            rate = site.network_bytes_per_second
        self._usage.pulled_bytes += size
        for end in self, source:
            end._link_free_at = max(now, end._link_free_at) + size / rate
        latency = max(0.0, site.costs.handoff_seconds - 4 * MESSAGE_SECONDS)  # a handoff's messages are part of that
        self._clock.after(max(self._link_free_at, source._link_free_at) - now + latency, self._end_read, read)

    def abandon(self, read: Read) -> None:
        pass

    def _end_read(self, read: Read) -> None:
        self.core.generation.on_read_end(read, None, self._clock.now)
        self._turn()

    def _send(self, peer_id: str, message: m.Message) -> None:
        peer = self._peers[peer_id]
        self._clock.after(MESSAGE_SECONDS, peer.receive, self.id, message, partial(peer._send, self.id))

    def _turn(self) -> None:
        """One turn of the real worker's loop."""
        self.core.admit()
        while chunks := self.core.engine.plan():
            self._steps.append(chunks)
            if len(self._steps) == 1:
                self._begin_step()
        self.core.send_reports()

    def _begin_step(self) -> None:
        chunks, steps, model = self._steps[0], self._site.costs.steps, self._site.model
        prompt_rows = decodes = 0
        pairs = keys = 0.0
        results = []
        for chunk in chunks:
            is_live = chunk.settle()
            if (rows := chunk.end - chunk.start) == 1:
                decodes += 1
                keys += keys_seen(model, chunk.start, chunk.end) if model.sliding_layers else chunk.end
            else:
                prompt_rows += rows
                pairs += keys_seen(model, chunk.start, chunk.end)
            results.append(self._model.outcomes_of(chunk) if is_live else [])
        pool = self.core.engine.pool
        fullness, limit = max(
            ((prompt_rows + decodes) / self._settings.max_num_tokens, _CHUNK),
            (len(chunks) / self._batch_slots, _SEATS),
            (pool.reserved / pool.total, _POOL),
        )
        seconds, weights_seconds = steps.seconds(prompt_rows, decodes, pairs, keys), steps.decode[0][1]
        needed = max(fullness, 1 - (1 - fullness) * weights_seconds / seconds)  # more rows would share that pass
        on_end = partial(self._end_step, results, self._clock.now, needed, limit)
        self._machine.run(seconds, weights_seconds + keys * steps.key_seconds, on_end)

    def _end_step(self, results: list[list[Outcome]], began: float, needed: float, limit: str) -> None:
        now, chunks = self._clock.now, self._steps.popleft()
        self._usage.full_seconds[limit] += needed * (now - began)
        if self._steps:
            self._begin_step()
        self.core.apply(chunks, results, now)
        self._turn()
