"""A cluster's latency targets: the `slo` keys, with defaults that follow from the workers' measured steps."""

import math
import statistics
from collections.abc import Collection

from baton.protocol.request import Targets
from baton.router.settings import Role, RouterSettings
from baton.router.state import WorkerState

# In gaps of a lone stream. The floors are for quick models, whose users would not notice tighter targets.
_ITL_IN_LONE_GAPS, _LEAST_ITL_SECONDS = 3, 0.015
_TTFT_IN_LONE_GAPS, _LEAST_TTFT_SECONDS = 200, 2.0  # `baton bench`'s default limit
# A split stretches its gaps up to `baton bench`'s default limit, or to twice their target if that is longer.
_STRETCHED_ITL_SECONDS, _LEAST_STRETCH = 0.1, 2.0


def targets_of(settings: RouterSettings, workers: Collection[WorkerState]) -> Targets | None:
    """Returns None while no worker has step costs. Only a default gap gives way to late prompts."""
    timed = [(worker, worker.costs.lone_seconds) for worker in workers if worker.costs and not worker.is_encoder]
    if not timed:
        return None
    decoding = [seconds for worker, seconds in timed if Role.GENERATION in worker.roles]
    lone = statistics.median(decoding or [seconds for _, seconds in timed])
    ttft = settings.slo.ttft_seconds or max(_LEAST_TTFT_SECONDS, _TTFT_IN_LONE_GAPS * lone)
    if itl := settings.slo.itl_seconds:
        return Targets(ttft, itl, is_given=True)
    is_split = any(worker.roles == {Role.CONTEXT} for worker in workers)
    itl = max(_LEAST_ITL_SECONDS, _ITL_IN_LONE_GAPS * lone)
    most_stretch = max(_LEAST_STRETCH, _STRETCHED_ITL_SECONDS / itl) if is_split else math.inf
    if settings.autoscaling:  # it would take stretched gaps for a lack of generation workers
        most_stretch = 1.0
    return Targets(ttft, itl, most_stretch, is_ttft_given=bool(settings.slo.ttft_seconds))
