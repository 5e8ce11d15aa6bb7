"""KV sources: places outside a worker's pool from which its blocks can be filled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from baton.kv_cache.block_pool import Reservation


@dataclass(frozen=True, eq=False)
class KVLoad:
    """Blocks that a source is to fill. They stay out of the pool until the load ends, even if the request does."""

    request_id: str
    logical_blocks: range
    blocks: list[int]  # in this worker's pool, without those behind a sliding window
    entries: list[int]  # each block's index in the block table: `logical block * groups + group`
    reservation: Reservation
    state: list[int]  # for the recurrent state after the last of these tokens, if the model has one


class KVSource(Protocol):
    """Another worker's pool, or a tier such as host memory. The engine's loop calls it, so no method may block."""

    def lookup(self, request_id: str, keys: Sequence[bytes], first: int) -> int:
        """Returns the end of the run of logical blocks that the source holds, from `first` on.

        `keys` are the prefix keys of the request's logical blocks, as far as they may be reused. For a model with a
        recurrent state, the run must end where the source has a snapshot of it.
        """

    def load(self, load: KVLoad) -> None:
        """Begins to fill the blocks.

        Once it writes no more, the source calls `Engine.end_load` from the engine's loop. After a failure it must stop
        claiming those keys.
        """
