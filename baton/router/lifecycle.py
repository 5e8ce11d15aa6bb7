"""Takes each request from worker to worker. A plain state machine: events come in, messages and tokens go out.

The router holds all that a request needs, so it can be taken off its workers at any point and continued on others.
Failover, draining, lending and a client that stops reading all come down to that.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from baton.protocol import messages as m
from baton.protocol.request import BeamStep, Failure, Priority, Request, Token
from baton.router import lending, reassignment
from baton.router.candidate import Candidate
from baton.router.flight import Deliver, Flight, Route, Stage
from baton.router.observe.meters import Meters, Watcher
from baton.router.observe.timeline import Origin
from baton.router.placement import Placement, can_send_kv
from baton.router.settings import Role, RouterSettings

WORKER_WAIT_SECONDS = 300.0  # for one to be restarted, when none is left that can take a request
OUT_OF_RETRIES = 502
_ROLL_CALL_SECONDS = 0.25


class Lifecycle:
    """Each choice gets its tokens in order, then exactly one ending: a finish reason, a failure, or a cancel."""

    def __init__(self, settings: RouterSettings, send: Callable[[str, m.Message], None]) -> None:
        self.workers: dict[str, Candidate] = {}
        self.flights: dict[str, Flight] = {}  # on workers, by the id of the current attempt
        self.waiting: dict[Flight, None] = {}
        self.paused: set[Flight] = set()
        self.failovers = 0
        self.moves = 0  # for a drain, a loan or a change of role
        self.role_changes = 0
        self.meters = Meters()
        self.watcher = Watcher()
        self.keeps_workers = False  # a draining one is not let go: more requests may yet come for it
        self._last_loss = -math.inf
        self._settings = settings
        self._placement = Placement(settings)
        self._send_to_id = send

    @property
    def open_workers(self) -> list[Candidate]:
        return [worker for worker in self.workers.values() if not worker.is_draining]

    @property
    def queued(self) -> int:
        """Prompts that have yet to be prefilled."""
        return len(self.waiting) + sum(len(worker.prompts) for worker in self.workers.values())

    def wait_for(self, request: Request, now: float) -> float:
        """How long it would be queued, in seconds."""
        route = self._route(Flight(request, lambda _: None, now), self.workers.values(), now)
        return route.prefiller.backlog.wait_seconds(now) if route else 0.0

    def submit(self, request: Request, deliver: Deliver, now: float, origin: Origin | None = None) -> Flight:
        flight = Flight(request, deliver, now, origin)
        if route := self._route(flight, self.workers.values(), now):
            self._launch(flight, route, now)
        else:
            self._fail(flight, "no worker is available; try again shortly", 503, now)
        return flight

    def cancel(self, flight: Flight, now: float, outcome: str = "cancelled", error: str | None = None) -> None:
        if flight.stage is not Stage.ENDED:
            self._end(flight, outcome, now, error)

    def end_choice(self, flight: Flight, choice: int, now: float) -> None:
        """Its text has met a stop string."""
        if flight.stage is not Stage.ENDED and flight.generated.pop(choice, None) is not None:
            if not flight.generated:
                self._end(flight, "stop", now)
            elif flight.is_placed:
                self._send(flight.route.generation, m.Cancel(flight.wire_id, choice))
            flight.order.release(flight.generated, flight.deliver)

    def pause(self, flight: Flight, now: float) -> None:
        """Frees its seats and blocks. A beam search says nothing before its end, so it runs on."""
        if flight.stage not in (Stage.PAUSED, Stage.ENDED) and not flight.request.params.beam_width:
            self._withdraw(flight, Stage.PAUSED, now)
            flight.timeline.token_times.clear()  # the gap is its client's

    def resume(self, flight: Flight, now: float) -> None:
        """The next tick places it."""
        if flight.stage is Stage.PAUSED:
            self._withdraw(flight, Stage.WAITING, now)

    def fail_all(self, message: str, now: float) -> None:
        for flight in [*self.flights.values(), *self.waiting, *self.paused]:
            self._fail(flight, message, 503, now)

    def worker_joined(self, worker: Candidate, now: float) -> None:
        self.workers[worker.peer.id] = worker
        self.tick(now)

    def assign(self, worker: Candidate, roles: frozenset[Role], now: float) -> None:
        """Gives a worker these roles, and its share of their work."""
        self.role_changes += roles != worker.roles
        worker.roles = roles
        workers = [other for other in self.open_workers if not other.is_in_doubt]
        if worker in workers:
            for flight, route in reassignment.moves(worker, workers, lambda f: self._placement.route(f, workers, now)):
                self._move(flight, route, now)
        self.tick(now)

    def worker_answered(self, worker: Candidate, now: float) -> None:
        if worker.is_in_doubt:
            worker.is_in_doubt = False
            self._place_waiting(now)

    def worker_lost(self, worker_id: str, may_have_crashed: bool, now: float) -> None:
        """A request that was on trial there takes the blame alone; otherwise all that it was running share it.

        Workers often go together, as a host does. So its requests go only to those that have answered since.
        """
        worker, self._last_loss = self.workers.pop(worker_id), now
        for other in self.workers.values():
            other.is_in_doubt = True
        suspects = [worker.on_trial] if worker.on_trial else [*worker.streams, *worker.prompts]
        if may_have_crashed and not worker.is_draining:
            for flight in set(suspects):
                flight.strikes += flight.stage is not Stage.RESERVING or worker is flight.route.generation
        for flight in [flight for flight in self.flights.values() if flight.needs(worker)]:
            if flight.strikes > (retries := self._settings.max_retries):
                problem = f"the request lost its worker {retries + 1} time(s), and may be the cause (max_retries)"
                self._fail(flight, problem, OUT_OF_RETRIES, now)
            else:
                self.failovers += 1
                flight.timeline.failovers += 1
                self.watcher.on_failover(flight, worker.peer.name)
                self._withdraw(flight, Stage.WAITING, now)

    def tick(self, now: float) -> None:
        self._place_waiting(now)
        for worker in [worker for worker in self.workers.values() if worker.is_draining and not worker.is_dismissed]:
            self._drain(worker, now)
        if self.flights:
            workers = [worker for worker in self.open_workers if not worker.is_in_doubt]
            for flight, route in (
                lending.moves(workers, now) if self._settings.lend_idle_workers else lending.returns(workers)
            ):
                self._move(flight, route, now)

    def on_report(self, worker: Candidate, report: m.Report, now: float) -> None:
        flights = self.flights
        if report.cache:
            worker.on_cache_events(report.cache)
        for refusal in report.refused:
            if flight := flights.get(refusal.request_id):
                self._on_refusal(flight, worker, refusal, now)
        for request_id in report.declined:
            if flight := flights.get(request_id):
                self._prefill_on_generation_worker(flight, now)
        for request_id, held in report.reserved:
            if (flight := flights.get(request_id)) and flight.stage is Stage.RESERVING:
                flight.move_to(Stage.PREFILLING, now)
                order = m.Prefill(flight.wire_request, flight.so_far(), flight.route.priority, worker.peer.id, held)
                self._send(flight.route.prefiller, order)
        for offer in report.offers:
            if (flight := flights.get(offer.request_id)) and flight.stage is Stage.PREFILLING:
                flight.note_offer(offer.end, now)
                self._send(flight.route.generation, m.Pull(offer, worker.peer))
        for request_id in report.under_way:
            if flight := flights.get(request_id):
                flight.move_to(Stage.DECODING, now)
        for news in report.prompts:
            if flight := flights.get(news.request_id):
                flight.deliver(news)
        for step in report.beam_steps:
            if (flight := flights.get(step.request_id)) and flight.stage is Stage.PREFILLING:
                self._hand_over(flight, step, now)
        for token in report.tokens:
            if flight := flights.get(token.request_id):
                self._on_token(flight, token, now)
        for failure in report.failures:
            if flight := flights.get(failure.request_id):
                self._fail(flight, failure.message, failure.status, now)
        worker.is_draining |= report.is_draining
        if report.is_draining or (report.under_way and (self.waiting or self._settings.lend_idle_workers)):
            self.tick(now)

    def _on_refusal(self, flight: Flight, worker: Candidate, refusal: Failure, now: float) -> None:
        """A worker that only stands in may have tighter limits. Its refusal is not the request's fault."""
        if flight.attempt > 1 and (flight.has_tokens or self._route_without(worker, flight, now)):
            if refusal.status != 429:
                flight.refused_by.add(worker)
            self._withdraw(flight, Stage.WAITING, now)
        else:
            self._fail(flight, refusal.message, refusal.status, now)

    def _prefill_on_generation_worker(self, flight: Flight, now: float) -> None:
        generation = flight.route.generation
        on_trial = generation.on_trial
        self.moves += 1
        self._withdraw(flight, Stage.WAITING, now)
        self._launch(flight, Route(None, generation, Priority.RESUMED), now)
        generation.on_trial = on_trial

    def _route_without(self, worker: Candidate, flight: Flight, now: float) -> Route | None:
        return self._placement.route(flight, [other for other in self.open_workers if other is not worker], now)

    def _on_token(self, flight: Flight, token: Token, now: float) -> None:
        if (so_far := flight.generated.get(token.choice)) is None:  # it was on its way when its choice was ended
            return
        assert token.index == len(so_far), "a session loses no report unnoticed"
        so_far.append(token.id)
        flight.order.add(token)
        self.meters.on_token(flight, token, now)
        if token.finish_reason:
            del flight.generated[token.choice]
        if not flight.generated:
            self._end(flight, token.finish_reason or "stop", now)
        elif flight.request.params.beam_width:
            return
        elif flight.stage is Stage.PREFILLING and all(flight.generated.values()):
            self._hand_over(flight, None, now)
        flight.order.release(flight.generated, flight.deliver)

    def _hand_over(self, flight: Flight, beam_step: BeamStep | None, now: float) -> None:
        flight.move_to(Stage.HANDING_OVER, now)
        self._send(flight.route.generation, m.Decode(flight.wire_id, flight.so_far(), beam_step))

    def _route(self, flight: Flight, workers: Collection[Candidate], now: float) -> Route | None:
        """A draining worker is the last resort."""
        route = self._placement.route(flight, [worker for worker in workers if not worker.is_draining], now)
        return route or self._placement.route(flight, [worker for worker in workers if not worker.is_dismissed], now)

    def _place_waiting(self, now: float) -> None:
        """A request on its last retry goes on trial, one to a worker, until it has sampled there."""
        workers = [worker for worker in self.workers.values() if not worker.is_in_doubt] if self.waiting else []
        if len(workers) < len(self.workers) and now - self._last_loss < _ROLL_CALL_SECONDS:
            return  # or the first to answer would get them all
        is_trial_blocked = False
        for flight in list(self.waiting):
            is_suspect = 0 < flight.strikes == self._settings.max_retries
            if is_suspect and is_trial_blocked:
                continue
            if (route := self._route(flight, workers, now) if workers else None) is None:
                if now - flight.since > WORKER_WAIT_SECONDS:
                    self._fail(flight, f"no worker could take the request for {WORKER_WAIT_SECONDS:g} s", 503, now)
            elif is_suspect and any(worker.on_trial for worker in route.workers):
                is_trial_blocked = True
            else:
                self._launch(flight, route, now)
                for worker in route.workers if is_suspect else ():
                    worker.on_trial = flight

    def _drain(self, worker: Candidate, now: float) -> None:
        """What has nowhere to go is finished there, and so is a prefill that has begun or that passes a stream on."""
        unbegun = [f for f in worker.prompts if not f.has_offered and not (f.route.context and f.has_tokens)]
        others = [other for other in self.open_workers if not other.is_in_doubt]
        for flight in dict.fromkeys([*worker.streams, *unbegun]) if others else ():
            if route := self._placement.route(flight, others, now):
                has_kv = flight.stage is Stage.DECODING and can_send_kv(flight)
                self._move(flight, replace(route, context=worker) if has_kv else route, now)
        if not (worker.requests or self.keeps_workers):
            worker.is_dismissed = True
            self._send(worker, m.Goodbye())

    def _move(self, flight: Flight, route: Route, now: float) -> None:
        """The new order goes out before the cancel, so that a seat which this frees is not given to another."""
        if flight.route.generation.on_trial is flight:  # or the trial would prove nothing
            return
        self.moves += 1
        old_id, old_route = flight.wire_id, flight.route
        self._withdraw(flight, Stage.WAITING, now, tell_workers=False)
        self._launch(flight, route, now)
        for worker in old_route.workers:
            self._send(worker, m.Cancel(old_id))

    def _launch(self, flight: Flight, route: Route, now: float) -> None:
        self.waiting.pop(flight, None)
        self._placement.note_taken(route)
        flight.take_off(route, now)
        self.flights[flight.wire_id] = flight
        kind = m.Reserve if route.context else m.Generate
        self._send(route.generation, kind(flight.wire_request, flight.so_far(), route.priority))

    def _fail(self, flight: Flight, message: str, status: int, now: float) -> None:
        self._end(flight, "error", now, message)
        flight.deliver(Failure(flight.request.id, message, status))

    def _end(self, flight: Flight, outcome: str, now: float, error: str | None = None) -> None:
        self._withdraw(flight, Stage.ENDED, now)
        flight.timeline.outcome, flight.timeline.error = outcome, error
        self.watcher.on_end(flight, now)

    def _withdraw(self, flight: Flight, stage: Stage, now: float, tell_workers: bool = True) -> None:
        self.waiting.pop(flight, None)
        self.paused.discard(flight)
        if flight.is_placed:
            del self.flights[flight.wire_id]
            for worker in flight.route.workers:
                if tell_workers and flight.needs(worker):
                    self._send(worker, m.Cancel(flight.wire_id))
        flight.move_to(stage, now)
        if stage is Stage.PAUSED:
            self.paused.add(flight)
        elif stage is Stage.WAITING:
            self.waiting[flight] = None
            if flight.request.params.beam_width:
                flight.start_over()

    def _send(self, worker: Candidate, message: m.Message) -> None:
        if self.workers.get(worker.peer.id) is worker:
            self._send_to_id(worker.peer.id, message)
