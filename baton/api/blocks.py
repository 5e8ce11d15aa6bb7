"""What the Responses and Messages formats share: a reply is a row of blocks, which open, grow and close in turn."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from baton.api.bodies import Json
from baton.api.generating import GeneratingAdapter, GeneratingBody, as_json
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.messages import CalledFunction
from baton.frontend.output_processor import OutputEvent
from baton.protocol.request import FinishReason, Token
from baton.router.generation import Arrived

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # of a call's tool
    call_id: str = ""
    parts: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # of a text
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def arguments(self) -> Json:
        """A call's arguments, as far as they go."""
        parsed = CalledFunction(name=self.name, arguments=self.text).arguments
        return parsed if isinstance(parsed, dict) else {}


class BlockAdapter(GeneratingAdapter):
    """Gathers one choice's blocks. A subclass says which events each change of a block is, and what the answer is."""

    def __init__(self, body: Any, input_processor: InputProcessor, limits: WorkerLimits, numerics_id: str) -> None:
        for key in ("n", "prompt_logprobs", "return_routed_experts"):
            if getattr(body, key) != GeneratingBody.model_fields[key].default:
                raise RequestError(f"this API has no place for {key}; use /v1/chat/completions", key)
        super().__init__(body, input_processor, limits, numerics_id)
        self.blocks: list[Block] = []
        self.token_ids: list[int] = []
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self._unshown: list[Token] = []  # tokens that have given no text yet
        self._has_begun = False

    @abstractmethod
    def opening_events(self) -> list[Json]: ...

    @abstractmethod
    def block_opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def block_grew(self, block: Block, text: str, tokens: list[Token]) -> list[Json]: ...

    @abstractmethod
    def block_closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def closing_events(self, error: RequestError | None) -> list[Json]: ...

    @abstractmethod
    def whole_json(self) -> str: ...

    def event_json(self, event: Json) -> str:
        return as_json(event)

    @property
    def cached_tokens(self) -> int:
        return self.output_processors[0].cached_tokens

    @property
    def own_fields(self) -> Json:
        """The fields that Baton adds to a finished answer."""
        ids = {"token_ids": self.token_ids} if self.returns_token_ids else {}
        return {"seed": self.seed, "system_fingerprint": self.numerics_id, **ids}

    def write_whole(self, arrived: Arrived) -> bytes:
        for _, event in arrived:
            self._add(event)
        return self.whole_json().encode()

    def write_events(self, arrived: Arrived) -> bytes:
        opening, self._has_begun = [] if self._has_begun else self.opening_events(), True
        return self._as_stream([*opening, *(each for _, event in arrived for each in self._add(event))])

    def write_end(self, error: RequestError | None) -> bytes:
        if error and self.blocks:
            self.blocks[-1].is_cut_off = True
        return self._as_stream(self.closing_events(error))

    def _as_stream(self, events: list[Json]) -> bytes:
        return "".join(f"event: {event['type']}\ndata: {self.event_json(event)}\n\n" for event in events).encode()

    def _add(self, event: OutputEvent) -> list[Json]:
        """Adds an event to the blocks, and returns what a stream is to send for it."""
        reply, events = event.reply, []
        self.token_ids += [token.id for token in event.tokens]
        self.reasoning_tokens += event.reasoning_tokens
        self._unshown += event.tokens
        if event.reasoning_tokens and not reply.content:
            self._unshown.clear()
        for part in reply.calls:
            if part.name is None:  # the open call ends before anything else of this event begins
                events += self._grow("call", part.arguments)
        events += self._grow("reasoning", reply.reasoning) + self._grow("text", reply.content)
        for part in reply.calls:
            if part.name is not None:
                call_id = self.output_processors[0].call_id(0, part.index)
                events += self._open("call", part.name, call_id) + self._grow("call", part.arguments)
        if event.finish_reason:
            self.finish_reason = event.finish_reason
            self.stop_string = event.stop_reason if isinstance(event.stop_reason, str) else None
            is_cut_off = event.finish_reason == "length"
            if not self.blocks or (self.blocks[-1].kind == "reasoning" and not is_cut_off):
                events += self._open("text")  # clients take a reply with no text or call for a fault
            last = self.blocks[-1]
            last.is_cut_off = is_cut_off or (last.kind == "call" and self.stop_string is not None)
            events += self.block_closed(last) if self.streams else []
        return events

    def _open(self, kind: Kind, name: str = "", call_id: str = "") -> list[Json]:
        closed = self.block_closed(self.blocks[-1]) if self.streams and self.blocks else []
        self.blocks.append(block := Block(kind, len(self.blocks), name, call_id))
        return closed + self.block_opened(block) if self.streams else []

    def _grow(self, kind: Kind, text: str) -> list[Json]:
        if not text:
            return []
        events = [] if self.blocks and self.blocks[-1].kind == kind else self._open(kind)
        block, tokens, self._unshown = self.blocks[-1], self._unshown, []
        block.parts.append(text)
        block.tokens += tokens if kind == "text" else []
        return events + self.block_grew(block, text, tokens) if self.streams else []
