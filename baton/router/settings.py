"""A router's settings. The defaults here are those of the YAML keys."""

from dataclasses import dataclass, field
from enum import StrEnum

from baton.logs import LogSettings


class Role(StrEnum):
    CONTEXT = "context"
    GENERATION = "generation"
    ENCODER = "encoder"  # of images. Such a worker has no other role, and is given no request


PHASES = Role.CONTEXT, Role.GENERATION


ROLE_NAMES = {**{role.value: frozenset([role]) for role in PHASES}, "both": frozenset(PHASES)}


def role_name(roles: frozenset[Role]) -> str:
    return "both" if len(roles) > 1 else min(roles).value


@dataclass(frozen=True)
class Observing:
    recent_requests: int = 1000
    request_log: str | None = None
    traces_endpoint: str | None = None
    traces_protocol: str = "grpc"
    logs: LogSettings = field(default_factory=LogSettings)


@dataclass(frozen=True)
class Slo:
    ttft_seconds: float | None = None  # None: from the workers' step costs
    itl_seconds: float | None = None


@dataclass(frozen=True)
class Autoscaling:
    ttft_seconds: float | None = None  # None: the cluster's target
    itl_seconds: float | None = None
    min_context_instances: int = 1
    min_generation_instances: int = 1
    max_instances: int | None = None  # None: no instance is added
    window_seconds: float = 10.0
    cooldown_seconds: float = 20.0
    scale_down_seconds: float = 120.0


@dataclass(frozen=True)
class Routing:
    type: str = "kv_cache_aware"
    use_tokens: bool = False


@dataclass(frozen=True)
class RouterSettings:
    routing: dict[Role, Routing] = field(default_factory=lambda: dict.fromkeys(PHASES, Routing()))
    max_local_prefill_length: int | None = None  # these two are None where the latency policy decides
    lend_idle_workers: bool | None = None
    max_retries: int = 2
    max_queued_requests: int = 2048
    max_queue_seconds: float | None = None
    request_timeout: float = 3600.0
    worker_timeout_seconds: float = 8.0  # with a heartbeat each second, a freeze is noticed within 10 s
    drain_timeout_seconds: float = 300.0
    response_store_bytes: int = 256 << 20
    response_store_seconds: float = 86400.0
    observing: Observing = Observing()
    autoscaling: Autoscaling | None = None
    slo: Slo = Slo()

    @property
    def places_by_latency(self) -> bool:
        return self.lend_idle_workers is not False

    @property
    def prefills_by_latency(self) -> bool:
        """Whether a generation worker may compute more of a prompt than `max_local_prefill_length` says."""
        return self.max_local_prefill_length is None if self.lend_idle_workers is None else self.lend_idle_workers
