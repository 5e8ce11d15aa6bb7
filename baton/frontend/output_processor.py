"""Turns one request's tokens into output events: text, reasoning, tool calls and the end of each choice."""

import hashlib
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from baton.errors import RequestError
from baton.frontend.parameters import Parameters
from baton.frontend.routed_experts import ExpertsReader
from baton.grammars.answers import parts_to_validate
from baton.grammars.tree import Node
from baton.protocol.request import FinishReason, Pixels, PromptOutput, Request, Token
from baton.text.detokenizer import Detokenizer
from baton.text.reply import Reply, ReplyParser, ReplyShape, Thinking
from baton.text.tokenizer import Tokenizer

PLAIN_TEXT = ReplyShape()


@dataclass
class OutputEvent:
    """What one token adds to one choice. `join` makes one that holds the whole choice."""

    choice: int
    text: str = ""
    reply: Reply = field(default_factory=Reply)  # the same text, sorted into reasoning, content and calls
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token begins in the choice's text
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the client's own stop string or stop token
    to_validate: list[tuple[str, str]] = field(default_factory=list)  # (schema, text), to check before passing it on
    reasoning_tokens: int = 0  # how many more of the choice's tokens are now known to be reasoning, or its marks
    routed_experts: np.ndarray | None = field(default=None, compare=False)  # of the positions that ran to draw them

    @staticmethod
    def join(events: Sequence["OutputEvent"], choices: int) -> list["OutputEvent"]:
        """Returns one event for each choice, with all its text."""
        wholes, texts = [OutputEvent(choice) for choice in range(choices)], [list[str]() for _ in range(choices)]
        experts = [list[np.ndarray]() for _ in range(choices)]
        for event in events:
            whole = wholes[event.choice]
            texts[event.choice].append(event.text)
            whole.reply.add(event.reply)
            whole.tokens += event.tokens
            whole.reasoning_tokens += event.reasoning_tokens
            whole.offsets += event.offsets
            whole.finish_reason, whole.stop_reason = event.finish_reason, event.stop_reason
            if event.routed_experts is not None:
                experts[event.choice].append(event.routed_experts)
        for whole, parts, ids in zip(wholes, texts, experts, strict=True):
            whole.text, whole.routed_experts = "".join(parts), np.concatenate(ids) if ids else None
        return wholes


def violation_error(problem: str) -> RequestError:
    return RequestError("the answer does not satisfy its format", "response_format", 422, "schema_violation", problem)


@dataclass
class _ChoiceState:
    detokenizer: Detokenizer
    parser: ReplyParser
    has_begun: bool = False
    reasoned_chars: int = 0
    reasoning_tokens: int = 0
    so_far: Reply = field(default_factory=Reply)  # kept only if it will be validated


class OutputProcessor:
    """Holds a request and decodes its answer. With `drops_space`, a space before the first word is dropped.

    `marks` are the special tokens of the reply's format, which are decoded even where the others are skipped.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        given: Parameters,
        shape: ReplyShape = PLAIN_TEXT,
        wanted: Node | None = None,
        drops_space: bool = False,
        marks: Collection[int] = (),
        experts: ExpertsReader | None = None,
    ) -> None:
        self.request = request
        self.pixels: Pixels = {}  # of its images, until whoever runs the request takes them
        self.tokenizer = tokenizer
        self._has_short_ids = shape.calls.ids == "nine_characters"
        self.cached_tokens = 0
        self.prompt_scores: list[Token] = []
        self.context_logits = bytearray()
        self.experts = experts
        specials = tokenizer.specials_in(given.stop)
        self.open_choices = {
            choice: _ChoiceState(
                Detokenizer(given.stop, given.include_stop_str_in_output, specials), ReplyParser(shape)
            )
            for choice in range(request.params.n)
        }
        # `given` may be a whole body, which is too large to keep.
        self._wants_no_tokens = given.max_tokens == 0
        self._skips_special_tokens = given.skip_special_tokens
        self._includes_stop = given.include_stop_str_in_output
        self._wanted = wanted
        self._drops_space = drops_space
        self._marks = marks
        self._is_plain = shape.thinking is Thinking.NEVER and not (shape.tools or shape.lead)
        self._validates = bool(request.grammar and not request.grammar.lenient and (wanted or shape.tools))

    def call_id(self, choice: int, index: int) -> str:
        """Returns the id of a tool call. The same request and seed give the same ids too."""
        place = repr((self.request.params.seed, choice, index)).encode()
        digest = hashlib.sha256(array("I", self.request.prompt).tobytes() + place).hexdigest()
        return digest[:9] if self._has_short_ids else f"call_{digest[:24]}"

    def on_prompt(self, output: PromptOutput) -> None:
        if output.first == 0:
            self.prompt_scores, self.context_logits = [], bytearray()
        self.cached_tokens = output.cached_tokens
        self.prompt_scores += output.scores
        self.context_logits += output.logits
        if self.experts:
            self.experts.on_prompt(output)

    def on_token(self, token: Token) -> OutputEvent | None:
        """Returns the token's event, or None if the token came after its choice's stop string."""
        if (choice := self.open_choices.get(token.choice)) is None:
            return None
        if self._wants_no_tokens:
            event = OutputEvent(token.choice, finish_reason="length")
        else:
            event = self._event(choice, token)
        if self.experts:
            event.routed_experts = self.experts.before(token)
        if event.finish_reason:
            del self.open_choices[token.choice]
        return event

    def _event(self, choice: _ChoiceState, token: Token) -> OutputEvent:
        params, detokenizer, grammar = self.request.params, choice.detokenizer, self.request.grammar
        offset = detokenizer.decoded_chars
        # After a grammar's end, even a stop token that was asked for would spoil the format.
        is_hidden = token.is_stop_token and not (self._includes_stop and not grammar)
        skips_special = self._skips_special_tokens and token.id not in self._marks
        spelled = b"" if is_hidden else self.tokenizer.decode_token(token.id, skips_special)
        # A stop string may name a hidden token, but not the token that ends a grammar.
        hidden_token = None if spelled or (grammar and token.is_stop_token) else token.id
        if self._drops_space and spelled and not choice.has_begun:
            spelled, choice.has_begun = spelled.removeprefix(b" "), True
        text = detokenizer.push(
            spelled, token.finish_reason is not None, token.index >= params.min_tokens, hidden_token
        )
        reason = "stop" if detokenizer.stopped_by else token.finish_reason
        own_stop = token.id if token.is_stop_token and token.id in params.stop_token_ids else None
        reply = Reply(content=text) if self._is_plain else choice.parser.push(text, reason is not None)
        event = OutputEvent(token.choice, text, reply, [token], [offset], reason, detokenizer.stopped_by or own_stop)
        if choice.parser.reasoned_chars > choice.reasoned_chars:
            event.reasoning_tokens = token.index + 1 - choice.reasoning_tokens
            choice.reasoned_chars, choice.reasoning_tokens = choice.parser.reasoned_chars, token.index + 1
        if grammar and self._validates:
            choice.so_far.add(reply)
            if reason == "stop" and not detokenizer.stopped_by:
                calls = zip(choice.parser.call_schemas, choice.so_far.calls, strict=True)
                event.to_validate = [
                    (schema, call.arguments) for schema, call in calls if call.name not in grammar.relaxed_tools
                ]
                if self._wanted and not choice.so_far.calls:
                    event.to_validate = parts_to_validate(self._wanted, choice.so_far.content)
        return event
