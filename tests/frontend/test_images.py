"""Images as people save them and clients send them, and the limits on them."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from baton.errors import RequestError, SetupError
from baton.frontend.images import processor
from baton.frontend.images.decoding import as_rgb, open_image
from baton.frontend.images.sources import MAX_IMAGE_BYTES, ImageSettings, NeedsDownloads, inline_bytes
from baton.frontend.input_processor import InputProcessor, InputSettings, WorkerLimits
from baton.frontend.messages import ChatMessage
from baton.frontend.parameters import Parameters
from baton.models.config import read_model_config
from tests.support.tiny_model import NUM_TOKENS
from tests.support.vision_models import data_url, http_question, picture, saved, write_vision_model

PICTURE = picture(48, 32)
GREY = PICTURE.convert("L")
LIMITS = WorkerLimits(1024, 64, 32, 512)


def decoded(file):
    return np.asarray(as_rgb(open_image(file))).astype(int)


def with_exif(image, orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(image, kind, exif=exif, lossless=True, quality=100, subsampling=0)


def png(width, height, depth, colour, rows):
    """Writes what Pillow cannot."""

    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + head
        + chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
        + chunk(b"IEND", b"")
    )


def with_xmp(size):
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "x" * size, zip=True)
    return info


def left_half_clear(image):
    clear = image.convert("RGBA")
    clear.paste((9, 9, 9, 0), (0, 0, 24, 32))
    return clear


def left_half_white(image):
    white = image.convert("RGB")
    white.paste("white", (0, 0, 24, 32))
    return white


def palette_with_a_clear_entry(kind):
    indexed = PICTURE.quantize(100)
    expected = left_half_white(indexed)
    indexed.putpalette([*indexed.getpalette()[:300], 1, 2, 3])
    indexed.paste(100, (0, 0, 24, 32))
    return saved(indexed, kind, transparency=100), expected, 0


DEEP = (np.asarray(PICTURE).astype(np.uint16) * 257).astype(">u2")
AS_SAVED = {
    "png": (saved(PICTURE), PICTURE, 0),
    "jpeg": (saved(PICTURE, "JPEG", quality=100, subsampling=0), PICTURE, 4),
    "progressive jpeg": (saved(PICTURE, "JPEG", quality=100, subsampling=0, progressive=True), PICTURE, 4),
    "a phone's two frames": (
        saved(PICTURE, "MPO", save_all=True, append_images=[GREY], quality=100, subsampling=0),
        PICTURE,
        4,
    ),
    "cmyk": (saved(PICTURE.convert("CMYK"), "JPEG", quality=100), PICTURE, 4),
    "damaged exif": (saved(PICTURE, exif=b"Exif\0\0not a TIFF"), PICTURE, 0),
    "an editor's long history": (saved(PICTURE, pnginfo=with_xmp(2 << 20)), PICTURE, 0),
    "webp": (saved(PICTURE, "WEBP", lossless=True), PICTURE, 0),
    "animated webp": (saved(PICTURE, "WEBP", lossless=True, save_all=True, append_images=[GREY]), PICTURE, 0),
    "animated gif": (saved(GREY, "GIF", save_all=True, append_images=[PICTURE]), GREY, 0),
    "palette": (saved(PICTURE.quantize(50)), PICTURE.quantize(50), 0),
    "grey": (saved(GREY), GREY, 0),
    "one bit": (saved(GREY.convert("1")), GREY.convert("1"), 0),
    "grey in 16 bits": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY, 0),
    "colour in 16 bits": (png(48, 32, 16, 2, [row.tobytes() for row in DEEP]), PICTURE, 0),
    "alpha": (saved(left_half_clear(PICTURE)), left_half_white(PICTURE), 0),
    "alpha in webp": (saved(left_half_clear(PICTURE), "WEBP", lossless=True), left_half_white(PICTURE), 0),
    "grey with alpha": (saved(left_half_clear(GREY).convert("LA")), left_half_white(GREY), 0),
    "clear in a palette": palette_with_a_clear_entry("PNG"),
    "clear in a gif": palette_with_a_clear_entry("GIF"),
    "one pixel wide": (saved(PICTURE.crop((0, 0, 1, 32))), PICTURE.crop((0, 0, 1, 32)), 0),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_file_reads_as_it_looks(name):
    file, looks, tolerance = AS_SAVED[name]
    assert np.abs(decoded(file) - np.asarray(looks.convert("RGB"))).max() <= tolerance


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_is_turned_upright(kind, orientation):
    upright = np.asarray(PICTURE)
    # How a camera stores the scene, by the tag's definition of where row 0 and column 0 lie.
    stored = upright if orientation < 5 else upright.transpose(1, 0, 2)
    stored = stored[:: -1 if orientation in (3, 4, 6, 7) else 1, :: -1 if orientation in (2, 3, 7, 8) else 1]
    assert np.abs(decoded(with_exif(Image.fromarray(stored), orientation, kind)) - upright).max() <= 4


def test_wide_integers_of_a_pillow_image_are_not_taken_for_16_bits():
    assert as_rgb(GREY.convert("I")) == GREY.convert("RGB")


def test_line_breaks_do_not_count_against_the_limit():
    payload = base64.encodebytes(bytes(20 << 20)).decode().replace("\n", "\r\n")
    assert len(inline_bytes(f"data:;base64,{payload}")) == 20 << 20


def test_base64_as_tools_write_it():
    file = saved(PICTURE) + b"\xfb\xff"
    plain = base64.b64encode(file).decode()
    spellings = base64.encodebytes(file).decode(), base64.urlsafe_b64encode(file).decode(), plain.rstrip("=")
    for payload in (*spellings, plain.replace("+", "%2B")):
        assert inline_bytes(f"DATA:application/octet-stream;charset=utf-8;BASE64,{payload}") == file


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("idefics3"), "idefics3")


def processor_of(folder, template=None, **images):
    settings = InputSettings(
        "m", folder, folder, template, {}, "auto", False, "auto", "auto", images=ImageSettings(**images)
    )
    return InputProcessor(settings, read_model_config(folder))


def begin(input_processor, *messages, **parameters):
    chat = [ChatMessage.checked(message).for_template() for message in messages]
    return input_processor.begin(chat, Parameters(**parameters), LIMITS)


def text_of(input_processor, begun):
    text = b"".join(map(input_processor.tokenizer.spelling, begun.request.prompt)).decode()
    return text.replace("<image>" * 16, "#").replace("<fake_token_around_image>", "|")


def asking_about(url, **fields):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url, **fields}}]}


REFUSED = {
    "it is not a PNG, JPEG, WebP or GIF": [data_url(b"hello"), data_url(saved(PICTURE, "TIFF")), "data:", "data:,x"],
    "it cannot be decoded": [data_url(saved(picture(300, 300), "JPEG")[:2000])],
    "not valid base64": ["data:image/png;base64,A"],
    "larger than the limit of 20 MiB": [data_url(bytes(MAX_IMAGE_BYTES + n)) for n in (1, 99)],
    "more than the limit of 67,108,864 pixels": [
        data_url(png(*size, 1, 0, [])) for size in [(8200, 8200), (10**5,) * 2]
    ],
    "65,535 a side": [data_url(png(1, 70000, 1, 0, []))],
    "its URL must be like data:": ["file:///a.png", "/a.png", "ftp://localhost/a.png", "given:0", "", "iVBORw0KGgo="],
    "'localhost' is not in allowed_media_domains": ["http://localhost/a.png"],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_image_is_named_with_its_cause(folder, cause):
    input_processor = processor_of(folder)
    for url in REFUSED[cause]:
        with pytest.raises(RequestError, match=f"^image 2: .*{cause}") as caught:
            begin(input_processor, http_question(PICTURE), asking_about(url))
        assert caught.value.status == 400


def test_no_image_is_decoded_until_all_are_within_the_limits(folder, monkeypatch):
    decodes = []
    monkeypatch.setattr(processor, "as_rgb", lambda image: decodes.append(image) or as_rgb(image))
    with pytest.raises(RequestError, match="there are 3 images, and a request may have 2"):
        begin(processor_of(folder, max_images=2), http_question(*[PICTURE] * 3))
    with pytest.raises(RequestError, match="image 2"):
        begin(processor_of(folder), http_question(PICTURE, png(9000, 9000, 1, 0, [])))
    assert not decodes
    with pytest.raises(RequestError, match=r"limited to 1024 tokens, and the first 10 image\(s\) take 1120"):
        begin(processor_of(folder), http_question(*(picture(48, 32, seed) for seed in range(50))))
    assert len(decodes) == 10


def test_a_file_is_decoded_once_for_each_salt(folder, monkeypatch):
    input_processor, decodes = processor_of(folder), []
    monkeypatch.setattr(processor, "as_rgb", lambda image: decodes.append(image) or as_rgb(image))
    begun = [begin(input_processor, http_question(PICTURE, text), cache_salt=salt) for text, salt in ["aa", "ba", "ab"]]
    assert len(decodes) == 2 and begun[0].pixels == begun[1].pixels == begun[2].pixels


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("https://img.example/a", True),
        ("HTTP://IMG.example.:8080/a", True),
        ("https://a.b.cdn.example/a", True),
        ("https://cdn.example/a", False),
        ("https://evilcdn.example/a", False),
        ("https://img.example.evil.example/a", False),
        ("https://img.example@evil.example/a", False),
        ("https://evil.example/img.example", False),
        ("https://evil.example\\@img.example/a", False),
    ],
)
def test_only_allowed_hosts_come_to_be_downloaded(folder, url, is_allowed):
    with pytest.raises(RequestError) as caught:
        begin(processor_of(folder, allowed_domains=("img.example", "*.cdn.example")), asking_about(url))
    assert isinstance(caught.value, NeedsDownloads) is is_allowed


def test_a_placeholder_that_a_user_types_takes_no_image(folder):
    begun = begin(processor_of(folder), http_question("What is <image>?", picture(20, 60), "An <image> tag."))
    request = begun.request
    in_crops = {at for crop in request.images for at in range(crop.start, crop.end)}
    typed = [at for at, token in enumerate(request.prompt) if token == NUM_TOKENS and at not in in_crops]
    assert {request.prompt[at] for at in in_crops} == {NUM_TOKENS}
    assert len(typed) == 2 and typed[0] < request.images[0].start and typed[1] > request.images_end


def test_low_detail_and_the_processors_keys_take_one_crop(folder):
    low = begin(processor_of(folder), asking_about(data_url(PICTURE), detail="low")).request
    keys = {"do_image_splitting": False}
    assert len(low.images) == 1 < len(begin(processor_of(folder), http_question(PICTURE)).request.images)
    assert begin(processor_of(folder, processor_keys=keys), http_question(PICTURE)).request.images == low.images
    with pytest.raises(SetupError, match="no setting 'max_pixels'; it has size, do_image_splitting"):
        processor_of(folder, processor_keys={"max_pixels": 5})


ONLY_PARTS = (
    "{% for m in messages %}{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %};{% endfor %}"
)


@pytest.mark.parametrize("template", [ONLY_PARTS, "{% for m in messages %}{{ m.content }};{% endfor %}"])
def test_templates_that_take_only_parts_or_only_text(folder, template):
    input_processor = processor_of(folder, template, processor_keys={"do_image_splitting": False})
    chat = {"role": "system", "content": "Be brief"}, http_question("a", "b", PICTURE, "c")
    assert text_of(input_processor, begin(input_processor, *chat)) == "Be brief;a\nb|<global-img>#|c;"


def test_an_image_that_the_template_drops_is_an_error(folder):
    input_processor = processor_of(folder, ONLY_PARTS.replace("in messages", "in messages if m.role != 'assistant'"))
    with pytest.raises(RequestError, match="writes 1 of the 2 images"):
        begin(input_processor, http_question(PICTURE), http_question(PICTURE, role="assistant"), http_question("?"))


def test_an_image_is_never_truncated(folder):
    input_processor = processor_of(folder)
    assert begin(input_processor, http_question(PICTURE), truncate_prompt_tokens=500).request.images
    with pytest.raises(RequestError, match="cannot be truncated"):
        begin(input_processor, http_question(PICTURE), truncate_prompt_tokens=50)


def test_a_model_that_takes_no_images_says_so(tiny):
    with pytest.raises(RequestError, match="'m' takes no images: it has no vision tower") as caught:
        begin(processor_of(tiny), http_question(PICTURE))
    assert caught.value.status == 400
