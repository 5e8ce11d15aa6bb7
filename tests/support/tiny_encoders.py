"""Tiny BERTs, RoBERTas and T5s with awkward sizes, as `transformers` saves them."""

import json
import string

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support.tiny_model import noise

LONGEST_INPUT = 150
TEXTS = ["a", "the cat sat on the mat", "Größe: 12 äpfel?", "lorem ipsum dolor sit " * 7, "z" * 31, " x y "]
_LETTERS = string.ascii_lowercase + string.digits + string.punctuation
FLAN = {"has_own_head": True, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_BERT = {"vocab_size": 160, "hidden_size": 72, "intermediate_size": 101, "num_hidden_layers": 3}
_T5 = {"vocab_size": 160, "d_model": 56, "d_ff": 101, "d_kv": 24, "num_heads": 3, "num_layers": 2}


def _save(model, folder):
    with torch.no_grad():
        for index, (name, weights) in enumerate(model.named_parameters()):
            scale = 2 if "relative" in name else 1 / 8 if ".q." in name else 1 / 4
            weights.copy_(noise(*weights.shape, seed=index) * scale + name.lower().endswith("norm.weight"))
    model.save_pretrained(folder)
    return folder


def write_encoder(folder, architecture="BertModel", pooling="mean", normalizes=True, **changes):
    kind, is_bert = getattr(transformers, architecture), architecture.startswith("Bert")
    sizes = {"max_position_embeddings": LONGEST_INPUT + 2 * (not is_bert), "type_vocab_size": 1 + is_bert}
    _save(kind(kind.config_class(**_BERT | changes, **sizes, num_attention_heads=3, num_labels=1)), folder)
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *_LETTERS, *(f"##{letter}" for letter in _LETTERS), "the", "cat"]
    tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder, second = decoders.WordPiece(), int(is_bert)
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", f"[CLS] $A [SEP] $B:{second} [SEP]:{second}", [("[CLS]", 0), ("[SEP]", 2)]
    )
    tokenizer.add_special_tokens(pieces[:4])
    tokenizer.save(str(folder / "tokenizer.json"))
    if pooling and "Classification" not in architecture:
        kinds = {"Transformer": "", "Pooling": "1_Pooling", **({"Normalize": "2_Normalize"} if normalizes else {})}
        modules = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in kinds.items()]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": pooling}))
    return folder


def write_t5(folder, has_own_head=False, **changes):
    """Writes a T5 whose position bias has a short reach, so that a test's tokens lie beyond it."""
    keys = {"num_decoder_layers": 3, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    config = transformers.T5Config(**_T5, **keys, decoder_start_token_id=0, **changes)
    _save(transformers.T5ForConditionalGeneration(config), folder)
    if has_own_head:
        tensors = load_file(path := folder / "model.safetensors") | {"lm_head.weight": noise(160, 56, seed=99) / 4}
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
    letters = _LETTERS.replace("{", "").replace("}", "")  # as in T5's own vocabulary
    pieces = ["<pad>", "</s>", "<unk>", "▁", *letters, *(f"▁{letter}" for letter in letters), "▁yes", "▁no"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def tokens_of(count, seed=0):
    return (noise(count, seed=seed) * 60 + 70).int().tolist()
