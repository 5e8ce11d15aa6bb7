"""What a route does with its body before any worker is involved: parsing, templates and tokenizing.

Each function takes plain data and returns plain data, so that a large body can be prepared in another process.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec

from baton.frontend.intake import Intake, Limits
from baton.frontend.transcript import Transcript
from baton.router.bodies import DetokenizeBody, TokenizeBody, WorkBody, parse_body
from baton.router.observe.request_log import logged_body

Result = TypeVar("Result")
Preparation = Callable[[Intake, bytes], Result]


class LargeBodies(Protocol):
    async def prepare(self, preparation: Preparation[Result], raw: bytes) -> Result:
        """Runs it where it holds no GIL of the router's. Cancelling the call ends the work."""


@dataclass(frozen=True)
class Prepared:
    body: WorkBody  # without its `input_fields`
    transcripts: list[Transcript]
    logged: bytes | None  # for the request log


def prepare_work(kind: type[WorkBody], limits: Limits, is_logged: bool, intake: Intake, raw: bytes) -> Prepared:
    body = parse_body(kind, raw)
    transcripts = body.begin(intake, limits)
    logged = logged_body(raw, body, [transcript.request for transcript in transcripts]) if is_logged else None
    for name in body.input_fields:
        delattr(body, name)
    return Prepared(body, transcripts, logged)


def tokenize(max_model_len: int, intake: Intake, raw: bytes) -> bytes:
    """The answer's JSON. It is written piece by piece, since a list takes several times the memory of its text."""
    written, count = [], 0
    for piece in filter(None, parse_body(TokenizeBody, raw).tokens(intake)):
        written.append(msgspec.json.encode(piece)[1:-1])
        count += len(piece)
    return b'{"tokens":[%b],"count":%d,"max_model_len":%d}' % (b",".join(written), count, max_model_len)


def detokenize(intake: Intake, raw: bytes) -> bytes:
    """The answer's JSON."""
    return msgspec.json.encode({"prompt": parse_body(DetokenizeBody, raw).text(intake)})
