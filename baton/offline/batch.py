"""Runs the prompts of `baton generate`, and streams each answer into its file."""

import contextlib
import queue
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from baton.errors import RequestError, printable
from baton.frontend.output_processor import OutputEvent
from baton.offline.chat_formats import CHAT_FORMATS, stop_parameters
from baton.offline.local_model import LocalModel
from baton.offline.output_files import OutputFile, Outputs
from baton.offline.params import SamplingParams
from baton.offline.prompt_lines import FIRST_SEED, PromptLine, describe_unread
from baton.offline.report import ReportLine, describe_generations, describe_totals
from baton.offline.request import Listener, OfflineRequest

_WAKE_SECONDS = 0.1  # to notice an interrupt


@dataclass(frozen=True)
class BatchOptions:
    model: str
    settings: dict[str, Any]
    sampling: dict[str, Any]  # the flags that were given
    prompt_rounds: int
    chat: str  # "model", "0", or one of CHAT_FORMATS
    max_new_tokens: int
    max_decode_sequences: int
    flush_every: int
    metrics: bool
    images: tuple[str, ...] = ()  # of every prompt


def run_batch(entries: list[PromptLine], outputs: Outputs, options: BatchOptions) -> int:
    """Loads the model, runs every prompt, prints the report and returns the exit code."""
    torch.set_num_threads(1)  # torch only loads the weights; its idle threads would spin beside ours
    settings = dict(options.settings)
    if options.chat in CHAT_FORMATS:
        settings["chat_template"] = CHAT_FORMATS[options.chat].template
    if unread := {key for entry in entries for key in entry.unread_keys}:
        _say(describe_unread(unread))
    total = len(entries) * options.prompt_rounds
    _say(f"Loading {options.model}")
    local = LocalModel(options.model, settings, "command line")
    engine = local.driver.engine
    if not local.input_processor.images and any(entry.images for entry in entries):
        _say("baton: the model takes no images, so the input's have no effect")
    with contextlib.closing(local.driver):
        batch, start = _Batch(local, outputs, options, total), time.perf_counter()
        with batch.catching_interrupts():
            for first in range(0, total, len(entries)):
                batch.run_round(deque(enumerate(entries, first)))
    lines = sorted(batch.lines, key=lambda line: line.number)
    failed = [line for line in lines if line.problem]
    for line in failed:
        _say(f"baton: prompt {line.number} ({line.place}) failed: {line.problem}")
    if options.metrics:
        print(describe_generations(lines))
        print(describe_totals(lines, total - len(lines), engine, time.perf_counter() - start))
    return 128 + batch.interrupt if batch.interrupt else int(bool(failed))


class _Batch:
    """Feeds prompts to the engine as batch slots come free, so that a time to first token includes no queueing."""

    def __init__(self, local: LocalModel, outputs: Outputs, options: BatchOptions, total: int) -> None:
        self.lines: list[ReportLine] = []
        self.interrupt = 0  # the signal's number
        self._model = local
        self._outputs = outputs
        self._options = options
        self._running: dict[OfflineRequest, tuple[ReportLine, OutputFile]] = {}
        self._updates = Listener()
        self._wraps_text = options.chat != "0" and "default" in local.input_processor.templates
        for note in local.notes:
            _say(f"baton: {note}")
        if options.chat != "0" and not self._wraps_text:
            _say("baton: the model has no chat template, so prompts are continued as raw text")
        local.input_processor.sampling_defaults.prefer_greedy()
        self._format_stops = stop_parameters(options.chat, local.input_processor.tokenizer.id_of, _say)
        self._tokens = 0
        interval = 0.1 if sys.stderr.isatty() else 10  # a log needs few lines
        self._bar = tqdm(total=total, unit="prompt", mininterval=interval, miniters=0, smoothing=0)

    @contextlib.contextmanager
    def catching_interrupts(self) -> Iterator[None]:
        """Catches SIGINT and SIGTERM. The first signal winds the batch down, and a second ends the process."""

        def on_signal(number: int, _: object) -> None:
            self.interrupt = number
            signal.signal(number, signal.SIG_DFL)

        with self._bar, contextlib.ExitStack() as afterwards:
            for number in (signal.SIGINT, signal.SIGTERM):
                afterwards.callback(signal.signal, number, signal.signal(number, on_signal))
            yield

    def run_round(self, waiting: deque[tuple[int, PromptLine]]) -> None:
        while self._running or (waiting and not self.interrupt):
            if self.interrupt:
                self._model.driver.cancel(list(self._running))
            elif free := min(len(waiting), self._options.max_decode_sequences - len(self._running)):
                self._start([waiting.popleft() for _ in range(free)])
            with contextlib.suppress(queue.Empty):
                self._write(*self._updates.get(bool(self._running), _WAKE_SECONDS))
            self._bar.update(len(self.lines) - self._bar.n)

    def _params(self, number: int, entry: PromptLine) -> SamplingParams:
        """Returns a prompt's own parameters over the flags. With no seed from either, each generation has its own."""
        if entry.problem or entry.batch_line:
            raise RequestError(entry.problem or "a line in OpenAI's batch format needs --output")
        params = SamplingParams(**{"seed": FIRST_SEED + number, **self._options.sampling, **entry.parameters})
        return params.model_copy(update={key: [*getattr(params, key), *own] for key, own in self._format_stops.items()})

    def _start(self, starting: list[tuple[int, PromptLine]]) -> None:
        work, states = [], []
        for number, entry in starting:
            try:
                params = self._params(number, entry)
                prompt = entry.full_prompt(
                    self._options.images, self._wraps_text, bool(self._model.input_processor.images)
                )
            except RequestError as error:
                self.lines.append(ReportLine(number, entry.place, str(error)))
                continue
            work.append((prompt, params))
            file = OutputFile(self._outputs, number, self._options.flush_every)
            states.append((ReportLine(number, entry.place), file))
        requests = self._model.submit(work, self._updates, self._options.max_new_tokens)
        self._running.update(zip(requests, states, strict=True))

    def _write(self, request: OfflineRequest, event: OutputEvent | None) -> None:
        line, file = self._running[request]
        if event:
            file.add(event.text)
            self._tokens += 1
            self._bar.set_postfix_str(f"{self._tokens} tokens", refresh=False)
            if file.problem:
                self._model.driver.cancel([request])
            return
        result = request.result()
        # The limit ends free text as it was asked to, but leaves a format unfinished.
        has_format = request.output_processor and request.output_processor.request.grammar
        endings = ("stop",) if has_format else ("stop", "length")
        file.flush(is_whole=not result.error and result.outputs[0].finish_reason in endings)
        line.record(result, file)
        self.lines.append(line)
        del self._running[request]


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
