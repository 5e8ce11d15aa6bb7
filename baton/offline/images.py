"""The images of the Python API and `baton generate`, which may also be files, bytes or Pillow's."""

import base64
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit
from urllib.request import url2pathname

from PIL.Image import Image

from baton.errors import RequestError
from baton.frontend.images.sources import MAX_IMAGE_BYTES, is_inline

_IMAGE_KEYS = "image", "image_pil", "url", "path"  # as `transformers` and vLLM spell them


def with_images_first(messages: Any, images: list[Any]) -> Any:
    """Puts images before the text of the first message that is the user's."""
    chat = messages if _is_chat(messages) else []
    at = next((at for at, each in enumerate(chat) if each.get("role") == "user"), None)
    if at is None:
        raise RequestError("an image needs a chat with a message of the user's, and so a chat template")
    content = messages[at].get("content")
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    message = {**messages[at], "content": [*({"type": "image", "image": image} for image in images), *parts]}
    return [*messages[:at], message, *messages[at + 1 :]]


def from_folder(folder: Path, given: Any) -> Any:
    """Returns an image's path as seen from the folder of the file that names it. Anything else stays as it is."""
    is_path = isinstance(given, str) and not is_url(given) and not given.startswith("file:")
    return folder / os.path.expanduser(given) if is_path else given


def with_paths_from(folder: Path, prompt: Any) -> Any:
    """Applies `from_folder` to each image of a chat. Any other prompt stays as it is."""
    if not _is_chat(prompt):
        return prompt
    return [_with_sources(message, partial(from_folder, folder)) for message in prompt]


def with_images_named(message: dict[str, Any], images: dict[str, Any]) -> dict[str, Any]:
    """Returns the message with only `image_url` parts. An image that has no URL gets one, and is added to `images`."""

    def url_of(given: Any) -> str:
        if not is_url(given):
            source, given = _read(given), f"given:{len(images)}"
            images[given] = source
        return given

    return _with_sources(message, url_of)


def with_images_inline(prompt: Any) -> Any:
    """Returns a chat with each image that has no URL in a `data:` one, for a server. Other prompts stay as they are."""

    def url_of(given: Any) -> str:
        return given if is_url(given) else f"data:;base64,{base64.b64encode(cast(bytes, _read(given))).decode()}"

    return [_with_sources(message, url_of) for message in prompt] if _is_chat(prompt) else prompt


def _with_sources(message: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    def changed(part: Any) -> Any:
        match part:
            case {"type": "image_url", "image_url": {"url": given} as fields}:
                detail = fields.get("detail")
            case {"type": "image_url", "image_url": given}:
                detail = part.get("detail")
            case {"type": "image" | "image_pil"}:
                given, detail = next((part[key] for key in _IMAGE_KEYS if key in part), None), part.get("detail")
            case _:
                return part
        return {"type": "image_url", "image_url": {"url": change(given), "detail": detail}}

    content = message.get("content")
    return {**message, "content": list(map(changed, content))} if isinstance(content, list) else message


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt)


def is_url(given: Any) -> bool:
    return isinstance(given, str) and (is_inline(given) or given[:8].lower().startswith(("http://", "https://")))


def _read(given: Any) -> bytes | Image:
    if isinstance(given, bytes | Image):
        return given
    if not isinstance(given, str | os.PathLike):
        raise RequestError(f"an image must be a Pillow image, bytes, a path or a URL, not {type(given).__name__}")
    name = os.fspath(given)
    try:
        path = Path(url2pathname(urlsplit(name).path) if name.startswith("file:") else os.path.expanduser(name))
        with path.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)  # enough to be refused
    except (OSError, ValueError) as error:
        raise RequestError(f"cannot read the image {name[:200]!r}: {getattr(error, 'strerror', error)}") from None
