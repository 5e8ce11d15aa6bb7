"""Keeps copies of recurrent states. A state cannot be cut back to a prefix, so these are its only cache hits."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.prefix_index import PrefixIndex

_SPECULATIVE_SHARE = 0.25  # of `most`, or one long prompt's would push out of the pool what is really reused


class StateSnapshots:
    """Snapshots by the key of the logical block that they follow. One goes when that block, or any of its own, does.

    At most `most` are kept. Those taken on the mere chance of a hit go first, and then the least recently used.
    """

    def __init__(self, pool: BlockPool, index: PrefixIndex, most: int) -> None:
        self.by_key: dict[bytes, list[int]] = {}
        self.listeners: list[Callable[[bytes, bool], None]] = []  # told of each snapshot that comes or goes
        self.most = most
        self._pool, self._index = pool, index
        self._keys_by_block: dict[int, bytes] = {}
        self._speculative: OrderedDict[bytes, None] = OrderedDict()
        self._likely: OrderedDict[bytes, None] = OrderedDict()
        self._on_other_evict, pool.on_evict = pool.on_evict, self._on_evict
        index.on_forget = self.drop

    def add(self, key: bytes, blocks: Sequence[int], is_speculative: bool) -> bool:
        """Caches blocks that nothing will write again. Returns whether the key had no snapshot before."""
        is_new = key in self._index.by_key and key not in self.by_key
        if is_new:
            self.by_key[key], self._speculative[key] = list(blocks), None
            self._keys_by_block |= dict.fromkeys(blocks, key)
            self._pool.cached.update(blocks)
            for listener in self.listeners:
                listener(key, True)
        if key in self.by_key and not is_speculative:
            self.use(key)
        if len(self.by_key) > self.most or len(self._speculative) > max(1, _SPECULATIVE_SHARE * self.most):
            self.drop(next(iter(self._speculative or self._likely)))
        return is_new

    def is_likely(self, key: bytes) -> bool:
        return key in self._likely

    def use(self, key: bytes) -> list[int]:
        self._speculative.pop(key, None)
        self._likely[key] = None
        self._likely.move_to_end(key)
        return self.by_key[key]

    def drop(self, key: bytes) -> None:
        if key not in self.by_key:
            return
        self._speculative.pop(key, None)
        self._likely.pop(key, None)
        for block in self.by_key.pop(key):
            del self._keys_by_block[block]
            if block in self._pool.cached:  # the one that is being evicted is not
                self._pool.uncache(block)
        for listener in self.listeners:
            listener(key, False)

    def _on_evict(self, block: int) -> None:
        if block in self._keys_by_block:
            self.drop(self._keys_by_block[block])
        else:
            self._on_other_evict(block)
