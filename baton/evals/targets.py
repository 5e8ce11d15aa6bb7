"""The targets that eval and bench measure: a running server, or a cluster's file in one of several splits."""

import copy
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import yaml

from baton.config.http_settings import http_settings
from baton.config.schema import EXPERT_KEYS, ClusterConfig, validate
from baton.config.sections import is_null
from baton.config.trtllm_keys import FLATTENED, GROUPS, RENAMED
from baton.errors import SetupError

AGGREGATED, AS_WRITTEN = "agg", "file"
_RANKS = r"(?:tp(\d{1,9}))?(?:pp(\d{1,9}))?(?:ep(\d{1,9}))?"
_SIDE = rf"(?=[\dtp])(\d{{1,9}})?{_RANKS}"  # of `2x1`, `tp2xpp2` or `2tp2x1`
_LAYOUT = rf"{AS_WRITTEN}|{AGGREGATED}(?:-(?=[tp]){_RANKS})?|{_SIDE}x{_SIDE}"
_TRANSPORTS = "nixl|zmq"
_TRANSPORT_KEY = "cache_transceiver_config.backend"
# A key that is renamed within its own section keeps its spelling here. The cluster translates it as it starts.
_MOVED = {old: new for old, new in RENAMED.items() if old.partition(".")[0] != new.partition(".")[0]}


@dataclass(frozen=True)
class Target:
    """A server to measure: the `url` of a running one, or the `settings` of a cluster to start.

    Its repr is part of each sample's key in `samples.jsonl`.
    """

    name: str
    url: str | None = None
    settings: dict[str, Any] | None = None
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)


def url_target(given: str, model: str | None, api_key: str | None) -> Target:
    """The target that `--url URL` or `--url NAME=URL` names."""
    named = re.fullmatch(r"([^=/]+)=(.*)", given.strip())
    url = named[2].strip() if named else given.strip()
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
    except ValueError:
        is_valid = False
    if not is_valid:
        raise SetupError(f"--url should be like http://localhost:8000, not {given!r}")
    if "@" in parts.netloc:  # it would be written into the results
        raise SetupError("--url may not hold a user or password; give --api_key")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise SetupError("the API key holds a character that an HTTP header cannot carry")
    return Target(named[1].strip() if named else parts.netloc, url, model=model, api_key=api_key)


def split_names(given: str) -> list[str]:
    """The splits in a comma-separated list. A comma inside an override's brackets separates nothing."""
    names = [name.strip() for name in re.split(r",(?![^\[\]{}]*[\]}])", given) if name.strip()]
    return [re.sub(r"^[^:]*", lambda layout: layout[0].lower(), name) for name in names]


def split_target(name: str, file_settings: dict[str, Any]) -> Target:
    """The target that the split `LAYOUT[:KEY=VALUE]...` makes of a cluster's file, which must be valid."""
    layout, *overrides = re.split(rf":(?=[\w.]+=|(?:{_TRANSPORTS})(?::|$))", name, flags=re.IGNORECASE)
    if not re.fullmatch(_LAYOUT, layout):
        raise SetupError(
            f"a split is {AGGREGATED}, {AS_WRITTEN} or like 2x1 or tp2xtp2pp2, with any overrides after it, "
            f"as in 1x1:zmq:max_num_tokens=64; not {name!r}"
        )
    settings = _with_keys_moved(file_settings)  # or a `tp_size` would contradict the split's tensor_parallel_size
    for group in GROUPS:  # apart, even where the file made one an alias of the other
        settings[group] = _with_keys_moved(settings[group]) if isinstance(settings.get(group), dict) else {}
    if layout != AS_WRITTEN:
        sides = ("0", layout.partition("-")[2]) if layout.startswith(AGGREGATED) else layout.split("x")
        for group, side in zip(GROUPS, sides, strict=True):
            settings[group].pop("urls", None)
            settings[group] |= _group_keys(side, settings | settings[group])
    for override in overrides:
        key, text = override.split("=", 1) if "=" in override else ("transport", override)
        try:
            value = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError, RecursionError):
            raise SetupError(f"split {name}: the value of {key} is not valid YAML") from None
        _override(settings, _path_of(key.lower()), value)
    # Only this process will call it.
    settings = {key: value for key, value in settings.items() if not key.startswith("ssl_")} | {"port": 0}
    if not any(isinstance(settings[group], dict) and settings[group].get("urls") for group in GROUPS):
        settings["hostname"] = "localhost"  # joined workers would have to reach ours
    config = validate(ClusterConfig, settings, f"split {name}", set())
    if config.generation_servers.num_instances == 0:
        raise SetupError(f"split {name}: generation_servers.num_instances must be at least 1")
    return Target(name, settings=settings, api_key=http_settings(config).api_key)


def with_handoffs(target: Target) -> Target:
    """Returns a target that hands every prompt off, unless its own keys say whether workers lend."""
    if (
        not target.settings
        or validate(ClusterConfig, target.settings, target.name, set()).lend_idle_workers is not None
    ):
        return target
    return replace(target, settings=target.settings | {"lend_idle_workers": False})


def _with_keys_moved(keys: dict[str, Any]) -> dict[str, Any]:
    """A copy of one level's keys under Baton's names, with the moved keys last and in the file's order.

    `translate` orders and spells them otherwise, which would make `--resume` miss the answers of earlier releases.
    """

    def moves(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in section.items():
            if is_null(value):
                continue
            if key in FLATTENED:
                yield from moves(value, f"{key}.")
            elif prefix or key in _MOVED:
                yield _MOVED.get(prefix + key) or _MOVED.get(key, key), value

    ours = {key: copy.deepcopy(value) for key, value in keys.items() if key not in (*FLATTENED, *_MOVED)}
    for key, value in moves(keys, ""):
        _set(ours, key.split("."), value)
    return ours


def _group_keys(side: str, written: dict[str, Any]) -> dict[str, int]:
    """The keys of one side of a split, such as `2tp2`. A count that it leaves out is 1, whatever the file says.

    But without an `ep`, the experts are divided as `written`, if that is for the same number of ranks.
    """
    found = re.fullmatch(rf"(\d*){_RANKS}", side)
    assert found
    instances, tensor, pipeline, expert = (int(number or 1) for number in found.groups())
    keys = {"num_instances": instances, "tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
    if str(written.get("num_nodes")).isdecimal():  # as many of the file's nodes as these ranks divide among
        keys["num_nodes"] = math.gcd(int(written["num_nodes"]), tensor * pipeline)
    if found[4] or str(written.get("tensor_parallel_size", 1)) != str(tensor):
        keys |= {key: -1 for key in EXPERT_KEYS if key in written}
    return keys | {"moe_expert_parallel_size": expert} if found[4] else keys


def _path_of(key: str) -> list[str]:
    group = next((f"{group}." for group in GROUPS if key.startswith(f"{group}.")), "")
    key = key.removeprefix(group)
    return (group + (_TRANSPORT_KEY if key == "transport" else _MOVED.get(key, key))).split(".")


def _override(settings: dict[str, Any], path: list[str], value: Any) -> None:
    """Sets the key at `path`, and removes each group's own value for it, which would win."""
    for group in GROUPS:
        section = settings.get(group)
        for key in path[:-1]:
            section = section.get(key) if isinstance(section, dict) else None
        if isinstance(section, dict) and path[-1] != "num_instances":
            section.pop(path[-1], None)
    _set(settings, path, value)


def _set(settings: dict[str, Any], path: list[str], value: Any) -> None:
    for key in path[:-1]:
        settings[key] = dict(settings[key]) if isinstance(settings.get(key), dict) else {}
        settings = settings[key]
    settings[path[-1]] = value
