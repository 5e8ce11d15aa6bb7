"""Asks a `baton serve` where its worker listens. Question and answer are both signed with the cluster secret."""

import http.client
import ssl

from baton.cluster.http import show_address
from baton.errors import SetupError
from baton.protocol.codec import BadFrame, Codec
from baton.protocol.messages import Locate, Located
from baton.router.fleet import Address

_PATIENCE_SECONDS = 2
_MAX_ANSWER_BYTES = 4096


def locate_worker(host: str, port: int, secret: str) -> Address | None:
    """None while there is no such worker yet."""
    codec, name = Codec(secret), show_address(host, port)
    not_ours = SetupError(f"the server at {name} is not a `baton serve`")
    try:
        status, frame = _ask(host, port, codec.encode(Locate()))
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
    if not isinstance(answer, Located):
        raise not_ours
    return Address(host, answer.port, answer.is_encrypted) if answer.port else None


def _ask(host: str, port: int, frame: bytes) -> tuple[int, bytes]:
    try:
        return _post(http.client.HTTPConnection(host, port, timeout=_PATIENCE_SECONDS), frame)
    except ConnectionResetError:  # how a TLS port answers plain HTTP
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the signature proves more than a name
        return _post(http.client.HTTPSConnection(host, port, timeout=_PATIENCE_SECONDS, context=context), frame)


def _post(connection: http.client.HTTPConnection, frame: bytes) -> tuple[int, bytes]:
    try:
        connection.request("POST", "/join", frame)
        response = connection.getresponse()
        return response.status, response.read(_MAX_ANSWER_BYTES)
    finally:
        connection.close()
