"""What a route does with its body before any worker is involved: parsing, templates and tokenizing.

Each function takes plain data and returns plain data, so that a large body can be prepared in another process.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec

from baton.api.bodies import DetokenizeBody, TokenizeBody, WorkBody, parse_body
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputProcessor
from baton.observe.request_log import logged_body

Result = TypeVar("Result")
Preparation = Callable[[InputProcessor, bytes], Result]


class LargeBodies(Protocol):
    async def prepare(self, preparation: Preparation[Result], raw: bytes) -> Result:
        """Runs it where it holds no GIL of the router's. Cancelling the call ends the work."""


@dataclass(frozen=True)
class Prepared:
    body: WorkBody  # without its `input_fields`
    output_processors: list[OutputProcessor]
    logged: bytes | None  # for the request log


def prepare_work(
    kind: type[WorkBody], limits: WorkerLimits, is_logged: bool, input_processor: InputProcessor, raw: bytes
) -> Prepared:
    body = parse_body(kind, raw)
    output_processors = body.begin(input_processor, limits)
    logged = (
        logged_body(raw, body, [output_processor.request for output_processor in output_processors])
        if is_logged
        else None
    )
    for name in body.input_fields:
        delattr(body, name)
    return Prepared(body, output_processors, logged)


def tokenize(max_model_len: int, input_processor: InputProcessor, raw: bytes) -> bytes:
    """The answer's JSON. It is written piece by piece, since a list takes several times the memory of its text."""
    written, count = [], 0
    for piece in filter(None, parse_body(TokenizeBody, raw).tokens(input_processor)):
        written.append(msgspec.json.encode(piece)[1:-1])
        count += len(piece)
    return b'{"tokens":[%b],"count":%d,"max_model_len":%d}' % (b",".join(written), count, max_model_len)


def detokenize(input_processor: InputProcessor, raw: bytes) -> bytes:
    """The answer's JSON."""
    return msgspec.json.encode({"prompt": parse_body(DetokenizeBody, raw).text(input_processor)})
