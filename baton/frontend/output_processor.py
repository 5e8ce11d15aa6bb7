"""One request's outcomes, as pieces of text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.errors import RequestError
from baton.frontend.parameters import Parameters
from baton.grammars.answers import parts_to_validate
from baton.grammars.tree import Node
from baton.protocol.request import FinishReason, PromptOutput, Request, Token
from baton.text.detokenizer import Detokenizer
from baton.text.reply import Reply, ReplyParser, ReplyShape
from baton.text.tokenizer import Tokenizer


@dataclass
class OutputEvent:
    """A stretch of one choice: one token's worth when streamed, or all of it."""

    choice: int
    text: str = ""
    reply: Reply = field(default_factory=Reply)  # the same text, sorted
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token begins in the choice's text
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the client's own stop string or stop token
    to_validate: list[tuple[str, str]] = field(default_factory=list)  # schemas and answers, before it may be passed on

    @staticmethod
    def join(pieces: Sequence["OutputEvent"], choices: int) -> list["OutputEvent"]:
        """One piece for each choice."""
        wholes, texts = [OutputEvent(choice) for choice in range(choices)], [list[str]() for _ in range(choices)]
        for piece in pieces:
            whole = wholes[piece.choice]
            texts[piece.choice].append(piece.text)
            whole.reply.add(piece.reply)
            whole.tokens += piece.tokens
            whole.offsets += piece.offsets
            whole.finish_reason, whole.stop_reason = piece.finish_reason, piece.stop_reason
        for whole, parts in zip(wholes, texts, strict=True):
            whole.text = "".join(parts)
        return wholes


def violation_error(problem: str) -> RequestError:
    return RequestError(
        f"the answer does not satisfy its format: {problem}", "response_format", 422, "schema_violation"
    )


@dataclass
class _Choice:
    detokenizer: Detokenizer
    parser: ReplyParser
    has_begun: bool = False
    so_far: Reply = field(default_factory=Reply)  # kept only where it will be validated


class OutputProcessor:
    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        given: Parameters,
        shape: ReplyShape,
        wanted: Node | None,
        drops_space: bool = False,
    ) -> None:
        """With `drops_space`, the answer is a text of its own, and the space before its first word is no part of it."""
        self.request = request
        self.tokenizer = tokenizer
        self.cached_tokens = 0
        self.prompt_scores: list[Token] = []
        self.context_logits = bytearray()
        specials = tokenizer.specials_in(given.stop)
        self.open_choices = {
            choice: _Choice(Detokenizer(given.stop, given.include_stop_str_in_output, specials), ReplyParser(shape))
            for choice in range(request.params.n)
        }
        self._given = given
        self._wanted = wanted
        self._drops_space = drops_space
        self._is_plain = shape == ReplyShape()
        self._validates = bool(request.grammar and not request.grammar.lenient and (wanted or shape.call_begins))

    def on_prompt(self, news: PromptOutput) -> None:
        if news.first == 0:
            self.prompt_scores, self.context_logits = [], bytearray()
        self.cached_tokens = news.cached_tokens
        self.prompt_scores += news.scores
        self.context_logits += news.logits

    def on_token(self, token: Token) -> OutputEvent | None:
        """None for a token that came after its choice's stop string."""
        if (choice := self.open_choices.get(token.choice)) is None:
            return None
        piece = (
            OutputEvent(token.choice, finish_reason="length")
            if self._given.max_tokens == 0
            else self._piece(choice, token)
        )
        if piece.finish_reason:
            del self.open_choices[token.choice]
        return piece

    def _spelled(self, token: int) -> bytes:
        tokenizer = self.tokenizer
        if token >= len(tokenizer.token_bytes):
            return b""
        return tokenizer.token_bytes[token] if self._given.skip_special_tokens else tokenizer.spelling(token)

    def _piece(self, choice: _Choice, token: Token) -> OutputEvent:
        given, detokenizer, grammar = self._given, choice.detokenizer, self.request.grammar
        offset = detokenizer.decoded_chars
        # After a grammar's end, even a stop token that was asked for would spoil the format.
        is_hidden = token.is_stop_token and not (given.include_stop_str_in_output and not grammar)
        spelled = b"" if is_hidden else self._spelled(token.id)
        # The end of a grammar is not a stop string's doing, whatever its token is called.
        hidden_token = None if spelled or (grammar and token.is_stop_token) else token.id
        if self._drops_space and spelled and not choice.has_begun:
            spelled, choice.has_begun = spelled.removeprefix(b" "), True
        text = detokenizer.push(spelled, token.finish_reason is not None, token.index >= given.min_tokens, hidden_token)
        reason = "stop" if detokenizer.stopped_by else token.finish_reason
        own_stop = token.id if token.is_stop_token and token.id in given.stop_token_ids else None
        reply = Reply(content=text) if self._is_plain else choice.parser.push(text, reason is not None)
        piece = OutputEvent(token.choice, text, reply, [token], [offset], reason, detokenizer.stopped_by or own_stop)
        if grammar and self._validates:
            choice.so_far.add(reply)
            if reason == "stop" and not detokenizer.stopped_by:
                calls = zip(choice.parser.call_schemas, choice.so_far.calls, strict=True)
                piece.to_validate = [
                    (schema, call.arguments) for schema, call in calls if call.name not in grammar.relaxed_tools
                ]
                if self._wanted and not choice.so_far.calls:
                    piece.to_validate = parts_to_validate(self._wanted, choice.so_far.content)
        return piece
