"""Runs a job from the command line, from its start or from where an earlier run stopped."""

import asyncio
import contextlib
import hashlib
import json
import signal
import sqlite3
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from baton.api.model_facts import ModelFacts
from baton.batches.lines import JobChoices, Line
from baton.batches.models import (
    Cards,
    ModelChanged,
    Server,
    Unavailable,
    check_unchanged,
    pins_of,
    read_cards,
    wait_until_ready,
)
from baton.batches.results import Counts, ResultWriter
from baton.batches.runner import JobRunner, window_for
from baton.batches.store import describe_disk_error
from baton.batches.work_list import Contents, WorkList
from baton.errors import SetupError
from baton.evals.launch import run_until_signal
from baton.evals.output import progress, say
from baton.evals.targets import Target
from baton.files import expand_home
from baton.offline.chat_formats import stop_markers, stop_parameters
from baton.offline.job.folder import JobFolder, Manifest
from baton.offline.job.inputs import JobInputs
from baton.offline.job.server import reach_server
from baton.offline.prompt_lines import FIRST_SEED, PromptLine, describe_unread
from baton.processes import stop_signals

PATIENCE_SECONDS = 300.0  # for a cluster that has stopped answering
_PROGRESS_SECONDS = 0.2
_GO_ON = "--resume goes on from here"
_INTERRUPTED = f"Interrupted; {_GO_ON}."


@dataclass(frozen=True)
class JobOptions:
    target: Target  # its `model` is MODEL, if that was given with --url
    resumes: bool
    overwrites: bool
    defaults: dict[str, Any]  # the parameters that flags give
    chat: str
    images: tuple[str, ...]
    max_new_tokens: int  # of a plain prompt
    max_session_tokens: int | None
    metrics: bool

    def answer_flags(self) -> dict[str, Any]:
        flags = {"max_new_tokens" if key == "max_tokens" else key: value for key, value in self.defaults.items()}
        return flags | {"chat": self.chat, "image": list(map(_digest_of_image, self.images))}


def _digest_of_image(name: str) -> str:
    with contextlib.suppress(OSError, ValueError), expand_home(name).open("rb") as file:
        return hashlib.sha256(file.read(1 << 30)).hexdigest()
    return hashlib.sha256(ascii(name).encode()).hexdigest()  # a URL


@contextlib.contextmanager
def _ending_at_a_signal() -> Iterator[None]:
    """Ends by an exception, so that the scratch copies of the input and the results are removed."""

    def end(number: int, _: object) -> None:
        say(_INTERRUPTED)
        sys.exit(128 + number)

    with contextlib.ExitStack() as stack:
        for number in stop_signals():
            stack.callback(signal.signal, number, signal.signal(number, end))
        yield


def run_job(entries: Iterable[PromptLine], folder: JobFolder, options: JobOptions) -> int:
    """Returns the exit code."""
    try:
        with folder.locked(), contextlib.closing(WorkList(folder.work_list, is_new=True)) as work:
            manifest = folder.manifest_for(options.answer_flags(), options.resumes, options.overwrites)
            choices = JobChoices(FIRST_SEED, manifest.clock, options.defaults)
            inputs = JobInputs(choices, options.chat, options.images, options.max_new_tokens)
            with _ending_at_a_signal():
                contents = work.fill(inputs.lines(entries))
                if manifest.total:
                    folder.check_input(work, manifest.total, contents.total)
            if inputs.unread_keys:
                say(describe_unread(inputs.unread_keys))
            job = _Job(folder, options, manifest, inputs, work, contents)
            seconds, ran = run_until_signal(job.run(), _INTERRUPTED)
            with _ending_at_a_signal():
                counts, tokens = folder.put_in_order(work)
    except (OSError, sqlite3.Error) as error:
        raise SetupError(f"cannot write beside {folder.results}: {describe_disk_error(error)}; {_GO_ON}") from None
    except Unavailable as error:
        raise SetupError(f"{error}; {_GO_ON}") from None
    if counts.failed:
        say(f"baton: {counts.failed:,} request(s) failed; each one's `error` in {folder.results} says why")
    if options.metrics:
        print(f"{counts.finished:,} request(s): {counts.completed:,} completed, {counts.failed:,} failed")
        print(f"this run: {ran:,} in {seconds:.2f} s, {ran / seconds:.1f} a second")
        print(f"prompt tokens: {tokens['input'] - tokens['cached']:,} computed, {tokens['cached']:,} cached")
        print(f"generated tokens: {tokens['output']:,}")
    return int(bool(counts.failed))


@dataclass
class _Job:
    folder: JobFolder
    options: JobOptions
    manifest: Manifest
    inputs: JobInputs
    work: WorkList
    contents: Contents

    async def run(self) -> tuple[float, int]:
        """Returns how long the requests took, and how many there were."""
        async with reach_server(self.options.target, self.folder.log) as server:
            names = self._served_names(*await read_cards(server))
            facts = await wait_until_ready(server, names.values(), PATIENCE_SECONDS, _on_wait)
            names = self._begin_or_resume(names, facts)
            if self.options.defaults and facts and all(each.product != "text" for each in facts.values()):
                say("baton: the model generates no text, so the flags for sampling and length have no effect")
            plain = facts[names[""]] if self.inputs.has_prompts else None
            stops = await self._prepare_for_prompts(server, names[""], plain) if plain else {}
            counts = self.work.note_results(self.folder.results)
            await server.open_connections(min(window_for(facts), self.contents.total - counts.finished))
            began, before = time.perf_counter(), counts.finished
            with contextlib.closing(ResultWriter(self.folder.results, counts)) as writer:
                pending = self._pending(names, plain, stops)
                runner = JobRunner(server, pins_of(facts), pending, writer, PATIENCE_SECONDS, _on_wait)
                await self._with_progress(runner, counts)
            return time.perf_counter() - began, counts.finished - before

    def _served_names(self, cards: Cards, bases: list[str]) -> dict[str, str]:
        """Returns the model that answers for each name in the input. The name of a line that gives none is empty."""
        target, asked = self.options.target, [name for name in self.contents.models if name]
        if target.model and target.model not in cards:
            raise SetupError(f"{target.url} serves {', '.join(map(repr, cards))}, not {target.model!r}")
        chosen = target.model if target.url else bases[0]
        names = {name: name for name in asked if name in cards}
        if asked and not names:
            if not chosen:
                problem = f"the input is for {asked[0]!r}, and {target.url} serves {', '.join(map(repr, cards))}"
                raise SetupError(f"{problem}; give one of those as MODEL to run it there")
            say(f"baton: the input is for {asked[0]!r}, which is not served, so {chosen!r} answers it")
            names = dict.fromkeys(asked, chosen)
        if None in self.contents.models:
            if not chosen and any(cards[name] != cards[bases[0]] for name in bases):
                raise SetupError(f"{target.url} serves {', '.join(map(repr, bases))}; give one of those as MODEL")
            names[""] = chosen or bases[0]
        return names

    def _begin_or_resume(self, names: dict[str, str], facts: dict[str, ModelFacts]) -> dict[str, str]:
        """Returns the `names` that the job began with. A model may have another path or name by now."""
        manifest, now = self.manifest, pins_of(facts)
        length = min((each.max_seq_len for each in facts.values()), default=0)
        is_length_given = self.options.max_session_tokens is not None
        if not manifest.total:
            manifest.max_seq_len, manifest.is_length_given = length, is_length_given
            manifest.total, manifest.models = self.contents.total, {asked: now[name] for asked, name in names.items()}
            self.folder.begin(manifest, self.work)
        try:
            for asked, pin in manifest.models.items():
                if asked not in names:
                    raise ModelChanged(f"the model {asked!r} is no longer served")
                check_unchanged({names[asked]: pin}, now)
            manifest.check_length(length, is_length_given)
        except ModelChanged as error:
            raise SetupError(f"cannot resume {self.folder.results.name}: {error}") from None
        return {asked: names[asked] for asked in manifest.models}

    async def _prepare_for_prompts(self, server: Server, name: str, model: ModelFacts) -> dict[str, list[Any]]:
        """Says how the model will take the plain prompts, and returns the stop parameters of --chat."""
        if self.options.chat != "0" and model.product == "text" and not model.has_chat_template:
            say("baton: the model has no chat template, so prompts are continued as raw text")
        if self.inputs.has_own_images and not model.takes_images:
            say("baton: the model takes no images, so the input's have no effect")
        ids = {}
        for marker in stop_markers(self.options.chat):
            question = json.dumps({"model": name, "prompt": marker, "add_special_tokens": False}).encode()
            tokens = json.loads((await server.call("/tokenize", question))[1]).get("tokens", ())
            ids[marker] = tokens[0] if len(tokens) == 1 else None
        return stop_parameters(self.options.chat, ids.get, say)

    def _pending(
        self, names: dict[str, str], plain: ModelFacts | None, stops: dict[str, list[Any]]
    ) -> Iterator[tuple[int, Line]]:
        for index, line in self.work.pending():
            if plain and not (line.url or line.problem):
                line = self.inputs.as_request(index, line, plain, stops)
            if not line.problem and (name := names.get(line.model or "")):
                line.model = name
            yield index, line

    async def _with_progress(self, runner: JobRunner, counts: Counts) -> None:
        running = asyncio.create_task(runner.run())
        with progress("", self.contents.total, "request", counts.finished) as bar:
            try:
                while not running.done():
                    await asyncio.wait([running], timeout=_PROGRESS_SECONDS)
                    bar.set_postfix_str(f"{counts.failed} failed" if counts.failed else "", refresh=False)
                    bar.update(counts.finished - bar.n)
            finally:
                running.cancel()
                await asyncio.wait([running])
        running.result()


def _on_wait(cause: str) -> None:
    say(f"baton: waiting for up to {PATIENCE_SECONDS:g} s, since {cause}")
