"""One sequence's share of a step."""

from dataclasses import dataclass, field

from baton.engine.request_state import RequestState, Sequence


@dataclass(slots=True, eq=False)
class ScheduledChunk:
    req_state: RequestState
    sequence: Sequence
    start: int
    end: int
    samplers: list[Sequence]  # that draw their next token from its last position
    is_scored: bool = False  # the logits of all its positions are wanted
    is_ahead: bool = False  # planned while its sequence's last step ran, so `start` and `end` are the most they can be
    room: int = 0  # for draft tokens after `end`
    draft: list[int] = field(default_factory=list)  # the model's thread fills it
    accepted: int = 0  # of the draft

    @property
    def logit_rows(self) -> int:
        return self.end - self.start if self.is_scored else bool(self.samplers) + len(self.draft)

    @property
    def is_decode(self) -> bool:
        """It could be followed by a draft, or by a chunk that is planned ahead."""
        return self.end - self.start == 1 and self.samplers == [self.sequence] and self.req_state.goes_on_alone

    def settle(self) -> bool:
        """On the model's thread, as its step begins. Returns whether there is anything to compute."""
        if not self.is_ahead:
            for sequence in (self.sequence, *self.samplers):
                sequence.seen += sequence.tokens[len(sequence.seen) :]
            return True
        self.end = len(self.sequence.seen)
        self.start = self.end - 1
        if self.sequence.has_ended:
            self.start, self.samplers, self.room = self.end, [], 0
        return bool(self.samplers)
