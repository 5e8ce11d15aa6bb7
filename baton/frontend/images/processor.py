"""Replaces the images in a rendered chat with their crops' tokens."""

import contextlib
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from baton.errors import RequestError, SetupError
from baton.frontend.images.decoding import as_rgb, open_image
from baton.frontend.images.sources import (
    MAX_IMAGE_BYTES,
    Downloads,
    HasImages,
    ImageSettings,
    NeedsDownloads,
    check_allowed,
    inline_bytes,
    is_inline,
    too_large,
)
from baton.models.config import ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.vision_config import VisionConfig
from baton.protocol.request import ImageCrop, Pixels
from baton.text.image_marks import MarkedImage, split_marks
from baton.text.tokenizer import Tokenizer

MAX_CACHED_BYTES = 256 << 20
_PARAM = "messages"


class _Crop(NamedTuple):
    id: str
    rows: int
    columns: int
    pixels: bytes


class ImagePrompt(NamedTuple):
    tokens: list[int]
    crops: list[ImageCrop]
    pixels: Pixels


class ImageProcessor:
    """Any thread may call it. It remembers the crops of recent files, since each turn of a chat sends them again."""

    def __init__(self, model: ModelConfig, vision: VisionConfig, settings: ImageSettings, tokenizer: Tokenizer) -> None:
        self._settings, self._vision = settings, _with_keys(vision, settings)
        self._token_text = tokenizer.spelling(vision.token_id).decode(errors="replace")
        self._row_products = model.layer_parameters_used(1)
        self._cut: OrderedDict[tuple[bytes, bool, str], list[str | _Crop]] = OrderedDict()  # the last used last
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def expand(
        self,
        prompt: str,
        encode: Callable[[str], list[int]],
        downloads: Downloads | None,
        salt: str | None,
        most_tokens: int,
    ) -> ImagePrompt:
        """Tokenizes a prompt that has images' marks. A `salt` of None leaves nothing of them behind."""
        if downloads is None:
            raise HasImages
        parts = split_marks(prompt)
        sources = self._read([part for part in parts if isinstance(part, MarkedImage)], downloads)
        texts, crops, image_tokens = [""], list[_Crop](), 0
        for index, part in enumerate(parts):
            with _naming_image(index // 2):
                pieces = (
                    [part] if isinstance(part, str) else self._pieces(sources[index // 2], part.is_low_detail, salt)
                )
            for piece in pieces:
                if isinstance(piece, str):
                    texts[-1] += piece
                else:
                    crops.append(piece)
                    texts.append("")
                    image_tokens += piece.rows * piece.columns
            if image_tokens > most_tokens:
                problem = f"prompt and output together are limited to {most_tokens} tokens"
                problem += f", and the first {index // 2 + 1} image(s) take {image_tokens}"
                raise RequestError(problem, _PARAM, code="context_length_exceeded")
        return self._placed(encode(self._token_text.join(texts)), texts, crops)

    def _placed(self, tokens: list[int], texts: list[str], crops: list[_Crop]) -> ImagePrompt:
        """Widens the token that stands for each crop. One that the user's text spells is left as it is."""
        token_id, prompt, done = self._vision.token_id, ImagePrompt([], [], {}), 0
        places = [at for at, token in enumerate(tokens) if token == token_id]
        passed = -1
        for text, crop in zip(texts, crops, strict=False):
            if (passed := passed + 1 + text.count(self._token_text)) >= len(places):
                break  # the tokenizer stopped at the longest prompt, which its caller refuses
            count = crop.rows * crop.columns
            prompt.tokens.extend(tokens[done : places[passed]])
            cost = self._vision.products(count) / self._row_products
            prompt.crops.append(ImageCrop(crop.id, len(prompt.tokens), crop.rows, crop.columns, cost))
            prompt.tokens.extend([token_id] * count)
            prompt.pixels[crop.id], done = crop.pixels, places[passed] + 1
        prompt.tokens.extend(tokens[done:])
        return prompt

    def _read(self, images: list[MarkedImage], downloads: Downloads) -> list[bytes | Image]:
        """Returns each image's file, once all are known to be within the limits."""
        if len(images) > (most := self._settings.max_images):
            raise RequestError(
                f"there are {len(images)} images, and a request may have {most} (limit_mm_per_prompt)", _PARAM
            )
        sources, remote = list[bytes | Image](), list[str]()
        for index, (url, _) in enumerate(images):
            with _naming_image(index):
                if url not in downloads and not is_inline(url):
                    check_allowed(url, self._settings.allowed_domains)
                    remote.append(url)
                    continue
                sources.append(source := inline_bytes(url) if is_inline(url) else downloads[url])
                if isinstance(source, bytes) and len(source) > MAX_IMAGE_BYTES:
                    raise too_large()
                open_image(source)
        if remote:
            raise NeedsDownloads(list(dict.fromkeys(remote)))
        return sources

    def _pieces(self, source: bytes | Image, is_low_detail: bool, salt: str | None) -> list[str | _Crop]:
        if salt is None or not isinstance(source, bytes):
            return self._decode(source, is_low_detail)
        key = hashlib.sha256(source).digest(), is_low_detail, salt
        with self._lock:
            if pieces := self._cut.get(key):
                self._cut.move_to_end(key)
                return pieces
        pieces = self._decode(source, is_low_detail)
        with self._lock:
            if self._cut.setdefault(key, pieces) is pieces:
                self._cached_bytes += _size(pieces)
            while self._cached_bytes > MAX_CACHED_BYTES:
                self._cached_bytes -= _size(self._cut.popitem(last=False)[1])
        return pieces

    def _decode(self, source: bytes | Image, is_low_detail: bool) -> list[str | _Crop]:
        pieces = self._vision.cut(as_rgb(open_image(source)), is_low_detail)
        return [piece if isinstance(piece, str) else self._crop_of(piece) for piece in pieces]

    def _crop_of(self, image: Image) -> _Crop:
        (columns, rows), pixels = (side // self._vision.token_side for side in image.size), image.tobytes()
        digest = hashlib.sha256(b"%d by %d " % (columns, rows))
        digest.update(pixels)
        return _Crop(digest.hexdigest(), rows, columns, pixels)


def _with_keys(vision: VisionConfig, settings: ImageSettings) -> VisionConfig:
    if unknown := settings.processor_keys.keys() - vision.processor_keys:
        known = ", ".join(vision.processor_keys) or "none"
        raise SetupError(f"mm_processor_kwargs: this model has no setting {min(unknown)!r}; it has {known}")
    return vision.with_processor_keys(ConfigFile(settings.processor_keys, Path(), "mm_processor_kwargs"))


def _size(pieces: list[str | _Crop]) -> int:
    return sum(len(piece if isinstance(piece, str) else piece.pixels) for piece in pieces)


@contextlib.contextmanager
def _naming_image(index: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"image {index + 1}: {error}", _PARAM, code="invalid_image") from None
