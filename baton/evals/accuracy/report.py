"""The verdicts as a table, a JSON file and a plot."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from baton import __version__
from baton.errors import printable
from baton.evals.accuracy.samples import Task
from baton.evals.accuracy.verdicts import Score, Verdict
from baton.evals.output import RESULTS_FILE, figure, table, write_json

VERSION = 1
PLOT_FILE = "accuracy.png"
_PLOT_COLUMNS = 4
_OTHER_SCORES = 6  # the column
_METRICS = {
    "accuracy": "the percentage of right answers",
    "by_last_number": "the percentage right if an answer's last number counts, with or without ####",
    "unnormalised": "the percentage right if a choice's log-probability is not divided by its length",
    "schema_valid": "the percentage of answers that fit their JSON schema",
    "perplexity": "per token; lower is better",
    "word_perplexity": "per word; lower is better",
}


def describe(tasks: list[Task], verdicts: list[Verdict]) -> str:
    rows = [["task", "target", "samples", "failed", "score", "95% interval", "other scores", "exact", "statistical"]]
    notes = [f"{task.name}: {task.note}" for task in tasks if task.note]
    pass_marks: dict[str, None] = {}  # targets with one reference share a line
    for verdict in verdicts:
        main = next(iter(verdict.scores.values()), None)
        others = ", ".join(f"{name} {score.value:.1f}" for name, score in verdict.scores.items() if score is not main)
        counts = [str(verdict.samples), str(verdict.failed)]
        rows.append([verdict.task, verdict.target, *counts, *_score(main), others, _exact(verdict), _test(verdict)])
        if pass_mark := _pass_mark(verdict):
            pass_marks[f"{verdict.task}: {pass_mark}"] = None
        if main and main.samples < (answered := verdict.samples - verdict.failed):
            notes.append(f"{verdict.target}, {verdict.task}: {main.samples} of {answered} samples have a score")
        if kl := verdict.kl_divergence:
            notes.append(
                f"{verdict.target}, {verdict.task}: KL divergence from the original is at least {kl.mean:.4f} nats a "
                f"token (99th percentile {kl.p99:.3f}); the likeliest token is the same at {kl.same_top:.1f}% of "
                f"{kl.tokens:,} places"
            )
        if verdict.first_failure:
            notes.append(f"{verdict.target}, {verdict.task}: {verdict.failed} failed; first, {verdict.first_failure}")
        if verdict.exact and not verdict.is_quantized and (first := verdict.exact.first_divergence):
            position = "" if first.position is None else f", position {first.position}"
            notes.append(
                f"{verdict.target}, {verdict.task}: first differs in sample {first.sample}, request {first.request}"
                f"{position}: {first.got}, where the baseline has {first.expected}"
            )
    if any(verdict.statistical and verdict.statistical.weakness for verdict in verdicts):
        notes.append("A statistical test that cannot fail, or that a guess would pass, needs more samples.")
    if failing := list(dict.fromkeys(verdict.target for verdict in verdicts if not verdict.passed)):
        notes.append(f"FAILED: {', '.join(failing)}")
    elif any(verdict.exact or verdict.statistical for verdict in verdicts):
        notes.append("PASSED")
    else:
        notes.append("ANSWERED. Nothing was compared: give a second target, or --reference.")
    if not any(row[_OTHER_SCORES] for row in rows[1:]):
        rows = [row[:_OTHER_SCORES] + row[_OTHER_SCORES + 1 :] for row in rows]
    paragraphs = [_legend(verdicts), list(pass_marks), notes]
    texts = ["\n".join(map(printable, lines)) for lines in paragraphs if lines]
    return "\n\n".join([table(rows, numeric=(2, 3, 4, 5)), *texts])


def save(folder: Path, settings: dict[str, Any], tasks: list[Task], verdicts: list[Verdict]) -> None:
    results = {
        "version": VERSION,
        "baton": __version__,
        "settings": settings,
        "passed": all(verdict.passed for verdict in verdicts),
        "notes": {task.name: task.note for task in tasks if task.note},
        "verdicts": [{**asdict(verdict), "passed": verdict.passed} for verdict in verdicts],
    }
    write_json(folder / RESULTS_FILE, results)
    _plot(folder / PLOT_FILE, tasks, verdicts)


def _legend(verdicts: list[Verdict]) -> list[str]:
    """Says what the table's columns hold."""

    def described(metrics: Iterable[str]) -> str:
        return "; ".join(f"{name} ({_METRICS[name]})" if name in _METRICS else name for name in dict.fromkeys(metrics))

    lines = ["failed: the samples whose request got an error"]
    if tested := described(name for verdict in verdicts for name in list(verdict.scores)[:1]):
        lines.append(f"score: {tested}")
    if others := described(name for verdict in verdicts for name in list(verdict.scores)[1:]):
        lines.append(f"other scores, on which no verdict depends: {others}")
    return [
        *lines,
        "exact: the samples whose tokens and log-probabilities equal, bit for bit, those of the baseline target",
        "statistical: the score against a reference, which is --reference or else the baseline's score",
    ]


def _pass_mark(verdict: Verdict) -> str | None:
    """Explains where the statistical test's threshold comes from."""
    if not (test := verdict.statistical):
        return None
    metric, score = next(iter(verdict.scores.items()))
    if test.threshold is None:
        return "one document says nothing of how much a perplexity varies, so any passes."
    margin, reference = abs(test.reference - test.threshold), f"the reference of {test.reference:.1f}"
    chance = f"chance can explain in {score.samples:,} samples, at 95% confidence"
    if metric == "perplexity":
        return f"a perplexity passes at {test.threshold:.1f} or less: {reference}, plus the {margin:.1f} that {chance}."
    if test.threshold <= 0:
        return f"any score passes: {reference} is within the {margin:.1f} points that {chance}."
    return f"a score passes at {test.threshold:.1f} or more: {reference}, less the {margin:.1f} points that {chance}."


def _score(score: Score | None) -> tuple[str, str]:
    if not score:
        return "-", "-"
    return f"{score.value:.2f}", "-" if score.low is None else f"{score.low:.1f} to {score.high:.1f}"


def _exact(verdict: Verdict) -> str:
    if not (exact := verdict.exact):
        return "baseline"
    if exact.identical == verdict.samples:
        return "100% identical"
    share = 1000 * exact.identical // verdict.samples / 10  # rounded down, so that it never reads 100
    return f"{'DIFFERENT' if exact.is_required else 'different'}: {share:g}% identical"


def _test(verdict: Verdict) -> str:
    if not (test := verdict.statistical):
        return "no reference"
    if test.threshold is None or test.threshold <= 0:
        return f"cannot fail (reference {test.reference:.1f})"
    bound = f"needs {test.threshold:.1f} or {'less' if 'perplexity' in verdict.scores else 'more'}"
    return f"pass ({bound}{f'; {test.weakness}' if test.weakness else ''})" if test.passed else f"FAIL ({bound})"


def _plot(path: Path, tasks: list[Task], verdicts: list[Verdict]) -> None:
    """Plots the scores, with a panel for each task and in it a row for each target."""
    columns = min(len(tasks), _PLOT_COLUMNS)
    rows, targets = -(-len(tasks) // columns), list(dict.fromkeys(verdict.target for verdict in verdicts))
    title = f"{verdicts[0].model}: scores, 95% intervals and pass marks (dashed)"
    with figure(path, title, 3.5 + 2.3 * columns, 0.6 + rows * (1.0 + 0.42 * len(targets))) as drawing:
        for number, task in enumerate(tasks):
            axes = drawing.add_subplot(rows, columns, number + 1)
            own = [verdict for verdict in verdicts if verdict.task == task.name]
            for row, verdict in enumerate(own):
                colour = "C0" if verdict.passed else "C3"
                if score := verdict.scores.get(task.metrics[0]):
                    if score.low is not None and score.high is not None:
                        axes.plot([score.low, score.high], [row, row], color=colour)
                    axes.plot(score.value, row, "o", color=colour, clip_on=False)
                if verdict.statistical and (threshold := verdict.statistical.threshold or 0) > 0:
                    axes.plot([threshold] * 2, [row - 0.2, row + 0.3], "--", color="black", linewidth=1)
                label = _exact(verdict) + (f", {verdict.failed} failed" if verdict.failed else "")
                axes.text(0.03, row - 0.25, label, transform=axes.get_yaxis_transform(), color=colour, fontsize=8)
            names = [printable(name)[:40] for name in targets]
            axes.set_yticks(range(len(targets)), [""] * len(names) if number % columns else names)
            axes.set(ylim=(len(targets) - 0.6, -0.7), title=f"{printable(task.name)} (n = {len(task.samples)})")
            axes.set(xlabel=task.metrics[0])
            if task.metrics[0] == "accuracy":
                axes.set(xlabel="accuracy (%)", xlim=(0, 100))
            axes.grid(False, axis="y")
