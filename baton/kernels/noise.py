"""Sampling noise: a pure function of seed, choice index, position and token id.

The generator is SplitMix64 used as a counter-based hash, so no state has to travel with a request.
"""

import functools

GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MIX_FIRST = 0xBF58476D1CE4E5B9
MIX_SECOND = 0x94D049BB133111EB
_MASK = 2**64 - 1


def mix(key: int, counter: int) -> int:
    """Returns 64 random bits: the `counter`-th output of the stream that starts at `key`."""
    bits = (key + (counter + 1) * GOLDEN_GAMMA) & _MASK
    bits = ((bits ^ (bits >> 30)) * MIX_FIRST) & _MASK
    bits = ((bits ^ (bits >> 27)) * MIX_SECOND) & _MASK
    return bits ^ (bits >> 31)


def noise_key(seed: int, choice_index: int, position: int) -> int:
    """Returns the key of one draw. Token i's noise is `mix(key, i)`."""
    return mix(_choice_key(seed, choice_index), position)


@functools.lru_cache(4096)
def _choice_key(seed: int, choice_index: int) -> int:
    return mix(mix(seed, 0), choice_index)


def some_tokens(count: int, vocab_size: int, seed: int = 0) -> list[int]:
    """Returns varied tokens for a trial or a check. Equal ones would all use the same experts."""
    return [mix(seed, index) % vocab_size for index in range(count)]
