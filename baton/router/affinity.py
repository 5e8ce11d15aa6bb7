"""Gives each `prompt_cache_key` a home among the workers, on which every router agrees without being told."""

import numpy as np

from baton.router.state import RoutedRequest
from baton.router.worker_table import Columns

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def home_of(routed: RoutedRequest, is_able: np.ndarray, columns: Columns, uncached: np.ndarray | int) -> int | None:
    """Returns the home's position, by rendezvous hashing among the able workers that have the most of the prompt."""
    if not routed.request.affinity:
        return None
    if isinstance(uncached, np.ndarray):
        is_able = is_able & (uncached == uncached[is_able].min())
    (able,) = is_able.nonzero()
    mixed = (columns.name_hash[able].astype(np.uint64) ^ np.uint64(routed.request.affinity)) * _MIXER
    return int(able[((mixed ^ mixed >> np.uint64(32)) * _MIXER).argmax()])
