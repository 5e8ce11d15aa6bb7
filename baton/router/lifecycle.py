"""Takes each request from worker to worker. A plain state machine: events come in, messages and tokens go out.

The router holds all that a request needs, so whatever goes wrong on a worker can be recomputed on another.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from baton.protocol import messages as m
from baton.protocol.request import BeamStep, Failure, Generated, PromptNews, Request, Token
from baton.router.placement import Candidate, Placement, Role

MAX_ATTEMPTS = 3
Deliver = Callable[[Token | PromptNews | Failure], None]


class Stage(Enum):
    UNPLACED = auto()
    RESERVING = auto()  # the generation worker is finding room
    PREFILLING = auto()
    DECODING = auto()  # also: one worker runs both phases


_NEXT = {
    Stage.UNPLACED: {Stage.RESERVING, Stage.DECODING},
    Stage.RESERVING: {Stage.PREFILLING, Stage.UNPLACED},
    Stage.PREFILLING: {Stage.DECODING, Stage.UNPLACED},
    Stage.DECODING: {Stage.UNPLACED},
}


@dataclass(eq=False)
class Flight:
    request: Request
    deliver: Deliver
    generated: Generated
    held: list[Token] = field(default_factory=list)  # a beam search's answers, until all have come
    attempt: int = 0
    stage: Stage = Stage.UNPLACED
    context: Candidate | None = None  # None where one worker runs both phases
    generation: Candidate = field(init=False)

    @property
    def wire_id(self) -> str:
        return f"{self.request.id}.{self.attempt}"

    @property
    def wire_request(self) -> Request:
        return replace(self.request, id=self.wire_id)

    @property
    def needed_workers(self) -> list[Candidate]:
        """After the first token, losing the context worker costs at most a recompute on the generation worker."""
        return (
            [self.generation, self.context] if self.context and self.stage is not Stage.DECODING else [self.generation]
        )

    def move_to(self, stage: Stage) -> None:
        assert stage in _NEXT[self.stage], f"{self.stage} cannot become {stage}"
        for worker in self.needed_workers if self.stage is not Stage.UNPLACED else []:
            worker.requests -= 1
        self.stage = stage
        for worker in self.needed_workers if stage is not Stage.UNPLACED else []:
            worker.requests += 1


class Lifecycle:
    """Each choice gets its tokens in order, then exactly one ending: a finish reason, a failure, or a cancel."""

    def __init__(self, send: Callable[[str, m.Message], None]) -> None:
        self.workers: dict[str, Candidate] = {}
        self.flights: dict[str, Flight] = {}  # by the id of the current attempt
        self._placement = Placement()
        self._send_to_id = send

    def submit(self, request: Request, deliver: Deliver) -> Flight:
        flight = Flight(request, deliver, request.nothing_generated())
        self._place(flight)
        return flight

    def cancel(self, flight: Flight) -> None:
        if flight.stage is not Stage.UNPLACED:
            self._withdraw(flight)

    def end_choice(self, flight: Flight, choice: int) -> None:
        """Its text has met a stop string."""
        if flight.stage is not Stage.UNPLACED and flight.generated.pop(choice, None) is not None:
            if flight.generated:
                self._send(flight.generation, m.Cancel(flight.wire_id, choice))
            else:
                self._withdraw(flight)

    def fail_all(self, message: str) -> None:
        for flight in list(self.flights.values()):
            self._fail(flight, message, 503)

    def worker_joined(self, worker: Candidate) -> None:
        self.workers[worker.peer.id] = worker

    def worker_lost(self, worker_id: str) -> None:
        worker = self.workers.pop(worker_id)
        for flight in [flight for flight in self.flights.values() if worker in flight.needed_workers]:
            self._retry(flight)

    def on_report(self, report: m.Report) -> None:
        for request_id, held in report.reserved:
            if (flight := self.flights.get(request_id)) and flight.stage is Stage.RESERVING and flight.context:
                flight.move_to(Stage.PREFILLING)
                self._send(flight.context, m.Prefill(flight.wire_request, flight.generation.peer.id, held))
        for offer in report.offers:
            if (flight := self.flights.get(offer.request_id)) and flight.stage is Stage.PREFILLING and flight.context:
                self._send(flight.generation, m.Pull(offer, flight.context.peer))
        for news in report.prompts:
            if flight := self.flights.get(news.request_id):
                flight.deliver(news)
        for step in report.beam_steps:
            if (flight := self.flights.get(step.request_id)) and flight.stage is Stage.PREFILLING:
                self._hand_over(flight, step)
        for token in report.tokens:
            if flight := self.flights.get(token.request_id):
                self._on_token(flight, token)
        for failure in report.failures:
            if flight := self.flights.get(failure.request_id):
                self._fail(flight, failure.message, failure.status)

    def _on_token(self, flight: Flight, token: Token) -> None:
        if (so_far := flight.generated.get(token.choice)) is None:  # it was on its way when its choice was ended
            return
        if token.index != len(so_far):  # a message was lost
            self._retry(flight)
            return
        so_far.append(token.id)
        flight.held.append(token)
        if token.finish_reason:
            del flight.generated[token.choice]
        if not flight.generated:
            self._withdraw(flight, tell_workers=flight.stage is not Stage.DECODING)
        elif flight.request.params.beam_width:
            return
        elif flight.stage is Stage.PREFILLING and all(flight.generated.values()):
            self._hand_over(flight, None)
        ready, flight.held = flight.held, []
        for each in ready:
            flight.deliver(each)

    def _hand_over(self, flight: Flight, beam_step: BeamStep | None) -> None:
        flight.move_to(Stage.DECODING)
        self._send(flight.generation, m.Decode(flight.wire_id, _copy(flight.generated), beam_step))

    def _place(self, flight: Flight) -> None:
        context, generation = self._choose(flight)
        if generation is None:
            flight.deliver(Failure(flight.request.id, "no worker is available; try again shortly", 503))
            return
        flight.attempt += 1
        flight.context, flight.generation = context, generation
        self.flights[flight.wire_id] = flight
        if context:
            flight.move_to(Stage.RESERVING)
            self._send(generation, m.Reserve(flight.wire_request))
        else:
            flight.move_to(Stage.DECODING)
            self._send(generation, m.Generate(flight.wire_request, _copy(flight.generated)))

    def _choose(self, flight: Flight) -> tuple[Candidate | None, Candidate | None]:
        """The worker that prefills for another, if any, and the one that finishes the request."""
        prompt, max_tokens = len(flight.request.prompt), flight.request.params.max_tokens

        def pick(role: Role, new_tokens: int) -> Candidate | None:
            return self._placement.choose(self.workers.values(), role, prompt + new_tokens)

        if max_tokens == 1:
            return None, pick(Role.CONTEXT, 1) or pick(Role.GENERATION, 1)
        generation = pick(Role.GENERATION, max_tokens)
        if generation is None:
            return None, pick(Role.CONTEXT, max_tokens)
        # A worker with both roles prefills for itself: two of them, full, could otherwise wait on each other.
        if any(flight.generated.values()) or Role.CONTEXT in generation.roles:
            return None, generation
        return pick(Role.CONTEXT, 1), generation

    def _retry(self, flight: Flight) -> None:
        if flight.attempt >= MAX_ATTEMPTS:
            self._fail(flight, f"the request lost its worker {MAX_ATTEMPTS} times", 503)
            return
        self._withdraw(flight)
        if flight.request.params.beam_width:
            flight.generated, flight.held = flight.request.nothing_generated(), []
        self._place(flight)

    def _fail(self, flight: Flight, message: str, status: int) -> None:
        self._withdraw(flight)
        flight.deliver(Failure(flight.request.id, message, status))

    def _withdraw(self, flight: Flight, tell_workers: bool = True) -> None:
        del self.flights[flight.wire_id]
        flight.move_to(Stage.UNPLACED)
        for worker in (flight.generation, flight.context):
            if worker and tell_workers:
                self._send(worker, m.Cancel(flight.wire_id))

    def _send(self, worker: Candidate, message: m.Message) -> None:
        if worker.peer.id in self.workers:
            self._send_to_id(worker.peer.id, message)


def _copy(generated: Generated) -> Generated:
    return {choice: list(tokens) for choice, tokens in generated.items()}
