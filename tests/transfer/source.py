"""A process that only serves a pool, in which every byte of block i is i + 1, to any read that names no lease."""

import sys

import numpy as np

from baton.kv_cache.pool_memory import HostPool
from baton.lifeline import Lifeline
from baton.protocol.codec import Codec
from baton.transfer.select import TransportSettings

SECRET = "a secret for tests"
POOL_SHAPE = 24, 300_000

if __name__ == "__main__":
    parent, codec, transport = Lifeline(), Codec(SECRET), TransportSettings(sys.argv[1], "127.0.0.1")
    pool = np.arange(1, POOL_SHAPE[0] + 1, dtype=np.uint8).repeat(POOL_SHAPE[1]).reshape(POOL_SHAPE)
    transceiver, _ = transport.open(HostPool(pool), codec, print, lambda _, lease, __: not lease)
    parent.send(id=codec.sender, pool=transceiver.description.hex())
    parent.receive()
