"""Gets the image crops that a worker's prompts lack: embeddings from an encoder worker, or pixels from the router.

No I/O, no clock. Every question may be asked again, so a lost message only costs time.
"""

import itertools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import xxhash

from baton.engine.engine import Engine
from baton.engine.request_state import CropState, Phase
from baton.protocol import messages as m
from baton.protocol.request import Failure, Request, Sampling
from baton.worker.registration import Registration

_log = logging.getLogger(__name__)

ASK_SECONDS = 0.5  # between two questions to an encoder, each of which renews its job
_RETRY_SECONDS = 2.0  # of a read of pixels
_PIXEL_READS = 4  # at once, so that a router signs only a few pieces between two tokens
_SHUN_SECONDS = 30.0  # for which an encoder that has not answered is not asked again


@dataclass(eq=False)
class _Fetch:
    id: str
    state: CropState
    session: Registration
    encoder: m.Peer | None  # None reads the pixels
    heard_at: float
    ask_at: float = -math.inf
    data: bytearray = field(default_factory=bytearray)


@dataclass(eq=False)
class ImageFetcher:
    _engine: Engine
    _owners: Mapping[str, Registration]  # of each request
    _send: Callable[[m.Peer, m.Message], None]
    _cancel: Callable[[str], None]
    _timeout_seconds: float
    _arithmetic_id: str

    def __post_init__(self) -> None:
        self.crops_received = self.pixel_bytes_received = 0
        self.fetches: dict[CropState, _Fetch] = {}
        self._images, self._numbers = self._engine.images, itertools.count()
        self._shunned: dict[str, float] = {}  # until when

    def turn(self, now: float) -> None:
        """Asks for whatever is due. Call it after each plan, which is what finds crops missing."""
        if not (self._images.missing or self.fetches):
            return
        self._shunned = {peer: until for peer, until in self._shunned.items() if now < until}
        self.fetches = {state: self._fetch_of(state, now) for state in self._images.missing}
        reading: set[str] = set()
        for fetch in self.fetches.values():
            if fetch.encoder:
                if now >= fetch.ask_at:
                    self._send(fetch.encoder, m.AskEmbeddings(_job_of(fetch), fetch.session.router, len(fetch.data)))
                    fetch.ask_at = now + ASK_SECONDS
            elif len(reading) < _PIXEL_READS and (crop_id := fetch.state.crop.id) not in reading:
                reading.add(crop_id)
                if now >= fetch.ask_at:
                    fetch.session.report.pixel_reads[crop_id], fetch.ask_at = len(fetch.data), now + _RETRY_SECONDS

    def on_pixels(self, piece: m.PixelPiece) -> None:
        wanted = piece.crop_id, piece.offset, None
        for fetch in [f for f in self.fetches.values() if (f.state.crop.id, len(f.data), f.encoder) == wanted]:
            if fetch.state not in self._images.missing:
                continue
            self.pixel_bytes_received += len(piece.data)
            fetch.data += piece.data
            fetch.ask_at, size = -math.inf, self._images.pixel_bytes(fetch.state)
            if len(fetch.data) == size:
                self._images.give_pixels(fetch.state, bytes(fetch.data))
            elif len(fetch.data) > size or not piece.data:
                for request_id in [user.request.id for user in fetch.state.users]:
                    self._owners[request_id].add(Failure(request_id, "the router has another vision tower", 500))
                    self._cancel(request_id)

    def on_embeddings(self, sender: str, piece: m.EmbeddingPiece, now: float) -> None:
        fetch = next((each for each in self.fetches.values() if each.id == piece.request_id), None)
        if not (fetch and fetch.encoder and fetch.encoder.id == sender and fetch.state in self._images.missing):
            return
        state, fetch.heard_at, size = fetch.state, now, self._images.embedding_bytes(fetch.state)
        if piece.data is None or piece.offset + len(piece.data) > size:
            self.fetches[state] = _Fetch(fetch.id, state, fetch.session, None, now)
        elif piece.data and piece.offset == len(fetch.data):
            fetch.data += piece.data
            fetch.ask_at = -math.inf
            if len(fetch.data) == size:
                self.crops_received += 1
                self._images.give_embeddings(state, bytes(fetch.data))
                if fetch.encoder.arithmetic_id != self._arithmetic_id:  # as after a handoff from other hardware
                    self._images.keep_uncached(state)

    def _fetch_of(self, state: CropState, now: float) -> _Fetch:
        """Returns the crop's fetch, or a new one if its router or its encoder is of no more use."""
        user, fetch = state.first_user, self.fetches.get(state)
        session = self._owners[user.request.id]
        if fetch and fetch.encoder and now - fetch.heard_at > self._timeout_seconds:
            if fetch.encoder.id not in self._shunned:
                _log.warning(
                    "%s has not answered for %g s; encoding elsewhere", fetch.encoder.name, now - fetch.heard_at
                )
            self._shunned[fetch.encoder.id] = now + _SHUN_SECONDS
        usable = [
            each for each in session.encoders if each.id not in self._shunned and user.phase is not Phase.ENCODING
        ]
        if fetch and fetch.session is session and fetch.encoder in (None, *usable):
            return fetch
        # Every worker chooses the same encoder for a crop, which may then have it cached.
        encoder = max(
            usable, key=lambda each: xxhash.xxh3_64_intdigest(f"{each.name} {state.crop.id}".encode()), default=None
        )
        return _Fetch(f"image {next(self._numbers)}", state, session, encoder, now)


def _job_of(fetch: _Fetch) -> Request:
    """Returns a request for only this crop. It has two tokens so that no scheduler takes it for a stream."""
    request = fetch.state.first_user.request
    kept = {key: getattr(request, key) for key in ("cache_salt", "weights", "priority", "address", "user")}
    return Request(fetch.id, [0, 0], Sampling(1), images=(replace(fetch.state.crop, start=0),), **kept)
