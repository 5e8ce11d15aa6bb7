"""Opens the transceiver that the settings ask for."""

from dataclasses import dataclass

import numpy as np

from baton.errors import SetupError, first_line
from baton.kernels.pool_memory import HostPool, PoolMemory
from baton.protocol.codec import Codec
from baton.transfer.interface import MayRead, OnReadEnd, Transceiver
from baton.transfer.nixl_backend import NixlTransceiver
from baton.transfer.zmq_backend import ZmqTransceiver


@dataclass(frozen=True)
class TransportSettings:
    backend: str  # default, nixl or zmq
    host: str

    def open(
        self, pool: PoolMemory, codec: Codec, on_end: OnReadEnd, may_read: MayRead
    ) -> tuple[Transceiver, str | None]:
        return open_transceiver(self.backend, pool, self.host, codec, on_end, may_read)


def open_transceiver(
    backend: str, pool: PoolMemory | np.ndarray, host: str, codec: Codec, on_end: OnReadEnd, may_read: MayRead
) -> tuple[Transceiver, str | None]:
    """An array is [blocks, bytes]. Also returns why `default` fell back to ZMQ, if it did."""
    pool = HostPool(pool) if isinstance(pool, np.ndarray) else pool
    why_not_nixl = None
    if backend != "zmq":
        try:
            return NixlTransceiver(pool, host, codec.sender, on_end), None
        except Exception as error:  # anything from a missing wheel to UCX finding no device
            why_not_nixl = f"NIXL did not load: {first_line(error)}"
        if backend == "nixl":
            raise SetupError(f"{why_not_nixl}; set cache_transceiver_config.backend to zmq")
    return ZmqTransceiver(pool, host, codec, on_end, may_read), why_not_nixl
