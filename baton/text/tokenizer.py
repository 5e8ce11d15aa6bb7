import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import pre_tokenizers

from baton.errors import RequestError, SetupError, first_line
from baton.files import MAX_JSON_BYTES, read_json_object, read_text
from baton.text import byte_level, long_text, tiktoken_file
from baton.text.detokenizer import longest_first

# Grammars and the reply parser work on text, so they have to see these.
_ALWAYS_TEXT = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_TEXTS_AT_ONCE, _SHORT_CHARS = 256, 8192


class _TemplateItem(NamedTuple):
    """One item of the tokenizer's template, such as `[CLS] A [SEP] B [SEP]`: a special token, or a text's place."""

    text: int | None  # 0 for the first text, 1 for the second, None for a special token
    token: int
    type_id: int


class Tokenizer:
    """A checkpoint's tokenizer. Grammars and the detokenizer both read `token_bytes`, so they agree on the text."""

    def __init__(self, folder: Path, model_folder: Path | None = None) -> None:
        path = folder / "tokenizer.json"
        is_ranked = not path.exists() and (folder / tiktoken_file.NAME).exists()
        source = tiktoken_file.as_tokenizer_json(folder) if is_ranked else read_text(path, MAX_JSON_BYTES)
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
        self._special_ids = {name.decode(): token for token, name in self._special_names.items()}
        self.stop_tokens = self._read_stop_tokens(folder, model_folder or folder)
        self.identity = hashlib.sha256(repr((self.token_bytes, sorted(self.stop_tokens))).encode()).hexdigest()[:16]

    def encode(
        self, text: str, add_special_tokens: bool, most: int | None = None, piece_chars: int = long_text.PIECE_CHARS
    ) -> list[int]:
        """Tokenize `text`. With `most`, stop after the first piece that takes the count beyond that many tokens."""
        tokens: list[int] = []
        for piece in self.encode_in_pieces(text, add_special_tokens, piece_chars):
            tokens += piece
            if most is not None and len(tokens) > most:
                break
        return tokens

    def encode_in_pieces(
        self, text: str, add_special_tokens: bool, piece_chars: int = long_text.PIECE_CHARS
    ) -> Iterator[list[int]]:
        _check_is_text(text)
        if len(text) <= piece_chars:
            yield self._encode_whole(text, add_special_tokens)
            return
        for item in self._template(False, add_special_tokens):
            if item.text is None:
                yield [item.token]
            else:
                yield from long_text.pieces(self._encode_whole, text, 0, piece_chars)

    def encode_end(self, text: str, add_special_tokens: bool, keep: int) -> list[int]:
        """Return the last `keep` tokens that `encode` would give, without tokenizing the rest of a long text."""
        _check_is_text(text)
        _, own = long_text.last_tokens(self._encode_whole, text, keep)
        return _fill_template(self._template(False, add_special_tokens), [own])[0][-keep:]

    def encode_inputs(
        self, texts: Sequence[str], add_special_tokens: bool, keep: int | None, query: str | None = None
    ) -> Iterator[tuple[list[int], int]]:
        """Yield an encoder's input for each text: its tokens, after any `query`'s, and its second segment's start.

        `keep` limits an input's length. The end of the longer text is cut first, and special tokens are kept.
        """
        template = self._template(query is not None, add_special_tokens)
        before = [] if query is None else [self.encode(query, False)]
        most = keep and max([keep, *map(len, before)])  # enough to tell which of a pair is the longer
        for own in self._encode_each(texts, most):
            parts = [*before, own]
            yield _fill_template(template, _truncated(parts, keep - len(template) + len(parts)) if keep else parts)

    def _encode_each(self, texts: Sequence[str], most: int | None) -> Iterator[list[int]]:
        """Tokenize each text. Short texts go in batches, which `tokenizers` spreads over its threads."""
        short_chars = min(long_text.chars_for(most), _SHORT_CHARS) if most else _SHORT_CHARS
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            batch = texts[first : first + _TEXTS_AT_ONCE]
            short = [text for text in batch if len(text) <= short_chars]
            _check_is_text("".join(short))
            encoded = iter(self._backend.encode_batch_fast(short, add_special_tokens=False))
            for text in batch:
                yield next(encoded).ids if len(text) <= short_chars else self.encode(text, False, most, short_chars)

    def _encode_whole(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch call releases the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def _template(self, is_pair: bool, add_special_tokens: bool) -> list[_TemplateItem]:
        sample = self._backend.encode("a", "a" if is_pair else None, add_special_tokens=add_special_tokens)
        items = map(_TemplateItem, sample.sequence_ids, sample.ids, sample.type_ids)
        runs = ((text, list(run)) for text, run in itertools.groupby(items, lambda item: item.text))
        return [item for text, run in runs for item in (run if text is None else run[:1])]

    def count_special_tokens(self, is_pair: bool) -> int:
        return self._backend.num_special_tokens_to_add(is_pair)

    def encode_plain(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def offsets(self, text: str, add_special_tokens: bool, count: int) -> tuple[list[int], bool]:
        """Return the character offsets of the text's last `count` tokens, and whether more tokens precede them."""
        cut, _ = long_text.last_tokens(self._encode_whole, text, count)
        skipped = max(0, cut - long_text.CONTEXT_CHARS)
        spans = self._backend.encode_batch([text[skipped:]], add_special_tokens=add_special_tokens)[0].offsets
        # A tokenizer may leave a token's leading space out of its span. An added token has an empty one.
        offsets, end = [], 0
        for start, stop in spans:
            offsets.append(skipped + (min(start, end) if stop else end))
            end = max(end, stop)
        return offsets[-count:], len(offsets) > count

    def specials_in(self, texts: Sequence[str]) -> dict[str, int]:
        """Return the special tokens that occur in these texts, with their ids."""
        if not (texts and self._special_ids):
            return {}
        return {name: self._special_ids[name] for text in texts for name in self._special_pattern.findall(text)}

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return longest_first(self._special_ids)

    @functools.cached_property
    def drops_first_space(self) -> bool:
        """Whether decoding drops the space before a text's first word, as Llama 2's tokenizer does."""
        word = next((token for token, text in enumerate(self.token_bytes) if re.fullmatch(rb" \w+", text)), None)
        return word is not None and not self._backend.decode([word]).startswith(" ")

    @property
    def added_tokens(self) -> list[tokenizers.AddedToken]:
        return list(self._backend.get_added_tokens_decoder().values())

    def id_of(self, piece: str) -> int | None:
        return self._backend.token_to_id(piece)

    def decode_token(self, token: int, skip_special_tokens: bool) -> bytes:
        """Return the bytes that a token adds to a text. Padding and virtual tokens add none."""
        if token >= len(self.token_bytes):
            return b""
        return self.token_bytes[token] if skip_special_tokens else self.spelling(token)

    def spelling(self, token: int) -> bytes:
        """Return the bytes to show beside a token's log-probability. A special token is shown by its name."""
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
    """Detect Flan-T5's file, which tokenizes a space at the end or before a sentinel. `transformers` does not."""
    named = read_json_object(folder / "tokenizer_config.json", optional=True).get("tokenizer_class")
    return named in ("T5Tokenizer", "T5TokenizerFast") and isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace)


def _check_is_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("the prompt is not UTF-8 text", "prompt") from None


def _fill_template(template: list[_TemplateItem], texts: list[list[int]]) -> tuple[list[int], int]:
    """Fill a template with its texts' tokens. Return the tokens, and the second segment's start or 0."""
    tokens: list[int] = []
    second = None
    for item in template:
        own = [item.token] if item.text is None else texts[item.text]
        if own and item.type_id == 1 and second is None:
            second = len(tokens)
        tokens += own
    return tokens, second or 0


def _truncated(texts: list[list[int]], room: int) -> list[list[int]]:
    """Cut one text or a pair to `room` tokens in all, as the `longest_first` strategy of `tokenizers` does.

    The library's own truncation is a setting of the whole tokenizer, which threads share. It also builds every pair of
    the pieces that it cuts off, which takes gigabytes for two long texts.
    """
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    shorter = min(len(first), len(second), room // 2)
    if len(first) > len(second):
        return [first[: room - shorter], second[:shorter]]
    return [first[:shorter], second[: room - shorter]]


def special_token_names(folder: Path) -> dict[str, str]:
    """Read a checkpoint's named special tokens, such as {"eos_token": "</s>"}."""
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
        return byte_level.bytes_of
    if kinds & {"Metaspace", "Replace"} and kinds <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        return _sentencepiece_piece
    if decoder and decoder["type"] == "WordPiece":
        return functools.partial(_word_piece, decoder.get("prefix", "##"))
    found = ", ".join(sorted(kinds)) or "none"
    raise SetupError(f"{path}: decoder {found} is not supported; supported: byte-level BPE, SentencePiece, WordPiece")


def _word_piece(joiner: str, piece: str) -> bytes:
    return (piece[len(joiner) :] if piece.startswith(joiner) and piece != joiner else f" {piece}").encode()


def _sentencepiece_piece(piece: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("\u2581", " ").encode()
