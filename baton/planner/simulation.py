"""Plays a workload against the real router and workers, on a simulated clock."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from baton.errors import Overloaded
from baton.evals.client import RequestFailed
from baton.evals.load.driver import PlayedWorkload
from baton.evals.load.prompts import Prompts
from baton.evals.load.stream import Timing
from baton.evals.load.workloads import REQUESTS, Call, UserSession, Workload
from baton.planner.costs import Work
from baton.planner.deployment import ClusterLayout, Deployment
from baton.planner.machine import Machine
from baton.planner.tiers import Disk
from baton.planner.worker import MESSAGE_SECONDS, VOCABULARY, TimedWorker, Usage
from baton.protocol import messages as m
from baton.protocol.request import CACHE_SOURCES, Failure, PromptOutput, Request, Sampling, Token
from baton.router import admission
from baton.router.registry import Session
from baton.router.settings import PHASES, Role
from baton.runner.settings import EngineSettings
from baton.simulation import SimulatedCluster, SimulatedLink

_ROUTER = "router"
_PROMPTS = Prompts(range(1, VOCABULARY), "")
_IDLE_TICK_SECONDS, _BUSY_TICK_SECONDS = 0.5, 0.05  # as in `WorkerConnections`
_BLOCKS_A_PROMPT, _LARGEST_BLOCK_TOKENS = 32, 512


@dataclass
class Traffic:
    """The work that the router, the workers and the network did in one simulation."""

    router_seconds: float = 0.0  # of CPU
    cache_events: int = 0  # once the caches are full, so that each key that enters one evicts another
    prompt_tokens: int = 0
    recomputes: int = 0
    usage: dict[Role, Usage] = field(default_factory=lambda: {role: Usage() for role in PHASES})

    @property
    def hit_shares(self) -> dict[str, float]:
        """The share of the prompts' tokens that each source had cached."""
        hits = sum((usage.hit_tokens for usage in self.usage.values()), Counter[str]())
        return {source: hits[source] / self.prompt_tokens for source in CACHE_SOURCES if hits[source]}


class Simulation(SimulatedCluster):
    """The simulated cluster with step costs. The router takes CPU but has no queue: a plan adds routers as needed."""

    def __init__(self, deployment: Deployment, layout: ClusterLayout, block_factor: int = 1) -> None:
        """Starts the layout. `block_factor` blocks count as one, which makes long prompts quick to simulate."""
        super().__init__(layout.router)
        self.traffic = Traffic()
        self._deployment, self._layout = deployment, layout
        self._machines = [
            Machine(self.clock, deployment.costs) for _ in range(0, layout.workers, deployment.workers_per_machine)
        ]
        self._disks = [Disk(str(number), deployment.disk_bytes_per_second) for number in range(len(self._machines))]
        self._requests, self._is_ticking = 0, False
        costs = deployment.costs
        self._works = [costs.router, costs.client] if deployment.has_client else [costs.router]
        self._is_ready = False  # workers join in no time
        for role, count in layout.counts.items():
            for _ in range(count):
                self._join(role, _coarser(layout.engines[role], block_factor))
        self._is_ready = True

    def play(self, workload: Workload, goes_on: Callable[[Timing], bool] = lambda _: True) -> PlayedWorkload:
        """Plays a workload as the load driver does. If `goes_on` returns false, the simulation ends for good."""
        assert not workload.streams
        client = _Client(self, workload, goes_on)
        handoffs = logging.getLogger("baton.gen_worker.phase")  # one that times out is a result here, and no fault
        collected, handoffs.disabled = gc.isenabled(), True
        gc.disable()  # it would walk every prompt again and again
        try:
            while client.open_sessions:
                self.clock.advance()
        finally:
            handoffs.disabled = False
            if collected:
                gc.enable()
        self.traffic.recomputes = sum(each.core.generation.recomputed_requests for each in self.workers_by_id.values())
        return replace(client.played, end=self.clock.now)

    def submit(self, call: Call, deliver: Callable[[Token | PromptOutput | Failure], None]) -> None:
        self._requests += 1
        request = Request(str(self._requests), _PROMPTS.tokens(call), Sampling(call.output_tokens, ignore_eos=True))
        self.traffic.prompt_tokens += len(request.prompt)
        self._charge(lambda work: work.request + work.prompt_token * len(request.prompt))
        lifecycle, settings, now = self.registry.lifecycle, self._layout.router, self.clock.now
        try:
            admission.check_length(lifecycle, settings, 1, now)
            admission.check_wait(lifecycle, settings, request, now)
        except Overloaded as error:
            deliver(Failure(request.id, str(error), error.status))
        else:
            lifecycle.submit(request, deliver, now)
        if not self._is_ticking:
            self._tick()

    def seconds_to_arrive(self, call: Call) -> float:
        costs = self._deployment.costs
        return max(0.0, costs.request_seconds - 2 * MESSAGE_SECONDS) + costs.router.prompt_token * call.prompt_tokens

    def send(self, sender: str, receiver: str, deliver: Callable[..., None], *args: Any) -> None:
        if self._is_ready:
            self.clock.after(MESSAGE_SECONDS, deliver, *args)
        else:
            deliver(*args)

    def _join(self, role: Role, engine: EngineSettings) -> None:
        at, layout = len(self.workers_by_id) % len(self._machines), self._layout
        uses = self._machines[at], self._disks[at], self.traffic.usage[role]
        worker = TimedWorker(self, self._deployment, engine, layout.lease_seconds, layout.paces_on_request, *uses)
        name, roles = f"{role}-{worker.id}", frozenset([role])
        link = SimulatedLink(_ROUTER, self, self.registry, worker, name, roles, _on_session_end, self._on_message)
        link.send(m.Hello(_ROUTER))

    def _on_message(self, session: Session, message: m.Message, now: float) -> None:
        if isinstance(message, m.Report):
            self.traffic.cache_events += 2 * (sum(message.cache.values()) + sum(message.folder.values()))
            if tokens := len(message.tokens):
                self._charge(lambda work: work.report + work.token * tokens)
        self.registry.on_message(session, message, now)

    def _charge(self, seconds: Callable[[Work], float]) -> None:
        self.traffic.router_seconds += seconds(self._works[0])
        self._machines[0].interrupt(sum(map(seconds, self._works)))

    def _tick(self) -> None:
        """Ticks the router and the workers. Ticks stop while there are no requests, so quiet hours cost nothing."""
        clock, lifecycle = self.clock, self.registry.lifecycle
        self.registry.tick(clock.now)
        for worker in self.workers_by_id.values():
            clock.after(MESSAGE_SECONDS, worker.handle, worker.core.tick)  # after the ping that ends its silence
        self._is_ticking = bool(lifecycle.routed_requests or lifecycle.waiting)
        if self._is_ticking:
            seconds = _BUSY_TICK_SECONDS if lifecycle.waiting else _IDLE_TICK_SECONDS
            clock.after(min(seconds, self._layout.lease_seconds / 8), self._tick)


class _Client:
    def __init__(self, cluster: Simulation, workload: Workload, goes_on: Callable[[Timing], bool]) -> None:
        self.played, self.open_sessions = PlayedWorkload(start=cluster.clock.now), len(workload.sessions)
        self._cluster, self._clock, self._goes_on = cluster, cluster.clock, goes_on
        self._think_seconds = workload.think_seconds
        at_once = workload.concurrency or len(workload.sessions)
        self._queue: Iterator[UserSession] = iter(workload.sessions[at_once:])
        for session in workload.sessions[:at_once]:
            self._call(session.calls, 0 if workload.concurrency else session.at_seconds)

    def _call(self, calls: tuple[Call, ...], after_seconds: float) -> None:
        due, cluster = self._clock.now + after_seconds, self._cluster
        deliver = partial(self._on_outcome, Timing(calls[0], REQUESTS, due, due), calls[1:])
        seconds = after_seconds + cluster.seconds_to_arrive(calls[0])
        self._clock.after(seconds, cluster.submit, calls[0], deliver)

    def _on_outcome(self, timing: Timing, later: tuple[Call, ...], outcome: Token | PromptOutput | Failure) -> None:
        if isinstance(outcome, Token):
            timing.arrivals.append(self._clock.now)
            if outcome.finish_reason:
                self._end(timing, later)
        elif isinstance(outcome, PromptOutput):
            timing.cached_tokens = outcome.cached_tokens
        else:
            timing.failure = RequestFailed(f"HTTP {outcome.status}", outcome.message)
            self._end(timing, later)

    def _end(self, timing: Timing, later: tuple[Call, ...]) -> None:
        timing.ended = now = self._clock.now
        self.played.timings.append(timing)
        if not (self.open_sessions and self._goes_on(timing)):
            self.open_sessions = 0
        elif later and timing.failure:
            failure = RequestFailed("not sent", "an earlier turn of its conversation failed")
            self._end(Timing(later[0], REQUESTS, now, now, failure=failure), later[1:])
        elif later:
            self._call(later, self._think_seconds)
        else:
            self.open_sessions -= 1
            if session := next(self._queue, None):
                self._call(session.calls, 0)


def _on_session_end() -> None:
    raise AssertionError("the planner's simulation loses no worker")


def block_factor_for(layout: ClusterLayout, sessions: tuple[UserSession, ...]) -> int:
    """Returns the largest factor that leaves the mean prompt dozens of blocks, and room for the longest request."""
    calls, factor = [call for session in sessions for call in session.calls], 1
    engine = min(layout.engines.values(), key=lambda engine: engine.num_blocks)
    most_tokens = min(_LARGEST_BLOCK_TOKENS, sum(call.prompt_tokens for call in calls) / len(calls) / _BLOCKS_A_PROMPT)
    spare_tokens = engine.num_blocks * engine.tokens_per_block - max(c.prompt_tokens + c.output_tokens for c in calls)
    while 2 * factor * engine.tokens_per_block <= min(most_tokens, spare_tokens):
        factor *= 2
    return factor


def _coarser(engine: EngineSettings, factor: int) -> EngineSettings:
    return replace(engine, tokens_per_block=factor * engine.tokens_per_block, num_blocks=engine.num_blocks // factor)
