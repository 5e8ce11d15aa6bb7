"""What a router knows of one worker: its limits, the work it was given, its cache and its pace."""

import bisect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from baton.protocol.messages import Peer, Welcome
from baton.router.cache_index import CacheIndex
from baton.router.settings import Role

if TYPE_CHECKING:
    from baton.router.routed_request import RoutedRequest

_PACE_HALF_LIFE_SECONDS = 10.0
_COMPARED = {"roles", "limits", "requests", "prompt_tokens", "last_chosen"}  # `streams` changes with `requests`


@dataclass(slots=True)
class Backlog:
    """The prompt tokens that wait for a worker, and how fast it has been getting through them.

    The pace is taken while any wait, so it falls when seats or blocks are what holds them up.
    """

    tokens: int = 0
    _done_tokens: float = 0.0
    _busy_seconds: float = 0.0
    _changed: float = 0.0
    on_change: Callable[[], None] | None = None  # of its worker too

    def change(self, tokens: int, now: float, is_progress: bool = False) -> None:
        elapsed = now - self._changed
        busy_seconds = elapsed if self.tokens else 0.0
        # After a quiet spell, the old pace says nothing.
        kept = 0.5 ** (elapsed / _PACE_HALF_LIFE_SECONDS) if elapsed - busy_seconds < _PACE_HALF_LIFE_SECONDS else 0.0
        self._done_tokens, self._busy_seconds = self._done_tokens * kept, self._busy_seconds * kept + busy_seconds
        self._done_tokens -= tokens * is_progress
        self.tokens, self._changed = self.tokens + tokens, now
        if self.on_change:
            self.on_change()

    def wait_seconds(self, now: float) -> float:
        """For a prompt that joins it now. Until something has been done, it can only be said to have lasted so long."""
        if not self.tokens:
            return 0.0
        seconds = self._busy_seconds + now - self._changed
        return seconds * self.tokens / self._done_tokens if self._done_tokens >= 1 else seconds


@dataclass(eq=False, slots=True, weakref_slot=True)
class WorkerState:
    """It counts this router's work alone."""

    peer: Peer
    roles: frozenset[Role]
    limits: Welcome
    prompts: dict["RoutedRequest", None] = field(default_factory=dict)  # that it has yet to prefill, oldest first
    streams: dict["RoutedRequest", None] = field(default_factory=dict)  # that it is to finish
    backlog: Backlog = field(default_factory=Backlog)
    requests: int = 0  # in either of those
    prompt_tokens: int = 0  # of those requests
    # Short keys, from its cache events. The garbage collector would walk a set's, and leaves such a dict alone.
    cached: dict[bytes, None] = field(default_factory=dict)
    expected: Counter[bytes] = field(default_factory=Counter)  # those that its `prompts` will add
    on_trial: "RoutedRequest | None" = None
    is_in_doubt: bool = False  # it has not answered since another worker was lost
    is_draining: bool = False
    is_dismissed: bool = False  # it was told that it may go
    last_chosen: int = 0
    index: CacheIndex | None = None  # has `cached` and `expected` too, once caches have been compared
    slot: int = 0  # in that index

    def __setattr__(self, name: str, value: object) -> None:
        """Tells a table that has its figures."""
        object.__setattr__(self, name, value)
        if name in _COMPARED and (backlog := getattr(self, "backlog", None)) and backlog.on_change:
            backlog.on_change()

    def cached_tokens(self, keys: list[bytes]) -> int:
        """A cache gives up a prompt's end first, so a bisection finds how much of it is left."""

        def lacks(key: bytes) -> bool:
            return key not in self.cached and key not in self.expected

        if not keys or lacks(keys[0]):
            return 0
        return bisect.bisect_left(keys, True, key=lacks) * self.limits.tokens_per_block

    def on_cache_events(self, events: dict[bytes, bool]) -> None:
        cached = self.cached
        for key, is_cached in events.items():
            if is_cached:
                cached[key] = None
            else:
                cached.pop(key, None)
        if self.index:
            changed = [key for key in events if key not in self.expected]
            self.index.add(self.slot, [key for key in changed if events[key]])
            self.index.remove(self.slot, [key for key in changed if not events[key]])

    def expect(self, keys: list[bytes]) -> None:
        """So that prompts which arrive together, with a new prefix in common, go to one worker."""
        if self.limits.reuses_blocks:
            self.expected.update(keys)
            if self.index:
                self.index.add(self.slot, keys)

    def stop_expecting(self, keys: list[bytes]) -> None:
        gone = []
        for key in keys if self.limits.reuses_blocks else ():
            if (count := self.expected.pop(key) - 1) > 0:
                self.expected[key] = count
            elif key not in self.cached:
                gone.append(key)
        if self.index:
            self.index.remove(self.slot, gone)
