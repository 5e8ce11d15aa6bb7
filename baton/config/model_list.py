"""Reads a cluster's file that has `models:`, as the keys of one cluster for each entry."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from baton.config.lora_keys import name_of_folder
from baton.config.schema import BATCH_KEYS, ClusterConfig, GroupConfig, validate
from baton.config.sections import as_list, is_null
from baton.config.trtllm_keys import ALL_GROUPS, translate
from baton.errors import SetupError

MAX_MODELS = 32
# The keys of the port, of its process, and of its stores of responses and batch jobs.
SHARED_KEYS = (
    *("hostname", "port", "report_addr", "ssl_certfile", "ssl_keyfile", "cors_origins"),
    *("api_key", "admin_key", "allow_unauthenticated"),
    *("launcher", "ray", "log_level", "log_format", "response_store_bytes", "response_store_seconds"),
    *BATCH_KEYS,
)
ENTRY_KEYS = "model", "served_model_name", "revision"
# Each pair says one thing in two ways, so either key replaces both defaults.
ALTERNATIVES = (
    {"disable_overlap_scheduler", "enable_overlap_scheduler"},
    {"num_instances", "urls"},
    {"iterations", "debug_tensors_max_iterations"},
)
FRACTION = "free_gpu_memory_fraction"
Keys = dict[str, Any]


@dataclass(frozen=True)
class ModelEntry:
    config: ClusterConfig
    names: tuple[str, ...]  # in the API. Logs and metrics use the first
    source: str  # names the entry in an error
    no_effect: set[str]

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            raise SetupError(f"{self.source}: {error}") from None


def read_model_list(settings: Keys, source: str) -> list[ModelEntry]:
    """Returns the entries of `models`, each merged over the file's other keys."""
    listed = settings["models"]
    if not isinstance(listed, list) or not listed:
        raise SetupError(f"{source}: models should be a list, with a `- model: ...` entry for each model")
    if len(listed) > MAX_MODELS:
        raise SetupError(f"{source}: models lists {len(listed)} models, above the limit of {MAX_MODELS}")
    defaults = translate({key: value for key, value in settings.items() if key != "models"}, source)
    for key in ENTRY_KEYS:
        if not is_null(defaults.get(key)):
            raise SetupError(f"{source}: {key} cannot stand beside models; move it into an entry")
    if validate(ClusterConfig, defaults, source, set()).launcher == "ray":
        raise SetupError(f"{source}: models does not go with `launcher: ray`; give each model a file of its own")

    entries = [_read_entry(own, defaults, f"{source}: models entry {at + 1}") for at, own in enumerate(listed)]
    owners: dict[str, int] = {}
    for number, entry in enumerate(entries, 1):
        for name in entry.names:
            if (first := owners.setdefault(name, number)) != number:
                raise SetupError(
                    f"{source}: models entries {first} and {number} are both served as {name!r}; "
                    "give each its own served_model_name"
                )
    for number, entry in enumerate(entries, 1):
        for name in [*entry.config.lora_modules, *map(name_of_folder, entry.config.lora_folders)]:
            if (first := owners.setdefault(name, number)) != number:
                raise SetupError(f"{entry.source}: its adapter's name {name[:256]!r} is also served by entry {first}")
    return entries


def _read_entry(own: Any, defaults: Keys, source: str) -> ModelEntry:
    if not isinstance(own, dict):
        raise SetupError(f"{source} should be a section of `key: value` lines, such as `- model: ...`")
    names = as_list(own.get("served_model_name") or own.get("model"))
    if names and isinstance(names, list) and isinstance(names[0], str):
        source += f" ({names[0][:200]!r})"
    own = translate(own, source)
    if "models" in own:
        raise SetupError(f"{source}: an entry cannot list models of its own")
    for key in SHARED_KEYS:
        if key in own:
            raise SetupError(f"{source}: all the models share {key}; move it to the top level, beside models")
    no_effect: set[str] = set()
    config = validate(ClusterConfig, _with_defaults(own, defaults), source, no_effect)
    if not config.model:
        raise SetupError(f"{source} names no model; add `model:` to it")
    if config.server_role:
        raise SetupError(f"{source}: server_role is for `baton serve`; here a worker's group gives its role")
    return ModelEntry(config, tuple(dict.fromkeys(config.served_model_name or [config.model])), source, no_effect)


def _with_defaults(own: Keys, defaults: Keys) -> Keys:
    """Merges an entry over the defaults. Its worker keys win over those of the defaults' groups too."""
    for_workers = {key: value for key, value in own.items() if key in GroupConfig.model_fields}
    groups = {name: _kept(keys, for_workers, 1) for name in ALL_GROUPS if isinstance(keys := defaults.get(name), dict)}
    return _merged(_kept(defaults | groups, own, 2), own)


def _kept(defaults: Keys, own: Keys, depth: int) -> Keys:
    """Returns the defaults that `own` does not replace, looking into `depth` levels of sections."""
    replaced = set(own).union(*(pair for pair in ALTERNATIVES if pair & own.keys()))
    if isinstance(cache := own.get("kv_cache_config"), dict) and FRACTION in cache:
        replaced.add(FRACTION)
    kept = {}
    for key, value in defaults.items():
        if isinstance(value, dict) and key == "kv_cache_config" and FRACTION in own:  # its other spelling
            value = {name: each for name, each in value.items() if name != FRACTION}
        is_whole = key == "speculative_config" or not depth  # one drafter's keys do not suit another
        if key not in replaced:
            kept[key] = value
        elif isinstance(value, dict) and isinstance(own.get(key), dict) and not is_whole:
            kept[key] = _kept(value, own[key], depth - 1)
    return kept


def _merged(kept: Keys, own: Keys) -> Keys:
    """Joins `own` to what `_kept` left, with which it has only sections in common."""
    return kept | {key: _merged(kept[key], value) if key in kept else value for key, value in own.items()}
