"""What OpenAI's completions and chat formats share: the body's fields, choices, usage and the stream's frames."""

import time
from abc import abstractmethod
from functools import partial

from baton.api.bodies import Json
from baton.api.generating import ENCODER, GeneratingAdapter, GeneratingBody, as_json, finite, token_name
from baton.api.routed_experts import as_base64_npy, check_repeated_experts
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputEvent, OutputProcessor
from baton.frontend.strict import OpenObject
from baton.protocol.request import Token
from baton.router.generation import Arrived

_MOST_LOGPROBS_AT_ONCE = 20_000


class StreamOptions(OpenObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # the usage so far, in every chunk


class TextBody(GeneratingBody):
    stream_options: StreamOptions = StreamOptions()
    return_tokens_as_token_ids: bool = False  # in log-probabilities


class TextAdapter(GeneratingAdapter):
    whole_object: str  # the `object` of an answer
    chunk_object: str
    writes_prompts = False  # whether a choice opens with its prompt's text or scores, which takes long to write
    has_prompt_at_top = False  # whether the prompt's ids and scores stand beside the choices, as in vLLM's chats

    def __init__(self, body: TextBody, input_processor: InputProcessor, limits: WorkerLimits, numerics_id: str) -> None:
        super().__init__(body, input_processor, limits, numerics_id)
        self._stream_options, self._n, self._prompt_logprobs = body.stream_options, body.n, body.prompt_logprobs
        self.writes_prompts |= body.prompt_logprobs is not None or body.return_routed_experts
        check_repeated_experts(self.output_processors)
        self._generated, self.names_tokens_by_id = 0, body.return_tokens_as_token_ids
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
        # A chunk has the seed of its own prompt.
        self._chunk_starts = [f'data: {as_json({**self._head, "seed": seed})[:-1]},"choices":[' for seed in seeds]
        self._head["seed"] = self.seed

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
        head = as_json({**self._head, "usage": self.usage()})[:-1]
        if self.has_prompt_at_top and self.returns_token_ids:
            head += f',"prompt_token_ids":{as_json(self.output_processors[0].request.given_prompt)}'
        if self.has_prompt_at_top and self._prompt_logprobs is not None:
            entries = _prompt_logprobs(self.output_processors[0], self._prompt_logprobs)
            head += f',"prompt_logprobs":{"".join(ENCODER.iterencode(entries))}'
        return f'{head},"choices":[{",".join(choices)}]}}'.encode()

    def write_events(self, arrived: Arrived) -> bytes:
        options, chunks = self._stream_options, []
        ending = '],"usage":null}\n\n' if options.include_usage else "]}\n\n"
        for prompt, event in arrived:
            choice = self._choice_json(prompt, event)
            if options.continuous_usage_stats:
                ending = f'],"usage":{as_json(self.usage())}}}\n\n'
            chunks.append(f"{self._chunk_starts[prompt]}{choice}{ending}".encode())
        if options.include_usage and not self._open_choices:
            chunks.append(_as_chunk({**self._head, "choices": [], "usage": self.usage()}))
        return b"".join(chunks)

    def write_end(self, error: RequestError | None) -> bytes:
        return (_as_chunk(self.error_json(error)) if error else b"") + b"data: [DONE]\n\n"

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
        if self.returns_token_ids:
            choice["token_ids"] = [token.id for token in event.tokens]
            if not self.has_prompt_at_top and not self.streams:
                choice["prompt_token_ids"] = output_processor.request.given_prompt
        if event.routed_experts is not None:
            choice["routed_experts"] = as_base64_npy(event.routed_experts)
        params = output_processor.request.params
        if scored * max(params.logprobs or 0, params.prompt_logprobs or 0) > _MOST_LOGPROBS_AT_ONCE:
            return "".join(ENCODER.iterencode(choice))  # slower, but the fast encoder holds the GIL to its end
        return as_json(choice)

    def usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self.prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in self.output_processors)},
        }


def _prompt_logprobs(output_processor: OutputProcessor, count: int) -> list[Json | None]:
    """Returns each prompt position's log-probabilities by token id, with the prompt's own token first.

    That token has a rank only if it is among the `count` likeliest.
    """
    name = partial(token_name, output_processor.tokenizer)

    def entry(token: Token) -> Json:
        listed = [(None, (token.id, token.logprob)), *enumerate(token.top_logprobs[:count], 1)]
        return {
            str(other): {"logprob": finite(value), "rank": rank, "decoded_token": name(other)}
            for rank, (other, value) in listed
        }

    return [None, *(None if token.logprob is None else entry(token) for token in output_processor.prompt_scores)]


def _as_chunk(data: Json) -> bytes:
    return f"data: {as_json(data)}\n\n".encode()
