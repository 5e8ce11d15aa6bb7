"""The keys of the prefix cache. Workers index their blocks by them, and tell routers which they have."""

import hashlib
from array import array
from collections.abc import Sequence

from baton.protocol.request import Request

SHORT_KEY_BYTES = 8  # what a router sees; a collision there only misroutes


def root_key(request: Request) -> bytes:
    """Covers all that KV depends on beside the tokens, and the salt that keeps tenants apart."""
    salt = hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).digest()
    digest = hashlib.sha256(b"root" + salt)
    digest.update(request.prompt_table.data if request.prompt_table else b"")
    if request.source_tokens:  # each of them sees all the others
        digest.update(array("I", request.given_prompt).tobytes())
    return digest.digest()


def next_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(b"next" + parent + array("I", tokens).tobytes()).digest()


def short_keys(request: Request, tokens: Sequence[int], tokens_per_block: int) -> list[bytes]:
    """Of each whole stretch that a worker could reuse. The last token is always computed."""
    key, keys = root_key(request), []
    for end in range(tokens_per_block, len(tokens), tokens_per_block):
        key = next_key(key, tokens[end - tokens_per_block : end])
        keys.append(key[:SHORT_KEY_BYTES])
    return keys
