"""An instance's KV pools. It has one, or under attention data parallelism one for each rank of a stage."""

from collections.abc import Callable

from baton.engine.kv_cache_manager import KVCacheManager
from baton.engine.request_state import RequestState
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.routing_keys import RoutingKeys
from baton.kv_cache.store import Copier, Store
from baton.kv_cache.tier import Tier
from baton.runner.settings import EngineSettings

_REQUESTS_A_HIT = 8  # how many more requests a rank may have, and still get one whose whole prompt it has cached


class KVRanks:
    """Gives each request a pool when it is admitted. All its blocks are there, and that rank runs its attention."""

    def __init__(self, settings: EngineSettings, layout: KVLayout, copy_block: Callable[[int, int], None]) -> None:
        ranks = range(settings.parallel.kv_ranks)
        self.managers = [KVCacheManager(settings, layout, copy_block, rank) for rank in ranks]
        self.pools = [manager.pool for manager in self.managers]
        self.tiers: list[Tier] = []  # of all the pools
        self.shared_store: Store | None = None  # routers hear of its keys from just one of the workers that use it
        self.routing_keys = RoutingKeys()
        for manager in self.managers:
            manager.watch_routing_keys(self.routing_keys.note)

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

    def add_tier(self, stores: list[Store], copier: Copier) -> None:
        """Adds a tier, with a store for each pool. They may all be the same one."""
        for manager, store in zip(self.managers, stores, strict=True):
            manager.add_tier(store, copier)
            self.tiers.append(manager.tiers[-1])
        for store in dict.fromkeys(stores):
            if store.identity:
                self.shared_store = store
            else:
                store.listeners.append(self.routing_keys.note)

    def clear(self, then: Callable[[str | None], None]) -> None:
        """Empties the prefix cache and every tier. `then` is told what prevented that, if anything did."""
        problems: list[str | None] = []

        def on_cleared(problem: str | None) -> None:
            problems.append(problem)
            if len(problems) > len(self.tiers):
                then(next(filter(None, problems), None))

        for manager in self.managers:
            manager.index.clear()
        for tier in self.tiers:
            tier.clear(on_cleared)
        on_cleared(None)

    @property
    def is_idle(self) -> bool:
        return not any(pool.requests for pool in self.pools) and not any(tier.is_saving for tier in self.tiers)

    def set_closed(self, is_closed: bool) -> None:
        """Closing forgets what idle pools have cached, and keeps requests out. The tiers keep their blocks."""
        for manager in self.managers:
            manager.pool.is_closed = is_closed
            if is_closed:
                manager.index.clear()

    @property
    def reserved_blocks(self) -> int:
        return sum(pool.reserved for pool in self.pools)

    @property
    def cached_blocks(self) -> int:
        return sum(len(pool.cached) for pool in self.pools)
