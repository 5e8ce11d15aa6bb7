"""A text that is tokenized in pieces has the tokens of the whole."""

import random

import pytest
from tokenizers import Tokenizer as Library

from baton.text import long_text
from baton.text.tokenizer import Tokenizer
from tests.support.sentencepiece import write_sentencepiece
from tests.support.tiny_encoders import write_encoder

PARTS = [
    "a",
    "ab",
    " ",
    "  ",
    "\n",
    "\n\n",
    "Hi",
    "12",
    "123",
    ". ",
    "'s",
    "é",
    "霧",
    "🦉",
    "</s>",
    "<|im_end|>",
    "[SEP]",
]


@pytest.fixture(params=["real", "llama2", "mistral", "gemma", "bert"])
def folder(request, tmp_path):
    if request.param == "real":
        return request.getfixturevalue("real")
    return write_encoder(tmp_path) if request.param == "bert" else write_sentencepiece(tmp_path, request.param)


def test_pieces_and_ends_equal_the_whole(folder):
    ours, library, rng = Tokenizer(folder), Library.from_file(str(folder / "tokenizer.json")), random.Random(0)
    library.no_truncation(), library.no_padding()
    for _ in range(12):
        text = "".join(rng.choice(PARTS) * rng.choice([1] * 30 + [2, 7, 401]) for _ in range(500))
        adds, keep = rng.random() < 0.5, rng.choice([1, 50, 700, 10**5])
        whole = library.encode(text, add_special_tokens=adds).ids
        assert ours.encode(text, adds, piece_chars=rng.choice([50, 900])) == whole
        assert ours.encode_end(text, adds, keep) == whole[-keep:]
        assert ours.offsets(text, adds, keep) == (ours.offsets(text, adds, 10**6)[0][-keep:], keep < len(whole))


@pytest.mark.parametrize("unit", ["the cat sat. ", "a", "霧", " "])
def test_the_work_follows_the_tokens_that_are_kept(tiny, monkeypatch, unit):
    tokenizer, text, chars = Tokenizer(tiny), unit * ((8 << 20) // len(unit)), []
    encode = tokenizer._encode_whole
    monkeypatch.setattr(tokenizer, "_encode_whole", lambda part: chars.append(len(part)) or encode(part))
    assert tokenizer.encode_end(text, False, 100) == encode(text[-1300:])[-100:]
    assert len(tokenizer.encode(text, False, most=100)) > 100
    assert len(next(tokenizer.encode_inputs([text], False, 100))[0]) == 100
    assert sum(chars) < 4 * long_text.MAX_WORD_CHARS
