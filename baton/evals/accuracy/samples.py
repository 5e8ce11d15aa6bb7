"""A task's samples, as plain data. Their reprs, class names included, make the keys in `samples.jsonl`."""

from dataclasses import dataclass, field
from typing import Any, Literal

GRAMMAR_BACKENDS = ("llguidance", "xgrammar")

Messages = list[dict[str, Any]]
Match = Literal["exact", "contains", "number", "gsm8k"]


@dataclass(frozen=True)
class Prompt:
    """A question after worked examples, or a whole conversation."""

    question: str = ""
    shots: tuple[tuple[str, str], ...] = ()
    preamble: str = ""
    conversation: Messages | None = None  # always goes through the chat template

    def as_text(self) -> str:
        return self.preamble + "".join(f"{question} {answer}\n\n" for question, answer in self.shots) + self.question

    def as_messages(self) -> Messages:
        """The prompt as a chat, in which each worked example is a turn of its own."""
        if self.conversation:
            return self.conversation
        turns = [*(text for shot in self.shots for text in shot), self.question]
        turns[0] = self.preamble + turns[0]
        return [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(turns)]


@dataclass(frozen=True)
class Written:
    """A sample whose answer the model writes. With no `answers` or `schema`, it is only compared between targets."""

    prompt: Prompt
    answers: tuple[str, ...] = ()
    match: Match = "exact"
    sampling: dict[str, Any] = field(default_factory=dict)
    schema: dict[str, Any] | None = None  # then `answers` are JSON
    grammar_backend: str | None = None


@dataclass(frozen=True)
class Cloze:
    """A multiple-choice sample, answered by the choice whose text is likeliest for its length."""

    prompt: Prompt
    choices: tuple[str, ...]
    right: int


@dataclass(frozen=True)
class Lettered:
    """A multiple-choice sample, answered by the letter that is likeliest as the next token."""

    prompt: Prompt
    choices: tuple[str, ...]
    right: int


@dataclass(frozen=True)
class Document:
    """A text whose perplexity is wanted."""

    text: str


Sample = Written | Cloze | Lettered | Document


@dataclass(frozen=True)
class Task:
    name: str
    samples: dict[str, Sample]  # by id
    metrics: tuple[str, ...]  # the first is the one that is tested
    chance: float = 0  # the score of a guess
    note: str | None = None

    @property
    def is_scored(self) -> bool:
        return any(
            not isinstance(each, Written) or each.answers or each.schema is not None for each in self.samples.values()
        )
