"""One request's outcomes, as pieces of text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.protocol.request import FinishReason, PromptNews, Request, Token
from baton.text.detokenizer import Detokenizer
from baton.text.tokenizer import Tokenizer


@dataclass
class Piece:
    """A stretch of one choice: one token's worth when streamed, or all of it."""

    choice: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token begins in the choice's text
    finish_reason: FinishReason | None = None
    stop_string: str | None = None

    @staticmethod
    def join(pieces: Sequence["Piece"], choices: int) -> list["Piece"]:
        """One piece for each choice."""
        wholes, texts = [Piece(choice) for choice in range(choices)], [list[str]() for _ in range(choices)]
        for piece in pieces:
            whole = wholes[piece.choice]
            texts[piece.choice].append(piece.text)
            whole.tokens += piece.tokens
            whole.offsets += piece.offsets
            whole.finish_reason, whole.stop_string = piece.finish_reason, piece.stop_string
        for whole, parts in zip(wholes, texts, strict=True):
            whole.text = "".join(parts)
        return wholes


class Transcript:
    def __init__(self, request: Request, tokenizer: Tokenizer, stop_strings: Sequence[str]) -> None:
        self.request = request
        self.tokenizer = tokenizer
        self.cached_tokens = 0
        self.prompt_scores: list[Token] = []
        self.context_logits = bytearray()
        self.open_choices = {choice: Detokenizer(stop_strings) for choice in range(request.params.n)}
        self._unwritten = tokenizer.stop_tokens | set(request.params.stop_token_ids)

    def on_prompt(self, news: PromptNews) -> None:
        if news.first == 0:
            self.prompt_scores, self.context_logits = [], bytearray()
        self.cached_tokens = news.cached_tokens
        self.prompt_scores += news.scores
        self.context_logits += news.logits

    def on_token(self, token: Token) -> Piece | None:
        """None for a token that came after its choice's stop string."""
        if (detokenizer := self.open_choices.get(token.choice)) is None:
            return None
        offset = detokenizer.decoded_chars
        spelled = b"" if token.id in self._unwritten else self.tokenizer.token_bytes[token.id]
        text = detokenizer.push(spelled, last=token.finish_reason is not None)
        reason = "stop" if detokenizer.stopped_by else token.finish_reason
        if reason:
            del self.open_choices[token.choice]
        return Piece(token.choice, text, [token], [offset], reason, detokenizer.stopped_by)

    def without_tokens(self) -> list[Piece]:
        """The whole answer when `max_tokens` is 0."""
        choices, self.open_choices = self.open_choices, {}
        return [Piece(choice, finish_reason="length") for choice in choices]
