"""Chooses where a body is parsed and tokenized: on the event loop, on a thread, or in another process."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from baton.frontend.images.sources import Downloads, HasImages, NeedsDownloads, download
from baton.frontend.input_processor import InputProcessor

Result = TypeVar("Result")
Preparation = Callable[[InputProcessor, bytes], Result]  # both it and its result can be pickled
_SMALL_BODY_BYTES, _SMALL_BODY_VALUES, _LARGE_BODY_BYTES = 4096, 128, 1 << 20
_AT_ONCE = contextlib.nullcontext()


class LargeBodies(Protocol):
    async def prepare(self, preparation: Preparation[Result], raw: bytes) -> Result:
        """Runs the preparation in another process. Cancelling the call ends the work."""


async def prepare(
    preparation: Preparation[Result],
    input_processor: InputProcessor,
    raw: bytes,
    large_bodies: LargeBodies,
    turn: contextlib.AbstractAsyncContextManager[object] = _AT_ONCE,
) -> Result:
    """Runs a preparation where it cannot hold the router's GIL for long, and downloads any images that it needs.

    All but the downloads happens within `turn`.
    """
    try:
        async with turn:
            return await _without_downloads(preparation, input_processor, raw, large_bodies)
    except NeedsDownloads as needed:
        urls = needed.urls
    downloads = await download(urls, input_processor.settings.images.allowed_domains)
    async with turn:
        return await large_bodies.prepare(partial(_with_downloads, downloads, preparation), raw)


async def _without_downloads(
    preparation: Preparation[Result], input_processor: InputProcessor, raw: bytes, large_bodies: LargeBodies
) -> Result:
    if len(raw) <= _LARGE_BODY_BYTES:
        with contextlib.suppress(HasImages):  # a small file can be a large picture
            here = partial(preparation, input_processor.with_downloads(None), raw)
            is_small = len(raw) <= _SMALL_BODY_BYTES and raw.count(b",") <= _SMALL_BODY_VALUES
            return here() if is_small else await asyncio.to_thread(here)
    return await large_bodies.prepare(preparation, raw)


def _with_downloads(
    downloads: Downloads, preparation: Preparation[Result], input_processor: InputProcessor, raw: bytes
) -> Result:
    return preparation(input_processor.with_downloads(downloads), raw)
