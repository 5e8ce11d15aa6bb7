"""Chooses where a body is parsed and tokenized: on the event loop, on a thread, or in another process."""

import asyncio
from collections.abc import Callable
from typing import Protocol, TypeVar

from baton.frontend.input_processor import InputProcessor

Result = TypeVar("Result")
Preparation = Callable[[InputProcessor, bytes], Result]  # both it and its result can be pickled
_SMALL_BODY_BYTES, _SMALL_BODY_VALUES, _LARGE_BODY_BYTES = 4096, 128, 1 << 20


class LargeBodies(Protocol):
    async def prepare(self, preparation: Preparation[Result], raw: bytes) -> Result:
        """Runs the preparation in another process. Cancelling the call ends the work."""


async def prepare(
    preparation: Preparation[Result], input_processor: InputProcessor, raw: bytes, large_bodies: LargeBodies
) -> Result:
    """Runs a preparation where it cannot hold the router's GIL for long."""
    if len(raw) > _LARGE_BODY_BYTES:
        return await large_bodies.prepare(preparation, raw)
    if len(raw) > _SMALL_BODY_BYTES or raw.count(b",") > _SMALL_BODY_VALUES:
        return await asyncio.to_thread(preparation, input_processor, raw)
    return preparation(input_processor, raw)
