"""Runs the parts within the budget: the checks side by side, and then the timed ones, one at a time."""

import contextlib
import importlib.util
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from baton.errors import SetupError, printable
from baton.gpu_check.parts import CARD, PARTS, Options, Part
from baton.gpu_check.process import PartProcess
from baton.gpu_check.report import FAILED, NOT_RUN, PASSED, SKIPPED, Outcome, Report
from baton.processes import stop_signals
from baton.runner.settings import is_interpreted

INCOMPLETE_EXIT_CODE = 3
_CHECKS_SHARE = 0.7  # of the budget, if there are parts to time
_PART_SHARE, _LEAST_PART_SECONDS = 0.5, 300  # a part that takes more of the budget, and longer, has hung
_HOST_GIB_A_PART = 3
_POLL_SECONDS = 0.05
_MARKS = {True: "ok", False: "FAILED", None: ""}


def check_gpu(options: Options, parts: tuple[Part, ...] = PARTS) -> int:
    """Prints each part as it ends, writes the report, and returns the exit code."""
    chosen, budget, began = options.choose(parts), options.budget_seconds, time.monotonic()
    flags = {name: value for name, value in asdict(options).items() if name != "report"}
    report = Report(Path(options.report), flags, [part.name for part in (CARD, *chosen)])
    report.begin()
    with _stoppable(report), tempfile.TemporaryDirectory(prefix="baton-check-", ignore_cleanup_errors=True) as folder:
        runner = PartRunner(options, Path(folder), report, max(_PART_SHARE * budget, _LEAST_PART_SECONDS))
        runner.run([CARD], began + budget)
        card = report.outcomes[CARD.name]
        if card.verdict != PASSED:
            raise SetupError(card.findings[-1]["text"] if card.findings else f"the card was not opened: {card.reason}")
        report.machine = machine = card.findings[0].pop("figures")
        if is_interpreted():
            print("The times below are the interpreter's, and say nothing about a GPU.")
        jobs = options.jobs or max(1, min(machine["cores"] // 2, int(machine["host_gib"] // _HOST_GIB_A_PART)))
        print(f"{len(chosen)} parts, up to {jobs} at once, within {budget} s", flush=True)
        checks, timed = ([part for part in chosen if part.is_timed == wanted] for wanted in (False, True))
        checks_end = began + budget * (_CHECKS_SHARE if timed else 1)
        runner.run(checks, checks_end, jobs, float("inf") if options.is_tiny else machine["free_gib"])
        runner.run(timed, began + budget)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in report.counts.items())
    print(f"\n{report.verdict.capitalize()} in {time.monotonic() - began:.0f} s: {counts}. See {report.path}")
    if report.counts[NOT_RUN]:
        print("Compiled kernels are kept, so another run gets further. See also --budget and --only.")
    return {PASSED: 0, FAILED: 1}.get(report.verdict, INCOMPLETE_EXIT_CODE)


@contextlib.contextmanager
def _stoppable(report: Report) -> Iterator[None]:
    """Turns Ctrl-C and SIGTERM into an exit that removes the parts' checkpoints."""

    def stop(number: int, _: object) -> None:
        print(f"\nStopped. The parts that had ended are in {report.path}", file=sys.stderr)
        sys.exit(128 + number)

    before = {number: signal.signal(number, stop) for number in stop_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@dataclass
class PartRunner:
    options: Options
    folder: Path
    report: Report
    part_seconds: float

    def run(self, parts: list[Part], end: float, jobs: int = 1, gib: float = 0) -> None:
        """Starts the parts in order, up to `jobs` at once and within the card's `gib`, and stops them all at `end`."""
        waiting, running = list(parts), list[PartProcess]()
        try:
            while waiting or running:
                for process in list(running):
                    if outcome := self._outcome_of(process, end):
                        running.remove(process)
                        self._record(outcome)
                for part in list(waiting):
                    others = [process.part for process in running]
                    if any(part.after == other.name for other in (*waiting, *others)):
                        continue
                    if outcome := self._why_not(part, end):
                        self._record(outcome)
                    elif others and (len(others) >= jobs or sum(each.gib for each in (part, *others)) > gib):
                        break
                    else:
                        running.append(PartProcess(part, self.options, self.folder))
                    waiting.remove(part)
                time.sleep(_POLL_SECONDS)
        finally:
            for process in running:
                process.stop()

    def _why_not(self, part: Part, end: float) -> Outcome | None:
        if missing := [name for name in part.needs if not importlib.util.find_spec(name)]:
            return Outcome(part.name, SKIPPED, f"not installed: {', '.join(missing)}")
        if time.monotonic() >= end:
            return Outcome(part.name, NOT_RUN, "the budget ran out before it began")
        if part.after and self.report.outcomes[part.after].verdict != PASSED:
            return Outcome(part.name, NOT_RUN, f"it needs {part.after} to pass")
        return None

    def _outcome_of(self, process: PartProcess, end: float) -> Outcome | None:
        if process.has_ended:
            return process.outcome()
        if time.monotonic() - process.started >= self.part_seconds:
            return process.outcome((FAILED, f"it did not end in {self.part_seconds:g} s"))
        if time.monotonic() >= end:
            return process.outcome((NOT_RUN, "the budget ran out before it ended"))
        return None

    def _record(self, outcome: Outcome) -> None:
        self.report.outcomes[outcome.name] = outcome
        self.report.write()
        reason = f" ({outcome.reason})" if outcome.reason else ""
        lines = [f"{outcome.name}: {outcome.verdict}{reason}, {outcome.seconds:.0f} s"]
        lines += [f"  {_MARKS[each['passes']]:6}  {each['name']}: {each['text']}" for each in outcome.findings]
        print("\n".join(map(printable, lines)), flush=True)
