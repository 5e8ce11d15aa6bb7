"""A frame is read as a message or refused as a bad frame, even where a holder of the secret signed it."""

import typing

import msgpack
import msgspec

from baton.protocol import messages as m
from baton.protocol.codec import BadFrame, Codec
from tests.support.mutations import ODD, damage, fuzz, mutate

CODEC = Codec("secret", "sender")
# Headers of msgpack that promise far more than follows, its one unused code, and its extension types.
PIECES = [
    b"\xdd\xff\xff\xff\xff",
    b"\xdf\x7f\xff\xff\xff",
    b"\xc6\xff\xff\xff\xff",
    b"\xc1",
    b"\xd6\xff",
    b"\x91" * 3000,
]


def example(kind):
    """A value of one of msgspec's descriptions of a type, with every field given."""
    match type(kind).__name__.removesuffix("Type"):
        case "Struct" | "Dataclass":
            return kind.cls(**{field.name: example(field.type) for field in kind.fields})
        case "Union":
            return example(kind.types[0])
        case "Enum":
            return next(iter(kind.cls))
        case "Literal":
            return kind.values[0]
        case "List" | "VarTuple":
            return [example(kind.item_type)]
        case "Tuple":
            return [example(each) for each in kind.item_types]
        case "Dict":
            return {example(kind.key_type): example(kind.value_type)}
        case name:
            return {"Int": 7, "Float": 0.5, "Str": "text", "Bytes": b"bytes", "Bool": True}[name]


def test_frames():
    frames = [CODEC.encode(example(msgspec.inspect.type_info(kind))) for kind in typing.get_args(m.AnyMessage)]
    version, signed = frames[0][:2], [frame[34:] for frame in frames]
    corpus = [msgpack.unpackb(body, strict_map_key=False) for body in signed]
    assert all(CODEC.decode(frame) for frame in frames)

    def make(rng):
        if rng.random() < 0.1:
            return damage(rng, rng.choice(frames), PIECES)
        body = msgpack.packb(mutate(rng, corpus, odd=[*ODD, b"", float("nan")]))
        body = damage(rng, body, PIECES) if rng.random() < 0.5 else body
        return version + CODEC._sign(body) + body

    def check(frame):
        try:
            _, message = CODEC.decode(frame)
        except BadFrame:
            return "refused"
        assert CODEC.encode(CODEC.decode(again := CODEC.encode(message))[1]) == again
        return "read"

    assert fuzz(3000, make, check).keys() == {"read", "refused"}
