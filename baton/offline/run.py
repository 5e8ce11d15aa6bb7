"""One prompt's way through the engine. The engine's thread writes it, and the caller's reads it."""

import queue
import threading
import time

from baton.engine.processors import Processor
from baton.errors import RequestError
from baton.frontend.transcript import Piece, Transcript
from baton.offline.results import Ending, Output, Result, as_rows


class Run:
    def __init__(self, choices: int, listener: "queue.Queue[Run] | None") -> None:
        self.transcript: Transcript | None = None  # None if it was refused
        self.processors: list[Processor] = []
        self.pieces: list[Piece] = []  # only ever appended to
        self.error: RequestError | None = None
        self.has_ended = threading.Event()
        self._choices = choices
        self._listener = listener
        self._submitted = time.perf_counter()
        self._first_token_seconds: float | None = None
        self._seconds = 0.0

    def add(self, piece: Piece) -> None:
        if not self.pieces:
            self._first_token_seconds = time.perf_counter() - self._submitted
        self.pieces.append(piece)
        self._tell()

    def end(self, error: RequestError | None = None) -> None:
        self.error, self._seconds = error, time.perf_counter() - self._submitted
        self.has_ended.set()
        self._tell()

    def result(self) -> Result:
        self.has_ended.wait()
        ending: Ending = "error" if self.error else "cancelled"
        error, transcript = str(self.error) if self.error else None, self.transcript
        has_logprobs = transcript is not None and transcript.request.params.logprobs is not None
        outputs = [Output.of(piece, has_logprobs, ending) for piece in Piece.join(self.pieces, self._choices)]
        if transcript is None:
            return Result(outputs, error)
        request, has_prompt = transcript.request, bool(self.pieces)
        scores = [
            None if token.logprob is None else dict([(token.id, token.logprob), *token.top_logprobs])
            for token in transcript.prompt_scores
        ]
        return Result(
            outputs,
            error,
            request.given_prompt,
            request.params.seed,
            transcript.cached_tokens,
            [None, *scores] if has_prompt and request.params.prompt_logprobs is not None else None,
            as_rows(transcript.context_logits, len(request.prompt)) if has_prompt else None,
            self._first_token_seconds,
            self._seconds,
            request.label,
        )

    def _tell(self) -> None:
        if self._listener:
            self._listener.put(self)
