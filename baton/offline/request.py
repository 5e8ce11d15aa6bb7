"""One prompt's way through the engine. The engine's thread writes it, and the caller's reads it."""

import queue
import threading
import time

from baton.engine.processors import LogitsProcessor
from baton.errors import RequestError
from baton.frontend.output_processor import OutputEvent, OutputProcessor
from baton.offline.results import Ending, Output, Result, as_rows


class OfflineRequest:
    def __init__(self, choices: int, listener: "queue.Queue[OfflineRequest] | None") -> None:
        self.output_processor: OutputProcessor | None = None  # None if it was refused
        self.processors: list[LogitsProcessor] = []
        self.pieces: list[OutputEvent] = []  # only ever appended to
        self.error: RequestError | None = None
        self.has_ended = threading.Event()
        self._choices = choices
        self._listener = listener
        self._submitted = time.perf_counter()
        self._first_token_seconds: float | None = None
        self._seconds = 0.0

    def add(self, piece: OutputEvent) -> None:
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
        error, output_processor = str(self.error) if self.error else None, self.output_processor
        has_logprobs = output_processor is not None and output_processor.request.params.logprobs is not None
        outputs = [Output.of(piece, has_logprobs, ending) for piece in OutputEvent.join(self.pieces, self._choices)]
        if output_processor is None:
            return Result(outputs, error)
        request, has_prompt = output_processor.request, bool(self.pieces)
        scores = [
            None if token.logprob is None else dict([(token.id, token.logprob), *token.top_logprobs])
            for token in output_processor.prompt_scores
        ]
        return Result(
            outputs,
            error,
            request.given_prompt,
            request.params.seed,
            output_processor.cached_tokens,
            [None, *scores] if has_prompt and request.params.prompt_logprobs is not None else None,
            as_rows(output_processor.context_logits, len(request.prompt)) if has_prompt else None,
            self._first_token_seconds,
            self._seconds,
            request.label,
        )

    def _tell(self) -> None:
        if self._listener:
            self._listener.put(self)
