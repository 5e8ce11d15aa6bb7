"""Log-probabilities in the shapes of the OpenAI API."""

from collections.abc import Sequence

from baton.api.bodies import Json
from baton.protocol.request import Token
from baton.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def for_chat(tokenizer: Tokenizer, tokens: Sequence[Token]) -> Json:
    def entry(token_id: int, logprob: float | None) -> Json:
        return {
            "token": _name(tokenizer, token_id),
            "logprob": _finite(logprob),
            "bytes": list(tokenizer.spelling(token_id)),
        }

    content = [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*other) for other in token.top_logprobs]}
        for token in tokens
    ]
    return {"content": content, "refusal": None}


def for_completion(tokenizer: Tokenizer, tokens: Sequence[Token], offsets: list[int], count: int) -> Json:
    """Returns a completion's `logprobs`. A prompt's first token has none, and nor has a virtual token."""

    def alternatives(token: Token) -> Json | None:
        listed = [*token.top_logprobs[:count], (token.id, token.logprob)]
        return None if token.logprob is None else {_name(tokenizer, other): _finite(value) for other, value in listed}

    return {
        "tokens": [_name(tokenizer, token.id) for token in tokens],
        "token_logprobs": [None if token.logprob is None else _finite(token.logprob) for token in tokens],
        "top_logprobs": [alternatives(token) for token in tokens],
        "text_offset": offsets,
    }


def for_prompt(tokenizer: Tokenizer, scores: Sequence[Token], count: int) -> list[Json | None]:
    """Returns `prompt_logprobs`: for each position, entries by token id, with the prompt's own token first."""

    def entry(token: Token) -> Json | None:
        listed = [(token.id, token.logprob), *token.top_logprobs[:count]]
        described = {str(i): {"logprob": _finite(value), "decoded_token": _name(tokenizer, i)} for i, value in listed}
        return None if token.logprob is None else described

    return [None, *map(entry, scores)]


def _name(tokenizer: Tokenizer, token_id: int) -> str:
    """Returns a token's text. A part of a character is spelled as bytes, so that no two tokens share a name."""
    spelling = tokenizer.spelling(token_id)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
