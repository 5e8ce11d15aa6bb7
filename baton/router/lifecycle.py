"""Takes each request from worker to worker. A plain state machine: events come in, messages and tokens go out.

The router holds all that a request needs, so it can be taken off its workers at any point and continued on others.
Failover, draining, lending and a client that stops reading all come down to that.
"""

import math
from collections.abc import Callable, Collection, Iterator, MutableMapping
from dataclasses import replace
from functools import partial
from itertools import chain
from weakref import WeakValueDictionary

from baton.models.lora_file import LoraFile
from baton.protocol import messages as m
from baton.protocol.request import Awaited, BeamStep, Failure, Pixels, Request, Targets, Terms, Token
from baton.router import lending, reassignment
from baton.router.cluster_cache import Folders
from baton.router.events import LOST, EventLog
from baton.router.images import EncoderDirectory, PixelStore
from baton.router.placement import Placement, can_send_kv
from baton.router.settings import Role, RouterSettings
from baton.router.state import Deliver, Reason, RequestStage, Route, RoutedRequest, WorkerState
from baton.router.targets import targets_of
from baton.router.timeline import Move, Origin, TokenLatencies
from baton.router.versions import WeightVersions

WORKER_WAIT_SECONDS = 300.0  # how long a request that no worker can take waits for one to be restarted
OUT_OF_RETRIES = 502
_LENDING_SECONDS = 0.05  # between two looks at the balance of the roles
_PING_WAIT_SECONDS = 0.25  # after a loss, how long a failover waits for all the other workers to answer a ping


class LifecycleListener:
    """Hooks for an observer. `on_end` runs in the middle of a decision, so it must not call the lifecycle."""

    def on_end(self, routed: RoutedRequest, now: float) -> None:
        pass

    def close(self) -> None:
        pass


class Lifecycle:
    """Delivers each choice's tokens in order, then exactly one ending: a finish reason, a failure, or a cancel."""

    def __init__(self, settings: RouterSettings, send: Callable[[str, m.Message], None]) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.numerics_id = ""  # the workers' ids, joined by "+": where they differ, none is a promise about an answer
        self.routed_requests: dict[str, RoutedRequest] = {}  # on workers, by the id of the current attempt
        self.waiting: dict[RoutedRequest, None] = {}
        self.paused: set[RoutedRequest] = set()
        self.failovers = 0
        self.moves = 0  # for a drain, a loan or a change of role
        self.role_changes = 0
        self.events = EventLog()
        self.latencies = TokenLatencies()
        self._batch_latencies = TokenLatencies()  # which no target and no autoscaler is about
        self.listener = LifecycleListener()
        self.keeps_workers = False  # if set, a drained worker is not dismissed, as more requests may yet come for it
        self._last_loss = self._last_lending = -math.inf
        self._settings = settings
        self.is_held = False  # an operator has paused it, and no request is on a worker
        self.versions = WeightVersions(self.workers, self._send)
        # By id, while a name or a request has one.
        self.adapter_files: MutableMapping[str, LoraFile] = WeakValueDictionary()
        self._placement = Placement(settings, self.versions.lacking)
        self._folders = Folders(self._send)
        self.pixels = PixelStore()
        self._encoders = EncoderDirectory(self.workers.values(), self._send)
        self._send_to_id = send

    @property
    def open_workers(self) -> list[WorkerState]:
        """The workers that take requests."""
        return [worker for worker in self.workers.values() if not (worker.is_draining or worker.is_encoder)]

    @property
    def targets(self) -> Targets | None:
        return self._placement.targets

    @property
    def queued(self) -> int:
        """The number of live prompts that have yet to be prefilled."""
        waiting = sum(not routed.request.is_batch for routed in self.waiting)
        return waiting + sum(len(worker.prompts) for worker in self.workers.values())

    def queued_requests(self) -> Iterator[RoutedRequest]:
        return chain(self.waiting, *(worker.prompts for worker in self.workers.values()))

    def live_requests(self) -> Iterator[RoutedRequest]:
        """Yields the open requests, except those of batch jobs."""
        every = chain(self.routed_requests.values(), self.waiting, self.paused)
        return (routed for routed in every if not routed.request.is_batch)

    def prefiller_for(self, request: Request, now: float) -> WorkerState | None:
        """Returns the worker whose queue the request would join."""
        route = self._route(RoutedRequest(request, lambda _: None, now), self.workers.values(), now)
        return route.prefiller if route else None

    def submit(
        self, request: Request, deliver: Deliver, now: float, origin: Origin | None = None, pixels: Pixels | None = None
    ) -> RoutedRequest:
        self.pixels.add(request, pixels or {})
        routed = RoutedRequest(request, deliver, now, origin)
        self.versions.pin(request.weights)
        if not self.is_held and (route := self._route(routed, self.workers.values(), now)):
            self._dispatch(routed, route, now)
        elif self.is_held or self.versions.is_awaited(request.weights):
            self._wait(routed, now)
        else:
            problem = self.versions.problem_with(request.weights) or "no worker is available; try again shortly"
            self._fail(routed, problem, 503, now)
        return routed

    def cancel(self, routed: RoutedRequest, now: float, outcome: str = "cancelled", error: str | None = None) -> None:
        if routed.stage is not RequestStage.ENDED:
            self._end(routed, outcome, now, error)

    def end_choice(self, routed: RoutedRequest, choice: int, now: float) -> None:
        """Ends one choice of a request, because its text has met a stop string."""
        if routed.stage is not RequestStage.ENDED and routed.generated.pop(choice, None) is not None:
            if not routed.generated:
                self._end(routed, "stop", now)
            elif routed.is_placed:
                self._send(routed.route.generation, m.Cancel(routed.wire_id, choice))
            routed.order.release(routed.generated, routed.deliver)

    def pause(self, routed: RoutedRequest, now: float) -> None:
        """Takes a request off its workers while its client is not reading. A beam search sends nothing, so runs on."""
        if routed.stage not in (RequestStage.PAUSED, RequestStage.ENDED) and not routed.request.params.beam_width:
            self._withdraw(routed, RequestStage.PAUSED, now)
            routed.timeline.token_times.clear()  # the client caused this gap, so it is not measured

    def resume(self, routed: RoutedRequest, now: float) -> None:
        """Queues a paused request, for the next tick to place."""
        if routed.stage is RequestStage.PAUSED:
            self._withdraw(routed, RequestStage.WAITING, now)

    def fail_all(self, message: str, now: float, spares_live: bool = False) -> None:
        for routed in [*self.routed_requests.values(), *self.waiting, *self.paused]:
            if routed.request.is_batch or not spares_live:
                self._fail(routed, message, 503, now)

    def hold(self, is_held: bool, now: float) -> None:
        """Takes every request off its workers, or lets them go on."""
        if is_held != self.is_held:
            self.is_held = is_held
            for routed in list(self.routed_requests.values()):
                self._withdraw(routed, RequestStage.WAITING, now)
                routed.timeline.token_times.clear()
            for routed in self.waiting:
                routed.since = now
                self._wait(routed, now)
            self._place_waiting(now)

    def set_weights(self, weights: m.WeightsRef | None, sleep_level: int) -> None:
        self.versions.set(weights, sleep_level)
        self._update_numerics_id()

    def worker_joined(self, worker: WorkerState, now: float) -> None:
        self.workers[worker.peer.id] = worker
        self.versions.worker_joined(worker)
        self._update_numerics_id()
        self._folders.worker_joined(worker)
        self._encoders.worker_joined(worker)
        self.tick(now)

    def _update_numerics_id(self) -> None:
        ids = {worker.limits.numerics_id_for(self.versions.current.id) for worker in self.workers.values()}
        self.numerics_id = "+".join(sorted(ids))

    def assign(self, worker: WorkerState, roles: frozenset[Role], now: float) -> None:
        """Gives a worker these roles, and its share of their work."""
        if roles != worker.roles:
            self.role_changes += 1
            for routed in worker.batch_requests:
                self._withdraw(routed, RequestStage.WAITING, now)
        worker.roles = roles
        workers = [other for other in self.open_workers if not other.awaits_ping]
        if worker in workers:
            place = partial(self._placement.route, workers=workers, now=now)
            for routed, route in reassignment.moves(worker, workers, place):
                self._move(routed, route, now)
        self.tick(now)

    def worker_answered(self, worker: WorkerState, now: float) -> None:
        worker.moved_off = {routed: at for routed, at in worker.moved_off.items() if now - at < m.HEARTBEAT_SECONDS}
        if worker.awaits_ping:
            worker.awaits_ping = False
            self._place_waiting(now)

    def worker_lost(self, worker_id: str, may_have_crashed: bool, now: float) -> None:
        """Fails a lost worker's requests over.

        A crash uses up a retry of each request that was running there or, if one was on its last retry, of that alone.
        Workers often die together, with their host, so the requests go only to workers that have answered since.
        """
        worker, self._last_loss = self.workers.pop(worker_id), now
        self._update_numerics_id()
        self.versions.worker_lost(worker)
        self._folders.worker_lost(worker, self.workers.values())
        self._encoders.update()
        for other in self.workers.values():
            other.awaits_ping = True
        running = [*worker.streams, *worker.prompts, *worker.batch_requests, *worker.moved_off]
        blamed = [worker.suspect] if worker.suspect else running
        if may_have_crashed and not worker.is_draining:
            for routed in set(blamed):
                is_yet_to_come = routed.stage is RequestStage.RESERVING and worker is not routed.route.generation
                if routed in worker.moved_off or not is_yet_to_come:
                    routed.crashes += 1
        for routed in [routed for routed in self.routed_requests.values() if routed.needs(worker)]:
            if routed.crashes > (retries := self._settings.max_retries):
                problem = f"the request lost its worker {retries + 1} time(s), and may be the cause (max_retries)"
                self._fail(routed, problem, OUT_OF_RETRIES, now)
            else:
                self.failovers += 1
                routed.timeline.failovers += 1
                self._note_move(routed, worker, LOST, now)
                self._withdraw(routed, RequestStage.WAITING, now)

    def tick(self, now: float) -> None:
        self._encoders.update()
        self._placement.targets = targets_of(self._settings, self.workers.values())
        self._place_waiting(now)
        for worker in [worker for worker in self.workers.values() if worker.is_draining and not worker.is_dismissed]:
            self._drain(worker, now)
        self._lend(now)

    def _lend(self, now: float) -> None:
        self._last_lending = now
        if self.routed_requests and len(workers := [w for w in self.open_workers if not w.awaits_ping]) > 1:
            moves = lending.returns(workers)
            if self.targets and self._settings.places_by_latency:
                moves = lending.Lender(
                    self._settings, workers, partial(self._placement.forecast, workers, now), now
                ).moves()
            for routed, route in moves:
                self._move(routed, route, now)

    def on_report(self, worker: WorkerState, report: m.Report, now: float) -> None:
        routed_requests = self.routed_requests
        if report.cache:
            worker.cache.on_events(report.cache)
        if report.folder and worker.folder:
            worker.folder.on_events(report.folder)
        if report.holdings:
            self.versions.on_holdings(worker, report.holdings)
        if report.adapters is not None:
            worker.adapters = set(report.adapters)
        for adapter, offset in report.adapter_reads.items():
            file = self.adapter_files.get(adapter)
            size, data = (file.size, file.read(offset, m.PIECE_BYTES)) if file else (0, b"")
            self._send(worker, m.AdapterPiece(adapter, offset, size, data))
        for refusal in report.refused:
            if routed := routed_requests.get(refusal.request_id):
                self._on_refusal(routed, worker, refusal, now)
        for request_id in report.declined:
            if routed := routed_requests.get(request_id):
                self._prefill_on_generation_worker(routed, now)
        for request_id in report.evicted:
            if routed := routed_requests.get(request_id):
                self._withdraw(routed, RequestStage.WAITING, now)
        for request_id, held in report.reserved:
            if (routed := routed_requests.get(request_id)) and routed.stage is RequestStage.RESERVING:
                routed.move_to(RequestStage.PREFILLING, now)
                work = routed.context_request, routed.so_far(), self._terms(routed, now)
                route = routed.route
                routed.timeline.waits.begin(Awaited.TURN, route.prefiller.peer.name, now)
                prefill = m.Prefill(*work, worker.peer.id, held, route.tail_tokens > 0, route.prefix_source)
                self._send(route.prefiller, prefill)
        for offer in report.offers:
            if (routed := routed_requests.get(offer.request_id)) and routed.stage is RequestStage.PREFILLING:
                routed.note_offer(offer.end, now)
                self._send(routed.route.generation, m.Pull(offer, worker.peer))
        for request_id in report.under_way:
            if routed := routed_requests.get(request_id):
                routed.move_to(RequestStage.DECODING, now)
                routed.timeline.attempts[-1].tail_ended = now
        for output in report.prompts:
            if routed := routed_requests.get(output.request_id):
                routed.deliver(output)
        for step in report.beam_steps:
            if (routed := routed_requests.get(step.request_id)) and routed.stage is RequestStage.PREFILLING:
                self._hand_over(routed, step, now)
        for token in report.tokens:
            if routed := routed_requests.get(token.request_id):
                self._on_token(routed, token, now)
        for failure in report.failures:
            if routed := routed_requests.get(failure.request_id):
                self._fail(routed, failure.message, failure.status, now)
        if report.is_draining and not worker.is_draining:
            worker.is_draining, name = True, worker.peer.name
            self.events.add("drained", name, f"{name} is draining: its process was told to stop", now)
        if report.is_draining or ((report.under_way or report.holdings or report.evicted) and self.waiting):
            self.tick(now)
        elif self._settings.places_by_latency and now - self._last_lending >= _LENDING_SECONDS:
            self._lend(now)

    def _on_refusal(self, routed: RoutedRequest, worker: WorkerState, refusal: Failure, now: float) -> None:
        """Fails a refused request, unless it was moved or lent: a stand-in worker may just have tighter limits."""
        others = [other for other in self.open_workers if other is not worker]
        is_stand_in = routed.attempt > 1 or routed.route.reason is Reason.STREAMS_SLOW
        if is_stand_in and (routed.has_tokens or self._placement.route(routed, others, now)):
            if refusal.status != 429:
                routed.refused_by.add(worker)
            self._withdraw(routed, RequestStage.WAITING, now)
        else:
            self._fail(routed, refusal.message, refusal.status, now)

    def _prefill_on_generation_worker(self, routed: RoutedRequest, now: float) -> None:
        generation = routed.route.generation
        suspect = generation.suspect
        self.moves += 1
        self._note_move(routed, routed.route.prefiller, Reason.DECLINED, now)
        self._withdraw(routed, RequestStage.WAITING, now)
        self._dispatch(routed, Route(None, generation, Reason.DECLINED, is_resumed=True), now)
        generation.suspect = suspect

    def _on_token(self, routed: RoutedRequest, token: Token, now: float) -> None:
        if routed.route.tail_tokens and routed.stage is RequestStage.PREFILLING:  # it only marks the end of the head
            self._hand_over(routed, None, now)
            return
        if (so_far := routed.generated.get(token.choice)) is None:  # it was on its way when its choice was ended
            return
        assert token.index == len(so_far), "a session loses no report unnoticed"
        so_far.append(token.id)
        routed.count_token()
        routed.order.add(token)
        latencies = self._batch_latencies if routed.request.is_batch else self.latencies
        latencies.on_token(routed.timeline, token.choice, routed.request.params.beam_width > 0, now)
        if token.finish_reason:
            del routed.generated[token.choice]
        if not routed.generated:
            self._end(routed, token.finish_reason or "stop", now)
        elif routed.request.params.beam_width:
            return
        elif routed.stage is RequestStage.PREFILLING and all(routed.generated.values()):
            self._hand_over(routed, None, now)
        routed.order.release(routed.generated, routed.deliver)

    def _hand_over(self, routed: RoutedRequest, beam_step: BeamStep | None, now: float) -> None:
        routed.move_to(RequestStage.HANDING_OVER, now)
        self._send(routed.route.generation, m.Decode(routed.wire_id, routed.so_far(), beam_step))

    def _route(self, routed: RoutedRequest, workers: Collection[WorkerState], now: float) -> Route | None:
        """Returns a route over open workers, or as a last resort over draining ones."""
        route = self._placement.route(routed, [worker for worker in workers if not worker.is_draining], now)
        return route or self._placement.route(routed, [worker for worker in workers if not worker.is_dismissed], now)

    def _place_waiting(self, now: float) -> None:
        """Places the waiting requests. A worker takes one suspect (a last retry) at a time, until that has sampled."""
        if self.is_held:
            return
        workers = [worker for worker in self.workers.values() if not worker.awaits_ping] if self.waiting else []
        if len(workers) < len(self.workers) and now - self._last_loss < _PING_WAIT_SECONDS:
            return  # or the first to answer would get them all
        suspects_must_wait = False
        for routed in list(self.waiting):
            is_suspect = routed.crashes > 0 and routed.crashes >= self._settings.max_retries
            if is_suspect and suspects_must_wait:
                continue
            if (route := self._route(routed, workers, now) if workers else None) is None:
                if problem := self.versions.problem_with(routed.request.weights):
                    self._fail(routed, problem, 503, now)
                elif now - routed.since > WORKER_WAIT_SECONDS:
                    self._fail(routed, f"no worker could take the request for {WORKER_WAIT_SECONDS:g} s", 503, now)
            elif is_suspect and any(worker.suspect for worker in route.workers):
                suspects_must_wait = True
            else:
                self._dispatch(routed, route, now)
                for worker in route.workers if is_suspect else ():
                    worker.suspect = routed

    def _drain(self, worker: WorkerState, now: float) -> None:
        """Moves requests off a draining worker, except prefills under way and those that have nowhere to go."""
        queued = [r for r in worker.prompts if not r.has_offered and not (r.route.context and r.has_tokens)]
        others = [other for other in self.open_workers if not other.awaits_ping]
        for routed in dict.fromkeys([*worker.streams, *queued, *worker.batch_requests]) if others else ():
            if route := self._placement.route(routed, others, now):
                has_kv = routed.stage is RequestStage.DECODING and can_send_kv(routed) and not routed.request.is_batch
                if has_kv:
                    route = replace(route, context=worker, prefix_source=None, saved_tokens=0)
                self._move(routed, replace(route, reason=Reason.DRAIN), now)
        if not (worker.requests or worker.batch.requests or self.keeps_workers):
            worker.is_dismissed = True
            self._send(worker, m.Goodbye())

    def _move(self, routed: RoutedRequest, route: Route, now: float) -> None:
        """Moves a request. The new attempt is sent before the cancel, so that no other takes the slot it frees."""
        if routed.route.generation.suspect is routed:  # or it would not be blamed for a crash that it caused
            return
        self.moves += 1
        old_id, old_route = routed.wire_id, routed.route
        keeps_generation = route.generation is old_route.generation
        self._note_move(routed, old_route.prefiller if keeps_generation else old_route.generation, route.reason, now)
        ran_on = [w for w in old_route.workers if routed.needs(w) and routed.stage is not RequestStage.RESERVING]
        self._withdraw(routed, RequestStage.WAITING, now, tell_workers=False)
        self._dispatch(routed, route, now)
        for worker in old_route.workers:
            self._send(worker, m.Cancel(old_id))
        for worker in ran_on:
            worker.moved_off[routed] = now

    def _note_move(self, routed: RoutedRequest, left: WorkerState, cause: str, now: float) -> None:
        routed.timeline.moves.append(Move(now, left.peer.name, cause))
        if not routed.request.is_batch:
            self.events.add_move(routed.timeline.origin.request_id, left.peer.name, cause, now)

    def _dispatch(self, routed: RoutedRequest, route: Route, now: float) -> None:
        self.waiting.pop(routed, None)
        self._placement.note_taken(route)
        routed.dispatch(route, now)
        self.routed_requests[routed.wire_id] = routed
        work = routed.wire_request, routed.so_far(), self._terms(routed, now)
        command = m.Reserve(*work, route.tail_tokens) if route.context else m.Generate(*work, route.prefix_source)
        self._send(route.generation, command)

    def _terms(self, routed: RoutedRequest, now: float) -> Terms:
        return Terms(self.targets, routed.route.is_resumed, now - routed.timeline.origin.arrived)

    def _fail(self, routed: RoutedRequest, message: str, status: int, now: float) -> None:
        self._end(routed, "error", now, message)
        routed.deliver(Failure(routed.request.id, message, status))

    def _end(self, routed: RoutedRequest, outcome: str, now: float, error: str | None = None) -> None:
        self._withdraw(routed, RequestStage.ENDED, now)
        routed.timeline.outcome, routed.timeline.error = outcome, error
        self.listener.on_end(routed, now)
        self.versions.unpin(routed.request.weights)
        self.pixels.remove(routed.request)

    def _withdraw(self, routed: RoutedRequest, stage: RequestStage, now: float, tell_workers: bool = True) -> None:
        self.waiting.pop(routed, None)
        self.paused.discard(routed)
        if routed.is_placed:
            del self.routed_requests[routed.wire_id]
            for worker in routed.route.workers:
                if tell_workers and routed.needs(worker):
                    self._send(worker, m.Cancel(routed.wire_id))
        routed.move_to(stage, now)
        if stage is RequestStage.PAUSED:
            self.paused.add(routed)
            routed.timeline.waits.begin(Awaited.CLIENT, None, now)
        elif stage is RequestStage.WAITING:
            self._wait(routed, now)
            if routed.request.params.beam_width:
                routed.start_over()

    def _wait(self, routed: RoutedRequest, now: float) -> None:
        self.waiting[routed] = None
        routed.timeline.waits.begin(Awaited.OPERATOR if self.is_held else Awaited.WORKER, None, now)

    def _send(self, worker: WorkerState, message: m.Message) -> None:
        if self.workers.get(worker.peer.id) is worker:
            self._send_to_id(worker.peer.id, message)
