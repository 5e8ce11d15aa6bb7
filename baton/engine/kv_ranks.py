"""An instance's KV pools. It has one, or under attention data parallelism one for each rank of a stage."""

from collections.abc import Callable

from baton.engine.kv_cache_manager import KVCacheManager
from baton.engine.request_state import RequestState
from baton.kv_cache.layout import KVLayout
from baton.runner.settings import EngineSettings

_REQUESTS_A_HIT = 8  # how many more requests a rank may have, and still get one whose whole prompt it has cached


class KVRanks:
    """Gives each request a pool when it is admitted. All its blocks are there, and that rank runs its attention."""

    def __init__(self, settings: EngineSettings, layout: KVLayout, copy_block: Callable[[int, int], None]) -> None:
        ranks = range(settings.parallel.kv_ranks)
        self.managers = [KVCacheManager(settings, layout, copy_block, rank) for rank in ranks]
        self.pools = [manager.pool for manager in self.managers]

    def of(self, req_state: RequestState) -> KVCacheManager:
        return self.managers[req_state.kv_rank]

    def reserve(self, req_state: RequestState, tokens: int) -> bool:
        """Reserves room in the pool with the best hit and the fewest requests, or else in any."""

        def cost(rank: int) -> tuple[float, int]:
            pool, found = self.pools[rank], self.managers[rank].tokens_found(req_state) / len(req_state.request.prompt)
            return pool.requests - _REQUESTS_A_HIT * found, pool.reserved

        ranks = list(range(len(self.managers)))
        if len(ranks) > 1:
            ranks.sort(key=cost)
        for rank in ranks:
            req_state.kv_rank = rank
            if self.of(req_state).reserve(req_state, tokens):
                return True
        return False

    def watch_hits(self, listener: Callable[[bytes, bool], None]) -> None:
        """Tells `listener` of each key at which a hit can now end in some pool, or can now end in none."""

        def on_change(key: bytes, is_cached: bool) -> None:
            listener(key, is_cached or any(manager.has_hit(key) for manager in self.managers))

        for manager in self.managers:
            manager.watch_hits(on_change if len(self.managers) > 1 else listener)

    @property
    def reserved_blocks(self) -> int:
        return sum(pool.reserved for pool in self.pools)

    @property
    def cached_blocks(self) -> int:
        return sum(len(pool.cached) for pool in self.pools)
