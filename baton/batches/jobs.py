"""The batch object of OpenAI's API, and the statuses that it goes through."""

import re
import secrets
import time
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from baton.api.bodies import Json
from baton.batches.lines import JobChoices, route_named
from baton.batches.store import new_id
from baton.errors import RequestError
from baton.frontend.strict import StrictObject

MAX_WINDOW_DAYS = 30
MAX_METADATA_KEYS = 64
_NEXT = {
    "validating": {"in_progress", "finalizing", "cancelling", "failed", "expired"},
    "in_progress": {"finalizing", "cancelling", "failed", "expired"},
    "finalizing": {"completed"},
    "cancelling": {"cancelled"},
}
_TIMES = "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"


class Expiry(StrictObject):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, lt=2**31)


class JobBody(StrictObject):
    input_file_id: str = Field(max_length=100)
    endpoint: str
    completion_window: str = Field("24h", max_length=16)
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = Field(
        None, max_length=MAX_METADATA_KEYS
    )
    output_expires_after: Expiry | None = None
    seed: int | None = Field(None, ge=0, lt=2**62)


def new_job(body: JobBody) -> Json:
    parts = re.fullmatch(r"([0-9]{1,7})([smhd])", body.completion_window.strip().lower())
    seconds = int(parts[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[parts[2]] if parts else 0
    if not 0 < seconds <= MAX_WINDOW_DAYS * 86400:
        problem = f"completion_window should be like 24h or 7d, and at most {MAX_WINDOW_DAYS}d"
        raise RequestError(problem, "completion_window")
    now, job = int(time.time()), {"id": new_id("batch_"), "object": "batch"} | body.model_dump()
    job |= {"endpoint": route_named(body.endpoint, "endpoint"), "status": "validating", "errors": None}
    job |= {"seed": secrets.randbits(31) if body.seed is None else body.seed, "clock": datetime.now().isoformat()}
    job |= {"created_at": now, "expires_at": now + seconds} | {f"{status}_at": None for status in _TIMES}
    job |= {"request_counts": {"total": 0, "completed": 0, "failed": 0}}
    return job | dict.fromkeys(["output_file_id", "error_file_id", "model", "usage", "fingerprints"])


def choices_of(job: Json) -> JobChoices:
    return JobChoices(job["seed"], job["clock"], salt=job["id"], endpoint=job["endpoint"])


def moved_to(status: str, job: Json) -> Json:
    """Returns the fields that give a job this status. There are none if it has got beyond that, as by a cancel."""
    return {"status": status, f"{status}_at": int(time.time())} if status in _NEXT.get(job["status"], ()) else {}


def as_errors(code: str, message: str, line_number: int | None = None) -> Json:
    return {"object": "list", "data": [{"code": code, "message": message, "line": line_number, "param": None}]}
