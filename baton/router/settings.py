"""A router's settings. The defaults here are those of the YAML keys."""

from dataclasses import dataclass, field
from enum import StrEnum


class Role(StrEnum):
    CONTEXT = "context"
    GENERATION = "generation"


@dataclass(frozen=True)
class Routing:
    type: str = "kv_cache_aware"
    use_tokens: bool = False


@dataclass(frozen=True)
class RouterSettings:
    routing: dict[Role, Routing] = field(default_factory=lambda: dict.fromkeys(Role, Routing()))
    max_local_prefill_length: int = 0
    lend_idle_workers: bool = False
    max_retries: int = 2
    max_queued_requests: int = 2048
    max_queue_seconds: float | None = None
    request_timeout: float = 3600.0
    worker_timeout_seconds: float = 8.0  # with a heartbeat each second, a freeze is noticed within 10 s
    drain_timeout_seconds: float = 300.0
