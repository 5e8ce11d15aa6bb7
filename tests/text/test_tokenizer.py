import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from baton.errors import SetupError
from baton.text.chat_template import ChatTemplate
from baton.text.tokenizer import Tokenizer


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
