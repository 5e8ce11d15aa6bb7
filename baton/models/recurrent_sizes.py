"""The shape of a model's recurrent layers."""

from dataclasses import dataclass

from baton.kv_cache.spec import StateSpec


@dataclass(frozen=True)
class RecurrentSizes:
    layers: tuple[int, ...]  # the others have attention
    key_heads: int  # each serves several value heads
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    is_tiled: bool = False  # the value heads take the key heads in turn, and not in runs

    @property
    def spec(self) -> StateSpec:
        return StateSpec(self.value_heads, self.key_dim, value_dim=self.value_dim, conv_taps=self.conv_taps)

    def key_head_of(self, head: int) -> int:
        return head % self.key_heads if self.is_tiled else head // (self.value_heads // self.key_heads)

    def key_heads_of(self, heads: range) -> list[int]:
        """Returns the key heads that a rank with these value heads computes, in the order of its rows."""
        return sorted(set(map(self.key_head_of, heads)))
