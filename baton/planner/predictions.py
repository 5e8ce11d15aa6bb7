"""Predicts a layout's results on a workload: a trial at one rate, and the search for its goodput."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from baton.errors import SetupError
from baton.evals.load import workloads
from baton.evals.load.goodput import may_miss
from baton.evals.load.metrics import SLO, GroupStats, Trial, summarize
from baton.evals.load.stream import Timing
from baton.evals.load.workloads import UserSession, Workload
from baton.planner.costs import keys_seen
from baton.planner.deployment import ClusterLayout, Deployment
from baton.planner.simulation import Simulation, Traffic, block_factor_for
from baton.router.settings import Role

FEWEST_REQUESTS, MOST_REQUESTS = 200, 20_000  # of a trial whose length was not given
MOST_LOAD = 0.95  # nearer to a limit, queues grow for longer than a trial shows
_FILLS = 3  # times that such a trial could fill every batch slot
_FIRST_STRIDE, _WIDEST_SEARCH = 1.2, 1000


@dataclass(frozen=True)
class LoadDemand:
    sessions: Callable[[int], tuple[UserSession, ...]]  # up to that many requests, with their pattern of arrivals
    limits: SLO
    think_seconds: float = 0.0
    requests: int | None = None  # in a trial
    must_last: bool = True  # a rate passes only if it could be kept up; without that, it passes as in `baton bench`


@dataclass(frozen=True)
class Prediction:
    rate: float
    trial: Trial
    traffic: Traffic
    load: float  # on the fullest limit of either role; above 1, it falls behind
    fullest: str
    passes: bool

    @property
    def stats(self) -> GroupStats:
        return self.trial.groups[workloads.REQUESTS]


@dataclass(frozen=True)
class Option:
    layout: ClusterLayout
    best: Prediction | None  # at the highest rate that passed
    failed: Prediction | None  # at the lowest that did not

    @property
    def goodput(self) -> float:
        return self.best.rate if self.best else 0.0


@dataclass
class Predictor:
    deployment: Deployment
    demand: LoadDemand
    precision: float = 0.05
    on_trial: Callable[[str, int], object] = lambda name, requests: None
    on_request: Callable[[], object] = lambda: None
    _corrections: dict[bool, float] = field(default_factory=dict)  # found over guessed, for splits and for the others

    def __post_init__(self) -> None:
        self._sessions = cache(self.demand.sessions)

    def at_rate(self, layout: ClusterLayout, rate: float, stops_when_lost: bool = False) -> Prediction:
        demand = self.demand
        workload = Workload(workloads.at_rate(self.sessions_for(layout), rate), think_seconds=demand.think_seconds)
        allowed = may_miss(workload.requests)

        def goes_on(timing: Timing) -> bool:
            nonlocal allowed
            if not demand.limits.are_met(timing):
                allowed -= 1
            self.on_request()
            return allowed >= 0 or not stops_when_lost

        self.on_trial(f"{layout.name} at {rate:.4g}/s", workload.requests)
        simulation = Simulation(self.deployment, layout, block_factor_for(layout, workload.sessions))
        played, traffic = simulation.play(workload, goes_on=goes_on), simulation.traffic
        del simulation
        gc.collect(0)  # all of it, since nothing was collected while it ran
        trial = summarize(played, demand.limits, f"{rate:.4g}/s", rate, None, workload.requests)
        load, fullest = _fullest(layout, traffic, workload.requests / rate)
        passes = allowed >= 0 and (load <= MOST_LOAD or not demand.must_last)
        return Prediction(rate, trial, traffic, load, fullest, passes)

    def goodput(self, layout: ClusterLayout) -> Option:
        """Finds the goodput: ever longer strides from a guess, and bisection once one rate passes and one fails."""
        guess = self.rough_capacity(layout)
        rate, stride = guess * self._corrections.get(layout.is_split, 0.8), _FIRST_STRIDE
        best = failed = None
        while guess / _WIDEST_SEARCH < rate < guess * _WIDEST_SEARCH:
            prediction = self.at_rate(layout, float(f"{rate:.4g}"), stops_when_lost=True)
            best, failed = (prediction, failed) if prediction.passes else (best, prediction)
            if not (best and failed):
                rate, stride = rate * stride if best else rate / stride, stride * stride
            elif failed.rate > best.rate * (1 + self.precision):
                rate = math.sqrt(best.rate * failed.rate)
            else:
                self._corrections[layout.is_split] = best.rate / guess
                break
        if not failed:
            raise SetupError(
                f"{layout.name}, as simulated, meets the limits at any rate, so the trial is too short; "
                "give more --requests"
            )
        return Option(layout, best, failed)

    def sessions_for(self, layout: ClusterLayout) -> tuple[UserSession, ...]:
        """Returns a trial's user sessions. Layouts with as many workers get the same ones."""
        requests = self.demand.requests
        if not requests:
            prefill, decode, streams = self.seconds_a_request(layout)
            thinking = self.demand.think_seconds * (len(self._sessions(FEWEST_REQUESTS)[0].calls) - 1)
            at_once = layout.workers * (streams + thinking / (prefill + decode))
            requests = min(MOST_REQUESTS, max(FEWEST_REQUESTS, 100 * math.ceil(_FILLS * at_once / 100)))
        sessions = self._sessions(requests)
        _refuse_long_requests(self.deployment, layout, sessions)
        return sessions

    def rough_capacity(self, layout: ClusterLayout) -> float:
        prefill, decode, _ = self.seconds_a_request(layout)
        if not layout.is_split or layout.router.prefills_by_latency:
            return layout.workers / (prefill + decode)
        return min(layout.counts[Role.CONTEXT] / prefill, layout.counts[Role.GENERATION] / max(decode, 1e-9))

    def seconds_a_request(self, layout: ClusterLayout) -> tuple[float, float, int]:
        """Returns a rough guess of a busy worker's seconds for a request's prefill and decodes, and its batch size."""
        steps, model = self.deployment.costs.steps.as_costs(), self.deployment.model
        generation = layout.engines[Role.GENERATION]
        chunk = layout.engines.get(Role.CONTEXT, generation).max_num_tokens
        calls = [call for session in self._sessions(self.demand.requests or FEWEST_REQUESTS) for call in session.calls]
        seen: set[str] = set()
        prefill = decodes = keys = 0.0
        for call in calls:
            tokens, cached = call.prompt_tokens, sum(length for name, length in call.prompt if name in seen)
            seen.update(name for name, _ in call.prompt if generation.reuses_blocks)
            prefill += max(1, tokens - cached) * steps.seconds(chunk, 0, 0, 0) / chunk
            prefill += keys_seen(model, cached, tokens) * steps.pair_seconds
            decodes += call.output_tokens - 1
            keys += keys_seen(model, tokens, tokens + call.output_tokens - 1, by_bytes=True)
        keys_each, pool_tokens = (
            keys / max(1, decodes),
            generation.num_blocks * generation.tokens_per_block * generation.parallel.kv_ranks,
        )
        streams = max(1, min(generation.max_batch_size, int(pool_tokens / max(1, keys_each))))
        while streams > 1 and 1000 * steps.seconds(0, streams, 0, streams * keys_each) > self.demand.limits.itl_ms:
            streams -= 1
        decode = decodes * steps.seconds(0, streams, 0, streams * keys_each) / streams
        return prefill / len(calls), decode / len(calls), streams


def _fullest(layout: ClusterLayout, traffic: Traffic, seconds: float) -> tuple[float, str]:
    loads = []
    for role, count in layout.counts.items():
        if count:
            full = traffic.usage[role].full_seconds
            limit = max(full, key=full.__getitem__)
            loads.append((sum(full.values()) / (count * seconds), f"{role} {limit}" if layout.is_split else limit))
    load, fullest = max(loads)
    if layout.router.prefills_by_latency:  # a role that is full passes work on to the other
        load = sum(sum(usage.full_seconds.values()) for usage in traffic.usage.values()) / (layout.workers * seconds)
    return load, fullest


def _refuse_long_requests(deployment: Deployment, layout: ClusterLayout, sessions: tuple[UserSession, ...]) -> None:
    longest = max(call.prompt_tokens + call.output_tokens for session in sessions for call in session.calls)
    engine = layout.engines[Role.GENERATION]
    limit = engine.longest_request(deployment.model.kv_layout(engine.tokens_per_block, engine.kv_dtype))
    if longest > limit:
        cause = "its KV pool" if limit < engine.max_seq_len else "max_seq_len"
        raise SetupError(
            f"the workload has a request of {longest:,} tokens, and a worker's limit is {limit:,} ({cause}); "
            "a trace can be cut with --max_input_tokens or --length_scale"
        )
