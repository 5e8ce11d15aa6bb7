"""Kimi's tokenizer file, and the word patterns that files name and do not hold."""

import base64
import json

import pytest

from baton.errors import SetupError
from baton.text import byte_level, word_patterns
from baton.text.tokenizer import Tokenizer

PIECES = [bytes([byte]) for byte in range(256)] + [b"bc", b"ab", b"abc", b"xyz", b"12", b"34"]
ADDED = {"262": {"content": "[BOS]", "special": True}, "264": {"content": "<|im_end|>", "special": True}}


def write(folder, lines=None, **keys):
    lines = lines or [f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(PIECES)]
    (folder / "tiktoken.model").write_text("\r\n".join(lines) + "\r\n\r\n")
    keys = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": ADDED, "eos_token": "<|im_end|>", **keys}
    (folder / "tokenizer_config.json").write_text(json.dumps(keys))
    return folder


def test_the_lowest_rank_is_joined_first_and_a_whole_word_needs_no_parts(tmp_path):
    tokenizer = Tokenizer(write(tmp_path))
    assert tokenizer.encode("abcd<|im_end|>xyz1234", True) == [258, 100, 264, 259, 260, 51, 52]
    assert tokenizer.token_bytes == [*PIECES, b"", b"", b""] and tokenizer.stop_tokens == {264}


@pytest.mark.parametrize(
    ("lines", "keys", "named"),
    [
        (None, {"tokenizer_class": "Other"}, "supported only as Kimi's"),
        (["version https://git-lfs"], {}, "are not a tokenizer"),
        (["YQ== 0", "Yg== 2"], {}, "without a gap"),
        (None, {"added_tokens_decoder": {"999999999": {"content": "x"}}}, "without a gap"),
        (None, {"added_tokens_decoder": [1]}, "are not a tokenizer"),
    ],
)
def test_another_or_a_damaged_file_is_refused(tmp_path, lines, keys, named):
    with pytest.raises(SetupError, match=named):
        Tokenizer(write(tmp_path, lines, **keys))


@pytest.mark.parametrize(
    ("patterns", "words"),
    [
        (word_patterns.KIMI, ["Mixed", "中文", "Camel", "Case's", " ", "123", "4", " (\n", "/xのテ"]),
        (word_patterns.DEEPSEEK_V3, ["Mixed", "中文", "CamelCase", "'s", " ", "123", "4", " (\n", "/x", "のテ"]),
        (
            word_patterns.DEEPSEEK_V2,
            ["Mixed", "中文", "CamelCase", "'", "s", " ", *"1234", " (", "\n", "/", "x", "のテ"],
        ),
    ],
)
def test_words(patterns, words):
    found = word_patterns.splitter(patterns).pre_tokenize_str("".join(words))
    assert [byte_level.bytes_of(piece).decode() for piece, _ in found] == words
