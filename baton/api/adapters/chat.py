from pydantic import Field

from baton.api.adapters import serves
from baton.api.bodies import Json
from baton.api.generating import begin_chat, logprob_entries
from baton.api.openai_text import TextAdapter, TextBody
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.messages import Messages, ToolOptions
from baton.frontend.output_processor import OutputEvent, OutputProcessor
from baton.frontend.parameters import TopLogprobs
from baton.text.reply import CallPart


class ChatBody(TextBody, ToolOptions):
    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0


@serves("/v1/chat/completions")
class ChatAdapter(TextAdapter):
    body_type = ChatBody
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    has_prompt_at_top = True

    def begin(self, body: ChatBody, input_processor: InputProcessor, limits: WorkerLimits) -> list[OutputProcessor]:
        self._reasoning_tokens = 0
        self._calling: set[int] = set()  # indices of the choices that have called a tool
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        logprobs = body.top_logprobs if body.logprobs else None
        return [begin_chat(body.messages, body, body, input_processor, limits, logprobs=logprobs)]

    def usage(self) -> Json:
        details = {"reasoning_tokens": self._reasoning_tokens}
        return {**super().usage(), "completion_tokens_details": details}

    def choice_fields(self, prompt: int, index: int, event: OutputEvent, is_first: bool) -> Json:
        reply, (output_processor,) = event.reply, self.output_processors
        self._reasoning_tokens += event.reasoning_tokens
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = reply.content or (None if reply.calls or reply.reasoning else "")
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            self._calling.add(index)
            message["tool_calls"] = [self._call(index, part) for part in reply.calls]
        choice: Json = {"delta": message} if self.streams else {"message": {**message, "refusal": None}}
        choice["logprobs"] = None
        if output_processor.request.params.logprobs is not None:
            choice["logprobs"] = {
                "content": logprob_entries(output_processor.tokenizer, event.tokens, self.names_tokens_by_id),
                "refusal": None,
            }
        if event.finish_reason == "stop" and index in self._calling and not isinstance(event.stop_reason, str):
            choice["finish_reason"] = "tool_calls"
        return choice

    def _call(self, index: int, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self.streams else {}
        if part.name is None:
            return {**call, "function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return {
            **call,
            "id": self.output_processors[0].call_id(index, part.index),
            "type": "function",
            "function": function,
        }
