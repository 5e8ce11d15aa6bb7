"""Asks a `baton serve` about its worker and its model. Question and answer are both signed with the cluster secret.

These calls block, so a router makes them on a thread.
"""

import asyncio
from typing import TypeVar

from baton.api.http import show_address
from baton.errors import SetupError
from baton.protocol.codec import MAX_FRAME_BYTES, BadFrame, Codec
from baton.protocol.messages import Describe, Described, Locate, Located, Message
from baton.router.connections import Address

_TIMEOUT_SECONDS = 2
_MAX_LOCATED_BYTES = 1 << 16

Answer = TypeVar("Answer", bound=Message)


def locate_worker(host: str, port: int, secret: str) -> Address | None:
    """Returns the address of the server's worker, or None while it has none."""
    answer = _ask(show_address(host, port), Codec(secret), Locate(), Located, _MAX_LOCATED_BYTES)
    return Address(host, answer.port, answer.is_encrypted, answer.model) if answer and answer.port else None


def describe_worker(host: str, port: int, secret: str) -> Described | None:
    """Returns the server's description of its model, or None while nothing answers there."""
    return _ask(show_address(host, port), Codec(secret), Describe(), Described, MAX_FRAME_BYTES + 1)


def _ask(name: str, codec: Codec, question: Message, expected: type[Answer], max_bytes: int) -> Answer | None:
    try:
        frame = asyncio.run(_post(name, codec.encode(question), max_bytes))
        if frame is not None and isinstance(answer := codec.decode(frame)[1], expected):
            return answer
    except OSError:
        return None
    except BadFrame as error:
        raise SetupError(f"{name} cannot join: {error}") from None
    raise SetupError(f"the server at {name} is not a `baton serve`")


async def _post(name: str, frame: bytes, max_bytes: int) -> bytes | None:
    """Returns the body of /join's answer, or None if another kind of server answers. Raises OSError if none does."""
    import aiohttp  # slow to import, and most routers join no URL

    timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(timeout=timeout, auto_decompress=False) as session:
        for scheme in ("http", "https"):
            try:
                # The certificate is not checked, since the answer's signature proves more than a host name.
                async with session.post(f"{scheme}://{name}/join", data=frame, ssl=False, allow_redirects=False) as got:
                    return await got.content.readexactly(max_bytes) if got.status in (200, 403) else None
            except asyncio.IncompleteReadError as whole_body:
                return whole_body.partial
            except aiohttp.ClientConnectorError:
                raise
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):  # how a TLS port answers plain HTTP
                continue
            except (aiohttp.ClientResponseError, aiohttp.InvalidURL):
                return None
            except aiohttp.ClientError:  # it timed out, or its answer was cut short
                break
    raise ConnectionAbortedError
