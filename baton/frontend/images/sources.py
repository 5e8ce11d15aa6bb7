"""Where an image's bytes come from: a `data:` URL, or a host that the operator has allowed."""

import asyncio
import base64
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote_to_bytes

from baton import __version__
from baton.errors import RequestError, first_line

DEFAULT_MAX_IMAGES = 64
MAX_IMAGE_BYTES = 20 << 20
MAX_DOWNLOAD_BYTES = 64 << 20  # of one request's images together
DOWNLOAD_SECONDS = 20.0  # likewise
MAX_REDIRECTS = 5
_DOWNLOADS_AT_ONCE = 8
_REDIRECTS = 301, 302, 303, 307, 308

Downloads = Mapping[str, Any]  # by URL: a file's bytes or, from the Python API, a Pillow image


@dataclass(frozen=True)
class ImageSettings:
    max_images: int = DEFAULT_MAX_IMAGES  # of one request
    allowed_domains: tuple[str, ...] = ()
    processor_keys: dict[str, Any] = field(default_factory=dict)


class HasImages(Exception):
    """A request has images, and its preparation was not to decode any."""


class NeedsDownloads(RequestError):
    """A request's images are at allowed URLs. Its caller is to `download` them, and to prepare it again."""

    def __init__(self, urls: list[str]) -> None:
        super().__init__("the images have yet to be downloaded", status=500)
        self.urls = urls

    def __reduce__(self) -> tuple[Any, ...]:
        return NeedsDownloads, (self.urls,)


def is_inline(url: str) -> bool:
    return url[:5].lower() == "data:"


def inline_bytes(url: str) -> bytes:
    """Returns the file in a `data:` URL. Its stated type is not trusted, since clients often get that wrong."""
    head, _, payload = url.partition(",")
    if len(payload) - payload.count("\n") - payload.count("\r") > 4 * MAX_IMAGE_BYTES // 3 + 4:
        raise too_large()
    try:
        data = unquote_to_bytes(payload)
        return base64.b64decode(data + b"==", b"-_") if head.lower().endswith(";base64") else data
    except ValueError:
        raise RequestError("its data: URL is not valid base64") from None


def too_large() -> RequestError:
    return RequestError(f"it is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")


def _parsed(url: str) -> Any:
    """Leaves a URL's escapes as they are, since a signature may cover them, unless it needs more."""
    from aiohttp.client import URL  # a server that never downloads need not load it

    return URL(url, encoded=bool(re.fullmatch(r"[!-~]*", url)))


def check_allowed(url: Any, domains: Collection[str]) -> Any:
    """Returns the URL as the HTTP client parses it, so that the host that is checked is the one that is called."""
    try:
        parsed = _parsed(url) if isinstance(url, str) else url
        host, _ = (parsed.raw_host or "").lower().removesuffix("."), parsed.port  # which may not be a number
    except ValueError:
        raise RequestError("its URL is not valid") from None
    if parsed.scheme not in ("http", "https") or not host:
        raise RequestError("its URL must be like data:image/png;base64,... or, where that is allowed, https://...")
    if not any(host.endswith(each[1:]) if each.startswith("*.") else host == each for each in domains):
        raise RequestError(f"the host {host[:100]!r} is not in allowed_media_domains; send the image in a data: URL")
    return parsed


async def download(urls: list[str], domains: Collection[str]) -> dict[str, bytes]:
    """Fetches one request's images. No proxy, cookie or credential of this machine's is used."""
    import aiohttp

    total = 0

    async def fetch(url: str) -> bytes:
        nonlocal total
        target, data = check_allowed(url, domains), bytearray()
        for _ in range(1 + MAX_REDIRECTS):
            async with session.get(target, allow_redirects=False) as response:
                if response.status in _REDIRECTS and (location := response.headers.get("Location")):
                    target = check_allowed(target.join(_parsed(location)), domains)
                    continue
                if response.status != 200:
                    raise RequestError(f"its server answered with status {response.status}")
                if (response.content_length or 0) > MAX_IMAGE_BYTES:
                    raise too_large()
                async for part in response.content.iter_any():
                    data += part
                    if len(data) > MAX_IMAGE_BYTES:
                        raise too_large()
                    if (total := total + len(part)) > MAX_DOWNLOAD_BYTES:
                        raise RequestError(f"a request may download {MAX_DOWNLOAD_BYTES >> 20} MiB in all")
                return bytes(data)
        raise RequestError(f"it redirects more than {MAX_REDIRECTS} times")

    async def fetch_or_explain(url: str) -> bytes:
        try:
            async with asyncio.timeout_at(deadline):
                return await fetch(url)
        except TimeoutError:
            cause = f"a request's downloads may take {DOWNLOAD_SECONDS:g} s"
        except (RequestError, aiohttp.ClientError, ValueError) as error:
            cause = first_line(error)
        raise RequestError("an image could not be downloaded", "messages", private=f"{cause} ({url[:200]!r})")

    deadline = asyncio.get_running_loop().time() + DOWNLOAD_SECONDS
    headers = {"User-Agent": f"baton/{__version__}", "Accept-Encoding": "identity"}
    connector, cookies = aiohttp.TCPConnector(limit=_DOWNLOADS_AT_ONCE), aiohttp.DummyCookieJar()
    async with aiohttp.ClientSession(connector=connector, cookie_jar=cookies, headers=headers) as session:
        tasks = [asyncio.ensure_future(fetch_or_explain(url)) for url in urls]
        try:
            return dict(zip(urls, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:
                task.cancel()
