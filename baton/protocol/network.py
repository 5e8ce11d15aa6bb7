"""How a worker appears on a network: its address, its ports and UCX's devices."""

import os
from dataclasses import dataclass

_PORTS_VARIABLE = "BATON_WORKER_PORTS"


@dataclass(frozen=True)
class NetworkSettings:
    advertised_address: str | None = None  # for other workers. None: the one at which a router reached it
    ports: tuple[int, int] | None = None  # the first and the last
    ucx_devices: str | None = None

    def enter(self) -> None:
        """Applies the settings through the environment, which UCX reads and a worker's other ranks inherit."""
        if self.ports:
            os.environ[_PORTS_VARIABLE] = os.environ["UCX_TCP_PORT_RANGE"] = "{}-{}".format(*self.ports)
        if self.ucx_devices:
            os.environ["UCX_NET_DEVICES"] = self.ucx_devices


def allowed_ports() -> range | None:
    """Returns the ports that this process may listen on, or None if it may take any."""
    first, _, last = os.environ.get(_PORTS_VARIABLE, "").partition("-")
    return range(int(first), int(last) + 1) if last else None
