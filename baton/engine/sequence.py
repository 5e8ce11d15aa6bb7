"""One request's state on one worker."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto

from baton.engine.blocks import Reservation
from baton.engine.grammar import Grammar, Matcher
from baton.protocol.request import Request


class Phase(Enum):
    """Which part of the request this worker runs."""

    BOTH = auto()
    CONTEXT = auto()  # the prompt and the first token
    GENERATION = auto()  # the rest, from KV that another worker computed


class State(Enum):
    WAITING = auto()
    RECEIVING = auto()  # has room, and awaits its KV
    RUNNING = auto()
    DONE = auto()


_NEXT = {
    State.WAITING: {State.RECEIVING, State.RUNNING, State.DONE},
    State.RECEIVING: {State.RUNNING, State.WAITING, State.DONE},
    State.RUNNING: {State.DONE},
    State.DONE: set(),
}


@dataclass(eq=False)
class Sequence:
    request: Request
    phase: Phase
    tokens: list[int]  # the prompt, then all that was generated, here or elsewhere
    computed: int = 0  # tokens whose KV is in this worker's pool
    state: State = State.WAITING
    grammar: Future[Grammar] | None = None
    matcher: Matcher | None = None  # built when this worker first samples for it
    reservation: Reservation = field(init=False)  # from admission on

    @property
    def generated_count(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def most_tokens(self) -> int:
        """The most KV that it can ever have here. The last token's is never computed."""
        return len(self.request.prompt) + (0 if self.phase is Phase.CONTEXT else self.request.params.max_tokens - 1)

    @property
    def can_sample(self) -> bool:
        return self.grammar is None or self.grammar.done()

    def move_to(self, state: State) -> None:
        assert state in _NEXT[self.state], f"{self.state} cannot become {state}"
        self.state = state
