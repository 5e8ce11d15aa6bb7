"""The patterns by which byte-level tokenizers split a text into words, for files that only name theirs."""

from tokenizers import Regex, pre_tokenizers

SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
DIGIT, DIGITS = r"\p{N}", r"\p{N}{1,3}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _GAPS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASELESS = r"\p{Lm}\p{Lo}\p{M}"


def words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_GAPS}"


def cased_words(digits: str, suffix: str = "", after_marks: str = "/", apart: str = "") -> str:
    """A run of the letters in the class `apart` is a word of its own."""
    others = f"&&[^{apart}]" if apart else ""
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}{_CASELESS}{others}]", rf"[\p{{Ll}}{_CASELESS}{others}]"
    cased = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return (apart and f"[{apart}]+|") + rf"{cased}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*|{_GAPS}"


def splitter(patterns: list[str], adds_space: bool = False) -> pre_tokenizers.PreTokenizer:
    """Each pattern splits what the last one left."""
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=False)])


KIMI = [cased_words(DIGITS, f"{SUFFIX}?", after_marks="", apart=r"\p{Han}")]
_NO_WORD = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c88\u2d00-\u2d2d\ua790-\uab68\U00010570-\U000105bc\U00016e40-\U0001df2a"
DEEPSEEK_V2 = [
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_NO_WORD}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    DIGIT,
]
DEEPSEEK_V3 = [
    DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_GAPS}",
]
