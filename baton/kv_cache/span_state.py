"""Tells a pass where a sequence's recurrent state is, and how far to move it."""

from dataclasses import dataclass, field, replace

from baton.kv_cache.layout import KVLayout

MAX_DRAFT_TOKENS = 64  # of one span


@dataclass(slots=True)
class SpanState:
    """The recurrent state that goes with a span of tokens.

    A state cannot be cut back, so a pass moves it only to `settled`, and stores the inputs of the draft tokens after
    that. The next span begins after the drafts that were accepted, and its pass first replays their inputs.
    """

    blocks: list[int]
    held: int  # the state is that after so many tokens. With none, the blocks are not read
    settled: int
    # (position, blocks): a pass that moves the state to or past such a position also writes it there, as it was then.
    snapshots: list[tuple[int, list[int]]] = field(default_factory=list)

    def between(self, start: int, end: int, is_first: bool) -> "SpanState":
        """Returns the state for a piece of the span, which runs after the pieces before it."""
        held = self.held if is_first else max(self.held, min(self.settled, start))
        return replace(self, held=held, settled=max(held, min(self.settled, end)))

    @property
    def due_snapshots(self) -> list[tuple[int, list[int]]]:
        return sorted(each for each in self.snapshots if self.held < each[0] <= self.settled)


def trial_state(layout: KVLayout, first_block: int, tokens: int = 1) -> SpanState | None:
    """Returns the state of a sequence's first span, for a pass that runs before the pool is in use."""
    return SpanState(list(range(first_block, first_block + layout.state_blocks())), 0, tokens) if layout.state else None
