"""Byte-level BPE writes printable Latin-1 bytes as themselves, and the others as the code points from 256 up."""

_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_FROM_LATIN_1 = {byte: point for point, byte in _TO_LATIN_1.items()}


def bytes_of(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def piece_of(spelling: bytes) -> str:
    return spelling.decode("latin-1").translate(_FROM_LATIN_1)
