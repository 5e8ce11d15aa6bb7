"""A conversation that is tokenized in remembered pieces has the tokens of its whole text."""

import random

import pytest
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from baton.text import turn_cache
from baton.text.tokenizer import Tokenizer
from baton.text.turn_cache import TurnCache
from tests.support.sentencepiece import write_sentencepiece
from tests.support.tiny_model import write_tiny_model

# Tokens that swallow spaces, need a word's edge, or overlap one another.
ODD = [
    *(AddedToken("<a>", special=True), AddedToken("<l>", lstrip=True, special=True)),
    *(AddedToken("<r>", rstrip=True, special=True), AddedToken("<w>", single_word=True, special=True)),
    *(AddedToken("<n>", normalized=True), AddedToken("<b>", special=True), AddedToken("x<b", special=True)),
    *(AddedToken("<c>", special=True), AddedToken("<c>l", lstrip=True, special=True)),
]
BITS = [
    " ",
    "  ",
    "\n",
    "a",
    "x",
    "l",
    "the",
    "Hi",
    "é🦉",
    "<",
    ">",
    "</s>",
    "<|im_end|>",
    *(each.content for each in ODD),
]


@pytest.mark.parametrize("kind", ["bytes", "llama2", "mistral", "gemma", "real"])
def test_the_tokens_are_those_of_the_whole_text(tmp_path, real, kind):
    write_tiny_model(tmp_path)
    if kind not in ("bytes", "real"):
        write_sentencepiece(tmp_path, kind)
    backend = Backend.from_file(str((real if kind == "real" else tmp_path) / "tokenizer.json"))
    backend.add_tokens(ODD)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer, rng = Tokenizer(tmp_path), random.Random(0)
    cache = TurnCache(tokenizer, BITS)
    for _ in range(1500):
        text = "".join(rng.choices(BITS, k=rng.randrange(12)))
        assert cache.encode(text, "", 999) == tokenizer.encode(text, False), text


def test_only_what_is_new_to_a_salt_is_tokenized_and_the_oldest_is_forgotten(tiny, monkeypatch):
    tokenizer, seen = Tokenizer(tiny), []
    cache, encode = TurnCache(tokenizer, ["<|start|>"]), tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, *more: seen.append(text) or encode(text, *more))
    monkeypatch.setattr(turn_cache, "MAX_CACHED_BYTES", 2000)
    for text, salt in [("<|start|>a", ""), ("<|start|>a<|start|>b", ""), ("<|start|>a", "other"), ("c" * 200, "")]:
        cache.encode(text, salt, 999)
    cache.encode("<|start|>a", "", 999)
    assert seen == ["<|start|>a", "<|start|>b", "<|start|>a", "c" * 200, "<|start|>a"]
