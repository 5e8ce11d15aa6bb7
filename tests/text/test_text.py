import json
import random

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from baton.errors import RequestError, SetupError
from baton.text.chat_template import ChatTemplate
from baton.text.detokenizer import Detokenizer
from baton.text.tokenizer import Tokenizer


def stream(pieces, stops=()):
    detokenizer, shown = Detokenizer(stops), []
    for index, piece in enumerate(pieces):
        shown.append(detokenizer.push(piece, last=index == len(pieces) - 1))
        if detokenizer.stopped_by:
            break
    return shown


def test_a_character_is_shown_once_it_is_whole():
    assert [text for text in stream([bytes([byte]) for byte in "🦉霧🦉".encode()]) if text] == ["🦉", "霧", "🦉"]
    assert stream([b"a", "霧".encode()[:2]]) == ["a", "\ufffd"]


def test_text_is_held_only_while_it_may_begin_a_stop():
    assert stream([b"xa", b"b", b"x", b"a"], ["abc"]) == ["x", "", "abx", "a"]
    assert stream([b"abcd"], ["cd", "b"]) == ["a"]


@pytest.mark.parametrize("seed", range(10))
def test_the_text_does_not_depend_on_where_tokens_divide_it(seed):
    rng = random.Random(seed)
    for _ in range(200):
        text = "".join(rng.choices("abé", k=12))
        stops = ["".join(rng.choices("abé", k=rng.randint(2, 5))) for _ in range(2)]
        cut = (
            end - len(stop) for end in range(13) for stop in sorted(stops, key=len)[::-1] if text[:end].endswith(stop)
        )
        data = text.encode()
        edges = [0, *sorted(rng.sample(range(1, len(data)), rng.randint(0, 8))), len(data)]
        pieces = [data[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)]
        assert "".join(stream(pieces, stops)) == text[: next(cut, None)]


def test_the_real_tokenizer_and_template_equal_transformers(real):
    ours, theirs = Tokenizer(real), AutoTokenizer.from_pretrained(real)
    messages = [{"role": "user", "content": "Grüße 🦉 {{ 7*7 }}\n\t x"}, {"role": "assistant", "content": " it's 2048"}]
    text = ChatTemplate(real).render(messages)
    assert text == theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert ours.encode(text, False) == theirs.encode(text, add_special_tokens=False)
    assert ours.stop_tokens == {theirs.eos_token_id}
    spelled = [ours.spelling(token).decode(errors="replace") for token in range(len(ours.token_bytes))]
    assert spelled == theirs.batch_decode([[token] for token in range(len(theirs))])


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(tmp_path):
    vocabulary = {"▁": 0, "a": 1, "▁a": 2, "<0xC3>": 3, "<0xA9>": 4}
    backend = Backend(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_tokens(["▁▁"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    assert b"".join(tokenizer.token_bytes[token] for token in tokenizer.encode("a aé", False)).decode() == " a aé"
    assert tokenizer.token_bytes[5].decode() == backend.decode([5]) == "  "

    backend.decoder = decoders.CTC()
    backend.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(SetupError, match="CTC is not supported"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("template", "named"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_render_is_the_requests_error(tmp_path, template, named):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    with pytest.raises(RequestError, match=named):
        ChatTemplate(tmp_path).render([])


def test_a_template_file_wins_and_may_mark_generations(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": "old", "bos_token": {"content": "<s>"}})
    )
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}{% generation %}{{ messages|tojson }}{%- endgeneration %}"
    )
    assert ChatTemplate(tmp_path).render(["<é>"]) == '<s>["<é>"]'
