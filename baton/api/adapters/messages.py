"""Anthropic's Messages API."""

from collections.abc import Collection

import msgspec

from baton.api.adapter import Adapter, LocalAdapter
from baton.api.adapters import serves
from baton.api.blocks import Block, BlockAdapter
from baton.api.bodies import Json, parse_body
from baton.api.generating import as_json, begin_chat
from baton.api.messages_input import MessagesBody, signature_of
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputProcessor
from baton.protocol.request import Token

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class AnthropicAdapter(Adapter):
    id_prefix, id_headers = "msg_", ("x-request-id", "request-id")

    @staticmethod
    def error_json(error: RequestError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        # Agents look for these words, and then shorten their history.
        opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
        details = {"details": {"error_code": error.code}} if error.code else {}
        return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}", **details}}


@serves("/v1/messages/count_tokens")
class CountTokensAdapter(AnthropicAdapter, LocalAdapter):
    product = "text"  # among several models, only those that chat can count a chat's tokens

    @staticmethod
    def answer(
        limits: WorkerLimits | None, loras: Collection[str], input_processor: InputProcessor, raw: bytes
    ) -> bytes:
        body = parse_body(MessagesBody, raw)
        input_processor.check_model(body.model, loras)
        messages, tools = body.as_chat()
        pieces = input_processor.tokenize([message.for_template() for message in messages], body, tools)
        return msgspec.json.encode({"input_tokens": sum(map(len, pieces))})


@serves("/v1/messages")
class MessagesAdapter(AnthropicAdapter, BlockAdapter):
    body_type = MessagesBody

    def begin(self, body: MessagesBody, input_processor: InputProcessor, limits: WorkerLimits) -> list[OutputProcessor]:
        # Clients must give a max_tokens, and most give one that is meant for a larger context.
        self._max_tokens, body.max_tokens = body.max_tokens, None if body.max_tokens else body.max_tokens
        self._hides_thinking = bool(body.thinking and body.thinking.display == "omitted")
        return [begin_chat(*body.as_chat(), body, input_processor, limits, at_most=self._max_tokens or None)]

    def whole_json(self) -> str:
        content = list(map(self._content, self.blocks))
        return as_json(self._message() | {"content": content} | self._ending() | self.own_fields)

    def opening_events(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def block_opened(self, block: Block) -> list[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def block_grew(self, block: Block, text: str, tokens: list[Token]) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [] if block.kind == "reasoning" and self._hides_thinking else [_delta(block, kind, key, text)]

    def block_closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        return [_delta(block, "signature_delta", "signature", self._content(block)["signature"]), stop]

    def closing_events(self, error: RequestError | None) -> list[Json]:
        if error:
            return [self.error_json(error)]
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage(), **self.own_fields}
        return [last, {"type": "message_stop"}]

    def _message(self) -> Json:
        head = {
            "id": self.id_prefix + self.request_id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
        }
        return {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown, signature = (
                "" if self._hides_thinking else block.text,
                signature_of(block.text, self._hides_thinking),
            )
            return {"type": "thinking", "thinking": shown, "signature": signature}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments}

    def _ending(self) -> Json:
        reason = "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn"
        if self.stop_string is not None:
            reason = "stop_sequence"
        elif self.finish_reason == "length":
            is_own_limit = self._max_tokens is not None and len(self.token_ids) >= self._max_tokens
            reason = "max_tokens" if is_own_limit else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": self.stop_string}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,  # this API counts cached tokens apart
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.token_ids),
            "output_tokens_details": {"thinking_tokens": self.reasoning_tokens},
        }


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
