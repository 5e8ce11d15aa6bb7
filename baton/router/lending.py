"""Which requests should move to an idle worker of the other role, and which should move back.

Each move is made before the next is proposed, so every decision sees the books as they stand.
"""

from collections.abc import Collection, Iterator

from baton.protocol.request import Priority
from baton.router.candidate import Candidate
from baton.router.flight import Flight, Route, Stage
from baton.router.placement import can_finish, can_prefill, can_send_kv
from baton.router.settings import Role

Move = tuple[Flight, Route]

# A generation worker lends while few of its seats decode. The gap between the two shares keeps it from flapping.
_IDLE_SEATS, _BUSY_SEATS = 0.25, 0.5
# A context worker keeps the rest for its prompts.
_LENT_SEATS, _LENT_POOL = 0.75, 0.5
_LONGEST_OWN_WAIT_SECONDS = 2.0  # it also ends any wait of the two roles for each other's room
_WORTH_MOVING_TOKENS = 16


def returns(workers: Collection[Candidate]) -> Iterator[Move]:
    """With no lending, a context worker has streams only from standing in. They would keep its seats from prompts."""
    for worker in workers:
        if worker.streams and Role.GENERATION not in worker.roles:
            yield from _return_streams(worker, [other for other in workers if Role.GENERATION in other.roles])


def moves(workers: Collection[Candidate], now: float) -> Iterator[Move]:
    """Under `lend_idle_workers`."""
    contexts = [worker for worker in workers if worker.roles == {Role.CONTEXT}]
    generations = [worker for worker in workers if worker.roles == {Role.GENERATION}]
    if not (contexts and generations):
        yield from returns(workers)
        return
    for worker in generations:
        decoding = sum(flight.stage is Stage.DECODING for flight in worker.streams) / worker.limits.max_batch_size
        if decoding <= _IDLE_SEATS:
            yield from _borrow_prompts(worker, contexts)
        elif decoding > _BUSY_SEATS:
            yield from _return_prompts(worker, contexts)
    for worker in contexts:
        own = [flight for flight in worker.prompts if flight.stage is Stage.PREFILLING]
        is_behind = sum(flight.uncomputed_tokens for flight in own) > worker.limits.max_num_tokens
        if not own and len(worker.streams) < worker.limits.max_batch_size:
            yield from borrow_streams(worker, generations)
        elif not own or is_behind or any(now - flight.since > _LONGEST_OWN_WAIT_SECONDS for flight in own):
            yield from _return_streams(worker, generations)


def _borrow_prompts(idle: Candidate, contexts: list[Candidate]) -> Iterator[Move]:
    """About a step's worth: the oldest prompts that their worker's current step cannot have reached."""
    busiest, ahead = max(contexts, key=lambda worker: worker.backlog.tokens), 0
    for flight in list(busiest.prompts) if idle.backlog.tokens < idle.limits.max_num_tokens else ():
        is_cheaper_there = flight.uncached_on(idle) - flight.uncomputed_tokens > ahead
        if ahead >= busiest.limits.max_num_tokens and not is_cheaper_there and can_finish(idle, flight):
            yield flight, Route(None, idle, Priority.BORROWED)
            if idle.backlog.tokens >= idle.limits.max_num_tokens:
                return
        elif flight.stage is not Stage.RESERVING:  # those wait for a seat, and not for this worker
            ahead += flight.uncomputed_tokens


def _return_prompts(busy: Candidate, contexts: list[Candidate]) -> Iterator[Move]:
    for flight in [flight for flight in busy.prompts if flight.route.priority is Priority.BORROWED]:
        freest = min(contexts, key=lambda worker: worker.backlog.tokens)
        if flight.can_be_handed_over and can_prefill(freest, flight):
            yield flight, Route(freest, busy, Priority.RESUMED)


def borrow_streams(idle: Candidate, generations: list[Candidate]) -> Iterator[Move]:
    """Until both have as many. The youngest go first, so those that still wait for a seat do."""
    busiest, limits = max(generations, key=lambda worker: len(worker.streams)), idle.limits
    if len(busiest.streams) < len(idle.streams) + 2:
        return
    room = _LENT_POOL * limits.pool_blocks * limits.tokens_per_block - sum(map(_most_tokens, idle.streams))
    seats = _LENT_SEATS * limits.max_batch_size - sum(map(_width, idle.streams))
    is_full = len(busiest.streams) > busiest.limits.max_batch_size
    for flight in reversed(list(busiest.streams)):
        if len(busiest.streams) < len(idle.streams) + 2 or seats < 1:
            return
        fits = _width(flight) <= seats and _most_tokens(flight) <= room and can_finish(idle, flight)
        if not fits or flight.tokens_left < _WORTH_MOVING_TOKENS:
            continue
        if flight.stage is Stage.RESERVING and is_full and not flight.has_tokens:
            yield flight, Route(None, idle)
        elif flight.stage is Stage.DECODING and can_send_kv(flight):
            yield flight, Route(busiest, idle, Priority.RESUMED)
        else:
            continue
        room, seats = room - _most_tokens(flight), seats - _width(flight)


def _return_streams(busy: Candidate, generations: list[Candidate]) -> Iterator[Move]:
    for flight in [flight for flight in busy.streams if flight.request.params.max_tokens > 1]:
        if able := [worker for worker in generations if can_finish(worker, flight)]:
            freest = min(able, key=lambda worker: len(worker.streams))
            splits = can_send_kv(flight) or (flight.can_be_handed_over and not flight.has_tokens)
            yield flight, Route(busy if splits else None, freest, Priority.RESUMED)


def _width(flight: Flight) -> int:
    return flight.request.params.beam_width or flight.request.params.n


def _most_tokens(flight: Flight) -> int:
    return len(flight.request.prompt) + _width(flight) * flight.request.params.max_tokens
