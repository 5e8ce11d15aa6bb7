"""The chat formats that `baton generate --chat` can put in place of a model's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ChatFormat:
    template: str
    stops: tuple[str, ...]


CHAT_FORMATS = {
    "llama3": ChatFormat(
        "<|begin_of_text|>{% for m in messages %}"
        "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>"
        "{% endfor %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}",
        ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    ),
    # Gemma has no system role: that text opens the first turn.
    "gemma": ChatFormat(
        "{% set skip = (messages[0].role == 'system') | int %}<bos>{% for m in messages[skip:] %}"
        "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{{ messages[0].content ~ '\\n\\n' if skip and loop.first }}{{ m.content | trim }}<end_of_turn>\n"
        "{% endfor %}<start_of_turn>model{{ '\\n' }}",
        ("<end_of_turn>", "<eos>"),
    ),
}


def stop_markers(chat: str) -> tuple[str, ...]:
    return CHAT_FORMATS[chat].stops if chat in CHAT_FORMATS else ()


def stop_parameters(chat: str, id_of: Callable[[str], int | None], say: Callable[[str], None]) -> dict[str, list[Any]]:
    """Returns a format's stop parameters. A marker that is not one of the tokens is matched as text."""
    markers = stop_markers(chat)
    tokens = {marker: id_of(marker) for marker in markers}
    if markers and tokens[markers[0]] is None:
        say(f"baton: the tokenizer has no {markers[0]}; is --chat {chat} this model's format?")
    return {
        "stop_token_ids": [token for token in tokens.values() if token is not None],
        "stop": [marker for marker, token in tokens.items() if token is None],
    }
