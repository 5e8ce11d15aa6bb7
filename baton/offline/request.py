"""One prompt's request in this process. The engine's thread adds its events, and the caller's thread reads them."""

import queue
import threading
import time

from baton.engine.processors import LogitsProcessor
from baton.errors import RequestError
from baton.frontend.output_processor import OutputEvent, OutputProcessor
from baton.models.lora_file import LoraFile
from baton.offline.results import Ending, Output, Result, as_rows
from baton.protocol.request import Pixels

Listener = queue.Queue[tuple["OfflineRequest", OutputEvent | None]]  # gets each event of a request, then None


class OfflineRequest:
    def __init__(
        self, choices: int, listener: Listener | None, output_processor: OutputProcessor | None = None
    ) -> None:
        self.output_processor = output_processor  # None if the request was refused
        self.processors: list[LogitsProcessor] = []
        self.adapter: LoraFile | None = None
        self.pixels: Pixels = {}  # until it ends
        self.events: list[OutputEvent] = []  # only ever appended to
        self.error: RequestError | None = None
        self.has_ended = threading.Event()
        self._choices = choices
        self._listener = listener
        self._submitted = time.perf_counter()
        self._first_token_seconds: float | None = None
        self._seconds = 0.0

    @property
    def has_logprobs(self) -> bool:
        return self.output_processor is not None and self.output_processor.request.params.logprobs is not None

    def add(self, event: OutputEvent) -> None:
        if not self.events:
            self._first_token_seconds = time.perf_counter() - self._submitted
        self.events.append(event)
        if self._listener:
            self._listener.put((self, event))

    def end(self, error: RequestError | None = None) -> None:
        self.error, self._seconds = error, time.perf_counter() - self._submitted
        self.pixels = {}
        self.has_ended.set()
        if self._listener:
            self._listener.put((self, None))

    def result(self) -> Result:
        self.has_ended.wait()
        ending: Ending = "error" if self.error else "cancelled"
        error, output_processor = str(self.error) if self.error else None, self.output_processor
        outputs = [Output.of(each, self.has_logprobs, ending) for each in OutputEvent.join(self.events, self._choices)]
        if output_processor is None:
            return Result(outputs, error)
        request, has_prompt = output_processor.request, bool(self.events)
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
