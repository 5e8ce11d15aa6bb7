"""An encoder worker's side: it encodes crops for other workers, which pull the embeddings. No I/O, no clock.

A job is a lease. It ends with its last piece, or when its reader stops asking.
"""

from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, replace

from baton.engine.engine import Engine
from baton.engine.request_state import Phase, RequestState, RequestStatus
from baton.errors import RequestError
from baton.protocol import messages as m
from baton.worker.image_fetcher import ASK_SECONDS
from baton.worker.registration import Registration

_LEASE_SECONDS = m.RENEWALS_PER_LEASE * ASK_SECONDS


@dataclass(eq=False)
class _Job:
    req_state: RequestState
    ask: m.AskEmbeddings  # the last one
    reply: m.Reply
    deadline: float = 0.0
    embeddings: bytes = b""


@dataclass(eq=False)
class EncoderJobs:
    _engine: Engine
    _owners: MutableMapping[str, Registration]  # of each request
    _sessions: Iterable[Registration]
    _cancel: Callable[[str], None]

    def __post_init__(self) -> None:
        self.jobs: dict[str, _Job] = {}

    def on_ask(self, reader: str, ask: m.AskEmbeddings, reply: m.Reply, now: float) -> None:
        name = f"{ask.request.id} of {reader}"
        if job := self.jobs.get(name) or self._begin(name, ask, reply):
            job.ask, job.reply, job.deadline = ask, reply, now + _LEASE_SECONDS
            self._answer(name, job)
        else:
            reply(m.EmbeddingPiece(ask.request.id, ask.offset, None))

    def turn(self, now: float) -> None:
        """Sends the first piece of each crop that is ready, and ends the jobs that no one asks about."""
        for name, job in list(self.jobs.items()):
            if embeddings := next((state.embeddings for state in job.req_state.crops.values()), b""):
                job.embeddings = embeddings
                self._cancel(name)
                self._answer(name, job)
            elif now > job.deadline or (job.req_state.status is RequestStatus.DONE and not job.embeddings):
                del self.jobs[name]
                self._cancel(name)

    def _begin(self, name: str, ask: m.AskEmbeddings, reply: m.Reply) -> _Job | None:
        session = next((each for each in self._sessions if each.router == ask.router), None)
        if session is None or len(ask.request.images) != 1:
            return None
        try:
            self.jobs[name] = _Job(self._engine.add(replace(ask.request, id=name), Phase.ENCODING), ask, reply)
        except RequestError:  # it lacks the weights, or the room
            return None
        self._owners[name] = session
        return self.jobs[name]

    def _answer(self, name: str, job: _Job) -> None:
        end = job.ask.offset + m.PIECE_BYTES
        job.reply(m.EmbeddingPiece(job.ask.request.id, job.ask.offset, job.embeddings[job.ask.offset : end]))
        if job.embeddings and end >= len(job.embeddings):
            del self.jobs[name]
