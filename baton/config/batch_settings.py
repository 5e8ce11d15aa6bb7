"""Decides where a port keeps its batch jobs."""

import hashlib
import os
import re
from pathlib import Path

from baton.batches.settings import BatchSettings
from baton.config.http_settings import http_settings
from baton.config.schema import ClusterConfig
from baton.files import expand_home


def batch_settings(config: ClusterConfig, name: str) -> BatchSettings:
    """`name` says what the port serves."""
    refusal = None
    if not config.enable_batches:
        refusal = "batch jobs are off on this server (enable_batches)"
    elif config.launcher == "ray" and config.ray.router_labels and not config.batch_dir:
        refusal = "with ray.router_labels, batch jobs need a batch_dir that the routers' nodes all share"
    folder = os.path.abspath(expand_home(config.batch_dir or _default_folder(config, name)))
    return BatchSettings(folder, refusal, bool(config.batch_dir), config.batch_dir_size, config.batch_keep_days)


def _default_folder(config: ClusterConfig, name: str) -> Path:
    """A cluster finds its own jobs again after a restart, and never another's. With no fixed port, the key tells."""
    identity = name, config.hostname, config.port or http_settings(config).api_key
    label = re.sub(r"[^A-Za-z0-9.]+", "-", f"{Path(name).name[:64]}-{config.port}")
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "baton", "batches", f"{label}-{digest}")
