"""Reads Kimi's tokenizer, which is published as a list of ranked tokens and has no `tokenizer.json`."""

import base64
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models

from baton.errors import SetupError, first_line
from baton.files import MAX_JSON_BYTES, read_json_object, read_text
from baton.text import byte_level, word_patterns

NAME = "tiktoken.model"
_MOST_ADDED_TOKENS, _LONGEST_TOKEN = 1 << 16, 1024


def as_tokenizer_json(folder: Path) -> str:
    keys = read_json_object(folder / "tokenizer_config.json")
    if keys.get("tokenizer_class") != "TikTokenTokenizer":  # the file does not say how a text is split into words
        raise SetupError(f"{folder / NAME} is supported only as Kimi's TikTokenTokenizer; supply a tokenizer.json")
    lines = read_text(folder / NAME, MAX_JSON_BYTES).splitlines()
    try:
        listed = (line.split() for line in lines if line.strip())
        ranks = {byte_level.piece_of(base64.b64decode(token, validate=True)): int(rank) for token, rank in listed}
        added = {int(token): each for token, each in keys.get("added_tokens_decoder", {}).items()}
        end = max(added, default=0) + 1
        if sorted(ranks.values()) != list(range(len(ranks))) or end > len(ranks) + _MOST_ADDED_TOKENS:
            raise ValueError("its tokens are not numbered from 0 without a gap")
        if max(map(len, ranks)) > _LONGEST_TOKEN:
            raise ValueError(f"a token is longer than {_LONGEST_TOKEN} bytes")
        tokenizer = Tokenizer(models.BPE(ranks, _merges(ranks), ignore_merges=True))
        marks = [added.get(token, {"content": f"<|reserved_token_{token}|>"}) for token in range(len(ranks), end)]
        tokenizer.add_tokens(
            [AddedToken(each["content"], normalized=False, special=each.get("special", True)) for each in marks]
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise SetupError(f"{folder / NAME} and its config are not a tokenizer: {first_line(error)}") from None
    tokenizer.pre_tokenizer, tokenizer.decoder = word_patterns.splitter(word_patterns.KIMI), decoders.ByteLevel()
    return str(tokenizer.to_str())


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """Two neighbours are joined if together they are a token, and the token of lowest rank is made first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
