"""A worker's side of its session with one router, and the report that it is gathering for it."""

from dataclasses import dataclass, field

from baton.protocol import messages as m
from baton.protocol.request import BeamStep, Failure, Outcome, PromptOutput, Token

# These keep a report within a frame: a beam search ends with all its tokens, and a new router gets the whole cache.
_TOKENS_PER_REPORT, _KEYS_PER_REPORT = 4096, 65536
_EMPTY_REPORT = m.Report()


@dataclass(eq=False)
class Registration:
    """One router's session. If the router falls silent or a command is lost, the worker frees its requests."""

    router: str
    reply: m.Reply
    only_watches: bool = False
    silent_seconds: float = 0.0
    report: m.Report = field(default_factory=m.Report)
    commands: int = 0
    reports: int = 0
    has_said_goodbye: bool = False
    watches_folder: bool = False
    encoders: list[m.Peer] = field(default_factory=list)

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
        self._add_event(self.report.cache, key, is_cached)

    def add_folder_event(self, key: bytes, is_stored: bool) -> None:
        self._add_event(self.report.folder, key, is_stored)

    def _add_event(self, events: dict[bytes, bool], key: bytes, is_held: bool) -> None:
        events[key] = is_held
        if len(events) == _KEYS_PER_REPORT:
            self.send_report()

    def add_reset(self, number: int, problem: str | None) -> None:
        self.report.resets[number] = problem

    def add_link(self, source_id: str, result: m.LinkResult) -> None:
        self.report.links[source_id] = result

    def send_report(self) -> None:
        if self.report != _EMPTY_REPORT:
            report, self.report = self.report, m.Report()
            report.number = self.reports = self.reports + 1
            self.reply(report)
