"""Baton: a disaggregated LLM serving cluster whose answers do not depend on the cluster."""

import importlib
from typing import Any

__version__ = "0.1.0"

# The public Python surface. Each name is imported on first use, so that the router's process never loads torch.
_HOMES = {
    "LLM": "baton.offline.llm",
    "Encoder": "baton.offline.encoder",
    "SamplingParams": "baton.offline.params",
    "BatchedLogitsProcessor": "baton.engine.processors",
    "build_app": "baton.cluster.on_ray.app",
    "RequestError": "baton.errors",
    "SetupError": "baton.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'baton' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
