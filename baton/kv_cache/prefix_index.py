"""Finds cached blocks by the tokens that lead up to them."""

import bisect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.layout import NO_BLOCK

_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class CachedBlock:
    """A logical block in the prefix cache: its tokens, and its block in each group that still has one."""

    key: bytes
    parent: bytes
    tokens: tuple[int, ...]
    blocks: list[int]
    prompts: int = 0  # remembered prompts that run through it
    is_routing_key: bool = False  # routers are told of it


class PrefixIndex:
    def __init__(self, pool: BlockPool, max_prompts: int | None) -> None:
        self.by_key: dict[bytes, CachedBlock] = {}
        self.on_forget: Callable[[bytes], None] = lambda key: None
        self.on_routing_key: Callable[[bytes, bool], None] = lambda key, is_cached: None
        self._pool = pool
        self._max_prompts = max_prompts
        self._children: dict[bytes, list[CachedBlock]] = {}  # sorted by their tokens
        self._by_block: dict[int, CachedBlock] = {}
        self._prompts: OrderedDict[bytes, set[CachedBlock]] = OrderedDict()
        pool.on_evict = self._forget

    def add(self, parent: bytes, key: bytes, tokens: Sequence[int], blocks: Sequence[int]) -> None:
        """Caches a logical block. Where a group's KV is cached already, the new block stays its request's own."""
        if all(block == NO_BLOCK or block in self._by_block for block in blocks):
            return
        cached = self.by_key.get(key)
        if cached is None:
            cached = self.by_key[key] = CachedBlock(key, parent, tuple(tokens), [NO_BLOCK] * len(blocks))
            bisect.insort(self._children.setdefault(parent, []), cached, key=_TOKENS)
        for group, block in enumerate(blocks):
            if block != NO_BLOCK and block not in self._by_block and cached.blocks[group] == NO_BLOCK:
                cached.blocks[group] = block
                self._by_block[block] = cached
                self._pool.cached.add(block)

    def add_routing_key(self, key: bytes) -> None:
        if (cached := self.by_key.get(key)) and not cached.is_routing_key:
            cached.is_routing_key = True
            self.on_routing_key(key, True)

    def clear(self) -> None:
        """Forgets every block. Those that requests hold stay theirs."""
        self._prompts.clear()
        for block in list(self._by_block):
            self._pool.uncache(block)
            self._forget(block)

    def closest_child(self, parent: bytes, tokens: Sequence[int]) -> tuple[int, list[int]]:
        """Returns how many of `tokens` the best cached child of `parent` begins with, and that child's blocks."""
        children = self._children.get(parent, [])
        place = bisect.bisect_left(children, tuple(tokens), key=_TOKENS)
        neighbours = [child for child in children[max(0, place - 1) : place + 1] if NO_BLOCK not in child.blocks]
        return max(((_common_length(child.tokens, tokens), child.blocks) for child in neighbours), default=(0, []))

    def remember(self, prompt: bytes, keys: Iterable[bytes]) -> None:
        """Notes what an ended request left in the cache, and drops the oldest prompt beyond the limit."""
        if self._max_prompts is None:
            return
        kept = self._prompts.setdefault(prompt, set())
        self._prompts.move_to_end(prompt)
        kept -= {cached for cached in kept if self.by_key.get(cached.key) is not cached}
        for cached in {self.by_key[key] for key in keys if key in self.by_key} - kept:
            cached.prompts += 1
            kept.add(cached)
        if len(self._prompts) > self._max_prompts:
            for cached in self._prompts.popitem(last=False)[1]:
                cached.prompts -= 1
                for block in [block for block in cached.blocks if block != NO_BLOCK and not cached.prompts]:
                    self._pool.uncache(block)
                    self._forget(block)

    def _forget(self, block: int) -> None:
        cached = self._by_block.pop(block)
        cached.blocks[cached.blocks.index(block)] = NO_BLOCK
        if max(cached.blocks) == NO_BLOCK:
            siblings = self._children[cached.parent]
            del self.by_key[cached.key], siblings[bisect.bisect_left(siblings, cached.tokens, key=_TOKENS)]
            if not siblings:
                del self._children[cached.parent]
            self.on_forget(cached.key)
            if cached.is_routing_key:
                self.on_routing_key(cached.key, False)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    shorter = min(len(first), len(second))
    return next((i for i in range(shorter) if first[i] != second[i]), shorter)
