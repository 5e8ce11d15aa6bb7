"""Jinja's sandbox, with short cuts for what a chat template does thousands of times in a long conversation."""

from types import BuiltinMethodType
from typing import Any

from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_TYPES = frozenset({dict, list, str, LoopContext})  # whether an attribute of theirs is safe depends on its name
_TEXT_FORMATTERS = ("format", "format_map")  # the sandbox wraps these
_DATA = frozenset({bool, int, str, type(None), dict, list})
_JINJAS_KEYS = ("_loop_vars", "_block_vars")


class TemplateSandbox(ImmutableSandboxedEnvironment):
    """Allows exactly what its base class does."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._safe_attributes: set[tuple[type, str]] = set()

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind, attribute) in self._safe_attributes:
            return getattr(obj, attribute)
        if kind is Namespace and not attribute.startswith("_") and type(value := getattr(obj, attribute, obj)) in _DATA:
            return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_safe = super().is_safe_attribute(obj, attr, value)
        if is_safe and type(obj) in _PLAIN_TYPES and attr not in _TEXT_FORMATTERS:
            self._safe_attributes.add((type(obj), attr))
        return is_safe

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) in (dict, str):
            return function(*args, **{key: value for key, value in kwargs.items() if key not in _JINJAS_KEYS})
        return super().call(context, function, *args, **kwargs)
