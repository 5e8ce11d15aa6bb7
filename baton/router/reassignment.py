"""Which requests should move because a worker has a new role, or is new. Each move is made before the next."""

from collections.abc import Callable, Collection, Iterator

from baton.router import lending
from baton.router.candidate import Candidate
from baton.router.flight import Flight, Route, Stage
from baton.router.placement import can_finish, can_prefill
from baton.router.settings import Role


def _is_unbegun_handoff(flight: Flight) -> bool:
    return flight.stage in (Stage.RESERVING, Stage.PREFILLING) and not flight.has_offered


def moves(
    changed: Candidate, workers: Collection[Candidate], route: Callable[[Flight], Route | None]
) -> Iterator[lending.Move]:
    """The streams of a worker that no longer generates are left to `lending`, which looks for them at every tick."""
    # Under the old roles and the new together, two full workers could wait for each other's seats.
    for flight in dict.fromkeys([*changed.prompts, *changed.streams]):
        if _is_unbegun_handoff(flight) and (new := route(flight)):
            yield flight, new
    if peers := [worker for worker in workers if worker.roles == changed.roles and worker is not changed]:
        if changed.roles == {Role.CONTEXT}:
            yield from _share_prompts(changed, max(peers, key=lambda worker: worker.backlog.tokens))
        elif changed.roles == {Role.GENERATION}:
            yield from _share_seats(changed, max(peers, key=lambda worker: len(worker.streams)))
            yield from lending.borrow_streams(changed, peers)


def _share_prompts(new: Candidate, busiest: Candidate) -> Iterator[lending.Move]:
    """The youngest, until both queues are as long. The oldest is being computed."""
    taken, spare_tokens = [], (busiest.backlog.tokens - new.backlog.tokens) / 2
    for flight in reversed(list(busiest.prompts)[1:]):
        is_movable = _is_unbegun_handoff(flight) and not flight.has_tokens and flight.route.generation is not new
        if is_movable and can_prefill(new, flight):
            if (spare_tokens := spare_tokens - flight.uncached_on(new)) < 0:
                break
            taken.append(flight)
    for flight in reversed(taken):
        yield flight, Route(new, flight.route.generation, flight.route.priority)


def _share_seats(new: Candidate, busiest: Candidate) -> Iterator[lending.Move]:
    """Those that wait for a seat have nothing to bring along."""
    for flight in list(busiest.streams):
        if len(busiest.streams) < len(new.streams) + 2:
            return
        is_seatless = flight.stage is Stage.RESERVING and not flight.has_tokens
        if is_seatless and flight.route.context is not new and can_finish(new, flight):
            yield flight, Route(flight.route.context, new, flight.route.priority)
