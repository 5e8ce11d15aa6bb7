"""Keeps each sequence's recurrent state in blocks of the pool, and chooses where to take snapshots of it."""

from collections.abc import Callable

from baton.engine.request_state import RecurrentState, RequestState, Sequence
from baton.kv_cache.block_pool import BlockPool
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.prefix_index import PrefixIndex
from baton.kv_cache.snapshots import StateSnapshots
from baton.protocol.prefix_keys import UNSURE_TOKENS
from baton.runner.settings import EngineSettings


class StateManager:
    """The part of a `KVCacheManager` that only a model with a recurrent state has."""

    def __init__(self, settings: EngineSettings, layout: KVLayout, pool: BlockPool, index: PrefixIndex) -> None:
        self.snapshot_blocks = layout.state_blocks()
        self.snapshots = StateSnapshots(pool, index, settings.most_snapshots(layout))
        self._running_blocks = layout.state_blocks(settings.max_draft_tokens)
        self._pool, self._size = pool, layout.tokens_per_block
        self._interval = layout.logical_blocks_for(settings.state_snapshot_interval) * self._size

    def start_from(self, req_state: RequestState, sequence: Sequence, blocks: list[int], position: int) -> None:
        """Gives a sequence the state in these blocks, which it shares until it writes."""
        self.drop(req_state, sequence)
        sequence.state = RecurrentState(req_state.reservation.new_table(blocks[: self.snapshot_blocks]), position)

    def blocks_to_load(self, req_state: RequestState, position: int) -> list[int]:
        self.start_from(req_state, req_state.lead, [], position)
        state = _state_of(req_state.lead)
        state.blocks += [self._pool.take() for _ in range(self.snapshot_blocks)]
        return list(state.blocks)

    def make_writable(self, req_state: RequestState, sequence: Sequence, unshare: Callable[[int], int]) -> None:
        if not sequence.state:
            self.start_from(req_state, sequence, [], 0)
        state = _state_of(sequence)
        if not state.is_private:
            state.blocks[:] = [unshare(block) for block in state.blocks]
            state.blocks += [self._pool.take() for _ in range(self._running_blocks - len(state.blocks))]
            state.is_private = True

    def plan_snapshots(self, req_state: RequestState, sequence: Sequence, end: int, spare_blocks: int) -> None:
        """Finds blocks for the snapshots up to `end`. One that there is no room for is left out."""
        state = _state_of(sequence)
        positions = self._positions(req_state, state.planned_until, end) if self.snapshots.most else []
        state.planned_until, reservation = max(state.planned_until, end), req_state.reservation
        for position in positions[: min(self.snapshots.most, spare_blocks // self.snapshot_blocks)]:
            if reservation.grow_to(reservation.size + self.snapshot_blocks):
                state.pending[position] = table = reservation.new_table()
                table += [self._pool.take() for _ in range(self.snapshot_blocks)]
                req_state.snapshot_blocks += self.snapshot_blocks

    def publish(self, req_state: RequestState, sequence: Sequence, settled: int, may_cache: bool) -> None:
        """Caches the snapshots that a pass has written. In an answer, each replaces the one before it."""
        state = _state_of(sequence)
        for position in sorted(position for position in state.pending if position <= settled):
            is_in_answer = position > len(req_state.request.prompt)
            is_speculative = not is_in_answer and position not in self._likely_positions(req_state)
            if may_cache:  # not after a reset of the cache
                key = sequence.keys[position // self._size]
                if self.snapshots.add(key, state.pending[position], is_speculative) and is_in_answer:
                    state.in_answer.append(position)
            self._release(req_state, state.pending.pop(position))
        while len(state.in_answer) > 1 and settled >= state.in_answer[1] + UNSURE_TOKENS:
            self.snapshots.drop(sequence.keys[state.in_answer.pop(0) // self._size])

    def drop(self, req_state: RequestState, sequence: Sequence) -> None:
        if state := sequence.state:
            req_state.reservation.drop_table(state.blocks)
            for table in state.pending.values():
                self._release(req_state, table)
            sequence.state = None

    def _positions(self, req_state: RequestState, start: int, end: int) -> list[int]:
        """Returns the places for snapshots after `start` and up to `end`, the most useful first."""
        if (last := end // self._size * self._size) <= start:
            return []
        prompt_tokens = len(req_state.request.prompt)
        wanted = [last] if last > prompt_tokens and not req_state.beams else []
        wanted += self._likely_positions(req_state)
        if self._interval:
            wanted += range(min(last, prompt_tokens - 1) // self._interval * self._interval, start, -self._interval)
        return [position for position in dict.fromkeys(wanted) if start < position <= last]

    def _likely_positions(self, req_state: RequestState) -> list[int]:
        """Returns the ends of the prompt and of its images, and where it parts from the prompts cached before it."""
        request, size = req_state.request, self._size
        likely = [(len(request.prompt) - UNSURE_TOKENS) // size * size, req_state.known_tokens]
        return [*likely, request.images_end // size * size] if request.images else likely

    def _release(self, req_state: RequestState, table: list[int]) -> None:
        req_state.reservation.drop_table(table)
        req_state.reservation.shrink_to(req_state.reservation.size - self.snapshot_blocks)
        req_state.snapshot_blocks -= self.snapshot_blocks


def _state_of(sequence: Sequence) -> RecurrentState:
    assert sequence.state
    return sequence.state
