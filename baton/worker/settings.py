from dataclasses import dataclass, field

from baton.logs import LogSettings
from baton.protocol.sockets import NetworkSettings
from baton.runner.settings import EngineSettings


@dataclass(frozen=True)
class WorkerSettings:
    name: str
    host: str
    threads: int  # of each rank
    transport: str  # default, nixl or zmq
    transfer_timeout_seconds: float  # also how long a lease lasts unless it is renewed
    hang_timeout_seconds: float
    drain_timeout_seconds: float
    engine: EngineSettings
    shares_cores: bool = False  # `threads` is then the most, and the host's other workers may take some
    paces_on_request: bool = False  # chunks are sized by time only if the router has `slo.itl_ms`
    numa_node: int | None = None  # whose cores it keeps to
    network: NetworkSettings = field(default_factory=NetworkSettings)
    model_name: str = ""  # for its log lines, where the router has several models
    logs: LogSettings = field(default_factory=LogSettings)
