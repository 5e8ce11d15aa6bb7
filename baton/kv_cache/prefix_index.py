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
    """Up to a block's worth of tokens, with the block of each group that still has one."""

    key: bytes
    parent: bytes
    tokens: tuple[int, ...]
    blocks: list[int]
    keepers: int = 0  # remembered prompts that run through it


class PrefixIndex:
    def __init__(self, pool: BlockPool, max_prompts: int | None) -> None:
        self.stretches: dict[bytes, CachedBlock] = {}
        self.on_change: Callable[[CachedBlock, bool], None] = lambda stretch, is_cached: None
        self._pool = pool
        self._max_prompts = max_prompts
        self._children: dict[bytes, list[CachedBlock]] = {}  # sorted by their tokens
        self._by_block: dict[int, CachedBlock] = {}
        self._prompts: OrderedDict[bytes, set[CachedBlock]] = OrderedDict()
        pool.on_evict = self._forget

    def add(self, parent: bytes, key: bytes, tokens: Sequence[int], blocks: Sequence[int]) -> None:
        """Where the same KV is cached already, that block stays, and this one remains its request's own."""
        if all(block == NO_BLOCK or block in self._by_block for block in blocks):
            return
        if (stretch := self.stretches.get(key)) is None:
            stretch = self.stretches[key] = CachedBlock(key, parent, tuple(tokens), [NO_BLOCK] * len(blocks))
            bisect.insort(self._children.setdefault(parent, []), stretch, key=_TOKENS)
            self.on_change(stretch, True)
        for group, block in enumerate(blocks):
            if block != NO_BLOCK and block not in self._by_block and stretch.blocks[group] == NO_BLOCK:
                stretch.blocks[group] = block
                self._by_block[block] = stretch
                self._pool.cached.add(block)

    def closest_child(self, parent: bytes, tokens: Sequence[int]) -> tuple[int, list[int]]:
        """How many of `tokens` a cached stretch after `parent` begins with, and its blocks."""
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
        kept -= {stretch for stretch in kept if self.stretches.get(stretch.key) is not stretch}
        for stretch in {self.stretches[key] for key in keys if key in self.stretches} - kept:
            stretch.keepers += 1
            kept.add(stretch)
        if len(self._prompts) > self._max_prompts:
            for stretch in self._prompts.popitem(last=False)[1]:
                stretch.keepers -= 1
                for block in [block for block in stretch.blocks if block != NO_BLOCK and not stretch.keepers]:
                    self._pool.uncache(block)
                    self._forget(block)

    def audit(self) -> None:
        assert self._by_block.keys() == self._pool.cached
        listed = {block: s for s in self.stretches.values() for block in s.blocks if block != NO_BLOCK}
        assert listed == self._by_block and set(listed.values()) == set(self.stretches.values())
        assert {child for children in self._children.values() for child in children} == set(self.stretches.values())

    def _forget(self, block: int) -> None:
        stretch = self._by_block.pop(block)
        stretch.blocks[stretch.blocks.index(block)] = NO_BLOCK
        if max(stretch.blocks) == NO_BLOCK:
            siblings = self._children[stretch.parent]
            del self.stretches[stretch.key], siblings[bisect.bisect_left(siblings, stretch.tokens, key=_TOKENS)]
            if not siblings:
                del self._children[stretch.parent]
            self.on_change(stretch, False)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    shorter = min(len(first), len(second))
    return next((i for i in range(shorter) if first[i] != second[i]), shorter)
