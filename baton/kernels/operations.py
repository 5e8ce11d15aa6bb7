"""The open table of operations that models are written against.

A back end registers its operations in the files of its `ops` package. Those in `reference/ops` define what each
operation computes. No operation changes the rows that it is given.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from baton.errors import SetupError
from baton.kernels.interface import Matrix, Ops

Operation = TypeVar("Operation", bound=Callable[..., Any])


class OperationTable:
    """One back end's operations, by name and by the format of the matrix that they take, if they take one."""

    def __init__(self, back_end: str, package: str) -> None:
        self._back_end, self._package = back_end, package
        self._functions: dict[tuple[str, str | None], Callable[..., Any]] = {}
        self._is_loaded = False

    def register(self, formats: Iterable[str | None] = (None,), name: str = "") -> Callable[[Operation], Operation]:
        """Returns a decorator that adds a function, by default under its name. It first takes the back end's state."""

        def add(function: Operation) -> Operation:
            for key in ((name or function.__name__, each) for each in formats):
                if self._functions.setdefault(key, function) is not function:
                    raise ValueError(f"the {self._back_end} kernels already have the operation {key}")
            return function

        return add

    def find(self, name: str, matrix_format: str | None = None) -> Callable[..., Any]:
        if not self._is_loaded:
            for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")
            self._is_loaded = True
        if (name, matrix_format) not in self._functions:
            weights = f" for {matrix_format} weights" if matrix_format else ""
            raise SetupError(f"the {self._back_end} kernels have no operation {name!r}{weights}")
        return self._functions[name, matrix_format]

    def bind(self, state: Any) -> Ops:
        return Ops(partial(self._call, state))

    def _call(self, state: Any, name: str, /, *args: Any, **named: Any) -> Any:
        for arg in (*args, *named.values()):
            if isinstance(arg, Matrix):
                return self.find(name, arg.format)(state, *args, **named)
        return self.find(name)(state, *args, **named)
