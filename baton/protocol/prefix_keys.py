"""The keys of the prefix cache. Workers index their blocks by them, and tell routers which they have.

Routers hear only of *routing keys*: those at checkpoints, at the ends of prompts and answers, and where a hit has
ended. A key covers all the tokens before it, so the last one that a prompt has gives a hit that is never too long.
"""

import bisect
import functools
import hashlib
from array import array
from collections.abc import Callable, Sequence
from operator import attrgetter

from baton.protocol.request import Request

SHORT_KEY_BYTES = 8  # what a router sees; a collision there only misroutes
UNSURE_TOKENS = (
    8  # at the end of a prompt or an answer, where a next turn may differ: templates drop `<think>`, and trim
)
_CHECKPOINT_TOKENS = 512
_ABOVE_TOKENS = 1 << 32
_START = attrgetter("start")

# Every field of `Request` is either here, in the order that it is hashed, or in `KV_NEUTRAL_FIELDS`. The exceptions
# are `prompt` and `images`, which `next_key` hashes block by block. Routers and workers must agree on keys, so an
# unused feature should add no bytes, and a used one should add a digest.
ROOT_KEY_FIELDS: dict[str, Callable[[Request], bytes]] = {
    # The salt changes no KV, but keeps tenants apart.
    "cache_salt": lambda request: hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).digest(),
    "prompt_table": lambda request: request.prompt_table.data if request.prompt_table else b"",
    # Each of an encoder's tokens attends to all the others, the later ones too.
    "source_tokens": lambda request: array("I", request.prompt[: request.source_tokens]).tobytes(),
    "is_long_context": lambda request: hashlib.sha256(b"long context").digest() if request.is_long_context else b"",
    "weights": lambda request: (
        hashlib.sha256(f"weights {request.weights}".encode()).digest() if request.weights else b""
    ),
    "adapter": lambda request: (
        hashlib.sha256(f"adapter {request.adapter}".encode()).digest() if request.adapter else b""
    ),
}
# Only an encoder-only model is given an `encoding`, and its prefix cache is always off.
KV_NEUTRAL_FIELDS = frozenset(
    {"id", "label", "params", "grammar", "encoding", "priority", "address", "user", "affinity", "is_saved"}
)


def root_key(request: Request) -> bytes:
    """Returns the parent of the first block's key: a hash of all that KV depends on, other than the tokens."""
    digest = hashlib.sha256(b"root")
    for as_bytes in ROOT_KEY_FIELDS.values():
        digest.update(as_bytes(request))
    return digest.digest()


def keyed_tokens(request: Request, tokens: list[int], start: int, end: int) -> list[int]:
    """Returns `tokens[start:end]` as the cache compares them: an image crop's whole hash stands for its first token.

    So the text before an image is shared with other prompts, and nothing from the image on is, unless it is the same.
    """
    keyed, images = tokens[start:end], request.images
    for index in range(bisect.bisect_left(images, start, key=_START), len(images)) if images else ():
        if (offset := images[index].start - start) >= len(keyed):
            break
        keyed[offset] = _ABOVE_TOKENS + int(images[index].id, 16)
    return keyed


def next_key(parent: bytes, keyed: Sequence[int]) -> bytes:
    try:
        return hashlib.sha256(b"next" + parent + array("I", keyed).tobytes()).digest()
    except OverflowError:
        return hashlib.sha256(b"crop" + parent + repr(list(keyed)).encode()).digest()


def short_keys(request: Request, tokens: list[int], tokens_per_block: int) -> list[bytes]:
    """Returns the short key of each full logical block that a worker could reuse. The last token is never reused."""
    key, keys, keyed = root_key(request), [], keyed_tokens(request, tokens, 0, len(tokens))
    for end in range(tokens_per_block, len(tokens), tokens_per_block):
        key = next_key(key, keyed[end - tokens_per_block : end])
        keys.append(key[:SHORT_KEY_BYTES])
    return keys


def is_checkpoint(blocks: int, tokens_per_block: int) -> bool:
    """Whether the key after so many logical blocks is always a routing key. They lie closer at a prompt's start."""
    stride = max(1, _CHECKPOINT_TOKENS // tokens_per_block)
    return blocks % stride == 0 if blocks >= stride else blocks.bit_count() == 1


@functools.lru_cache(1024)
def checkpoints(blocks: int, tokens_per_block: int) -> list[int]:
    """Returns the counts of logical blocks, up to `blocks`, for which `is_checkpoint` holds."""
    stride = max(1, _CHECKPOINT_TOKENS // tokens_per_block)
    first = [count for count in range(1, min(stride, blocks + 1)) if is_checkpoint(count, tokens_per_block)]
    return [*first, *range(stride, blocks + 1, stride)]


def likely_hit_ends(tokens: int, tokens_per_block: int) -> tuple[int, int]:
    """Returns after how many logical blocks a hit ends, for a prompt that repeats or continues so many tokens."""
    return (tokens - 1) // tokens_per_block, max(0, tokens - UNSURE_TOKENS) // tokens_per_block
