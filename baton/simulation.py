"""The real router and workers on a simulated clock. The planner adds step costs to it, and the tests add faults."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from baton.ctx_worker.phase import ContextPhase
from baton.engine.chunk_budget import Pacing
from baton.engine.engine import Engine, Executor
from baton.engine.loop import EngineLoop
from baton.engine.request_state import ChunkOutput, ScheduledChunk
from baton.gen_worker.phase import GenerationPhase
from baton.gen_worker.prefix_pulls import PrefixPulls
from baton.grammars.interface import Grammar
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.store import Copy, CopyFaults, Store
from baton.protocol import messages as m
from baton.protocol.request import GrammarSpec
from baton.router.registry import Session, WorkerRegistry
from baton.router.settings import Role, RouterSettings
from baton.router.state import WorkerState
from baton.runner.settings import EngineSettings
from baton.transfer.interface import Read
from baton.worker.core import WorkerCore, welcome_of


class Clock:
    """Simulated time, which jumps from event to event. Events that are due together run in the order of scheduling."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def at(self, moment: float, action: Callable[..., None], *args: Any) -> None:
        heapq.heappush(self._events, (moment, next(self._order), action, args))

    def after(self, seconds: float, action: Callable[..., None], *args: Any) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, args))

    def advance(self) -> None:
        """Runs the next event."""
        self.now, _, action, args = heapq.heappop(self._events)
        action(*args)


class SimulatedCluster(ABC):
    """Real routers and worker cores, wired together. A subclass says how messages travel."""

    def __init__(self, router: RouterSettings) -> None:
        self.clock = Clock()
        self.registry = WorkerRegistry(router)
        self.workers_by_id: dict[str, SimulatedWorker] = {}

    @abstractmethod
    def send(self, sender: str, receiver: str, deliver: Callable[..., None], *args: Any) -> None:
        """Calls `deliver` when a message arrives. Each end is the id of a worker or of a `SimulatedLink`."""

    def send_to_worker(self, sender: str, receiver: str, message: m.Message) -> None:
        reply = partial(self.send_to_worker, receiver, sender)
        self.send(sender, receiver, self.workers_by_id[receiver].receive, sender, message, reply)


class SimulatedWorker(ABC):
    """A worker's real core and loop. It stands in for its own model, transceiver and copier."""

    name, description = "simulated", b""  # of the transceiver
    timeout_in_leases = 1  # how long a handoff waits for its source
    model_id = ""  # of the weights that it starts with
    loader: Any = None  # a `ModelLoader`, if the simulation has swaps or adapters

    def __init__(
        self,
        cluster: SimulatedCluster,
        worker_id: str,
        settings: EngineSettings,
        model: Executor,
        lease_seconds: float,
        pacing: Pacing | None = None,
    ) -> None:
        self.id, self.clock = worker_id, cluster.clock
        self.steps: deque[list[ScheduledChunk]] = deque()  # planned; the first is running
        engine, timeout = Engine(settings, model, self.compile_grammar, pacing), self.timeout_in_leases * lease_seconds
        for stores in self.open_stores(settings, engine.layout):
            engine.kv.add_tier(stores, self)

        def send(peer: m.Peer, message: m.Message) -> None:
            cluster.send_to_worker(worker_id, peer.id, message)

        phases = ContextPhase(engine, lease_seconds), GenerationPhase(engine, self, send, timeout)
        welcome = replace(welcome_of(engine, settings), model_id=self.model_id)
        self.core = WorkerCore(engine, *phases, PrefixPulls(engine.layout, self, send), welcome, self.loader)
        self._loop = EngineLoop(self.core, self._queue_steps, partial(getattr, self.clock, "now"))
        cluster.workers_by_id[worker_id] = self

    @abstractmethod
    def begin_step(self, chunks: list[ScheduledChunk]) -> None:
        """Schedules the event `end_step`."""

    @abstractmethod
    def start(self, read: Read) -> None:
        """Schedules the event `core.on_read_end`."""

    @abstractmethod
    def open_stores(self, settings: EngineSettings, layout: KVLayout) -> list[list[Store]]:
        """Returns the stores of each cache tier, one for each pool."""

    @abstractmethod
    def start_copy(self, copy: Copy, on_end: Callable[[CopyFaults], None]) -> None:
        """Schedules `on_end`, within an event of this worker's."""

    def abandon_copy(self, copy: Copy) -> None:  # noqa: B027
        """Lets the copy run to its end."""

    def compile_grammar(self, spec: GrammarSpec) -> Future[Grammar]:
        raise AssertionError("this simulation has no grammars")

    def abandon(self, read: Read) -> None:  # noqa: B027
        """Does nothing: like NIXL, a simulated transceiver cannot stop a read."""

    def handle(self, event: Callable[..., None], *args: Any) -> None:
        """Calls `event` with these arguments and the time, and turns the loop."""
        event(*args, self.clock.now)
        self._loop.turn()

    def receive(self, sender: str, message: m.Message, reply: m.Reply) -> None:
        self.handle(self.core.on_message, sender, message, reply)

    def end_step(self, outputs: list[ChunkOutput], now: float) -> None:
        self.core.apply(self.steps.popleft(), outputs, now)
        if self.steps:
            self.begin_step(self.steps[0])

    def _queue_steps(self, steps: Iterator[list[ScheduledChunk]]) -> None:
        for chunks in steps:
            self.steps.append(chunks)
            if len(self.steps) == 1:
                self.begin_step(chunks)


@dataclass(eq=False)
class SimulatedLink:
    """A router's connection to a worker, for one session. Sending `Hello` on it begins that session."""

    id: str
    cluster: SimulatedCluster
    registry: WorkerRegistry
    worker: SimulatedWorker
    worker_name: str
    roles: frozenset[Role]
    on_session_end: Callable[[], None]
    on_message: Callable[[Session, m.Message, float], None]  # the registry's, or a function that calls it
    session: Session | None = None
    is_closed: bool = False  # before its session began

    def send(self, message: m.Message) -> None:
        self.cluster.send(self.id, self.worker.id, self.worker.receive, self.id, message, self._reply)

    def _reply(self, message: m.Message) -> None:
        self.cluster.send(self.worker.id, self.id, self._receive, message)

    def _receive(self, message: m.Message) -> None:
        if self.session:
            self.on_message(self.session, message, self.cluster.clock.now)
        elif isinstance(message, m.Welcome) and not self.is_closed:
            state = WorkerState(m.Peer(self.worker.id, "", 0, b"", name=self.worker_name), self.roles, message)
            self.session = Session(self.worker_name, state, self.send, self.on_session_end)
            self.registry.begin(self.session, self.cluster.clock.now)
