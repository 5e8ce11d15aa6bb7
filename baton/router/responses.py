"""Answers and errors in the shapes of the OpenAI API."""

import hashlib
import json
import time
from typing import Any

from baton.errors import RequestError
from baton.frontend.transcript import Piece, Transcript
from baton.protocol.request import Token
from baton.router import logprobs
from baton.router.bodies import Body, ChatBody, CompletionBody
from baton.router.generation import Arrived
from baton.text.detokenizer import Detokenizer
from baton.text.reply import CallPart

Json = dict[str, Any]
# ASCII only: some clients take U+2028 and the like for the end of a line.
_as_json = json.JSONEncoder(separators=(",", ":")).encode


def error_json(error: RequestError) -> Json:
    kind = (
        "server_error"
        if error.status >= 500
        else "rate_limit_error"
        if error.status == 429
        else "invalid_request_error"
    )
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def as_event(data: Json) -> bytes:
    return f"data: {_as_json(data)}\n\n".encode()


class Formatter:
    """Writes the answer to one HTTP request, whole or event by event."""

    def __init__(self, body: Body, transcripts: list[Transcript], model_name: str, numerics_id: str) -> None:
        self.streams = body.stream
        self._body = body
        self._transcripts = transcripts
        self._is_chat = isinstance(body, ChatBody)
        self._echoes = isinstance(body, CompletionBody) and body.echo
        self._generated = 0
        self._echoed_chars: dict[int, int] = {}  # of each choice that has begun
        self._calling: set[int] = set()
        self._open_choices = len(transcripts) * body.n
        request, chat_kind = transcripts[0].request, "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{request.label}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": numerics_id,
            "seed": request.params.seed,
        }
        self._event_start = f'data: {_as_json(self._head)[:-1]},"choices":['

    def is_slow_to_write(self, arrived: Arrived) -> bool:
        """Whether other streams would notice."""
        has_prompts = self._echoes or self._body.prompt_logprobs is not None
        return len(arrived) > 256 or (has_prompts and len(self._echoed_chars) < len(self._transcripts) * self._body.n)

    def whole(self, arrived: Arrived) -> bytes:
        by_prompt: list[list[Piece]] = [[] for _ in self._transcripts]
        for prompt, piece in arrived:
            by_prompt[prompt].append(piece)
        # One choice at a time, since the encoder holds the GIL.
        choices = [
            _as_json(self._choice(prompt, piece))
            for prompt, pieces in enumerate(by_prompt)
            for piece in Piece.join(pieces, self._body.n)
        ]
        return f'{_as_json({**self._head, "usage": self._usage()})[:-1]},"choices":[{",".join(choices)}]}}'.encode()

    def events(self, arrived: Arrived) -> bytes:
        usage = self._body.stream_options.include_usage
        ending = '],"usage":null}\n\n' if usage else "]}\n\n"
        events = [f"{self._event_start}{_as_json(self._choice(*each))}{ending}".encode() for each in arrived]
        if usage and not self._open_choices:
            events.append(as_event({**self._head, "choices": [], "usage": self._usage()}))
        return b"".join(events)

    def _choice(self, prompt: int, piece: Piece) -> Json:
        body, transcript, index = self._body, self._transcripts[prompt], prompt * self._body.n + piece.choice
        is_first = index not in self._echoed_chars
        self._echoed_chars.setdefault(index, 0)
        self._generated += len(piece.tokens)
        self._open_choices -= piece.finish_reason is not None
        choice: Json = {"index": index, "finish_reason": piece.finish_reason, "stop_reason": piece.stop_reason}
        choice |= (
            self._chat(index, piece, is_first) if self._is_chat else self._completion(prompt, index, piece, is_first)
        )
        if body.prompt_logprobs is not None and is_first and piece.choice == 0:
            choice["prompt_logprobs"] = logprobs.for_prompt(
                transcript.tokenizer, transcript.prompt_scores, body.prompt_logprobs
            )
        if body.return_token_ids:
            choice["token_ids"] = [token.id for token in piece.tokens]
        return choice

    def _chat(self, index: int, piece: Piece, is_first: bool) -> Json:
        reply, (transcript,) = piece.reply, self._transcripts
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = reply.content or (None if reply.calls or reply.reasoning else "")
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            self._calling.add(index)
            message["tool_calls"] = [self._call(index, part) for part in reply.calls]
        choice: Json = {"delta": message} if self._body.stream else {"message": {**message, "refusal": None}}
        has_logprobs = transcript.request.params.logprobs is not None
        choice["logprobs"] = logprobs.for_chat(transcript.tokenizer, piece.tokens) if has_logprobs else None
        if piece.finish_reason == "stop" and index in self._calling and not isinstance(piece.stop_reason, str):
            choice["finish_reason"] = "tool_calls"
        return choice

    def _call(self, index: int, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self._body.stream else {}
        if part.name is None:
            return {**call, "function": {"arguments": part.arguments}}
        # The same request and seed give the same ids too.
        request = self._transcripts[0].request
        digest = hashlib.sha256(repr((request.prompt, request.params.seed, index, part.index)).encode()).hexdigest()
        function = {"name": part.name, "arguments": part.arguments}
        return {**call, "id": f"call_{digest[:24]}", "type": "function", "function": function}

    def _completion(self, prompt: int, index: int, piece: Piece, is_first: bool) -> Json:
        transcript = self._transcripts[prompt]
        text, tokens, offsets = "", [], list[int]()
        if self._echoes and is_first:
            text, offsets = self._echo(prompt)
            tokens = [Token("", 0, transcript.request.prompt[0]), *transcript.prompt_scores]
            self._echoed_chars[index] = len(text)
        if (count := transcript.request.params.logprobs) is None:
            return {"text": text + piece.text, "logprobs": None}
        offsets += [self._echoed_chars[index] + offset for offset in piece.offsets]
        return {
            "text": text + piece.text,
            "logprobs": logprobs.for_completion(transcript.tokenizer, tokens + piece.tokens, offsets, count),
        }

    def _echo(self, prompt: int) -> tuple[str, list[int]]:
        """The prompt's text as it was sent, less what was truncated, and where each of its tokens begins."""
        assert isinstance(self._body, CompletionBody)
        given, transcript = self._body.prompt[prompt], self._transcripts[prompt]
        tokens = transcript.request.given_prompt
        if isinstance(given, str):
            virtual = table.rows if (table := transcript.request.prompt_table) else 0
            every = transcript.tokenizer.offsets(given, self._body.add_special_tokens is not False)
            kept = every[virtual - len(tokens) :]
            start = kept[0] if len(kept) < len(every) else 0
            return given[start:], [0] * virtual + [offset - start for offset in kept]
        detokenizer, parts, offsets = Detokenizer([]), [], []
        for position, token in enumerate(tokens, 1):
            offsets.append(detokenizer.decoded_chars)
            parts.append(detokenizer.push(transcript.spelled(token), position == len(tokens)))
        return "".join(parts), offsets

    def _usage(self) -> Json:
        prompt = sum(len(transcript.request.given_prompt) for transcript in self._transcripts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in self._transcripts)},
        }
