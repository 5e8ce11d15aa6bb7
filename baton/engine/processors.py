"""Logits processors: the user's code between a model's logits and the draw."""

import inspect
import logging
import os
import pkgutil
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from baton.errors import RequestError, SetupError, first_line

_log = logging.getLogger(__name__)


class BatchedLogitsProcessor(ABC):
    """A processor that is called once a step, with a row for each sampling sequence whose request chose it."""

    @abstractmethod
    def __call__(self, request_ids: list[str], logits: torch.Tensor, tokens: list[list[int]]) -> torch.Tensor | None:
        """Changes `logits` in place, or returns new ones of the same shape."""


@dataclass(frozen=True)
class LogitsProcessor:
    name: str
    function: Callable[..., Any]

    @property
    def is_batched(self) -> bool:
        return isinstance(self.function, BatchedLogitsProcessor)


@dataclass(frozen=True)
class LogitsRow:
    """One sequence that is about to sample."""

    request_id: str
    tokens: list[int]
    processors: list[LogitsProcessor]


def load_processor(name: str, path: str) -> LogitsProcessor:
    """Imports the processor at `path`, which is `module:attribute`. A class is instantiated once, with no arguments."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that no file here shadows a library
    try:
        found = pkgutil.resolve_name(path)
        function = found() if inspect.isclass(found) else found
    except (Exception, SystemExit) as error:
        hint = "; is it installed, or in the working directory?" if isinstance(error, ModuleNotFoundError) else ""
        raise SetupError(f"logits processor {name!r} ({path}) does not load: {_describe(error)}{hint}") from None
    if not callable(function):
        raise SetupError(f"logits processor {name!r} ({path}) is not callable")
    return LogitsProcessor(name, function)


def for_one_request(processors: Iterable[LogitsProcessor]) -> list[LogitsProcessor]:
    """Returns a request's processors. Only one may be batched, since batch mates could disagree on the order of two."""
    listed = list(processors)
    if sum(processor.is_batched for processor in listed) > 1:
        raise RequestError("a request may have at most one batched logits processor", "logits_processors")
    return listed


def process(rows: list[LogitsRow], logits: torch.Tensor, on_row: Callable[[], None]) -> dict[int, str]:
    """Runs each row's own processors in order, then its batched one. Returns what went wrong, by row."""
    problems: dict[int, str] = {}
    batches: dict[int, list[tuple[int, LogitsProcessor]]] = defaultdict(list)
    for index, row in enumerate(rows):
        on_row()
        for processor in sorted(row.processors, key=lambda processor: processor.is_batched):
            if processor.is_batched:
                batches[id(processor.function)].append((index, processor))
            elif problem := _call(processor, row.request_id, logits[index], list(row.tokens)):
                problems[index] = problem
                break
    for batch in batches.values():
        indices = [index for index, _ in batch]
        part = logits[indices]
        ids, tokens = [rows[i].request_id for i in indices], [list(rows[i].tokens) for i in indices]
        if problem := _call(batch[0][1], ids, part, tokens):
            problems.update(dict.fromkeys(indices, problem))
        logits[indices] = part
    for index in (~(logits.amax(1) < torch.inf)).nonzero().flatten().tolist():
        problems.setdefault(index, "a logits processor left NaN or +inf among the logits")
    return problems


def _call(processor: LogitsProcessor, ids: Any, logits: torch.Tensor, tokens: Any) -> str | None:
    try:
        with torch.no_grad():
            own = logits.clone()  # so that the processor cannot change or keep another request's logits
            result = processor.function(ids, own, tokens)
            result = torch.as_tensor(own if result is None else result)
            if result.shape != logits.shape:
                shapes = f"{tuple(result.shape)} for {tuple(logits.shape)}"
                return f"logits processor {processor.name!r} returned the shape {shapes}"
            logits.copy_(result)
    except BaseException as error:  # on the model's thread, even SystemExit is only this processor's fault
        _log.debug("logits processor %r failed", processor.name, exc_info=error)
        return f"logits processor {processor.name!r} failed: {_describe(error)}"
    return None


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
