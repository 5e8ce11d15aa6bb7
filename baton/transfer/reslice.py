"""Moves KV straight from rank to rank, between instances whose ranks hold different layers and heads."""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from baton.errors import SetupError
from baton.kv_cache.layout import KVLayout
from baton.models.config import ModelConfig
from baton.models.parts import divide
from baton.protocol.messages import ByteRegion, Peer
from baton.runner.settings import EngineSettings
from baton.transfer.interface import OnReadEnd, Read, RegionPair, Transceiver

_log = logging.getLogger(__name__)
_PLANS_KEPT = 64


class _Pools(msgspec.Struct, array_like=True):
    """What `Peer.pool` holds for an instance."""

    tensor: int
    pipeline: int
    blocks_each: int  # under attention data parallelism, where a stage's ranks each have their own; else 0
    descriptions: list[bytes]  # of each rank's transceiver
    drafter: str = ""  # the identity of a drafter whose KV goes with the first group's blocks
    drafter_description: bytes = b""
    hosts: dict[int, str] = {}  # of the ranks that are not on the worker's own node

    def holding(self, block: int) -> tuple[int, int, int | None]:
        return self.tensor, self.pipeline, block // self.blocks_each if self.blocks_each else None

    def at_rank(self, blocks: Sequence[int]) -> Sequence[int]:
        return [block % self.blocks_each for block in blocks] if self.blocks_each else blocks


@dataclass(frozen=True)
class Slice:
    target_rank: int
    source_rank: int
    group: int | None  # None, with no cut: both ranks hold the same of every group
    cut: RegionPair | None


def rank_id(worker_id: str, rank: int, ranks: int) -> str:
    return f"{worker_id}/{rank}" if ranks > 1 else worker_id


def drafter_id(worker_id: str) -> str:
    return f"{worker_id}/drafter"


def worker_of(rank_id: str) -> str:
    return rank_id.partition("/")[0]


def slices_between(sources: Sequence[KVLayout], targets: Sequence[KVLayout]) -> list[Slice]:
    """Returns the reads between two instances' ranks. Each byte that a target holds is in exactly one."""
    slices = []
    for target_rank, target in enumerate(targets):
        if not target.block_elements:
            continue
        if equals := [rank for rank, source in enumerate(sources) if source == target]:
            slices.append(Slice(target_rank, equals[target_rank % len(equals)], None, None))
            continue
        for group in range(len(target.layers_by_group)):
            holders: dict[ByteRegion, list[Slice]] = {}
            for source_rank, source in enumerate(sources):
                if cut := _overlap(source, target, group):
                    holders.setdefault(cut.target, []).append(Slice(target_rank, source_rank, group, cut))
            slices += [each[target_rank % len(each)] for each in holders.values()]  # replicas share the reads
    return slices


def _overlap(source: KVLayout, target: KVLayout, group: int) -> RegionPair | None:
    layers = [layer for layer in source.layers_by_group[group] if layer in target.layers_by_group[group]]
    if not layers:
        return None
    first = layers[0]
    if not (heads := [head for head in source.heads_of(first) if head in target.heads_of(first)]):
        return None

    def region_in(layout: KVLayout) -> ByteRegion:
        layer_bytes, held = layout.layer_bytes(first), layout.heads_of(first)
        head_bytes, index = layer_bytes // len(held), layout.place_of(first)[1]
        first_byte = held.index(heads[0]) * head_bytes
        return ByteRegion(layout.block_bytes, layer_bytes, index, len(layers), first_byte, len(heads) * head_bytes)

    return RegionPair(region_in(source), region_in(target))


@dataclass
class _Pending:
    parts: dict[Read, Transceiver]  # that have not ended
    error: str | None = None


class ReslicingTransceiver:
    """An instance's transceiver, made of one for each rank. A read ends when all its parts have."""

    def __init__(
        self,
        config: ModelConfig,
        layout: KVLayout,
        settings: EngineSettings,
        on_end: OnReadEnd,
        after_copies: Callable[[Callable[[], None]], None],
    ) -> None:
        """`after_copies` holds a call back until pending block copies are made: a read may target a copy's source."""

        def layouts(tensor: int, pipeline: int, kv_rank: int | None) -> list[KVLayout]:
            """Returns what each rank holds of a request. With a `kv_rank`, a stage's other ranks hold nothing."""
            shards = divide(config, tensor, pipeline, attention_dp=kv_rank is not None)
            held = [each if kv_rank in (None, each.rank) else replace(each, layers=range(0)) for each in shards]
            return [shard.of_layout(layout) for shard in held]

        parallel = settings.parallel
        self._own = _Pools(parallel.tensor, parallel.pipeline, settings.num_blocks * parallel.attention_dp, [])
        self._slices = functools.lru_cache(_PLANS_KEPT)(lambda of, to: slices_between(layouts(*of), layouts(*to)))
        self._on_end = on_end
        self._after_copies = after_copies
        self._lock = threading.Lock()
        self._pending: dict[Read, _Pending] = {}
        self._wholes: dict[Read, Read] = {}  # by part
        self._has_warned = False

    def attach(
        self,
        ranks: list[Transceiver],
        hosts: dict[int, str],
        drafter: Transceiver | None = None,
        drafter_identity: str = "",
    ) -> None:
        """Sets the transceivers that read the parts. Open each with `on_part_end`."""
        self._ranks, self._drafter, self._drafter_identity = ranks, drafter, drafter_identity
        pools = self._own
        pools.descriptions, pools.hosts = [rank.description for rank in ranks], hosts
        pools.drafter, pools.drafter_description = drafter_identity, drafter.description if drafter else b""
        self.name, self.description = ranks[0].name, msgspec.msgpack.encode(pools)

    def start(self, read: Read) -> None:
        self._after_copies(lambda: self._start(read))

    def abandon(self, read: Read) -> None:
        self._after_copies(lambda: self._abandon(read))

    def _start(self, read: Read) -> None:
        try:
            parts = self._parts_of(read)
        except (msgspec.DecodeError, SetupError, IndexError):
            self._on_end(read, "the source's ranks do not fit this model")
            return
        with self._lock:
            self._pending[read] = _Pending(dict(parts))
            self._wholes |= dict.fromkeys(parts, read)
        for part, rank in parts.items():
            rank.start(part)

    def _abandon(self, read: Read) -> None:
        with self._lock:
            parts = dict(self._pending[read].parts) if read in self._pending else {}
        for part, rank in parts.items():
            rank.abandon(part)

    def _parts_of(self, read: Read) -> dict[Read, Transceiver]:
        pools = msgspec.msgpack.decode(read.source.pool, type=_Pools)
        slices = self._slices(pools.holding(read.source_blocks[0]), self._own.holding(read.target_blocks[0]))
        if not slices:
            raise SetupError("no rank has these blocks")
        blocks = pools.at_rank(read.source_blocks), self._own.at_rank(read.target_blocks)
        links = [
            (
                self._ranks[each.target_rank],
                _rank_of(read.source, pools, each.source_rank),
                each.group,
                each.cut,
                blocks,
            )
            for each in slices
        ]
        if self._drafter and pools.drafter == self._drafter_identity:
            source = msgspec.structs.replace(read.source, id=drafter_id(read.source.id), pool=pools.drafter_description)
            links.append((self._drafter, source, 0, None, (read.source_blocks, read.target_blocks)))
        elif self._drafter and not self._has_warned:
            self._has_warned = True
            _log.warning("a context worker does not have this worker's draft head, so its requests will draft badly")
        groups, parts = read.groups or [0] * len(read.source_blocks), {}
        for transceiver, source, wanted, cut, sides in links:
            if chosen := [index for index, group in enumerate(groups) if wanted in (None, group)]:
                theirs, ours = ([side[at] for at in chosen] for side in sides)
                parts[Read(source, theirs, ours, read.lease, cut=cut)] = transceiver
        return parts

    def on_part_end(self, part: Read, error: str | None) -> None:
        with self._lock:
            pending = self._pending[read := self._wholes.pop(part)]
            del pending.parts[part]
            pending.error = pending.error or error
            if pending.parts:
                return
            del self._pending[read]
        self._on_end(read, pending.error)


def _rank_of(peer: Peer, pools: _Pools, rank: int) -> Peer:
    own_id, host = rank_id(peer.id, rank, len(pools.descriptions)), pools.hosts.get(rank, peer.host)
    return msgspec.structs.replace(peer, id=own_id, host=host, pool=pools.descriptions[rank])
