import hashlib
from datetime import datetime

from pydantic import Field

from baton.api.adapters import serves
from baton.api.bodies import Json
from baton.api.openai_text import TextAdapter, TextBody, finite, token_name
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.messages import Messages, ToolOptions
from baton.frontend.output_processor import OutputEvent, OutputProcessor
from baton.frontend.parameters import TopLogprobs
from baton.protocol.request import Token
from baton.text.chat_template import CLOCK
from baton.text.reply import CallPart
from baton.text.tokenizer import Tokenizer


class ChatBody(TextBody, ToolOptions):
    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0


@serves("/v1/chat/completions")
class ChatAdapter(TextAdapter):
    body_type = ChatBody
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def begin(self, body: ChatBody, input_processor: InputProcessor, limits: WorkerLimits) -> list[OutputProcessor]:
        self._calling: set[int] = set()  # indices of the choices that have called a tool
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        if CLOCK in input_processor.template.source:  # fixed here like the seed, so that the request log can hold it
            body.chat_template_kwargs = {CLOCK: datetime.now().isoformat(), **(body.chat_template_kwargs or {})}
        arguments = body.http_arguments(input_processor.width)
        arguments["logprobs"] = body.top_logprobs if body.logprobs else None
        messages = [message.for_template() for message in body.messages]
        return [input_processor.begin(messages, body, limits, default_max_tokens=None, tools=body, **arguments)]

    def choice_fields(self, prompt: int, index: int, event: OutputEvent, is_first: bool) -> Json:
        reply, (output_processor,) = event.reply, self.output_processors
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = reply.content or (None if reply.calls or reply.reasoning else "")
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            self._calling.add(index)
            message["tool_calls"] = [self._call(index, part) for part in reply.calls]
        choice: Json = {"delta": message} if self.streams else {"message": {**message, "refusal": None}}
        has_logprobs = output_processor.request.params.logprobs is not None
        choice["logprobs"] = _logprobs(output_processor.tokenizer, event.tokens) if has_logprobs else None
        if event.finish_reason == "stop" and index in self._calling and not isinstance(event.stop_reason, str):
            choice["finish_reason"] = "tool_calls"
        return choice

    def _call(self, index: int, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self.streams else {}
        if part.name is None:
            return {**call, "function": {"arguments": part.arguments}}
        # The same request and seed give the same ids too.
        request = self.output_processors[0].request
        digest = hashlib.sha256(repr((request.prompt, request.params.seed, index, part.index)).encode()).hexdigest()
        function = {"name": part.name, "arguments": part.arguments}
        return {**call, "id": f"call_{digest[:24]}", "type": "function", "function": function}


def _logprobs(tokenizer: Tokenizer, tokens: list[Token]) -> Json:
    def entry(token_id: int, logprob: float | None) -> Json:
        spelling = list(tokenizer.spelling(token_id))
        return {"token": token_name(tokenizer, token_id), "logprob": finite(logprob), "bytes": spelling}

    content = [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*other) for other in token.top_logprobs]}
        for token in tokens
    ]
    return {"content": content, "refusal": None}
