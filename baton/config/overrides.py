"""Puts the keys that a command line gives, as flags or with `--set`, over those of a file."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from baton.config.model_list import ALTERNATIVES, ENTRY_KEYS, FRACTION, SHARED_KEYS, Keys
from baton.config.schema import WorkerConfig
from baton.config.sections import as_list, is_null
from baton.config.trtllm_keys import ALL_GROUPS, our_name, translate
from baton.config.yaml_file import parse_yaml
from baton.errors import SetupError

_DRAFTER = "speculative_config"
_OF_ONE_MODEL = *ENTRY_KEYS, "tokenizer", "chat_template"
_OF_WORKERS = {*WorkerConfig.model_fields, "router"}
_MOST_PARTS = 6
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Override:
    path: tuple[str, ...]
    value: Any
    shown: str  # as the command line has it


@dataclass(frozen=True)
class Overrides:
    """A flag wins over the file, even over its groups and its entries of `models`. `--set` wins over a flag."""

    flags: tuple[_Override, ...] = ()
    assignments: tuple[_Override, ...] = ()

    @classmethod
    def of(cls, flags: Mapping[str, Any], assignments: Iterable[str] = ()) -> Self:
        """`flags` are values by key, such as `kv_cache_config.dtype`, and `assignments` are `KEY=VALUE`."""
        from_flags = (_Override(_path(key), value, f"--{key}") for key, value in flags.items())
        # The narrower of two wins, in whichever order they were given.
        in_order = sorted(map(_parse, assignments), key=lambda each: _narrowness(each.path))
        return cls(tuple(from_flags), tuple(in_order))

    def over(self, settings: Keys, source: str) -> Keys:
        """Returns a copy of a file's settings with the overrides in it. `source` names the file in an error."""
        if not (overrides := (*self.flags, *self.assignments)):
            return settings
        settings = translate(settings, source)
        if not isinstance(listed := settings.get("models"), list):
            for override in overrides:
                if override.path[0] == "models":
                    raise SetupError(f"{override.shown} needs a file that lists models")
                settings = _set_at_level(settings, override.path, override.value)
            return settings
        if not all(isinstance(entry, dict) for entry in listed):
            return settings  # for the reader of the list to refuse
        settings["models"] = [translate(entry, f"{source}: models entry {at + 1}") for at, entry in enumerate(listed)]
        for override in overrides:
            settings = _set_in_list(settings, override, source)
        return settings

    def read(self, reader: Callable[[Keys, str], Result], settings: Keys, source: str) -> Result:
        """Calls `reader(keys, source)` on the merged keys. An error blames the file, the flags or `--set`."""
        merged = self.over(settings, source)
        try:
            return reader(merged, source)
        except SetupError as error:
            problem = str(error)
        if problem != _problem(reader, settings, source):
            with_flags = Overrides(self.flags).over(settings, source)
            culprit = "command line" if problem == _problem(reader, with_flags, source) else "--set"
            problem = _problem(reader, merged, culprit) or problem
        raise SetupError(problem)


def _problem(reader: Callable[[Keys, str], object], settings: Keys, source: str) -> str | None:
    try:
        reader(settings, source)
    except SetupError as error:
        return str(error)
    return None


def _parse(assignment: str) -> _Override:
    if not (parts := re.fullmatch(r"\s*([\w/-]+(?:\.[\w/-]+)*)\s*=(.*)", assignment, re.DOTALL)):
        raise SetupError("--set takes KEY=VALUE, such as generation_servers.kv_cache_config.max_tokens=4096")
    path, shown = _path(parts[1]), f"--set {parts[1][:200]}"
    if len(path) > _MOST_PARTS:
        raise SetupError(f"{shown}: no key is nested that deeply")
    values = list(parse_yaml(f"{path[-1]}: {parts[2]}", shown).values())  # how a value is read depends on its key
    if len(values) != 1:
        raise SetupError(f"{shown} takes one value; repeat --set for each key")
    return _Override(path, values[0], shown)


def _path(key: str) -> tuple[str, ...]:
    """Splits a dotted key, in Baton's spelling. The names of models and adapters stay as written."""
    head, _, rest = key.partition(".")
    head = head.lower()
    if rest and head == "lora_modules":
        return head, rest
    if rest and head in ALL_GROUPS:
        return head, *_path(rest)
    if head == "models" and "." in rest:
        entry, _, rest = rest.partition(".")
        return head, entry, *_path(rest)
    return tuple(our_name(key.lower()).split("."))


def _narrowness(path: tuple[str, ...]) -> tuple[bool, bool]:
    return path[0] == "models", any(part in ALL_GROUPS for part in path)


def _set_in_list(settings: Keys, override: _Override, source: str) -> Keys:
    """Sets a key in one entry of `models`, if its path names one, and otherwise for all of them."""
    path, value, entries = override.path, override.value, list(settings["models"])
    if path[0] == "models":
        at = _entry_index(entries, override, source)
        entries[at] = _set_at_level(entries[at], path[2:], value)
        return settings | {"models": entries}
    if path[0] in _OF_ONE_MODEL:
        key = path[0]
        raise SetupError(
            f"{override.shown} is for one model, and {source} lists models; "
            f"set {key} in an entry, or give --set models.1.{key}=VALUE"
        )
    if path[0] not in SHARED_KEYS:
        entries = [_set_at_level(entry, path, value, inherits=True) for entry in entries]
    return _set_at_level(settings, path, value) | {"models": entries}


def _entry_index(entries: list[Keys], override: _Override, source: str) -> int:
    if len(override.path) > 2:
        wanted = override.path[1]
        for at, entry in enumerate(entries):
            names = as_list(entry.get("served_model_name") or entry.get("model"))
            if wanted == str(at + 1) or (isinstance(names, list) and wanted in names):
                return at
    raise SetupError(
        f"{override.shown} should be models.ENTRY.KEY, where ENTRY is a served name in {source}, "
        f"or a number from 1 to {len(entries)}"
    )


def _set_at_level(level: Keys, path: tuple[str, ...], value: Any, inherits: bool = False) -> Keys:
    """Sets a key of a file or an entry, and takes from its groups the values that would win over it."""
    level = dict(level)
    if path[0] in _OF_WORKERS:
        for name in ALL_GROUPS:
            if isinstance(group := level.get(name), dict):
                # A group's drafter replaces the top level's whole, so it needs the new value itself.
                has_own_drafter = path[0] == _DRAFTER and len(path) > 1 and _DRAFTER in group
                level[name] = _with(group, path, value) if has_own_drafter else _without(group, path)
    if inherits and _DRAFTER in path[:-1]:
        home = level.get(path[0]) if path[0] in ALL_GROUPS else level
        if not (isinstance(home, dict) and _DRAFTER in home):
            return level
    return _with(level, path, value)


def _with(keys: Keys, path: tuple[str, ...], value: Any) -> Keys:
    if len(path) == 1:
        return _without(keys, path) | {path[0]: value}
    section = {} if is_null(keys.get(path[0])) else keys[path[0]]
    if not isinstance(section, dict):
        raise SetupError(f"cannot set {'.'.join(path)[:200]}, since {path[0]} is not a section of `key: value` lines")
    return _without(keys, path) | {path[0]: _with(section, path[1:], value)}


def _without(keys: Keys, path: tuple[str, ...]) -> Keys:
    """Returns `keys` without the one at `path`, and without those that say the same thing in another way."""
    if path in ((FRACTION,), ("kv_cache_config", FRACTION)):
        keys = {key: value for key, value in keys.items() if key != FRACTION}
        path = "kv_cache_config", FRACTION
    if len(path) == 1:
        gone = {*path}.union(*(pair for pair in ALTERNATIVES if path[0] in pair))
        return {key: value for key, value in keys.items() if key not in gone}
    section = keys.get(path[0])
    return keys | {path[0]: _without(section, path[1:])} if isinstance(section, dict) else keys
