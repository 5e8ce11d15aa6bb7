"""Answers and errors in the shapes of the OpenAI API."""

import time
from typing import Any

from baton.errors import RequestError
from baton.frontend.transcript import Piece, Transcript
from baton.protocol.request import Token
from baton.router.bodies import Body, ChatBody

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def error_json(error: RequestError) -> Json:
    kind = (
        "server_error"
        if error.status >= 500
        else "rate_limit_error"
        if error.status == 429
        else "invalid_request_error"
    )
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class Formatter:
    """Writes one request's answer, whole or chunk by chunk."""

    def __init__(self, body: Body, transcript: Transcript, model_name: str, numerics_id: str) -> None:
        self._body = body
        self._transcript = transcript
        self._request = request = transcript.request
        self._tokenizer = transcript.tokenizer
        self._is_chat = isinstance(body, ChatBody)
        self._generated = 0
        self._begun: set[int] = set()
        self._open_choices = request.params.n
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{request.id}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": numerics_id,
            "seed": request.params.seed,
        }

    def whole(self, pieces: list[Piece]) -> Json:
        choices = [self._choice(piece) for piece in Piece.join(pieces, self._request.params.n)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def chunks(self, piece: Piece) -> list[Json]:
        chunk = {**self._head, "choices": [self._choice(piece)]}
        if not self._body.stream_options.include_usage:
            return [chunk]
        self._open_choices -= piece.finish_reason is not None
        closing = [] if self._open_choices else [{**self._head, "choices": [], "usage": self._usage()}]
        return [{**chunk, "usage": None}, *closing]

    def _choice(self, piece: Piece) -> Json:
        choice: Json = {"index": piece.choice}
        if not self._is_chat:
            choice["text"] = piece.text
        elif not self._body.stream:
            choice["message"] = {"role": "assistant", "content": piece.text, "refusal": None}
        else:
            role = {} if piece.choice in self._begun else {"role": "assistant"}
            choice["delta"] = {**role, "content": piece.text}
        if self._request.params.prompt_logprobs is not None and piece.choice == 0 and 0 not in self._begun:
            choice["prompt_logprobs"] = [None, *map(self._prompt_logprobs, self._transcript.prompt_scores)]
        self._begun.add(piece.choice)
        self._generated += len(piece.tokens)
        choice["logprobs"] = None
        if self._request.params.logprobs is not None:
            choice["logprobs"] = self._chat_logprobs(piece) if self._is_chat else self._completion_logprobs(piece)
        choice.update(finish_reason=piece.finish_reason, stop_reason=piece.stop_string)
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in piece.tokens]
        return choice

    def _usage(self) -> Json:
        prompt = len(self._request.prompt)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._transcript.cached_tokens},
        }

    def _prompt_logprobs(self, token: Token) -> Json | None:
        """By token id, the prompt's own token first."""
        if token.logprob is None:
            return None
        return {
            str(other): {"logprob": _finite(logprob), "decoded_token": self._name(other)}
            for other, logprob in [(token.id, token.logprob), *token.top_logprobs]
        }

    def _chat_logprobs(self, piece: Piece) -> Json:
        def entry(token_id: int, logprob: float | None) -> Json:
            spelling = self._tokenizer.spelling(token_id)
            return {"token": self._name(token_id), "logprob": _finite(logprob), "bytes": list(spelling)}

        content = [
            {**entry(token.id, token.logprob), "top_logprobs": [entry(*other) for other in token.top_logprobs]}
            for token in piece.tokens
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, piece: Piece) -> Json:
        def alternatives(token: Token) -> Json:
            return {
                self._name(other): _finite(logprob)
                for other, logprob in [*token.top_logprobs, (token.id, token.logprob)]
            }

        return {
            "tokens": [self._name(token.id) for token in piece.tokens],
            "token_logprobs": [_finite(token.logprob) for token in piece.tokens],
            "top_logprobs": [alternatives(token) for token in piece.tokens],
            "text_offset": piece.offsets,
        }

    def _name(self, token_id: int) -> str:
        """Parts of a character are spelled out as bytes, so that two of them never share a name."""
        spelling = self._tokenizer.spelling(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
