"""How fast the KV of a 4,096-token prompt of SmolLM2-135M moves between two processes, beside a copy within one."""

import multiprocessing
import os
import queue
import statistics
import time

import numpy as np
import torch

from baton.kernels.cpu import memory
from baton.kv_cache.pool_memory import HostPool
from baton.protocol.codec import Codec
from baton.protocol.messages import Peer
from baton.transfer.interface import Read
from baton.transfer.select import TransportSettings

BLOCKS, BLOCK_BYTES, BLOCKS_PER_READ, ROUNDS = 128, 737_280, 16, 15
SECRET, HOST = "a secret for this benchmark", "127.0.0.1"


def pool_of(value):
    return memory.zeros((BLOCKS, BLOCK_BYTES), torch.uint8).fill_(value).numpy()


def serve(backend, pipe):
    codec = Codec(SECRET)
    transceiver, _ = TransportSettings(backend, HOST).open(HostPool(pool_of(7)), codec, print, lambda *_: True)
    pipe.send(Peer(codec.sender, HOST, 0, transceiver.description))
    pipe.recv()


def rate(work):
    start = time.perf_counter()
    work()
    return BLOCKS * BLOCK_BYTES / (time.perf_counter() - start) / 1e9


def measure(label, backend):
    ours, theirs = multiprocessing.Pipe()
    source = multiprocessing.Process(target=serve, args=(backend, theirs))
    source.start()
    pool, other, ends = pool_of(0), pool_of(7), queue.SimpleQueue()
    transport = TransportSettings(backend, HOST)
    transceiver, _ = transport.open(HostPool(pool), Codec(SECRET), lambda _, error: ends.put(error), print)
    peer, parts = ours.recv(), [range(first, first + BLOCKS_PER_READ) for first in range(0, BLOCKS, BLOCKS_PER_READ)]

    def pull():
        for part in parts:
            transceiver.start(Read(peer, part, part))
        assert not any(ends.get() for _ in parts)

    try:
        pull()
        assert (pool == 7).all()
        rates = [(rate(pull), rate(lambda: np.copyto(pool, other))) for _ in range(ROUNDS)]
    finally:
        source.kill()
    moved, copied, share = map(statistics.median, zip(*((a, b, a / b) for a, b in rates), strict=True))
    print(f"{label}: {moved:.2f} GB/s; memcpy {copied:.2f} GB/s; ratio {share:.2f}", flush=True)


def main():
    multiprocessing.set_start_method("spawn")
    for label, backend, env in [
        ("ZMQ", "zmq", {}),
        ("NIXL within a host, the default", "default", {}),
        ("NIXL", "nixl", {}),
        ("NIXL over TCP", "nixl", {"UCX_TLS": "tcp"}),
    ]:
        os.environ.update(env)  # UCX reads it once in a process
        reader = multiprocessing.Process(target=measure, args=(label, backend))
        reader.start()
        reader.join()


if __name__ == "__main__":
    main()
