"""One sequence's share of a step as the engine keeps it, and what comes back for it."""

from dataclasses import dataclass
from typing import NamedTuple

from baton.engine.request_state import RequestState, RequestStatus, Sequence
from baton.protocol.request import Outcome


@dataclass(slots=True, eq=False)
class ScheduledChunk:
    req_state: RequestState
    sequence: Sequence
    start: int
    end: int
    samplers: list[Sequence]  # that draw their next token from its last position
    is_scored: bool = False  # the logits of all its positions are wanted
    is_ahead: bool = False  # planned while its sequence's last step ran; until `settle`, `end` is an upper bound
    room: int = 0  # for draft tokens after `end`

    @property
    def is_decode(self) -> bool:
        """Whether a draft, or a chunk that is planned ahead, could follow this chunk."""
        return self.end - self.start == 1 and self.samplers == [self.sequence] and self.req_state.goes_on_alone

    def settle(self) -> None:
        """Fixes the position of a chunk that was planned ahead, once the step before it has been applied."""
        self.end = len(self.sequence.tokens)
        self.start = self.end - 1
        if self.req_state.status is RequestStatus.DONE or self.sequence not in self.req_state.sequences:
            self.start, self.samplers, self.room = self.end, [], 0


class ChunkOutput(NamedTuple):
    outcomes: list[Outcome]
    draft_tokens: int = 0
    accepted_tokens: int = 0
