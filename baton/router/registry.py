"""The router's sessions with its workers, and the heartbeats that watch them. A plain state machine, with no I/O.

Both sides count their messages, so a lost one ends the session instead of spoiling or stalling an answer.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from baton.protocol import messages as m
from baton.protocol.awake import AwakeTime
from baton.router.cache_resets import CacheResets
from baton.router.lifecycle import Lifecycle
from baton.router.link_trials import LinkTrialTracker
from baton.router.load_history import LoadHistory
from baton.router.settings import RouterSettings
from baton.router.state import WorkerState
from baton.router.timeline import WorkerClock

_SILENT_SECONDS = 2.5 * m.HEARTBEAT_SECONDS  # a shorter silence may be only one late heartbeat


@dataclass(eq=False)
class Session:
    """The router's exchange with one worker, from the worker's welcome until it is lost."""

    name: str
    worker: WorkerState
    send: Callable[[m.Message], None]
    on_end: Callable[[], None]
    send_pixels: Callable[[m.Message], None] | None = None  # apart from the commands, where it has a way to
    load: m.Load = field(default_factory=m.Load)
    answered_ping: int = -1
    commands: int = 0
    reports: int = 0
    silent_seconds: float = 0.0
    clock: WorkerClock = field(default_factory=WorkerClock)
    timings: m.Timings | None = None
    expert_load: dict[int, list[int]] = field(default_factory=dict)
    live_requests: dict[str, int] = field(default_factory=dict)  # see `Status`
    other_requests: int = 0  # of those, the ones from other routers
    iterations: list[m.Iteration] = field(default_factory=list)  # as they were last asked for

    @property
    def is_silent(self) -> bool:
        return self.silent_seconds > _SILENT_SECONDS


class WorkerRegistry:
    def __init__(self, settings: RouterSettings) -> None:
        self.lifecycle = Lifecycle(settings, self._send_command)
        self.sessions: dict[str, Session] = {}  # by worker id
        self.history = LoadHistory()
        self.losses = 0
        self.links = LinkTrialTracker(self.lifecycle.workers, self._send_command, self.lifecycle.events)
        self.resets = CacheResets(self.lifecycle.workers, self._send_command)
        self._timeout_seconds = settings.worker_timeout_seconds
        self._pings = 0
        self._ping_after_loss = 0  # the number of the first ping since a worker was lost
        self._next_ping = 0.0
        self._awake = AwakeTime()

    def begin(self, session: Session, now: float) -> None:
        self.sessions[session.worker.peer.id] = session
        self.lifecycle.worker_joined(session.worker, now)

    def end(self, session: Session, now: float, why: str | None = None, may_have_crashed: bool = True) -> None:
        """Ends a session, and fails its requests over. Whatever the worker still sends in it is ignored."""
        if self.sessions.get(worker_id := session.worker.peer.id) is session:
            del self.sessions[worker_id]
            self.links.worker_lost(worker_id)
            self.resets.worker_lost(worker_id)
            if why and not session.worker.is_dismissed:
                self.losses += 1
                self.lifecycle.events.add("lost", session.name, f"{session.name} is taken for lost: {why}", now)
            elif why:
                self.lifecycle.events.add("left", session.name, f"{session.name} has drained, and left", now)
            self._blame_silence(session, now)
            self.lifecycle.worker_lost(worker_id, may_have_crashed, now)
            self._ping_after_loss = self.ping_all()
            session.on_end()

    def on_message(self, session: Session, message: m.Message, now: float) -> None:
        if self.sessions.get(session.worker.peer.id) is not session:
            return
        if session.is_silent:
            self._on_first_answer(session, now)
        session.silent_seconds = 0.0
        if isinstance(message, m.Report) and message.number == session.reports + 1:
            session.reports += 1
            if message.notes:
                self._take_notes(session, message, now)
            self.lifecycle.on_report(session.worker, message, now)
            for piece in filter(None, itertools.starmap(self.lifecycle.pixels.piece, message.pixel_reads.items())):
                (session.send_pixels or session.send)(piece)
            for source_id, result in message.links.items():
                self.links.on_result(session.worker.peer.id, source_id, result, now)
            for number, problem in message.resets.items():
                self.resets.on_result(number, session.worker.peer.id, problem)
        elif isinstance(message, m.Status) and message.reports == session.reports:
            session.load, session.answered_ping = message.load, message.ping
            session.timings, session.iterations = message.timings, message.iterations or session.iterations
            session.expert_load, session.live_requests = message.expert_load, message.live_requests
            session.other_requests = max(0, sum(message.live_requests.values()) - session.worker.requests)
            self.history.add(session.name, session.worker.peer.id, message, now)
            session.clock.observe(message.clock, now)
            session.worker.load_costs, session.worker.costs = message.load_costs, message.costs
            if message.ping >= self._ping_after_loss:
                self.lifecycle.worker_answered(session.worker, now)
        else:
            self.end(session, now, "a message went missing, or came too late", may_have_crashed=False)

    def tick(self, now: float) -> None:
        elapsed = self._awake.since_last_look(now)
        for session in list(self.sessions.values()):
            was_silent = session.is_silent
            session.silent_seconds += elapsed
            if session.silent_seconds > self._timeout_seconds:
                self.end(session, now, f"it has been silent for {self._timeout_seconds:g} s")
            elif session.is_silent:
                if not was_silent:
                    self.lifecycle.events.add("silent", session.name, f"{session.name} has stopped answering", now)
                self._blame_silence(session, now)
        if now >= self._next_ping:
            self._next_ping = now + min(m.HEARTBEAT_SECONDS, self._timeout_seconds / 4)
            self.ping_all()
        self.links.tick(now)
        self.lifecycle.tick(now)

    def say_goodbye(self) -> None:
        """Tells every worker that this router is leaving, so that no drain waits for it to time out."""
        for worker_id in self.sessions:
            self._send_command(worker_id, m.Goodbye())

    def ping_all(self, iterations: int = 0) -> int:
        self._pings += 1
        for session in self.sessions.values():
            session.send(m.Ping(self._pings, session.commands, iterations))
        return self._pings

    def _blame_silence(self, session: Session, now: float) -> None:
        for routed in self.lifecycle.routed_requests.values():
            if routed.is_held_up_by(session.worker):
                since = max(now - session.silent_seconds, routed.since, routed.timeline.last_token_at)
                routed.timeline.waits.begin_silence(session.worker.peer.name, since)

    def _on_first_answer(self, session: Session, now: float) -> None:
        message = f"{session.name} answers again, after {session.silent_seconds:.1f} s"
        self.lifecycle.events.add("answering", session.name, message, now)
        for routed in self.lifecycle.routed_requests.values():
            routed.timeline.waits.end_silence(session.worker.peer.name, now)

    def _take_notes(self, session: Session, report: m.Report, now: float) -> None:
        session.clock.observe(report.clock, now)
        for note in report.notes:
            if routed := self.lifecycle.routed_requests.get(note.request_id):
                routed.timeline.on_note(note, session.worker.peer.name, session.clock)

    def _send_command(self, worker_id: str, message: m.Message) -> None:
        session = self.sessions[worker_id]
        session.commands += 1
        session.send(message)
