"""A process that only serves a pool, in which every byte of block i is i + 1, to any read that names no lease."""

import sys

import numpy as np

from baton.lifeline import Lifeline
from baton.protocol.codec import Codec
from baton.transfer.select import open_transceiver

SECRET = "a secret for tests"
POOL_SHAPE = 24, 300_000

if __name__ == "__main__":
    parent, codec = Lifeline(), Codec(SECRET)
    pool = np.arange(1, POOL_SHAPE[0] + 1, dtype=np.uint8).repeat(POOL_SHAPE[1]).reshape(POOL_SHAPE)
    transceiver, _ = open_transceiver(sys.argv[1], pool, "127.0.0.1", codec, print, lambda _, lease, __: not lease)
    parent.send(id=codec.sender, pool=transceiver.description.hex())
    parent.receive()
