"""Asks a `baton serve` about its worker and its model. Question and answer are both signed with the cluster secret."""

import http.client
import ssl
from typing import TypeVar

from baton.api.http import show_address
from baton.errors import SetupError
from baton.protocol.codec import MAX_FRAME_BYTES, BadFrame, Codec
from baton.protocol.messages import Describe, Described, Locate, Located, Message
from baton.router.connections import Address

_PATIENCE_SECONDS = 2
_MAX_LOCATED_BYTES = 1 << 16

Answer = TypeVar("Answer", bound=Message)


def locate_worker(host: str, port: int, secret: str) -> Address | None:
    """None while there is no such worker yet."""
    answer = _question(host, port, secret, Locate(), Located, _MAX_LOCATED_BYTES)
    return Address(host, answer.port, answer.is_encrypted, answer.model) if answer and answer.port else None


def describe_worker(host: str, port: int, secret: str) -> Described | None:
    """None while nothing answers there."""
    return _question(host, port, secret, Describe(), Described, MAX_FRAME_BYTES + 1)


def _question(
    host: str, port: int, secret: str, question: Message, expected: type[Answer], max_bytes: int
) -> Answer | None:
    codec, name = Codec(secret), show_address(host, port)
    not_ours = SetupError(f"the server at {name} is not a `baton serve`")
    try:
        status, frame = _ask(host, port, codec.encode(question), max_bytes)
    except OSError:
        return None
    except http.client.HTTPException:
        raise not_ours from None
    if status not in (200, 403):
        raise not_ours
    try:
        _, answer = codec.decode(frame)
    except BadFrame as error:
        raise SetupError(f"{name} cannot join: {error}") from None
    if not isinstance(answer, expected):
        raise not_ours
    return answer


def _ask(host: str, port: int, frame: bytes, max_bytes: int) -> tuple[int, bytes]:
    try:
        return _post(http.client.HTTPConnection(host, port, timeout=_PATIENCE_SECONDS), frame, max_bytes)
    except ConnectionResetError:  # how a TLS port answers plain HTTP
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the signature proves more than a name
        return _post(
            http.client.HTTPSConnection(host, port, timeout=_PATIENCE_SECONDS, context=context), frame, max_bytes
        )


def _post(connection: http.client.HTTPConnection, frame: bytes, max_bytes: int) -> tuple[int, bytes]:
    try:
        connection.request("POST", "/join", frame)
        response = connection.getresponse()
        body = response.read(max_bytes)
        if response.length and len(body) < max_bytes:  # or it would pass for a frame under another secret
            raise ConnectionAbortedError
        return response.status, body
    finally:
        connection.close()
