"""Builds a tokenizer from a GGUF file's vocabulary. The file only names its pre-tokenizer, so those are listed here."""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from baton.errors import SetupError, first_line
from baton.text import word_patterns
from baton.text.word_patterns import DIGIT, DIGITS, GPT2, SUFFIX, cased_words, words

_ADVICE = "set `tokenizer` to the original model's hub id or folder"
_SPACE = "\u2581"
# A file names one end token, and a chat model may end its turn with another.
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|return|>",
    "<|call|>",
)
_PHI3_KEEP = "<unk>", "<s>", "<|endoftext|>"


class _PreTokenizer(NamedTuple):
    patterns: list[str]
    takes_whole_words: bool = False  # a word that is in the vocabulary is not built by merges
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # NFC, unless the file says


_PRE_TOKENIZERS = {
    name: each
    for names, each in {
        "gpt-2 phi-2 olmo mpt roberta-bpe jina-v2-code": _PreTokenizer([GPT2]),
        "smollm starcoder refact command-r exaone minerva-7b": _PreTokenizer([DIGIT, GPT2]),
        "llama-bpe llama3 llama-v3 falcon3": _PreTokenizer([words(DIGITS)], True, True),
        "glm4": _PreTokenizer([words(DIGITS)], takes_whole_words=True),
        "dbrx smaug-bpe": _PreTokenizer([words(DIGITS)]),
        "qwen2 deepseek-r1-qwen": _PreTokenizer([words(DIGIT)], composes=True),
        "stablelm2 megrez": _PreTokenizer([words(DIGIT)]),
        "qwen35": _PreTokenizer([words(DIGIT, r"\p{L}\p{M}")], composes=True),
        "tekken pixtral": _PreTokenizer([cased_words(DIGIT)], True, True),
        "gpt-4o llama4": _PreTokenizer([cased_words(DIGITS, f"{SUFFIX}?")]),
        "deepseek-llm": _PreTokenizer(word_patterns.DEEPSEEK_V2),
        "deepseek-v3": _PreTokenizer(word_patterns.DEEPSEEK_V3),
        "kimi-k2": _PreTokenizer(word_patterns.KIMI, takes_whole_words=True),
    }.items()
    for name in names.split()
}


class Vocabulary:
    def __init__(self, keys: dict[str, Any]) -> None:
        self._keys = keys
        self._pieces = self._list("tokens", str)
        self._types = self._list("token_type", int, [TokenType.NORMAL] * len(self._pieces))
        if len(self._types) != len(self._pieces):
            raise SetupError("tokenizer.ggml.token_type does not have a type for each token")
        # Some published files give an end token another type, and their answers would never end.
        listed = zip(self._pieces, self._types, strict=True)
        self._types = [TokenType.CONTROL if piece in _END_TOKENS else kind for piece, kind in listed]

    def special(self, name: str) -> int | None:
        token = self._get(f"{name}_token_id")
        return token if type(token) is int and 0 <= token < len(self._pieces) else None

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens that a chat template may ask for."""
        found = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        return {
            f"{key}_token": self._pieces[token]
            for key, name in found.items()
            if (token := self.special(name)) is not None
        }

    @property
    def stop_tokens(self) -> list[int]:
        named = {self.special(name) for name in ("eos", "eot", "eom")}
        ends = {*_END_TOKENS, "<|tool_response>"}  # Gemma 4 goes on to write that after a call
        if "<|return|>" in self._pieces:  # gpt-oss ends its reasoning with <|end|>, and then answers
            ends.remove("<|end|>")
        return [at for at, piece in enumerate(self._pieces) if at in named or piece in ends]

    def build(self) -> Tokenizer:
        builders = {
            "gpt2": self._byte_level,
            "llama": lambda: self._sentencepiece(self._merges_by_score()),
            "gemma4": lambda: self._sentencepiece(self._listed_merges()),
            "bert": self._word_piece,
            "t5": self._unigram,
        }
        if (model := str(self._get("model"))) not in builders:
            raise SetupError(f"the tokenizer model {model[:100]!r} is not supported; {_ADVICE}")
        try:
            tokenizer = builders[model]()
        except SetupError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"its tokenizer is corrupt: {first_line(error)}") from None
        whole = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        added = [(piece, kind) for piece, kind in zip(self._pieces, self._types, strict=True) if kind in whole]
        # Phi-3's marks swallow the white space after them, and no key says so. Phi-4 has another tokenizer.
        strips = model == "llama" and self._keys.get("general.architecture") == "phi3"
        tokenizer.add_tokens(
            [
                AddedToken(
                    piece, normalized=False, special=kind != whole[-1], rstrip=strips and piece not in _PHI3_KEEP
                )
                for piece, kind in added
            ]
        )
        return tokenizer

    def _byte_level(self) -> Tokenizer:
        if not (pre := _PRE_TOKENIZERS.get(name := str(self._get("pre", "")))):
            problem = f"the pre-tokenizer {name[:100]!r} is not supported" if name else "it names no pre-tokenizer"
            raise SetupError(f"{problem}; {_ADVICE}")
        # SmolLM3's files name the pre-tokenizer of another model, which differs from its own in this alone.
        takes_whole_words = pre.takes_whole_words or self._keys.get("general.architecture") == "smollm3"
        tokenizer = Tokenizer(models.BPE(self._ids(), self._listed_merges(), ignore_merges=takes_whole_words))
        if self._get("normalizer.nfc", pre.composes):
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = word_patterns.splitter(pre.patterns, bool(self._get("add_space_prefix")))
        tokenizer.decoder = decoders.ByteLevel()
        return self._framed(tokenizer, pre.adds_bos, False)

    def _listed_merges(self) -> list[Any]:
        return [tuple(merge.split(" ", 1)) for merge in self._list("merges", str)]

    def _merges_by_score(self) -> list[Any]:
        """SentencePiece joins the pair whose piece scores highest, which is BPE with the merges in that order."""
        ids, scores = self._ids(), self._list("scores", (float, int))
        normal = {piece: token for piece, token in ids.items() if self._types[token] == TokenType.NORMAL}
        return [
            (piece[:cut], piece[cut:])
            for piece in sorted(normal, key=lambda piece: -scores[normal[piece]])
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in normal and piece[cut:] in normal
        ]

    def _sentencepiece(self, merges: list[Any]) -> Tokenizer:
        unk_token = self.named_tokens.get("unk_token")
        tokenizer = Tokenizer(models.BPE(self._ids(), merges, unk_token=unk_token, fuse_unk=True, byte_fallback=True))
        is_prefixed = bool(self._get("add_space_prefix", True))
        prefix, strip = ([normalizers.Prepend(_SPACE)], [decoders.Strip(" ", 1, 0)]) if is_prefixed else ([], [])
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
        )
        return self._framed(tokenizer, True, False)

    def _word_piece(self) -> Tokenizer:
        """The converter marks the start of a word, where WordPiece marks what continues one."""
        self._pieces = [
            piece[1:] if piece.startswith(_SPACE) else f"##{piece}" if kind == TokenType.NORMAL else piece
            for piece, kind in zip(self._pieces, self._types, strict=True)
        ]
        tokenizer = Tokenizer(models.WordPiece(self._ids(), unk_token=self.named_tokens.get("unk_token", "[UNK]")))
        is_cased = any(piece.isupper() for piece in self._pieces if len(piece) == 1 and piece.isascii())
        lowers = bool(self._get("normalizer.lowercase", not is_cased))
        strips = bool(self._get("normalizer.strip_accents", lowers))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowers, strip_accents=strips)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        marks = [(piece, self._pieces.index(piece)) for piece in ("[SEP]", "[CLS]")]
        tokenizer.post_processor = processors.BertProcessing(*marks)
        return tokenizer

    def _unigram(self) -> Tokenizer:
        scored = list(zip(self._pieces, self._list("scores", (float, int)), strict=True))
        tokenizer = Tokenizer(models.Unigram(scored, self.special("unknown") or 0))
        table = bytes(each & 255 for each in self._list("precompiled_charsmap", int, []))
        steps = [normalizers.Precompiled(table)] if table else []
        tokenizer.normalizer = normalizers.Sequence(steps)
        spaces = pre_tokenizers.Metaspace(prepend_scheme="always" if self._get("add_space_prefix") else "never")
        gaps = [pre_tokenizers.WhitespaceSplit()] if self._get("remove_extra_whitespaces") else []
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*gaps, spaces]), decoders.Metaspace()
        return self._framed(tokenizer, False, True)

    def _framed(self, tokenizer: Tokenizer, adds_bos: bool, adds_eos: bool) -> Tokenizer:
        """Makes the tokenizer put its special tokens around a text. A pair has two ends between, as in RoBERTa."""
        marks = {
            name: token
            for name, default in (("bos", adds_bos), ("eos", adds_eos))
            if self._get(f"add_{name}_token", default) and (token := self.special(name)) is not None
        }
        bos, eos = ([name] if name in marks else [] for name in ("bos", "eos"))
        specials = [{"id": name, "ids": [token], "tokens": [self._pieces[token]]} for name, token in marks.items()]
        templates = [*bos, "$A", *eos], [*bos, "$A", *eos, *eos, "$B", *eos]
        tokenizer.post_processor = processors.TemplateProcessing(*templates, specials)
        return tokenizer

    def _ids(self) -> dict[str, int]:
        """Leaves out the padding at the end, which no text has and no request may draw."""
        count = max(token for token, kind in enumerate(self._types) if kind != TokenType.UNUSED) + 1
        return {self._pieces[token]: token for token in reversed(range(count))}

    def _get(self, key: str, default: Any = None) -> Any:
        return self._keys.get(f"tokenizer.ggml.{key}", default)

    def _list(self, key: str, kind: Any, default: list[Any] | None = None) -> list[Any]:
        if not isinstance(items := self._get(key, default), list) or not all(
            isinstance(each, kind) for each in items[:1]
        ):
            raise SetupError(f"tokenizer.ggml.{key} is missing, or is not a list of the right type")
        return items
