"""Frames: a 2-byte protocol version, an HMAC-SHA256 under the cluster secret, then msgpack of (sender, message)."""

import hmac
import uuid

import msgspec

from baton.protocol.messages import PROTOCOL_VERSION, AnyMessage, Message

MAX_FRAME_BYTES = 64 << 20
_VERSION = PROTOCOL_VERSION.to_bytes(2, "big")
_HEADER_BYTES = 2 + 32

# The answer to a frame that cannot be read. It tells its sender our version, and nothing about our secret.
REFUSAL = _VERSION.ljust(_HEADER_BYTES, b"\0")


class BadFrame(Exception):
    """A frame that cannot be read. The message says what is wrong with the peer that sent it."""


class Codec:
    """Signs and checks frames for one sender, whose id is random unless it is given."""

    def __init__(self, secret: str, sender: str | None = None) -> None:
        self.sender = sender or uuid.uuid4().hex
        self.bad_frames = 0
        secret_bytes = secret.encode(errors="surrogateescape")
        self.link_key = hmac.digest(secret_bytes, b"encrypt links", "sha256")
        self._signer = hmac.new(hmac.digest(secret_bytes, b"sign frames", "sha256"), digestmod="sha256")
        self._decoder = msgspec.msgpack.Decoder(tuple[str, AnyMessage])

    def encode(self, message: Message) -> bytes:
        body = msgspec.msgpack.encode((self.sender, message))
        return _VERSION + self._sign(body) + body

    def decode(self, frame: bytes) -> tuple[str, Message]:
        if len(frame) > MAX_FRAME_BYTES:
            raise self._bad(f"it sent a frame of over {MAX_FRAME_BYTES >> 20} MiB")
        if frame[:2] != _VERSION:
            theirs = int.from_bytes(frame[:2], "big")
            raise self._bad(f"it speaks protocol version {theirs}, and this process version {PROTOCOL_VERSION}")
        body = frame[_HEADER_BYTES:]
        if not hmac.compare_digest(frame[2:_HEADER_BYTES], self._sign(body)):
            raise self._bad("it has another cluster secret; give both the same BATON_CLUSTER_SECRET")
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self._bad(f"it sent a malformed message: {error}") from None

    def _sign(self, body: bytes) -> bytes:
        signer = self._signer.copy()  # quicker than setting up the key again
        signer.update(body)
        return signer.digest()

    def _bad(self, problem: str) -> BadFrame:
        self.bad_frames += 1
        return BadFrame(problem)
