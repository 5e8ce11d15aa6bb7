"""Images for the fake model. A token's embedding is a checksum of its crop's pixels, the weights and its place."""

import zlib
from dataclasses import replace
from types import SimpleNamespace

from baton.protocol.request import ImageCrop
from tests.support.fake_weights import FIRST_WEIGHTS

STAGES = 3
_PLACES = [(3, 2, 3), (13, 1, 4), (18, 1, 4)]  # start, rows, columns. All prompts have the same, so that they share KV


def fake_vision(is_bidirectional):
    sizes = {"stages": STAGES, "most_tokens": 6, "token_bytes": 2, "output_size": 1, "least_slice": 1}
    return SimpleNamespace(is_bidirectional=is_bidirectional, **sizes)


def with_images(rng, request):
    places = [place for place in _PLACES if place[0] + place[1] * place[2] < len(request.prompt) and rng.random() < 0.8]
    crops = (ImageCrop(f"{rng.choice('aab')}{rows}", start, rows, columns, 12) for start, rows, columns in places)
    return replace(request, images=tuple(crops))


def pixels_of(request):
    return {crop.id: crop.id.encode() * crop.tokens for crop in request.images}


def _embeddings(pixels, weights):
    whole = zlib.crc32(pixels + (weights or FIRST_WEIGHTS).encode())
    return b"".join(zlib.crc32(bytes([at]), whole).to_bytes(4) for at in range(len(pixels) // 2))


def tokens_with_images(request, tokens):
    """Returns what each position's KV depends on. An image's embeddings replace those of its tokens."""
    ids = {at: crop.id for crop in request.images for at in range(crop.start, crop.end)}
    return [ids.get(at, token) for at, token in enumerate(tokens)]


def check_image_rows(chunk, is_bidirectional):
    request, expected = chunk.req_state.request, b""
    for crop in request.images:
        assert not (is_bidirectional and crop.start < chunk.end < crop.end), "a chunk ended inside an image"
        first, end = (4 * max(0, at - crop.start) for at in (chunk.start, chunk.end))
        expected += _embeddings(pixels_of(request)[crop.id], request.weights)[first:end]
    assert chunk.planned.image_rows == expected, "prefilled from the wrong embeddings"


class FakeTower:
    """Like the real one, it has room for one crop, whose slices must come in order."""

    def __init__(self):
        self._reached = None

    def run(self, encoding):
        (_, weights, _), work = encoding.state.key, encoding.work
        assert not work.start or self._reached == (encoding.pixels, weights, work.start), "slices were mixed up"
        self._reached = encoding.pixels, weights, work.stop
        return _embeddings(encoding.pixels, weights) if work.stop == STAGES * encoding.state.crop.tokens else b""
