"""A small tokenizer in the forms that SentencePiece models are published in."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

MERGES = [
    ("▁", "a"),
    ("a", "a"),
    ("aa", "aa"),
    ("▁", "H"),
    ("▁H", "i"),
    ("▁", "▁"),
    ("1", "2"),
    ("▁a", "b"),
    (".", "▁"),
]


def write_sentencepiece(folder, family):
    """Llama 2 and Mistral put a space before a text, each in its own way. Gemma does not."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abHi12.", *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, MERGES, byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if family == "mistral":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        first = [normalizers.Prepend("▁")] if family == "llama2" else []
        tokenizer.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(steps if family == "gemma" else [*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
