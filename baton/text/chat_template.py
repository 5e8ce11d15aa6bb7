"""Renders a conversation with the model's own template, in a sandbox."""

import contextlib
import json
import re
import secrets
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2

from baton.errors import RequestError, SetupError, first_line
from baton.files import expand_home, read_json_object, read_text
from baton.text.image_marks import MarkedImage, has_marks, split_marks
from baton.text.sandbox import TemplateSandbox
from baton.text.tokenizer import special_token_names

_MAX_TEMPLATE_BYTES = 1 << 20
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_PARAM = "chat_template_kwargs"
_SLOT = f"<image {secrets.token_hex(16)}>"
CLOCK = "strftime_now"  # the templates' clock function. A request variable of this name fixes its time


class ChatTemplate:
    def __init__(self, folder: Path, override: str | None = None, name: str = "default", placeholder: str = "") -> None:
        """`override` is a template's text, or the path of a file that holds one. Without it, `name` picks one.

        `placeholder` is what the model's templates write for an image.
        """
        self._special_tokens = special_token_names(folder)
        environment = TemplateSandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        source = _read_source(folder, name) if override is None else _read_override(override)
        self.source, self.exists = source or "", source is not None
        # The template is made to write a slot instead, which no text of a user's can be taken for.
        self._places_images = bool(source and placeholder and placeholder in source)
        source = source.replace(placeholder, _SLOT) if source and self._places_images else source
        try:
            self._template = None if source is None else environment.from_string(_without_training_marks(source))
        except jinja2.TemplateSyntaxError as error:
            which = f"the chat template in {folder}" if override is None else "chat_template"
            raise SetupError(f"{which} is not valid, at line {error.lineno}: {first_line(error)}") from None
        self._needs_parts = False
        if self._places_images:  # some such templates write nothing of a content that is not a list
            with contextlib.suppress(RequestError):
                self._needs_parts = True
                self._needs_parts = "probe_text" not in self._write([{"role": "user", "content": "probe_text"}])

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: dict[str, Any] | None = None,
    ) -> str:
        """Returns the prompt. Each image's mark is where the template has put that image."""
        images: list[MarkedImage] = []
        shaped = [self._with_slots(message, images) for message in messages]
        text = self._write(shaped, tools, add_generation_prompt, variables)
        if not images:
            return text
        if len(texts := text.split(_SLOT)) != len(images) + 1:
            problem = f"the model's chat template writes {len(texts) - 1} of the {len(images)} images"
            raise RequestError(f"{problem}; put them in the user's messages", "messages")
        return "".join(f"{text}{image}" for text, image in zip(texts, [*images, ""], strict=True))

    def _with_slots(self, message: dict[str, Any], images: list[MarkedImage]) -> dict[str, Any]:
        """Returns the message as the template takes it, and adds its images to `images`."""
        content = message.get("content")
        if not (isinstance(content, str) and (self._needs_parts or has_marks(content))):
            return message
        parts = [part for part in split_marks(content) if part] or [""]
        images += (part for part in parts if isinstance(part, MarkedImage))
        if not self._places_images:
            return {**message, "content": "".join(part if isinstance(part, str) else _SLOT for part in parts)}
        typed = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        return {**message, "content": typed}

    def _write(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: dict[str, Any] | None = None,
    ) -> str:
        if self._template is None:
            raise RequestError("this model has no chat template; send a plain prompt, or set chat_template", "messages")
        fixed = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        given = dict(variables or {})
        if taken := fixed.keys() & given.keys():
            raise RequestError(f"{min(taken)} is a parameter of its own, not a template variable", _PARAM)
        if CLOCK in given:
            try:
                given[CLOCK] = datetime.fromisoformat(given[CLOCK]).strftime
            except (TypeError, ValueError):
                raise RequestError(f"{CLOCK} must be a time like 2025-01-31T12:00", _PARAM) from None
        try:
            return self._template.render({"documents": None, **self._special_tokens, **given, **fixed})
        except Exception as error:  # a template is a program, and may raise anything
            problem = "the model's chat template refused the messages"
            raise RequestError(problem, "messages", private=first_line(error)) from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _read_override(given: str) -> str:
    return given if re.search(r"\{[{%]", given) else read_text(expand_home(given), _MAX_TEMPLATE_BYTES)


def _read_source(folder: Path, name: str) -> str | None:
    if (folder / TEMPLATE_FILES[name]).exists():
        return read_text(folder / TEMPLATE_FILES[name], _MAX_TEMPLATE_BYTES)
    if (folder / TEMPLATE_FILES["default"]).exists():  # it replaces all the templates of the older files
        return None
    source = read_json_object(folder / "tokenizer_config.json", optional=True).get("chat_template")
    source = source or read_json_object(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(source, list):
        source = {entry.get("name"): entry.get("template") for entry in source}
    source = (source if isinstance(source, dict) else {"default": source}).get(name)
    return source if isinstance(source, str) else None


def _without_training_marks(source: str) -> str:
    """Turn `generation` blocks into plain `with` blocks: they only mark the assistant's text for training."""
    return re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
