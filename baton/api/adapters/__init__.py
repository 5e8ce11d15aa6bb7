"""One file for each wire format, and their registry. A file registers its adapters with `serves`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import TypeVar

from baton.api.adapter import Adapter

_ADAPTERS: dict[str, type[Adapter]] = {}  # by path
AdapterType = TypeVar("AdapterType", bound=type[Adapter])


def serves(*paths: str) -> Callable[[AdapterType], AdapterType]:
    """Registers the decorated adapter for POST requests to these paths."""

    def register(adapter: AdapterType) -> AdapterType:
        assert _ADAPTERS.keys().isdisjoint(paths), f"two adapters serve one of {paths}"
        _ADAPTERS.update(dict.fromkeys(paths, adapter))
        return adapter

    return register


@functools.cache
def load_adapters() -> dict[str, type[Adapter]]:
    """Imports every file in this package, and returns the registry."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return _ADAPTERS
