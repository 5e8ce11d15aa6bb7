"""A worker's decisions: which router a request belongs to, and which phase a message is for. No I/O, no clock."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton.ctx_worker.phase import ContextPhase
from baton.engine.engine import Engine
from baton.engine.job import State
from baton.engine.scheduler import Chunk
from baton.errors import RequestError
from baton.gen_worker.phase import GenerationPhase
from baton.protocol import messages as m
from baton.protocol.request import BeamStep, Failure, Outcome, PromptNews, Token

Reply = Callable[[m.Message], None]
_TOKENS_PER_REPORT = 4096  # a beam search ends with all its tokens at once, and a frame has a limit


@dataclass(eq=False)
class Registration:
    """One router. When it falls silent, its requests are freed."""

    reply: Reply
    expires: float
    report: m.Report = field(default_factory=m.Report)

    def add(self, outcome: Outcome) -> None:
        match outcome:
            case Token():
                self.report.tokens.append(outcome)
                if len(self.report.tokens) == _TOKENS_PER_REPORT:
                    self.send_report()
            case PromptNews():
                self.report.prompts.append(outcome)
            case BeamStep():
                self.report.beam_steps.append(outcome)
            case Failure():
                self.report.failures.append(outcome)

    def send_report(self) -> None:
        if self.report != (empty := m.Report()):
            report, self.report = self.report, empty
            self.reply(report)


class WorkerCore:
    def __init__(
        self,
        engine: Engine,
        context: ContextPhase,
        generation: GenerationPhase,
        welcome: m.Welcome,
        progress: Callable[[], int],
    ) -> None:
        self.engine = engine
        self.context = context
        self.generation = generation
        self._welcome = welcome
        self._progress = progress
        self._routers: dict[str, Registration] = {}
        self._owners: dict[str, Registration] = {}  # of each request in the engine

    def on_message(self, sender: str, message: m.Message, reply: Reply, now: float) -> None:
        if isinstance(message, m.LeaseMessage):
            if answer := self.context.on_message(sender, message, now):
                reply(answer)
        elif isinstance(message, m.Confirmed | m.Lapsed):
            self.generation.on_lease_reply(sender, message)
        elif isinstance(message, m.Hello):
            self._drop_router(sender)
            self._routers[sender] = Registration(reply, now + m.SILENCE_SECONDS)
            reply(self._welcome)
        elif router := self._routers.get(sender):
            router.reply, router.expires = reply, now + m.SILENCE_SECONDS
            self._on_command(router, message, now)
        else:
            reply(m.Unregistered())

    def tick(self, now: float) -> None:
        self.context.expire(now)
        self.generation.tick(now)
        for sender in [sender for sender, router in self._routers.items() if now > router.expires]:
            self._drop_router(sender)

    def admit(self) -> None:
        for job in self.engine.scheduler.admit():
            if job.state is State.RECEIVING:
                self._owners[job.request.id].report.reserved.append((job.request.id, self.generation.on_admitted(job)))

    def apply(self, chunks: list[Chunk], results: list[list[Outcome]], now: float) -> None:
        for offer in self.context.offer(chunks, now):
            self._owners[offer.request_id].report.offers.append(offer)
        self.engine.apply(chunks, results)

    def send_reports(self) -> None:
        outcomes = self.engine.take_outcomes()
        for outcome in outcomes:
            if router := self._owners.get(outcome.request_id):
                router.add(outcome)
        for outcome in outcomes:
            if outcome.request_id not in self.engine.jobs:
                self._owners.pop(outcome.request_id, None)
        for router in self._routers.values():
            router.send_report()

    def load(self) -> m.Load:
        return m.Load(
            active_requests=len(self.engine.jobs.keys() | self.context.leases.keys()),
            used_blocks=self.engine.pool.reserved,
            total_blocks=self.engine.pool.total,
            progress=self._progress(),
            prompt_tokens_computed=self.engine.prompt_tokens_computed,
            tokens_generated=self.engine.tokens_generated,
            blocks_received=self.generation.blocks_received,
            recomputed_requests=self.generation.recomputed_requests,
            cached_blocks=len(self.engine.pool.cached),
            pauses=self.engine.scheduler.pauses,
        )

    def _on_command(self, router: Registration, message: m.Message, now: float) -> None:
        match message:
            case m.Ping(number):
                router.reply(m.Status(number, self.load()))
            case m.Generate() | m.Reserve() | m.Prefill():
                self._submit(router, message)
            case m.Pull(offer, source):
                self.generation.on_offer(offer, source, now)
            case m.Decode():
                self.generation.on_first_tokens(message)
            case m.Cancel(request_id, choice):
                self.engine.cancel(request_id, choice)
                if request_id not in self.engine.jobs:
                    self._cancel(request_id)

    def _submit(self, router: Registration, message: m.Submission) -> None:
        request = message.request
        if request.id in self._owners or request.id in self.context.leases:
            return
        try:
            match message:
                case m.Generate():
                    self.engine.add(request, generated=message.generated)
                case m.Reserve():
                    self.generation.start(request)
                case m.Prefill():
                    self.context.start(request, message.reader, message.held)
        except RequestError as error:
            router.report.failures.append(Failure(request.id, str(error), error.status))
        else:
            self._owners[request.id] = router

    def _cancel(self, request_id: str) -> None:
        self.context.end_lease(request_id)
        self.generation.cancel(request_id)
        self.engine.cancel(request_id)
        self._owners.pop(request_id, None)

    def _drop_router(self, sender: str) -> None:
        router = self._routers.pop(sender, None)
        for request_id in [request_id for request_id, owner in self._owners.items() if owner is router]:
            self._cancel(request_id)
