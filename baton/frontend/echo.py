"""A prompt as `echo` gives it back."""

from typing import NamedTuple

from baton.protocol.request import Request
from baton.text.detokenizer import Detokenizer
from baton.text.tokenizer import Tokenizer


class Echo(NamedTuple):
    text: str  # as it was sent, less what was truncated
    offsets: list[int]  # where each of its tokens begins


def echo_of(prompt: str | list[int], request: Request, tokenizer: Tokenizer, add_special_tokens: bool) -> Echo:
    tokens = request.given_prompt
    if isinstance(prompt, str):
        virtual = request.prompt_table.rows if request.prompt_table else 0
        kept, is_truncated = tokenizer.offsets(prompt, add_special_tokens, len(tokens) - virtual)
        start = kept[0] if is_truncated else 0
        return Echo(prompt[start:], [0] * virtual + [offset - start for offset in kept])
    detokenizer, parts, offsets = Detokenizer([]), [], []
    for position, token in enumerate(tokens, 1):
        offsets.append(detokenizer.decoded_chars)
        is_virtual = token >= len(tokenizer.token_bytes)
        parts.append(detokenizer.push(b"" if is_virtual else tokenizer.spelling(token), position == len(tokens)))
    return Echo("".join(parts), offsets)
