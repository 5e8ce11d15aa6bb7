"""Decodes an image file to the RGB picture that a person sees when they open it."""

import contextlib
import io
import warnings

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from baton.errors import RequestError, first_line

FORMATS = "PNG", "JPEG", "WEBP", "GIF"
MAX_PIXELS = 1 << 26  # 67 million
MAX_SIDE = 65535  # JPEG's own. Resampling takes memory by the side, too

_TURN = Image.Transpose
_BY_ORIENTATION = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}
_TOO_MANY = f"more than the limit of {MAX_PIXELS:,} pixels, or of {MAX_SIDE:,} a side"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # ours is the lower limit
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # an editor's XMP can take megabytes


def open_image(source: bytes | Image.Image) -> Image.Image:
    """Reads no more than the header, and checks the size."""
    try:
        image = Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
    except UnidentifiedImageError:
        raise RequestError("it is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise RequestError(f"it has {_TOO_MANY}") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise _damaged(error) from None
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise RequestError(f"it is {image.width:,} by {image.height:,}, which is {_TOO_MANY}")
    if not min(image.size):
        raise RequestError("it has no pixels")
    return image


def as_rgb(image: Image.Image) -> Image.Image:
    """Returns the first frame, upright, and on white where it is transparent."""
    try:
        image.load()
        turn = None
        with contextlib.suppress(Exception):  # viewers show a picture whose EXIF is damaged
            turn = _BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        if image.mode.startswith("I;16"):
            image = _with_8_bits(image)
        if image.has_transparency_data:
            image = image if image.mode == "RGBA" else image.convert("RGBA")
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        image = image if image.mode == "RGB" else image.convert("RGB")
        return image if turn is None else image.transpose(turn)
    except Exception as error:
        raise _damaged(error) from None


def _with_8_bits(grey: Image.Image) -> Image.Image:
    """Scales 16 bits down. Pillow would clip them, and so turn all but the darkest pixels white."""
    levels = np.asarray(grey)
    scaled = (levels >> 8).astype(np.uint8)
    if isinstance(clear := grey.info.get("transparency"), int):
        scaled[levels == clear] = 255
    return Image.fromarray(scaled)


def _damaged(error: Exception) -> RequestError:
    return RequestError(f"it cannot be decoded: {first_line(error)}")
