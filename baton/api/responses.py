"""Answers and errors in the shapes of the OpenAI API."""

import hashlib
import json
import time
from typing import Any

from baton.api import logprobs
from baton.api.bodies import Body, ChatBody, CompletionBody
from baton.errors import RequestError
from baton.frontend.output_processor import OutputEvent, OutputProcessor
from baton.protocol.request import Token
from baton.router.generation import Arrived
from baton.text.reply import CallPart

Json = dict[str, Any]
# ASCII only: some clients take U+2028 and the like for the end of a line.
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_as_json = _ENCODER.encode
_MOST_LOGPROBS_AT_ONCE = 20_000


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

    def __init__(self, body: Body, output_processors: list[OutputProcessor], model_name: str, numerics_id: str) -> None:
        self.streams = body.stream
        self._body = body
        self._output_processors = output_processors
        self._is_chat = isinstance(body, ChatBody)
        self._echoes = isinstance(body, CompletionBody) and body.echo
        self._prompt_tokens = sum(len(output_processor.request.given_prompt) for output_processor in output_processors)
        self._generated = 0
        self._echoed_chars: dict[int, int] = {}  # of each choice that has begun
        self._calling: set[int] = set()
        self._open_choices = len(output_processors) * body.n
        request, chat_kind = output_processors[0].request, "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{request.label}",
            "object": chat_kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": numerics_id,
        }
        seeds = [output_processor.request.params.seed for output_processor in output_processors]
        # An event has the seed of its own prompt. Either form can be sent back as it is.
        self._event_starts = [f'data: {_as_json({**self._head, "seed": seed})[:-1]},"choices":[' for seed in seeds]
        self._head["seed"] = seeds if len(set(seeds)) > 1 else seeds[0]

    def is_slow_to_write(self, arrived: Arrived) -> bool:
        """Whether other streams would notice."""
        has_prompts = self._echoes or self._body.prompt_logprobs is not None
        return len(arrived) > 256 or (
            has_prompts and len(self._echoed_chars) < len(self._output_processors) * self._body.n
        )

    def whole(self, arrived: Arrived) -> bytes:
        by_prompt: list[list[OutputEvent]] = [[] for _ in self._output_processors]
        for prompt, piece in arrived:
            by_prompt[prompt].append(piece)
        # One choice at a time, since the encoder holds the GIL.
        choices = [
            self._written(prompt, piece)
            for prompt, pieces in enumerate(by_prompt)
            for piece in OutputEvent.join(pieces, self._body.n)
        ]
        return f'{_as_json({**self._head, "usage": self._usage()})[:-1]},"choices":[{",".join(choices)}]}}'.encode()

    def events(self, arrived: Arrived) -> bytes:
        options, events = self._body.stream_options, []
        ending = '],"usage":null}\n\n' if options.include_usage else "]}\n\n"
        for prompt, piece in arrived:
            choice = self._written(prompt, piece)
            if options.continuous_usage_stats:
                ending = f'],"usage":{_as_json(self._usage())}}}\n\n'
            events.append(f"{self._event_starts[prompt]}{choice}{ending}".encode())
        if options.include_usage and not self._open_choices:
            events.append(as_event({**self._head, "choices": [], "usage": self._usage()}))
        return b"".join(events)

    def _written(self, prompt: int, piece: OutputEvent) -> str:
        """A choice's JSON. The fast encoder holds the GIL to its end, so many log-probabilities get the slow one."""
        output_processor, scored = self._output_processors[prompt], len(piece.tokens)
        if prompt * self._body.n + piece.choice not in self._echoed_chars:
            scored += len(output_processor.prompt_scores)
        params, choice = output_processor.request.params, self._choice(prompt, piece)
        is_large = scored * max(params.logprobs or 0, params.prompt_logprobs or 0) > _MOST_LOGPROBS_AT_ONCE
        return "".join(_ENCODER.iterencode(choice)) if is_large else _as_json(choice)

    def _choice(self, prompt: int, piece: OutputEvent) -> Json:
        body, output_processor, index = (
            self._body,
            self._output_processors[prompt],
            prompt * self._body.n + piece.choice,
        )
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
                output_processor.tokenizer, output_processor.prompt_scores, body.prompt_logprobs
            )
        if body.return_token_ids:
            choice["token_ids"] = [token.id for token in piece.tokens]
        return choice

    def _chat(self, index: int, piece: OutputEvent, is_first: bool) -> Json:
        reply, (output_processor,) = piece.reply, self._output_processors
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = reply.content or (None if reply.calls or reply.reasoning else "")
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            self._calling.add(index)
            message["tool_calls"] = [self._call(index, part) for part in reply.calls]
        choice: Json = {"delta": message} if self._body.stream else {"message": {**message, "refusal": None}}
        has_logprobs = output_processor.request.params.logprobs is not None
        choice["logprobs"] = logprobs.for_chat(output_processor.tokenizer, piece.tokens) if has_logprobs else None
        if piece.finish_reason == "stop" and index in self._calling and not isinstance(piece.stop_reason, str):
            choice["finish_reason"] = "tool_calls"
        return choice

    def _call(self, index: int, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self._body.stream else {}
        if part.name is None:
            return {**call, "function": {"arguments": part.arguments}}
        # The same request and seed give the same ids too.
        request = self._output_processors[0].request
        digest = hashlib.sha256(repr((request.prompt, request.params.seed, index, part.index)).encode()).hexdigest()
        function = {"name": part.name, "arguments": part.arguments}
        return {**call, "id": f"call_{digest[:24]}", "type": "function", "function": function}

    def _completion(self, prompt: int, index: int, piece: OutputEvent, is_first: bool) -> Json:
        output_processor = self._output_processors[prompt]
        text, tokens, offsets = "", [], list[int]()
        if self._echoes and is_first:
            assert isinstance(self._body, CompletionBody)
            text, offsets = self._body.echo_of(prompt)
            tokens = [Token("", 0, output_processor.request.prompt[0]), *output_processor.prompt_scores]
            self._echoed_chars[index] = len(text)
        if (count := output_processor.request.params.logprobs) is None:
            return {"text": text + piece.text, "logprobs": None}
        offsets = offsets + [self._echoed_chars[index] + offset for offset in piece.offsets]
        return {
            "text": text + piece.text,
            "logprobs": logprobs.for_completion(output_processor.tokenizer, tokens + piece.tokens, offsets, count),
        }

    def _usage(self) -> Json:
        prompt = self._prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in self._output_processors)},
        }
