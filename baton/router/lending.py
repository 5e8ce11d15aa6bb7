"""Chooses the requests to move to an idle worker of the other role, and those to move back.

Each move is made before the next is proposed, so every decision sees the current load.
"""

from collections.abc import Collection, Iterator

from baton.protocol.request import Priority
from baton.router.placement import can_finish, can_prefill, can_send_kv
from baton.router.settings import Role
from baton.router.state import RequestStage, Route, RoutedRequest, WorkerState

Move = tuple[RoutedRequest, Route]

# A generation worker lends while few of its batch slots decode. The gap between the two shares prevents flapping.
_IDLE_SLOTS, _BUSY_SLOTS = 0.25, 0.5
# The shares of its batch slots and KV pool that a context worker lends. It keeps the rest for its prompts.
_LENT_SLOTS, _LENT_POOL = 0.75, 0.5
_LONGEST_OWN_WAIT_SECONDS = 2.0  # also ends a deadlock in which each role waits for the other's room
_WORTH_MOVING_TOKENS = 16


def returns(workers: Collection[WorkerState]) -> Iterator[Move]:
    """Proposes moving streams off context workers that stood in for a lost role, to free their slots for prompts."""
    for worker in workers:
        if worker.streams and Role.GENERATION not in worker.roles:
            yield from _return_streams(worker, [other for other in workers if Role.GENERATION in other.roles])


def moves(workers: Collection[WorkerState], now: float) -> Iterator[Move]:
    """Proposes moves that give an idle worker some of the other role's work (`lend_idle_workers`)."""
    contexts = [worker for worker in workers if worker.roles == {Role.CONTEXT}]
    generations = [worker for worker in workers if worker.roles == {Role.GENERATION}]
    if not (contexts and generations):
        yield from returns(workers)
        return
    for worker in generations:
        decoding = sum(routed.stage is RequestStage.DECODING for routed in worker.streams)
        if decoding <= _IDLE_SLOTS * worker.limits.max_batch_size:
            yield from _borrow_prompts(worker, contexts)
        elif decoding > _BUSY_SLOTS * worker.limits.max_batch_size:
            yield from _return_prompts(worker, contexts)
    for worker in contexts:
        own = [routed for routed in worker.prompts if routed.stage is RequestStage.PREFILLING]
        is_behind = sum(routed.uncomputed_tokens for routed in own) > worker.limits.max_num_tokens
        if not own and len(worker.streams) < worker.limits.max_batch_size:
            yield from borrow_streams(worker, generations)
        elif not own or is_behind or any(now - routed.since > _LONGEST_OWN_WAIT_SECONDS for routed in own):
            yield from _return_streams(worker, generations)


def _borrow_prompts(idle: WorkerState, contexts: list[WorkerState]) -> Iterator[Move]:
    """Moves about one step's prompts to `idle`: the oldest that the busiest worker's current step has not reached."""
    busiest, ahead = max(contexts, key=lambda worker: worker.backlog.tokens), 0
    for routed in list(busiest.prompts) if idle.backlog.tokens < idle.limits.max_num_tokens else ():
        is_cheaper_there = routed.uncached_on(idle) - routed.uncomputed_tokens > ahead
        if ahead >= busiest.limits.max_num_tokens and not is_cheaper_there and can_finish(idle, routed):
            yield routed, Route(None, idle, Priority.BORROWED)
            if idle.backlog.tokens >= idle.limits.max_num_tokens:
                return
        elif routed.stage is not RequestStage.RESERVING:  # those wait for a batch slot, not for this worker
            ahead += routed.uncomputed_tokens


def _return_prompts(busy: WorkerState, contexts: list[WorkerState]) -> Iterator[Move]:
    for routed in [routed for routed in busy.prompts if routed.route.priority is Priority.BORROWED]:
        freest = min(contexts, key=lambda worker: worker.backlog.tokens)
        if routed.can_be_handed_over and can_prefill(freest, routed):
            yield routed, Route(freest, busy, Priority.RESUMED)


def borrow_streams(idle: WorkerState, generations: list[WorkerState]) -> Iterator[Move]:
    """Moves streams from the busiest worker to `idle` until they are level. Newest first: those may still be queued."""
    busiest, limits = max(generations, key=lambda worker: len(worker.streams)), idle.limits
    if len(busiest.streams) < len(idle.streams) + 2:
        return
    room = _LENT_POOL * limits.pool_blocks * limits.tokens_per_block - sum(map(_most_tokens, idle.streams))
    batch_slots = _LENT_SLOTS * limits.max_batch_size - sum(map(_sequences, idle.streams))
    is_full = len(busiest.streams) > busiest.limits.max_batch_size
    for routed in reversed(list(busiest.streams)):
        if len(busiest.streams) < len(idle.streams) + 2 or batch_slots < 1:
            return
        fits = _sequences(routed) <= batch_slots and _most_tokens(routed) <= room and can_finish(idle, routed)
        if not fits or routed.tokens_left < _WORTH_MOVING_TOKENS:
            continue
        if routed.stage is RequestStage.RESERVING and is_full and not routed.has_tokens:
            yield routed, Route(None, idle)
        elif routed.stage is RequestStage.DECODING and can_send_kv(routed):
            yield routed, Route(busiest, idle, Priority.RESUMED)
        else:
            continue
        room, batch_slots = room - _most_tokens(routed), batch_slots - _sequences(routed)


def _return_streams(busy: WorkerState, generations: list[WorkerState]) -> Iterator[Move]:
    for routed in [routed for routed in busy.streams if routed.request.params.max_tokens > 1]:
        if able := [worker for worker in generations if can_finish(worker, routed)]:
            freest = min(able, key=lambda worker: len(worker.streams))
            splits = can_send_kv(routed) or (routed.can_be_handed_over and not routed.has_tokens)
            yield routed, Route(busy if splits else None, freest, Priority.RESUMED)


def _sequences(routed: RoutedRequest) -> int:
    return routed.request.params.beam_width or routed.request.params.n


def _most_tokens(routed: RoutedRequest) -> int:
    return len(routed.request.prompt) + _sequences(routed) * routed.request.params.max_tokens
