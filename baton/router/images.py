"""The router's part in images: it keeps their pixels, and names the encoder workers. No I/O, no clock."""

from collections import Counter
from collections.abc import Callable, Collection

from baton.errors import Overloaded
from baton.protocol import messages as m
from baton.protocol.request import Pixels, Request
from baton.router.state import WorkerState

MAX_HELD_BYTES = 4 << 30


class PixelStore:
    """Holds the pixels of open requests, for whichever worker comes to need them, even after a failover."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self._pixels: Pixels = {}
        self._users = Counter[str]()

    def check_room(self, pixels: Pixels) -> None:
        new_bytes = sum(len(data) for crop_id, data in pixels.items() if crop_id not in self._pixels)
        if new_bytes and self.held_bytes + new_bytes > MAX_HELD_BYTES:
            raise Overloaded(f"the router holds its limit of {MAX_HELD_BYTES >> 30} GiB of open requests' images")

    def add(self, request: Request, pixels: Pixels) -> None:
        for crop in request.images:
            self._users[crop.id] += 1
            if crop.id not in self._pixels:
                self._pixels[crop.id] = pixels[crop.id]
                self.held_bytes += len(pixels[crop.id])

    def remove(self, request: Request) -> None:
        for crop in request.images:
            self._users[crop.id] -= 1
            if not self._users[crop.id]:
                del self._users[crop.id]
                self.held_bytes -= len(self._pixels.pop(crop.id))

    def piece(self, crop_id: str, offset: int) -> m.PixelPiece | None:
        """Returns None if the crop's requests have all ended."""
        data = self._pixels.get(crop_id)
        return None if data is None else m.PixelPiece(crop_id, offset, data[offset : offset + m.PIECE_BYTES])


class EncoderDirectory:
    """Tells each worker which encoder workers are open, whenever that changes."""

    def __init__(self, workers: Collection[WorkerState], send: Callable[[WorkerState, m.Message], None]) -> None:
        self._workers, self._send = workers, send
        self._open: list[m.Peer] = []

    def worker_joined(self, worker: WorkerState) -> None:
        if self._open:
            self._send(worker, m.UseEncoders(self._open))

    def update(self) -> None:
        if (found := [each.peer for each in self._workers if each.is_encoder and not each.is_draining]) != self._open:
            self._open = found
            for worker in self._workers:
                self._send(worker, m.UseEncoders(found))
