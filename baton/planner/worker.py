"""The planner's simulated worker: its model only takes time, and its link only counts bytes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from baton.engine.chunk_budget import Pacing
from baton.engine.request_state import ChunkOutput, ScheduledChunk
from baton.engine.step_times import StepTimes
from baton.kv_cache.host_tier import HostStore
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.store import Copy, CopyFaults, Store
from baton.planner.costs import keys_seen
from baton.planner.deployment import Deployment
from baton.planner.machine import Machine
from baton.planner.tiers import Channel, Disk
from baton.protocol.request import HOST, Outcome, PromptOutput, Token, tokens_by_source
from baton.runner.settings import EngineSettings
from baton.simulation import SimulatedCluster, SimulatedWorker
from baton.transfer.interface import Read

MESSAGE_SECONDS = 100e-6  # from one process to another
VOCABULARY = 1 << 15
_CHUNK, _BATCH, _POOL = "max_num_tokens", "max_batch_size", "KV pool"


@dataclass
class Usage:
    """How busy all the workers of one role were, how much KV they pulled, and what their caches saved."""

    # The time that the steps' work would take if every step were full, by the limit that each step came nearest to.
    full_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys([_CHUNK, _BATCH, _POOL], 0.0))
    pulled_bytes: int = 0
    hit_tokens: Counter[str] = field(default_factory=Counter)  # by source


class _Model:
    """A model that computes nothing, and always draws token 0."""

    vocab_size, hidden_size = VOCABULARY, 1
    vision: Any = None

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
        request = chunk.req_state.request
        index = chunk.end - len(request.prompt)
        token = Token(request.id, index, 0, "length" if index + 1 == request.params.max_tokens else None)
        return [token] if index else [PromptOutput(request.id, chunk.req_state.cached_tokens or 0, chunk.start), token]


class TimedWorker(SimulatedWorker):
    def __init__(
        self,
        cluster: SimulatedCluster,
        deployment: Deployment,
        settings: EngineSettings,
        lease_seconds: float,
        paces_on_request: bool,
        machine: Machine,
        disk: Disk,
        usage: Usage,
    ) -> None:
        self._deployment, self._machine, self._usage = deployment, machine, usage
        self._disk, self._host_link = disk, Channel(deployment.host_bytes_per_second)
        self._peers = cluster.workers_by_id
        self._model = _Model(deployment.model.kv_layout(settings.tokens_per_block, settings.kv_dtype))
        self._link_free_at = 0.0
        self._costs = deployment.costs.steps.as_costs()
        pacing = Pacing(StepTimes(self._costs), paces_on_request)
        super().__init__(cluster, str(len(self._peers)), settings, self._model, lease_seconds, pacing)

    def start(self, read: Read) -> None:
        """Schedules the end of a read. Each worker's link carries one read at a time."""
        deployment, source, now = self._deployment, self._peers[read.source.id], self.clock.now
        assert isinstance(source, TimedWorker)
        size = len(read.target_blocks) * self._model.layout.block_bytes
        rate = deployment.costs.transfer_bytes_per_second
        if deployment.network_bytes_per_second and source._machine is not self._machine:
            rate = deployment.network_bytes_per_second
        self._usage.pulled_bytes += size
        for end in self, source:
            end._link_free_at = max(now, end._link_free_at) + size / rate
        latency = max(0.0, deployment.costs.handoff_seconds - 4 * MESSAGE_SECONDS)  # which includes its messages
        seconds = max(self._link_free_at, source._link_free_at) - now + latency
        self.clock.after(seconds, self.handle, self.core.on_read_end, read, None)

    def open_stores(self, settings: EngineSettings, layout: KVLayout) -> list[list[Store]]:
        tiers, size, pools = settings.tiers, layout.block_bytes, range(settings.parallel.kv_ranks)
        slots = tiers.host_bytes // len(pools) // size
        host: list[list[Store]] = [[HostStore(slots, size) for _ in pools]] if slots else []
        return host + ([[self._disk.store_for(tiers, size) for _ in pools]] if tiers.disk_path else [])

    def start_copy(self, copy: Copy, on_end: Callable[[CopyFaults], None]) -> None:
        channel = self._host_link if copy.store == HOST else self._disk.reads if copy.is_load else self._disk.writes
        ended = channel.end_of(len(copy.blocks) * self._model.layout.block_bytes, self.clock.now)
        self.clock.at(ended + MESSAGE_SECONDS, self.handle, lambda _: on_end({}))

    def begin_step(self, chunks: list[ScheduledChunk]) -> None:
        steps, model = self._costs, self._deployment.model
        prompt_rows = decodes = 0
        pairs = keys = 0.0
        outputs = []
        for chunk in chunks:
            if (rows := chunk.end - chunk.start) == 1:
                decodes += 1
                keys += keys_seen(model, chunk.start, chunk.end, by_bytes=True) if model.sliding_layers else chunk.end
            else:
                prompt_rows += rows
                pairs += keys_seen(model, chunk.start, chunk.end)
            outputs.append(ChunkOutput(outcomes := self._model.outcomes_of(chunk)))
            if outcomes and isinstance(first := outcomes[0], PromptOutput):
                self._usage.hit_tokens.update(tokens_by_source(first.cached_tokens, chunk.req_state.cache_loads))
        kv, limits = self.core.engine.kv, self.core.welcome
        fullness, limit = max(
            ((prompt_rows + decodes) / limits.max_num_tokens, _CHUNK),
            (len(chunks) / limits.max_batch_size, _BATCH),
            (kv.reserved_blocks / (limits.pools * limits.pool_blocks), _POOL),
        )
        seconds, weights_seconds = steps.seconds(prompt_rows, decodes, pairs, keys), steps.decode[0][1]
        needed = max(fullness, 1 - (1 - fullness) * weights_seconds / seconds)  # more rows would share the weights
        on_end = partial(self._on_step_end, outputs, self.clock.now, needed, limit)
        self._machine.run(seconds, weights_seconds + keys * steps.key_seconds, on_end)

    def _on_step_end(self, outputs: list[ChunkOutput], began: float, needed: float, limit: str) -> None:
        self._usage.full_seconds[limit] += needed * (self.clock.now - began)
        self.handle(self.end_step, outputs)
