"""What all the formats that generate text share: the body's fields, and how a chat becomes a request."""

import json
from datetime import datetime
from typing import Any

from pydantic import Field

from baton.api.adapter import ModelAdapter, ModelBody
from baton.api.bodies import Json
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.messages import ChatMessage, ToolOptions
from baton.frontend.output_processor import OutputProcessor
from baton.frontend.parameters import MAX_PROCESSORS, Name, Parameters
from baton.frontend.prompt_tables import table_from_base64
from baton.frontend.sampling_defaults import DEFAULTED_KEYS
from baton.protocol.request import Token
from baton.text.chat_template import CLOCK
from baton.text.tokenizer import Tokenizer

# ASCII only: some clients take U+2028 and the like for the end of a line.
ENCODER = json.JSONEncoder(separators=(",", ":"))
as_json = ENCODER.encode
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class GeneratingBody(ModelBody, Parameters):
    logits_processors: list[Name] = Field([], max_length=MAX_PROCESSORS)
    prompt_embedding_table: str | None = None  # safetensors, in base64
    return_token_ids: bool = False
    stream: bool = False

    def http_arguments(self, width: int) -> dict[str, Any]:
        """Returns the arguments of `InputProcessor.begin` that HTTP spells in its own way."""
        table = self.prompt_embedding_table
        return {
            "table": None if table is None else table_from_base64(table, width),
            "logits_processors": tuple(name.lower() for name in self.logits_processors),
        }


class GeneratingAdapter(ModelAdapter):
    product = "text"

    def __init__(self, body: Any, input_processor: InputProcessor, limits: WorkerLimits, numerics_id: str) -> None:
        self.streams, self.returns_token_ids = body.stream, body.return_token_ids
        super().__init__(body, input_processor, limits, numerics_id)
        seeds = [each.request.params.seed for each in self.output_processors]
        self.seed = seeds if len(set(seeds)) > 1 else seeds[0]  # either form can be sent back as it is

    def pin_choices(self, sent: Json, body: Any) -> None:
        super().pin_choices(sent, body)
        requests = [each.request for each in self.output_processors]
        first, sent["seed"] = requests[0], self.seed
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


def begin_chat(
    messages: list[ChatMessage],
    tools: ToolOptions,
    body: GeneratingBody,
    input_processor: InputProcessor,
    limits: WorkerLimits,
    **arguments: Any,
) -> OutputProcessor:
    """Makes a chat's request. Every API comes through here, so that one conversation gives the same tokens in each."""
    if any(CLOCK in template.source for template in input_processor.templates.values()):
        # Fixed here like the seed, so that the request log can hold it.
        body.chat_template_kwargs = {CLOCK: datetime.now().isoformat(), **(body.chat_template_kwargs or {})}
    arguments |= body.http_arguments(input_processor.width)
    prompt = [message.for_template() for message in messages]
    return input_processor.begin(prompt, body, limits, default_max_tokens=None, tools=tools, **arguments)


def logprob_entries(tokenizer: Tokenizer, tokens: list[Token], as_ids: bool = False) -> list[Json]:
    """Returns the tokens' log-probabilities as OpenAI's chats and responses list them."""

    def entry(token_id: int, logprob: float | None) -> Json:
        spelling = list(tokenizer.spelling(token_id))
        return {"token": token_name(tokenizer, token_id, as_ids), "logprob": finite(logprob), "bytes": spelling}

    return [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*other) for other in token.top_logprobs]}
        for token in tokens
    ]


def token_name(tokenizer: Tokenizer, token_id: int, as_id: bool = False) -> str:
    """Returns a token's text. A part of a character is spelled as bytes, so that no two tokens share a name."""
    if as_id:
        return f"token_id:{token_id}"
    spelling = tokenizer.spelling(token_id)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
