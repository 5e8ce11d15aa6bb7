"""Predicts each worker's latencies from its step costs and its load, for all workers at once."""

from functools import cached_property

import numpy as np

from baton.protocol.request import Targets
from baton.protocol.step_costs import pairs_of
from baton.router.state import RoutedRequest
from baton.router.worker_table import Columns

_LEAST_PROMPT_SHARE = 0.25  # as in a worker's own `ChunkBudget`
_USABLE_POOL = 0.9  # the rest is for the streams to grow into


class Forecast:
    """Each figure is an array over the workers. A worker that shares its cores is taken to have half of them."""

    def __init__(self, columns: Columns, targets: Targets, now: float) -> None:
        self.columns, self.targets, self._now = columns, targets, now
        self.gap_seconds = targets.gap_seconds()

    @cached_property
    def slowness(self) -> np.ndarray:
        """How many times longer prompts take on each worker, beside its streams."""
        decoding = self.columns.decoding_seconds * self._sharing
        return self._sharing / np.maximum(_LEAST_PROMPT_SHARE, 1 - decoding / self.gap_seconds)

    @cached_property
    def wait_seconds(self) -> np.ndarray:
        """How long a new prompt would wait for those before it. Up to a chunk of them is done but unreported."""
        columns, slowness = self.columns, self.slowness
        done = np.minimum(self._now - columns.counted_at, columns.max_num_tokens * columns.row_seconds * slowness)
        return np.maximum(0.0, columns.backlog_seconds * slowness - done)

    def prompt_seconds(self, routed: RoutedRequest, uncached: np.ndarray | int) -> np.ndarray:
        """Returns `prefill_seconds`, and the time to encode the images among those tokens."""
        encoding = routed.encoding_from(routed.tokens - uncached)
        return self.prefill_seconds(routed.tokens, uncached) + encoding * self.columns.row_seconds

    def prefill_seconds(self, tokens: int, uncached: np.ndarray | int) -> np.ndarray:
        """Returns the work of a prompt's last `uncached` tokens, on a worker that has nothing else to do."""
        pairs = pairs_of(tokens - uncached, tokens)
        return uncached * self.columns.row_seconds + pairs * self.columns.pair_seconds

    def step_seconds(self, routed: RoutedRequest | None = None) -> np.ndarray:
        """Returns the time of a step of all of a worker's streams, and of this one too."""
        columns = self.columns
        if not routed:
            return columns.step_seconds
        return columns.step_seconds + routed.sequences * columns.stream_seconds + routed.tokens * columns.key_seconds

    def fullness(self, routed: RoutedRequest | None = None) -> np.ndarray:
        """Returns the share of a worker's batch slots or KV pool that its streams take, with this one too."""
        columns = self.columns
        streams, tokens = columns.streams + bool(routed), columns.stream_tokens + (routed.tokens if routed else 0)
        return np.maximum(streams / columns.batch_slots, tokens / (_USABLE_POOL * columns.pool_tokens))

    def stream_load(self, routed: RoutedRequest | None = None) -> np.ndarray:
        """Returns `fullness`, or the step's share of the target if that is more. Above 1, streams are slow or wait."""
        return np.maximum(self.fullness(routed), self.step_seconds(routed) / self.gap_seconds)

    def shares_cores_with(self, position: int) -> np.ndarray:
        cores = self.columns.cores_id
        return (cores == cores[position]) & (cores != 0)

    @cached_property
    def _sharing(self) -> np.ndarray:
        return np.where(self.columns.cores_id != 0, 2.0, 1.0)
