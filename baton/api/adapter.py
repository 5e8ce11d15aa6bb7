"""The interface of a wire format. To add a format, add a file to `adapters/`."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, Self

import msgspec
from pydantic import Field
from starlette.routing import Route

from baton.api.bodies import Json, parse_body
from baton.api.response_store import ResponseStore
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputProcessor
from baton.frontend.parameters import Name
from baton.frontend.strict import StrictObject
from baton.models.config import Product
from baton.observe.request_log import compact_json
from baton.router.generation import Arrived
from baton.router.serving import Binding

MAX_ENCODER_INPUTS = 2048


class Adapter:
    """A wire format. A subclass owns the shapes of its bodies, answers and errors; the server owns all the I/O."""

    id_prefix: ClassVar[str] = ""  # an answer's id is this, then the request's
    id_headers: ClassVar[tuple[str, ...]] = ("x-request-id",)

    @staticmethod
    def error_json(error: RequestError) -> Json:
        """Returns the body of an error on this format's paths. The default is OpenAI's."""
        kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
        if error.status >= 500:
            kind = "server_error"
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    @staticmethod
    def other_routes(store: ResponseStore) -> list[Route]:
        """Returns the format's routes that take no body."""
        return []


class LocalAdapter(Adapter, ABC):
    """A format that the router answers without a worker."""

    @staticmethod
    @abstractmethod
    def answer(
        limits: WorkerLimits | None, loras: Collection[str], input_processor: InputProcessor, raw: bytes
    ) -> bytes:
        """Returns the answer's JSON. `limits` is None until the cluster is ready. `loras` are adapters' names."""


class ModelBody(StrictObject):
    """The fields that every `ModelAdapter`'s body has."""

    model: str | None = None
    request_id: Name | None = None
    request_timeout: float | None = Field(None, gt=0)  # seconds; it can only shorten the server's
    user: Any = None  # either of these tells apart the clients behind one address
    safety_identifier: Any = None


class ModelAdapter(Adapter, ABC):
    """A format that runs the model. An instance turns one body into `Request`s, and their events into the answer.

    The instance for a large body is made in a helper process and pickled, so it must not keep the body or its input.
    """

    body_type: ClassVar[type[ModelBody]]
    product: ClassVar[Product]
    streams = False  # whether to answer with `write_events` and `write_end`, in place of `write_whole`
    logged_body: bytes | None = None
    lora_id = ""  # of the LoRA adapter that the body's `model` names

    def __init__(self, body: Any, input_processor: InputProcessor, limits: WorkerLimits, numerics_id: str) -> None:
        self.output_processors = self.begin(body, input_processor, limits)
        self.request_timeout: float | None = body.request_timeout
        self.user = short_digest(body.user, body.safety_identifier)
        self.request_id = self.output_processors[0].request.label
        self.model_name = body.model or input_processor.model_name
        self.numerics_id = numerics_id
        self.prompt_tokens = sum(len(each.request.given_prompt) for each in self.output_processors)

    @classmethod
    def prepare(
        cls,
        limits: WorkerLimits,
        binding: Binding,
        is_logged: bool,
        request_id: str,
        input_processor: InputProcessor,
        raw: bytes,
    ) -> Self:
        """Does all the work that comes before the workers': parsing, templates and tokenizing."""
        body = parse_body(cls.body_type, raw)
        body.request_id = body.request_id or request_id
        input_processor.check_model(body.model, binding.adapters)
        lora_id = binding.adapters.get(body.model or "", "")
        adapter = cls(body, input_processor, limits, binding.fingerprint(lora_id))
        adapter.lora_id = lora_id
        if is_logged:
            adapter.pin_choices(sent := json.loads(raw), body)
            adapter.logged_body = compact_json(sent).encode()
        return adapter

    @staticmethod
    async def recall(raw: bytes, store: ResponseStore) -> bytes:
        """Returns the body with whatever stored answers it refers to written out, so that it stands alone."""
        return raw

    async def save(self, store: ResponseStore) -> None:
        """Stores the finished answer. The client gets the answer's end only after this, so it can refer to it."""

    @abstractmethod
    def begin(self, body: Any, input_processor: InputProcessor, limits: WorkerLimits) -> list[OutputProcessor]:
        """Returns an output processor for each prompt of the body. Each holds its `Request`."""

    @abstractmethod
    def write_whole(self, arrived: Arrived) -> bytes:
        """Returns the JSON of an answer that is not streamed, from all its events."""

    def write_events(self, arrived: Arrived) -> bytes:
        """Returns the server-sent events for the output events that have just arrived."""
        raise NotImplementedError

    def write_end(self, error: RequestError | None) -> bytes:
        """Returns a stream's last server-sent events."""
        raise NotImplementedError

    def is_slow_to_write(self, arrived: Arrived) -> bool:
        """Says whether to write these events on a thread, so that other streams do not wait."""
        return len(arrived) > 256

    def pin_choices(self, sent: Json, body: Any) -> None:
        """Writes what the router chose into the body as it was sent, so that the request log can replay it."""
        sent["request_id"] = self.request_id

    def late_choices(self) -> Json:
        """Returns the logged body's fields that are chosen only after `prepare`."""
        return {}


class EncoderAdapter(ModelAdapter):
    """A format, such as embeddings or rerank, that gives one fp32 answer for each input under a common head."""

    @abstractmethod
    def answer_fields(self, answers: list[bytes]) -> Json:
        """Returns the fields that are particular to the format, from each input's fp32 values."""

    def is_slow_to_write(self, arrived: Arrived) -> bool:
        return len(arrived) > 32

    def write_whole(self, arrived: Arrived) -> bytes:
        answers = [event.tokens[0].logits for _, event in sorted(arrived, key=lambda pair: pair[0])]
        head = {
            "id": self.id_prefix + self.request_id,
            "model": self.model_name,
            "system_fingerprint": self.numerics_id,
            "usage": {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens},
        }
        return msgspec.json.encode(head | self.answer_fields(answers))


def short_digest(*parts: object) -> str:
    """Names a client without passing its address or its user's name on to the workers."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def not_ready(why: str = "is starting, stopping or has no live worker") -> RequestError:
    return RequestError(f"the cluster {why}", status=503)
