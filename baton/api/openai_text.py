"""What OpenAI's completions and chat formats share: the body's fields, choices, usage and the stream's frames."""

import json
import time
from abc import abstractmethod
from functools import partial
from typing import Any

from pydantic import Field

from baton.api.adapter import ModelAdapter, ModelBody
from baton.api.bodies import Json
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputEvent, OutputProcessor
from baton.frontend.parameters import MAX_PROCESSORS, Name, Parameters
from baton.frontend.prompt_tables import table_from_base64
from baton.frontend.sampling_defaults import DEFAULTED_KEYS
from baton.frontend.strict import OpenObject
from baton.protocol.request import Token
from baton.router.generation import Arrived
from baton.text.tokenizer import Tokenizer

# ASCII only: some clients take U+2028 and the like for the end of a line.
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_as_json = _ENCODER.encode
_MOST_LOGPROBS_AT_ONCE = 20_000
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class StreamOptions(OpenObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # the usage so far, in every chunk


class TextBody(ModelBody, Parameters):
    logits_processors: list[Name] = Field([], max_length=MAX_PROCESSORS)
    prompt_embedding_table: str | None = None  # safetensors, in base64
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def http_arguments(self, width: int) -> dict[str, Any]:
        """Returns the arguments of `InputProcessor.begin` that HTTP spells in its own way."""
        table = self.prompt_embedding_table
        return {
            "table": None if table is None else table_from_base64(table, width),
            "logits_processors": tuple(name.lower() for name in self.logits_processors),
        }


class TextAdapter(ModelAdapter):
    product = "text"
    whole_object: str  # the `object` of an answer
    chunk_object: str
    writes_prompts = False  # whether a choice opens with its prompt's text or scores, which takes long to write

    def __init__(self, body: TextBody, input_processor: InputProcessor, limits: WorkerLimits, numerics_id: str) -> None:
        super().__init__(body, input_processor, limits, numerics_id)
        self.streams, self._stream_options, self._n = body.stream, body.stream_options, body.n
        self._prompt_logprobs, self._returns_token_ids = body.prompt_logprobs, body.return_token_ids
        self.writes_prompts |= body.prompt_logprobs is not None
        self._generated = 0
        self._begun: set[int] = set()  # indices of choices
        self._open_choices = len(self.output_processors) * body.n
        self._head: Json = {
            "id": self.id_prefix + self.request_id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.model_name,
            "system_fingerprint": numerics_id,
        }
        seeds = [each.request.params.seed for each in self.output_processors]
        # A chunk has the seed of its own prompt. Either form can be sent back as it is.
        self._chunk_starts = [f'data: {_as_json({**self._head, "seed": seed})[:-1]},"choices":[' for seed in seeds]
        self._head["seed"] = seeds if len(set(seeds)) > 1 else seeds[0]

    @abstractmethod
    def choice_fields(self, prompt: int, index: int, event: OutputEvent, is_first: bool) -> Json:
        """Returns the fields of choice `index` that are particular to the format."""

    def is_slow_to_write(self, arrived: Arrived) -> bool:
        return len(arrived) > 256 or (self.writes_prompts and len(self._begun) < len(self.output_processors) * self._n)

    def write_whole(self, arrived: Arrived) -> bytes:
        by_prompt: list[list[OutputEvent]] = [[] for _ in self.output_processors]
        for prompt, event in arrived:
            by_prompt[prompt].append(event)
        # One choice at a time, since the encoder holds the GIL.
        choices = [
            self._choice_json(prompt, whole)
            for prompt, events in enumerate(by_prompt)
            for whole in OutputEvent.join(events, self._n)
        ]
        return f'{_as_json({**self._head, "usage": self._usage()})[:-1]},"choices":[{",".join(choices)}]}}'.encode()

    def write_events(self, arrived: Arrived) -> bytes:
        options, chunks = self._stream_options, []
        ending = '],"usage":null}\n\n' if options.include_usage else "]}\n\n"
        for prompt, event in arrived:
            choice = self._choice_json(prompt, event)
            if options.continuous_usage_stats:
                ending = f'],"usage":{_as_json(self._usage())}}}\n\n'
            chunks.append(f"{self._chunk_starts[prompt]}{choice}{ending}".encode())
        if options.include_usage and not self._open_choices:
            chunks.append(_as_chunk({**self._head, "choices": [], "usage": self._usage()}))
        return b"".join(chunks)

    def write_end(self, error: RequestError | None) -> bytes:
        return (_as_chunk(self.error_json(error)) if error else b"") + b"data: [DONE]\n\n"

    def pin_choices(self, sent: Json, body: TextBody) -> None:
        super().pin_choices(sent, body)
        requests = [each.request for each in self.output_processors]
        first, sent["seed"] = requests[0], self._head["seed"]
        sent |= {key: getattr(first.params, key) for key in DEFAULTED_KEYS if sent.get(key) is None}
        if variables := body.chat_template_kwargs:  # with the time, if the template prints that
            sent["chat_template_kwargs"] = variables
        if body.max_tokens is None and len({request.params.max_tokens for request in requests}) == 1:
            sent["max_tokens"] = first.params.max_tokens
        if body.truncate_prompt_tokens == -1 and not (first.prompt_table or first.source_tokens):
            sent["truncate_prompt_tokens"] = max(len(request.prompt) for request in requests)
        for key in self.late_choices():
            sent.pop(key, None)

    def late_choices(self) -> Json:
        if grammar := self.output_processors[0].request.grammar:
            return {"guided_decoding_backend": grammar.backend, "guided_decoding_lenient": grammar.lenient}
        return {}

    def _choice_json(self, prompt: int, event: OutputEvent) -> str:
        output_processor, index = self.output_processors[prompt], prompt * self._n + event.choice
        scored = len(event.tokens)
        if is_first := index not in self._begun:
            self._begun.add(index)
            scored += len(output_processor.prompt_scores)
        self._generated += len(event.tokens)
        if event.finish_reason:
            self._open_choices -= 1
        choice: Json = {"index": index, "finish_reason": event.finish_reason, "stop_reason": event.stop_reason}
        choice |= self.choice_fields(prompt, index, event, is_first)
        if self._prompt_logprobs is not None and is_first and event.choice == 0:
            choice["prompt_logprobs"] = _prompt_logprobs(output_processor, self._prompt_logprobs)
        if self._returns_token_ids:
            choice["token_ids"] = [token.id for token in event.tokens]
        params = output_processor.request.params
        if scored * max(params.logprobs or 0, params.prompt_logprobs or 0) > _MOST_LOGPROBS_AT_ONCE:
            return "".join(_ENCODER.iterencode(choice))  # slower, but the fast encoder holds the GIL to its end
        return _as_json(choice)

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self.prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in self.output_processors)},
        }


def token_name(tokenizer: Tokenizer, token_id: int) -> str:
    """Returns a token's text. A part of a character is spelled as bytes, so that no two tokens share a name."""
    spelling = tokenizer.spelling(token_id)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _prompt_logprobs(output_processor: OutputProcessor, count: int) -> list[Json | None]:
    """Returns each prompt position's log-probabilities by token id, with the prompt's own token first."""
    name = partial(token_name, output_processor.tokenizer)

    def entry(token: Token) -> Json:
        listed = [(token.id, token.logprob), *token.top_logprobs[:count]]
        return {str(other): {"logprob": finite(value), "decoded_token": name(other)} for other, value in listed}

    return [None, *(None if token.logprob is None else entry(token) for token in output_processor.prompt_scores)]


def _as_chunk(data: Json) -> bytes:
    return f"data: {_as_json(data)}\n\n".encode()
