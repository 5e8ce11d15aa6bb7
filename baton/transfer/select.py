"""Opens the transceiver that the settings ask for."""

from dataclasses import dataclass

from baton.errors import SetupError, first_line
from baton.kv_cache.pool_memory import PoolMemory
from baton.protocol.codec import Codec
from baton.transfer.interface import MayRead, OnReadEnd, Transceiver
from baton.transfer.nixl_backend import NixlTransceiver
from baton.transfer.private import PrivateTransceiver


@dataclass(frozen=True)
class TransportSettings:
    backend: str  # default, nixl or zmq
    host: str

    def open(
        self, pool: PoolMemory, codec: Codec, on_end: OnReadEnd, may_read: MayRead
    ) -> tuple[Transceiver, str | None]:
        """Returns the transceiver and, if `default` could not load NIXL, the reason."""
        if self.backend != "nixl":
            private = PrivateTransceiver(pool, self.host, codec, on_end, may_read, tries_nixl=self.backend == "default")
            return private, private.why_not_nixl
        try:
            return NixlTransceiver(pool, self.host, codec.sender, on_end), None
        except Exception as error:  # anything from a missing wheel to UCX finding no device
            advice = "set cache_transceiver_config.backend to zmq"
            raise SetupError(f"NIXL did not load: {first_line(error)}; {advice}") from None
