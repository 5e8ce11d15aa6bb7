"""A worker's side of its session with one router."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton.protocol import messages as m
from baton.protocol.request import BeamStep, Failure, Outcome, PromptOutput, Token

Reply = Callable[[m.Message], None]
# A beam search ends with all its tokens at once, a new router is told the whole cache, and a frame has a limit.
_TOKENS_PER_REPORT, _KEYS_PER_REPORT = 4096, 65536
_EMPTY_REPORT = m.Report()


@dataclass(eq=False)
class Registration:
    """When its router falls silent, or a message of it is lost, its requests are freed."""

    router: str
    reply: Reply
    silent_seconds: float = 0.0
    report: m.Report = field(default_factory=m.Report)
    commands: int = 0
    reports: int = 0
    has_said_goodbye: bool = False

    def add(self, outcome: Outcome) -> None:
        match outcome:
            case Token():
                self.report.tokens.append(outcome)
                if len(self.report.tokens) == _TOKENS_PER_REPORT:
                    self.send_report()
            case PromptOutput():
                self.report.prompts.append(outcome)
            case BeamStep():
                self.report.beam_steps.append(outcome)
            case Failure():
                self.report.failures.append(outcome)

    def add_cache_event(self, key: bytes, is_cached: bool) -> None:
        self.report.cache[key] = is_cached
        if len(self.report.cache) == _KEYS_PER_REPORT:
            self.send_report()

    def add_link(self, source_id: str, problem: str | None) -> None:
        self.report.links[source_id] = problem

    def send_report(self) -> None:
        if self.report != _EMPTY_REPORT:
            report, self.report = self.report, m.Report()
            report.number = self.reports = self.reports + 1
            self.reply(report)
