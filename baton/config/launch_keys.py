"""The keys that say where a cluster's processes run, and how they reach each other."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from baton.config.sections import Count, Section
from baton.errors import SetupError
from baton.protocol.sockets import NetworkSettings, is_loopback

MAX_ROUTERS = 256
MAX_LABELS = 64
_HOST = r"[\w.-]{1,253}|\[?[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]{0,40}\]?"


def _reachable_host(host: str) -> str:
    if not re.fullmatch(_HOST, host := host.strip(), re.ASCII) or host.strip("[]") in ("0.0.0.0", "::"):
        raise ValueError("should be this machine's name or address as others see it, with no scheme or port")
    return host.strip("[]")


def _port_range(value: Any) -> Any:
    text = "-".join(map(str, value)) if isinstance(value, list | tuple) and len(value) == 2 else value
    found = re.fullmatch(r"\s*(\d{1,5})\s*[-:]\s*(\d{1,5})\s*", text) if isinstance(text, str) else None
    if not (found and 0 < int(found[1]) <= int(found[2]) <= 65535):
        raise ValueError("should be a first and a last port, like 20000-20099")
    return int(found[1]), int(found[2])


def _devices(value: Any) -> Any:
    text = ",".join(map(str, value)) if isinstance(value, list) else value
    names = [name.strip() for name in text.split(",")] if isinstance(text, str) else []
    if not (0 < len(names) <= 64 and all(re.fullmatch(r"[\w.:@-]{1,64}", name, re.ASCII) for name in names)):
        raise ValueError("should name network devices, like eth0 or mlx5_0:1")
    return ",".join(names)


def _ray_address(address: str) -> str:
    if (address := address.strip()).lower() in ("auto", "local"):
        return address.lower()
    host, _, port = address.rpartition(":")
    if not (re.fullmatch(_HOST, host, re.ASCII) and re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) <= 65535):
        raise ValueError("should be local, auto, or the host:port that `ray start --head` printed")
    return address


def _label(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool | int | float) else value


Ports = Annotated[tuple[int, int], BeforeValidator(_port_range)]
Labels = Annotated[dict[str, Annotated[str, BeforeValidator(_label)]], Field(max_length=MAX_LABELS)]


class NetworkKeys(Section):
    """The addresses and devices of the workers that a cluster's file or `baton serve` starts."""

    advertised_address: Annotated[str, AfterValidator(_reachable_host)] | None = None
    worker_ports: Ports | None = None
    ucx_devices: Annotated[str, BeforeValidator(_devices)] | None = None

    def network(self, is_shared: bool) -> NetworkSettings:
        """The workers' network settings. They advertise an address only if another command's processes use them."""
        return NetworkSettings(self.advertised_address if is_shared else None, self.worker_ports, self.ucx_devices)

    def shared_worker_host(self, hostname: str, is_joinable: bool) -> str:
        """Returns the host that a worker listens on, if other commands' workers have to reach it."""
        if not self.advertised_address:
            return hostname
        try:
            is_hidden = is_loopback(hostname) and not is_loopback(self.advertised_address)
        except (OSError, UnicodeError):
            raise SetupError(f"{hostname!r} or advertised_address {self.advertised_address!r} is no host") from None
        if is_hidden and is_joinable:
            raise SetupError(f"advertised_address is {self.advertised_address}, but --host is {hostname}; set that too")
        return self.advertised_address if is_hidden else hostname


class RayConfig(Section):
    address: Annotated[str, AfterValidator(_ray_address)] = "local"
    router_replicas: Count = Field(default=1, ge=1, le=MAX_ROUTERS)
    direct_ingress_ports: Ports | None = None
    oversubscribe: bool = True
    context_labels: Labels = {}
    generation_labels: Labels = {}
    encoder_labels: Labels = {}
    router_labels: Labels = {}
