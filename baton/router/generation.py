"""Carries one request through the lifecycle, for the task that answers it."""

import asyncio
from collections.abc import AsyncGenerator

from baton.errors import RequestError
from baton.frontend.transcript import Piece, Transcript
from baton.protocol.request import Failure, PromptNews, Token
from baton.router.lifecycle import Lifecycle


async def generate(lifecycle: Lifecycle, transcript: Transcript) -> AsyncGenerator[list[Piece], None]:
    """Yields the pieces that have arrived since it was last asked. Closing it frees the request on the workers."""
    if transcript.request.params.max_tokens == 0:
        yield transcript.without_tokens()
        return
    arrivals: asyncio.Queue[Token | PromptNews | Failure] = asyncio.Queue()  # n and max_tokens bound it
    flight = lifecycle.submit(transcript.request, arrivals.put_nowait)
    pieces: list[Piece] = []
    try:
        while transcript.open_choices:
            if pieces and arrivals.empty():
                yield pieces
                pieces = []
            match await arrivals.get():
                case Token() as token if piece := transcript.on_token(token):
                    pieces.append(piece)
                    if piece.stop_string:
                        lifecycle.end_choice(flight, piece.choice)
                case PromptNews() as news:
                    transcript.on_prompt(news)
                case Failure(message=message, status=status):
                    if pieces:
                        yield pieces
                    raise RequestError(message, status=status)
    finally:
        lifecycle.cancel(flight)
    yield pieces
