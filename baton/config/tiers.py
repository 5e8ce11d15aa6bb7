"""Resolves the keys of the cache tiers against a model and a machine."""

import os
from collections.abc import Iterator

from baton.config.schema import KVCacheConfig, WorkerConfig
from baton.config.shares import gibibytes
from baton.errors import SetupError
from baton.files import expand_home
from baton.kv_cache.layout import KVLayout
from baton.runner.settings import TierSettings

_MOST_MEMORY_SHARE = 0.8  # of what the weights leave, for all the host tiers together
_KEYS = {"host_cache_size", "disk_cache_path", "disk_cache_size", "enable_peer_reuse", "load_policy"}


def plan_tiers(workers: list[WorkerConfig], layout: KVLayout, spare_bytes: int) -> list[TierSettings]:
    """Returns each worker's tiers. Those in host memory are cut alike if they would not fit in `spare_bytes`."""
    caches = [worker.kv_cache_config if _can_reuse(worker.kv_cache_config, layout) else None for worker in workers]
    asked_bytes = sum(cache.host_cache_size for cache in caches if cache)
    room_bytes = min(asked_bytes, int(_MOST_MEMORY_SHARE * max(0, spare_bytes)))
    tiers, limits = [], dict[str, int]()
    for cache in caches:
        if not cache:
            tiers.append(TierSettings(uses_peers=False))
            continue
        path = os.path.abspath(expand_home(cache.disk_cache_path)) if cache.disk_cache_path else ""
        disk = (path, cache.disk_cache_size) if path and cache.disk_cache_size else ("", 0)
        if limits.setdefault(*disk) != disk[1]:
            raise SetupError(
                f"the groups give different values of disk_cache_size for {path}; one folder has one limit"
            )
        host_bytes = cache.host_cache_size * room_bytes // max(1, asked_bytes)
        tiers.append(TierSettings(host_bytes, *disk, cache.enable_peer_reuse, cache.load_policy == "always"))
    return tiers


def notes_on_tiers(cache: KVCacheConfig, tiers: TierSettings, layout: KVLayout) -> Iterator[str]:
    if not _can_reuse(cache, layout):
        if keys := cache.model_fields_set & _KEYS:
            yield f"with no prefix cache, these keys have no effect: {', '.join(sorted(keys))}"
        return
    if "disk_cache_size" in cache.model_fields_set and cache.disk_cache_size and not cache.disk_cache_path:
        yield "disk_cache_size has no effect without disk_cache_path"
    if cache.disk_cache_path and not cache.disk_cache_size:
        yield "disk_cache_path has no effect, since disk_cache_size is 0"
    if os.path.isfile(tiers.disk_path):
        yield f"warning: disk_cache_path is a file, so nothing can be saved: {tiers.disk_path}"
    if tiers.host_bytes < cache.host_cache_size:
        yield f"free memory cuts host_cache_size to {gibibytes(tiers.host_bytes)}"
    for key, size in ("host_cache_size", tiers.host_bytes), ("disk_cache_size", tiers.disk_bytes):
        if 0 < size < (least := layout.groups * layout.block_bytes):
            yield f"warning: {key} is {size} bytes, which holds nothing: {layout.tokens_per_block} tokens take {least}"


def _can_reuse(cache: KVCacheConfig, layout: KVLayout) -> bool:
    return cache.enable_block_reuse and bool(layout.specs)
