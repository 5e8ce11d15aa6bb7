"""Fills a call's stretches with token ids, so that its length is exact under any tokenizer."""

import hashlib
from dataclasses import dataclass

import numpy as np

from baton.evals.client import Client, RequestFailed
from baton.evals.load.workloads import Call

_ORDINARY_TEXT = "Zebras, the quartermaster said, outnumber our 17 kayaks in {every} weatherproof inventory!"
_IDS_OF_MOST_VOCABULARIES = range(1000, 30000)


@dataclass(frozen=True)
class Prompts:
    ids: range
    salt: str  # prompts with different salts share no prefix

    def tokens(self, call: Call) -> list[int]:
        noise = b"".join(hashlib.shake_128(f"{self.salt}/{name}".encode()).digest(4 * n) for name, n in call.prompt)
        return (np.frombuffer(noise, "<u4") % len(self.ids) + self.ids.start).tolist()


async def ordinary_ids(client: Client) -> range:
    """Special tokens lie at a vocabulary's ends, so those between the ids of plain text are plain too."""
    body: dict[str, object] = {"prompt": _ORDINARY_TEXT, "add_special_tokens": False}
    body |= {} if client.is_baton else {"content": _ORDINARY_TEXT}  # llama-server's name for it
    try:
        ids = (await client.ask("/tokenize", body))["tokens"]
        return range(min(ids), max(ids) + 1)
    except (RequestFailed, LookupError, TypeError, ValueError):
        return _IDS_OF_MOST_VOCABULARIES
