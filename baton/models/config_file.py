"""The keys of a `config.json`, with getters that check each value and name the file in their errors."""

import math
import reprlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.kernels.activation import Activation
from baton.models.weights.files import stored_dtype

MAX_LAYERS = 4096


@dataclass(frozen=True)
class ConfigFile:
    keys: dict[str, Any]
    folder: Path
    name: str = "config.json"

    def get(self, key: str, default: Any = None) -> Any:
        return self.keys.get(key, default)

    def integer(self, key: str, default: int | None = None, least: int = 1, most: float = math.inf) -> int:
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or value < least:
            raise self.error(f"{key} must be a whole number from {least} up, not {value!r}")
        if value > most:
            raise self.error(f"{key} is above the limit of {most}")
        return value

    def layer_count(self, key: str, default: int | None = None) -> int:
        return self.integer(key, default, most=MAX_LAYERS)

    def positive(self, key: str, default: Any = None) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not 0 < value < math.inf:
            raise self.error(f"{key} must be a positive number, not {value!r}")
        return float(value)

    def integers(self, key: str) -> list[int] | None:
        if (listed := self.get(key)) is None:
            return None
        if not isinstance(listed, list) or any(type(each) is not int for each in listed):
            raise self.error(f"{key} must be a list of whole numbers, not {reprlib.repr(listed)}")
        return listed

    def section(self, key: str, defaults: dict[str, Any] | None = None) -> "ConfigFile":
        if not isinstance(keys := self.get(key) or {}, dict):
            raise self.error(f"{key} must be an object, not {reprlib.repr(keys)}")
        return replace(self, keys=(defaults or {}) | keys)

    def only(self, key: str, *supported: Any) -> None:
        """Refuses a key that would change the mathematics, unless it is absent or has one of these values."""
        if (value := self.get(key)) is not None and value not in supported:
            raise self.error(f"{key} is not supported with the value {reprlib.repr(value)}")

    def activation(self, key: str, default: str, known: dict[str, Activation]) -> Activation:
        if not isinstance(name := self.get(key, default), str) or name not in known:
            raise self.error(f"activation {name!r} is not supported; supported: {', '.join(known)}")
        return known[name]

    def dtype(self) -> str:
        """Returns the dtype of the stored weights or, before they are fetched, the one that the file claims."""
        return stored_dtype(self.folder) or str(self.get("dtype") or self.get("torch_dtype") or "float32")

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self.folder / self.name}: {problem}")
