"""Turns the inputs of `baton generate` into a job's lines. A plain prompt becomes a request once the model is known."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from baton.api.bodies import Json
from baton.api.model_facts import ModelFacts
from baton.batches.lines import (
    LINE_KEYS,
    JobChoices,
    Line,
    bad_line,
    digest_of,
    name_in,
    read_line,
    sort_key,
    with_request,
)
from baton.errors import RequestError, SetupError, printable
from baton.frontend.parameters import Parameters
from baton.frontend.sampling_defaults import wants_draw
from baton.offline.images import with_images_inline
from baton.offline.prompt_lines import MOST_NAMED_KEYS, PromptLine


@dataclass
class JobInputs:
    choices: JobChoices
    chat: str
    images: tuple[str, ...]  # of every prompt
    max_new_tokens: int  # of a plain prompt
    has_prompts: bool = False
    has_own_images: bool = False
    unread_keys: set[str] = field(default_factory=set)

    def lines(self, entries: Iterable[PromptLine]) -> Iterator[tuple[Line, bytes]]:
        """Yields each entry's line and sort key."""
        for index, entry in enumerate(entries):
            place, number = printable(entry.place), re.search(r" ([0-9]+)$", entry.place)
            at = place, int(number[1]) if number else 1
            if not entry.batch_line:
                yield self._plain_line(entry, *at, index)
            elif self.images or self.chat != "model":
                flag = "--image" if self.images else "--chat"
                raise SetupError(f"{flag} is for plain prompts, and {place} is in OpenAI's batch format")
            else:
                self._note_unread(entry.batch_line.keys() - LINE_KEYS)
                yield read_line(entry.batch_line, *at, index, self.choices)

    def _plain_line(self, entry: PromptLine, place: str, line_number: int, index: int) -> tuple[Line, bytes]:
        custom_id = None
        try:
            custom_id = name_in({"custom_id": entry.custom_id}, "custom_id")
            if entry.problem:
                raise RequestError(entry.problem)
            custom_id, given = custom_id or f"prompt-{index}", [entry.prompt, entry.parameters, entry.images]
            line = Line(place, line_number, custom_id, digest_of(custom_id, given, _digest_of_images(entry)))
            line.body = json.dumps([*given, str(entry.folder)]).encode()
            key = sort_key(entry.parameters | {"system": entry.images, "prompt": entry.prompt})
        except RequestError as error:
            return bad_line(place, line_number, str(error), self.choices, custom_id), b""
        self.has_prompts, self.has_own_images = True, self.has_own_images or bool(entry.images)
        self._note_unread({*entry.unread_keys} - {"custom_id"})
        return line, key

    def _note_unread(self, keys: set[str]) -> None:
        if len(self.unread_keys) < MOST_NAMED_KEYS:
            self.unread_keys |= keys

    def as_request(self, index: int, line: Line, model: ModelFacts, stops: dict[str, list[Any]]) -> Line:
        """Gives a plain prompt's line the request that `baton generate` would run for it without --output."""
        prompt, parameters, images, folder = json.loads(line.body)
        entry = PromptLine(line.place, prompt, images=images, folder=Path(folder))
        try:
            if model.product == "embeddings":
                return with_request(line, "/v1/embeddings", {"input": prompt, **parameters}, index, self.choices)
            wraps_text = self.chat != "0" and model.has_chat_template
            prompt = with_images_inline(entry.full_prompt(self.images, wraps_text, model.takes_images))
            body = self._parameters(parameters, model, stops)
            if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
                return with_request(line, "/v1/chat/completions", body | {"messages": prompt}, index, self.choices)
            return with_request(line, "/v1/completions", body | {"prompt": prompt}, index, self.choices)
        except RequestError as error:
            line.problem = str(error)
            return line

    def _parameters(self, own: Json, model: ModelFacts, stops: dict[str, list[Any]]) -> Json:
        body = {"max_tokens": self.max_new_tokens} | self.choices.defaults | own
        checked = Parameters.checked(body, strict=False)  # a table's numbers may be text
        body |= {key: value for key in body if isinstance(value := getattr(checked, key, None), int | float)}
        if not (model.has_sampling_defaults or wants_draw(checked)):
            body.setdefault("temperature", 0.0)
        return body | {key: [*getattr(checked, key), *more] for key, more in stops.items() if more}


def _digest_of_images(entry: PromptLine) -> str:
    """A resumed job must notice a changed picture too. One that cannot be read fails when its line runs."""
    with contextlib.suppress(RequestError):
        if entry.images or isinstance(entry.prompt, list):
            return digest_of(with_images_inline(entry.full_prompt((), wraps_text=True, takes_own_images=True)))
    return ""
