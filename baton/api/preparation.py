"""Chooses where a body is parsed and tokenized: on the event loop, on a thread, or in another process."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from baton.frontend.images.sources import Downloads, NeedsDownloads, download
from baton.frontend.input_processor import InputProcessor

Result = TypeVar("Result")
Preparation = Callable[[InputProcessor, bytes], Result]  # both it and its result can be pickled
_SMALL_BODY_BYTES, _SMALL_BODY_VALUES, _LARGE_BODY_BYTES = 4096, 128, 1 << 20
_IMAGE_TYPE = re.compile(rb"image|\\u00|\0")  # also in escapes, or in UTF-16


class LargeBodies(Protocol):
    async def prepare(self, preparation: Preparation[Result], raw: bytes) -> Result:
        """Runs the preparation in another process. Cancelling the call ends the work."""


async def prepare(
    preparation: Preparation[Result], input_processor: InputProcessor, raw: bytes, large_bodies: LargeBodies
) -> Result:
    """Runs a preparation where it cannot hold the router's GIL for long, and downloads any images that it needs."""
    try:
        return await _run(preparation, input_processor, raw, large_bodies)
    except NeedsDownloads as needed:
        urls = needed.urls
    downloads = await download(urls, input_processor.settings.images.allowed_domains)
    return await _run(partial(_with_downloads, downloads, preparation), input_processor, raw, large_bodies)


def _with_downloads(
    downloads: Downloads, preparation: Preparation[Result], input_processor: InputProcessor, raw: bytes
) -> Result:
    return preparation(input_processor.with_downloads(downloads), raw)


async def _run(
    preparation: Preparation[Result], input_processor: InputProcessor, raw: bytes, large_bodies: LargeBodies
) -> Result:
    if len(raw) > _LARGE_BODY_BYTES:
        return await large_bodies.prepare(preparation, raw)
    may_have_images = input_processor.images and _IMAGE_TYPE.search(raw)  # a small file can be a large picture
    if len(raw) > _SMALL_BODY_BYTES or raw.count(b",") > _SMALL_BODY_VALUES or may_have_images:
        return await asyncio.to_thread(preparation, input_processor, raw)
    return preparation(input_processor, raw)
