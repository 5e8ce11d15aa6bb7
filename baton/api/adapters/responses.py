"""OpenAI's Responses API."""

import secrets
import time

import msgspec
from starlette.routing import Route

from baton.api import stored_responses
from baton.api.adapters import serves
from baton.api.blocks import Block, BlockAdapter
from baton.api.bodies import Json
from baton.api.generating import as_json, begin_chat, logprob_entries
from baton.api.response_store import ResponseStore, StoredResponse
from baton.api.responses_input import ResponsesBody
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputProcessor
from baton.protocol.request import Token

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "reasoning"}
_ECHOED |= {"prompt_cache_key", "store", "text", "tool_choice", "top_logprobs"}


@serves("/v1/responses")
class ResponsesAdapter(BlockAdapter):
    body_type = ResponsesBody

    @staticmethod
    def other_routes(store: ResponseStore) -> list[Route]:
        return stored_responses.routes(store)

    @staticmethod
    async def recall(raw: bytes, store: ResponseStore) -> bytes:
        return await stored_responses.with_references_resolved(raw, store)

    def begin(
        self, body: ResponsesBody, input_processor: InputProcessor, limits: WorkerLimits
    ) -> list[OutputProcessor]:
        body.translate_options()
        tools, self._call_heads = body.tool_options()
        has_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        options = {"at_most": body.max_output_tokens, "logprobs": body.top_logprobs if has_logprobs else None}
        output_processor = begin_chat(body.messages(), tools, body, input_processor, limits, **options)
        # Whoever has the id can read the conversation, so it is never the client's own label.
        self._id, self._created = f"resp_{secrets.token_hex(16)}", int(time.time())
        self._inputs = list(map(msgspec.json.encode, body.input)) if body.store else None
        params = output_processor.request.params
        echo = body.model_dump(include=_ECHOED) | {"temperature": params.temperature, "top_p": params.top_p}
        unset = {"parameters": None, "strict": False}
        echo["tools"] = [unset | tool if tool["type"] == "function" else tool for tool in body.tools]
        self._echo = as_json({**echo, "background": False, "truncation": "disabled"})
        self._outcome: Json = {}
        self._events = 0
        return [output_processor]

    def pin_choices(self, sent: Json, body: ResponsesBody) -> None:
        super().pin_choices(sent, body)
        sent.pop("previous_response_id", None)

    async def save(self, store: ResponseStore) -> None:
        if self._inputs is not None:
            outputs = list(map(msgspec.json.encode, self._outcome["output"]))
            await store.put(
                self._id, StoredResponse(as_json(self._outcome).encode(), self._echo.encode(), self._inputs, outputs)
            )

    def whole_json(self) -> str:
        return self._with_echo(self._end(None))

    def event_json(self, event: Json) -> str:
        event["sequence_number"], self._events = self._events, self._events + 1
        if response := event.pop("response", None):
            return f'{as_json(event)[:-1]},"response":{self._with_echo(response)}}}'
        return as_json(event)

    def opening_events(self) -> list[Json]:
        return [{"type": kind, "response": self._response()} for kind in ("response.created", "response.in_progress")]

    def block_opened(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": block.index}
        if block.kind == "call":
            return [{**added, "item": item}]
        return [
            {**added, "item": item | {"content": []}},
            self._event(block, "content_part.added", part=self._part(block)),
        ]

    def block_grew(self, block: Block, text: str, tokens: list[Token]) -> list[Json]:
        if self._is_custom(block):  # its text is known only once its JSON is
            return []
        scores = {"logprobs": self._logprobs(tokens)} if block.kind == "text" else {}
        return [self._event(block, f"{_STREAMS[block.kind]}.delta", delta=text, **scores)]

    def block_closed(self, block: Block) -> list[Json]:
        item, done = self._item(block), f"{_STREAMS[block.kind]}.done"
        if self._is_custom(block):
            events = [
                self._event(block, "custom_tool_call_input.delta", delta=item["input"]),
                self._event(block, "custom_tool_call_input.done", input=item["input"]),
            ]
        elif block.kind == "call":
            events = [self._event(block, done, name=item["name"], arguments=item["arguments"])]
        else:
            (part,) = item["content"]
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            events = [self._event(block, done, **whole), self._event(block, "content_part.done", part=part)]
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def closing_events(self, error: RequestError | None) -> list[Json]:
        response = self._end(error)
        last = {"type": f"response.{response['status']}", "response": response}
        if not error:
            return [last]
        # OpenAI's clients raise an exception only for an event that has an `error`.
        body = self.error_json(error)
        return [{**body["error"], **body, "type": "error"}, last]

    def _end(self, error: RequestError | None) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(self.token_ids),
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + len(self.token_ids),
        }
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if error:
            ending = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        elif self.finish_reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        output = list(map(self._item, self.blocks))
        self._outcome = self._response() | ending | {"output": output, "usage": usage} | self.own_fields
        return self._outcome

    def _response(self) -> Json:
        head = {"id": self._id, "object": "response", "created_at": self._created, "model": self.model_name}
        return {**head, "status": "in_progress", "error": None, "incomplete_details": None, "output": []}

    def _with_echo(self, response: Json) -> str:
        return f"{as_json(response)[:-1]},{self._echo[1:]}"

    def _event(self, block: Block, kind: str, **fields: object) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        return {"type": f"response.{kind}", **place, **({} if block.kind == "call" else {"content_index": 0}), **fields}

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._call_heads[block.name]["type"] == "custom_tool_call"

    def _item_id(self, block: Block) -> str:
        return stored_responses.item_id(_ID_PREFIXES[block.kind], self._id, block.index)

    def _item(self, block: Block) -> Json:
        head = {"id": self._item_id(block), "status": "incomplete" if block.is_cut_off else "completed"}
        if block.kind == "call":
            given = {"input": block.arguments.get("input", "")} if self._is_custom(block) else {"arguments": block.text}
            return {**self._call_heads[block.name], **head, "call_id": block.call_id, **given}
        if block.kind == "reasoning":
            return {"type": "reasoning", **head, "summary": [], "content": [self._part(block)]}
        return {"type": "message", **head, "role": "assistant", "content": [self._part(block)]}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self._logprobs(block.tokens)}

    def _logprobs(self, tokens: list[Token]) -> list[Json]:
        (output_processor,) = self.output_processors
        is_wanted = output_processor.request.params.logprobs is not None
        return logprob_entries(output_processor.tokenizer, tokens) if is_wanted else []
