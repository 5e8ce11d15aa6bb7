"""The routing keys that one worker's own memory holds."""

from collections import Counter
from collections.abc import Callable

from baton.protocol.prefix_keys import SHORT_KEY_BYTES


class RoutingKeys:
    """Counts each short key's holders, among pools and host tiers. Routers hear only of the first and the last."""

    def __init__(self) -> None:
        self.held: Counter[bytes] = Counter()
        self.listener: Callable[[bytes, bool], None] = lambda key, is_held: None

    def note(self, key: bytes, is_held: bool) -> None:
        key = key[:SHORT_KEY_BYTES]
        self.held[key] += 1 if is_held else -1
        if not self.held[key]:
            del self.held[key]
            self.listener(key, False)
        elif is_held and self.held[key] == 1:
            self.listener(key, True)
