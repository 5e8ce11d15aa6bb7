"""Carries the prompts of one HTTP request through the lifecycle, for the task that answers it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable

from baton.errors import RequestError
from baton.frontend.transcript import Piece, Transcript, violation_error
from baton.protocol.request import Failure, PromptNews, Token
from baton.router.lifecycle import Lifecycle

Arrived = list[tuple[int, Piece]]  # each with its prompt's index
_MOST_AT_ONCE = 256  # then the other streams get a turn


async def generate(
    lifecycle: Lifecycle, transcripts: list[Transcript], find_violation: Callable[[str, str], Awaitable[str | None]]
) -> AsyncGenerator[Arrived, None]:
    """Yields the pieces that have arrived since it was last asked. Closing it frees the requests on the workers."""
    arrivals: asyncio.Queue[tuple[int, Token | PromptNews | Failure]] = asyncio.Queue()  # n and max_tokens bound it

    def deliver_as(index: int) -> Callable[[Token | PromptNews | Failure], None]:
        return lambda outcome: arrivals.put_nowait((index, outcome))

    flights = [lifecycle.submit(each.request, deliver_as(index)) for index, each in enumerate(transcripts)]
    open_choices = sum(len(transcript.open_choices) for transcript in transcripts)
    pieces: Arrived = []
    try:
        while open_choices:
            if pieces and (arrivals.empty() or len(pieces) == _MOST_AT_ONCE):
                yield pieces
                pieces = []
                if not arrivals.empty():
                    await asyncio.sleep(0)
            match await arrivals.get():
                case index, Token() as token if piece := transcripts[index].on_token(token):
                    if piece.finish_reason:
                        open_choices -= 1
                        lifecycle.end_choice(flights[index], piece.choice)
                    for schema, answer in piece.to_validate:
                        if problem := await find_violation(schema, answer):
                            raise violation_error(problem)
                    pieces.append((index, piece))
                case index, PromptNews() as news:
                    transcripts[index].on_prompt(news)
                case _, Failure(message=message, status=status):
                    raise RequestError(message, status=status)
    except RequestError:
        if pieces:
            yield pieces
        raise
    finally:
        for flight in flights:
            lifecycle.cancel(flight)
    yield pieces
