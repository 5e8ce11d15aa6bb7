"""One request's tokens, as pieces of text."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field

from baton.errors import RequestError
from baton.protocol.request import Failure, FinishReason, Request, Token
from baton.router.lifecycle import Lifecycle
from baton.text.detokenizer import Detokenizer
from baton.text.tokenizer import Tokenizer


@dataclass
class Piece:
    """A stretch of an answer: one token's worth when streamed, or all of it."""

    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token begins in the answer's text
    finish_reason: FinishReason | None = None
    stop_string: str | None = None

    @staticmethod
    def join(pieces: Sequence["Piece"]) -> "Piece":
        return Piece(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            [offset for piece in pieces for offset in piece.offsets],
            pieces[-1].finish_reason,
            pieces[-1].stop_string,
        )


async def generate(
    lifecycle: Lifecycle, tokenizer: Tokenizer, request: Request, stop_strings: Sequence[str]
) -> AsyncGenerator[list[Piece], None]:
    """Yields the pieces that have arrived since it was last asked. Closing it frees the request on the workers."""
    if request.params.max_tokens == 0:
        yield [Piece(finish_reason="length")]
        return
    arrivals: asyncio.Queue[Token | Failure] = asyncio.Queue()  # max_tokens bounds it
    detokenizer = Detokenizer(stop_strings)
    flight = lifecycle.submit(request, arrivals.put_nowait)
    try:
        pieces: list[Piece] = []
        while True:
            token = await arrivals.get()
            if isinstance(token, Failure):
                if pieces:
                    yield pieces
                raise RequestError(token.message, status=token.status)
            offset = detokenizer.decoded_chars
            spelled = b"" if token.id in tokenizer.stop_tokens else tokenizer.token_bytes[token.id]
            text = detokenizer.push(spelled, last=token.finish_reason is not None)
            reason = "stop" if detokenizer.stopped_by else token.finish_reason
            pieces.append(Piece(text, [token], [offset], reason, detokenizer.stopped_by))
            if reason:
                break
            if arrivals.empty():
                yield pieces
                pieces = []
    finally:
        lifecycle.cancel(flight)
    yield pieces
