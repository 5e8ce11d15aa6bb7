"""A checkpoint's tokenizer, and the bytes that each of its tokens stands for."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from baton.errors import RequestError, SetupError, first_line
from baton.files import MAX_JSON_BYTES, read_json_object, read_text

# Grammars and the reply parser work on text, so they have to see these.
_ALWAYS_TEXT = ("<think>", "</think>", "<tool_call>", "</tool_call>")


class Tokenizer:
    """The detokenizer and the grammar both read `token_bytes`, so what a grammar admits is what a client gets."""

    def __init__(self, folder: Path, model_folder: Path | None = None) -> None:
        path = folder / "tokenizer.json"
        source = read_text(path, MAX_JSON_BYTES)
        try:
            self._backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"{path} is not a tokenizer: {first_line(error)}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        if _lacks_t5_whitespace_split(self._backend, folder):
            steps = [pre_tokenizers.WhitespaceSplit(), self._backend.pre_tokenizer]
            self._backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        to_bytes = _piece_decoder(json.loads(source).get("decoder"), path)
        vocabulary = self._backend.get_vocab()
        self.token_bytes = [b""] * (max(vocabulary.values()) + 1)  # empty for special tokens
        for piece, token in vocabulary.items():
            self.token_bytes[token] = to_bytes(piece)
        self._special_names: dict[int, bytes] = {}
        for token, added in self._backend.get_added_tokens_decoder().items():
            # Gemma's runs of spaces are added tokens, written with SentencePiece's mark for a space.
            spelled = to_bytes(added.content) if to_bytes is _sentencepiece_piece else added.content.encode()
            is_special = added.special and added.content not in _ALWAYS_TEXT
            self.token_bytes[token] = b"" if is_special else spelled
            if is_special:
                self._special_names[token] = added.content.encode()
        self.longest_token_bytes = max(map(len, [*self.token_bytes, *self._special_names.values()]))
        self.stop_tokens = self._read_stop_tokens(folder, model_folder or folder)
        self.identity = hashlib.sha256(repr((self.token_bytes, sorted(self.stop_tokens))).encode()).hexdigest()[:16]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        _check_is_text(text)
        # The batch call releases the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def encode_inputs(
        self, inputs: Sequence[str | tuple[str, str]], add_special_tokens: bool, keep: int | None
    ) -> list[tuple[list[int], int]]:
        """For an encoder: each text's or pair's tokens, and where its second segment begins.

        With `keep`, the end of the longer text goes first, and the special tokens stay.
        """
        for each in inputs:
            _check_is_text("".join(each) if isinstance(each, tuple) else each)
        encoded = self._backend.encode_batch_fast(inputs, add_special_tokens=add_special_tokens)
        kept = (_truncated(each, keep) for each in encoded)
        return [(tokens, kinds.index(1) if 1 in kinds else 0) for tokens, kinds in kept]

    def count_special_tokens(self, is_pair: bool) -> int:
        return self._backend.num_special_tokens_to_add(is_pair)

    def encode_plain(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each token of `encode` begins in the text."""
        spans = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets
        # A tokenizer may leave a token's leading space out of its span. An added token has an empty one.
        offsets, end = [], 0
        for start, stop in spans:
            offsets.append(min(start, end) if stop else end)
            end = max(end, stop)
        return offsets

    def id_of(self, piece: str) -> int | None:
        return self._backend.token_to_id(piece)

    def spelling(self, token: int) -> bytes:
        """How a token is shown beside its log-probability: special tokens by name."""
        if token >= len(self.token_bytes):  # padding or a virtual token, in a prompt given as ids
            return b"token_id:%d" % token
        return self._special_names.get(token) or self.token_bytes[token]

    def _read_stop_tokens(self, folder: Path, model_folder: Path) -> frozenset[int]:
        found: list[Any] = []
        for name in ("config.json", "generation_config.json"):
            listed = read_json_object(model_folder / name, optional=True).get("eos_token_id")
            found += listed if isinstance(listed, list) else [listed]
        if eos := special_token_names(folder).get("eos_token"):
            found.append(self._backend.token_to_id(eos))
        return frozenset(token for token in found if isinstance(token, int) and 0 <= token < len(self.token_bytes))


def _lacks_t5_whitespace_split(backend: tokenizers.Tokenizer, folder: Path) -> bool:
    """Flan-T5's file makes a token of a space at the end or before a sentinel. `transformers` does not."""
    named = read_json_object(folder / "tokenizer_config.json", optional=True).get("tokenizer_class")
    return named in ("T5Tokenizer", "T5TokenizerFast") and isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace)


def _check_is_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("the prompt is not UTF-8 text", "prompt") from None


def _truncated(encoded: tokenizers.Encoding, keep: int | None) -> tuple[list[int], list[int]]:
    """Token ids and type ids, cut as the library's `longest_first` cuts them.

    Its own truncation is a setting of the whole tokenizer, which threads share. It also builds every pair of the pieces
    that it cuts off, which takes gigabytes for two long texts.
    """
    tokens, kinds = encoded.ids, encoded.type_ids
    if keep is None or len(tokens) <= keep:
        return tokens, kinds
    owners = encoded.sequence_ids  # None for a special token that was added
    room, lengths = max(0, keep - owners.count(None)), (owners.count(0), owners.count(1))
    shorter = min(*lengths, room // 2)
    shares = (room - shorter, shorter) if lengths[0] > lengths[1] else (shorter, room - shorter)
    for text in (1, 0):
        if lengths[text]:
            begin = owners.index(text)
            cut = slice(begin + shares[text], begin + lengths[text])
            del tokens[cut], kinds[cut]
    return tokens, kinds


def special_token_names(folder: Path) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}."""
    names = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in read_json_object(folder / file, optional=True).items():
            content = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(content, str):
                names[key] = content
    return names


def _piece_decoder(decoder: dict[str, Any] | None, path: Path) -> Callable[[str], bytes]:
    kinds = {step["type"] for step in decoder.get("decoders", [decoder])} if decoder else set()
    if kinds == {"ByteLevel"}:
        return _byte_level_piece
    if kinds & {"Metaspace", "Replace"} and kinds <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        return _sentencepiece_piece
    if decoder and decoder["type"] == "WordPiece":
        return functools.partial(_word_piece, decoder.get("prefix", "##"))
    found = ", ".join(sorted(kinds)) or "none"
    raise SetupError(f"{path}: decoder {found} is not supported; supported: byte-level BPE, SentencePiece, WordPiece")


# Byte-level BPE writes printable Latin-1 bytes as themselves, and the others as the code points from 256 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


def _byte_level_piece(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _word_piece(joiner: str, piece: str) -> bytes:
    return (piece[len(joiner) :] if piece.startswith(joiner) and piece != joiner else f" {piece}").encode()


def _sentencepiece_piece(piece: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("\u2581", " ").encode()
