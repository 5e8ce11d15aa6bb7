import itertools
import math
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from baton.cli import measuring
from baton.evals.output import make_folder, say

_TASKS_BESIDE_ORIGINAL = "piqa:500,wikitext:8"


@click.command("eval", context_settings={"show_default": True})
@measuring.target_options
@click.option(
    "--tasks",
    multiple=True,
    metavar="LIST",
    help="Of smoke, gsm8k, mmlu, mmlu_cloze, json_mode, piqa, wikitext and your own JSONL or CSV files. "
    f"piqa:200 has a limit of its own.  [default: smoke; with --original, {_TASKS_BESIDE_ORIGINAL}]",
)
@click.option(
    "--original",
    metavar="MODEL",
    help="The model before it was quantized: compare scores, perplexity and KL divergence.",
)
@click.option("--quantization", help="q8_0, q4_0 or fp8: compare --original with itself, quantized as it loads.")
@click.option("--data_dir", type=Path, metavar="DIR", help="The public sets.  [default: download them into a cache]")
@click.option("--limit", type=click.IntRange(min=1), help="Samples of each task, drawn with --seed.  [default: all]")
@click.option("--chat", is_flag=True, help="Put plain prompts through the model's chat template too.")
@click.option(
    "--reference",
    "references",
    multiple=True,
    metavar="TASK=SCORE",
    help="What the statistical test compares with.  [default: the baseline's score]",
)
@click.option(
    "--require",
    type=click.Choice(["auto", "exact", "statistical"], case_sensitive=False),
    default="auto",
    help="Whether a target that is not identical fails. auto: a split does, and a server with the same numerics id.",
)
@click.option("--concurrency", type=click.IntRange(1, 4096), default=32, help="Requests at once.")
@click.option("--resume", is_flag=True, help="Keep the answers that --out already holds.")
def evaluate(**flags: Any) -> None:
    """Check that each layout of a cluster, or a running server, is as accurate as one plain worker.

    Exits with 0 only if every request was answered and every verdict is a pass.
    """
    # Imported here, so that a router's process is spared the HTTP client.
    from baton.evals.accuracy import report
    from baton.evals.accuracy.journal import Journal
    from baton.evals.accuracy.kl_divergence import kl_divergence
    from baton.evals.accuracy.runner import EvalRun
    from baton.evals.accuracy.tasks import load_tasks
    from baton.evals.accuracy.verdicts import Require, judge
    from baton.evals.launch import run_until_signal

    has_original = flags["original"] is not None
    if flags["quantization"] and (not has_original or flags["path"] or flags["urls"]):
        raise click.UsageError("--quantization goes with --original alone; a cluster takes that key from its own file")
    if not (
        targets := measuring.beside_original(flags) if has_original else measuring.targets_of(flags, with_baseline=True)
    ):
        raise click.UsageError("give a cluster's file with -c, or a running server with --url")
    if flags["resume"] and not flags["out"]:
        raise click.UsageError("--resume needs --out, the folder of the run to continue")
    if flags["require"] == "exact" and len(targets) == 1 + has_original:
        besides = ", besides --original" if has_original else ""
        raise click.UsageError(f"--require exact needs a second target to compare with{besides}")
    if not (names := _listed(flags["tasks"] or (_TASKS_BESIDE_ORIGINAL if has_original else "smoke",))):
        raise click.UsageError("--tasks names no task")
    tasks = load_tasks(names, flags["data_dir"], flags["limit"], flags["seed"])
    references = _references(flags["references"], {task.name: task.metrics[0] for task in tasks})
    if unscored := [task.name for task in tasks if task.name in references and not task.is_scored]:
        raise click.UsageError(f"--reference: {unscored[0]} gets no score, since none of its samples has an answer")
    if flags["require"] == "statistical" and len(targets) == 1 and not references:
        raise click.UsageError("--require statistical needs --reference, or a second target to compare with")
    folder = make_folder(flags["out"], "eval-results")
    journal = Journal(folder, flags["resume"])
    run = EvalRun(
        tasks, journal, folder, flags["chat"], flags["seed"], flags["concurrency"], flags["timeout"], has_original
    )
    resume = f"Interrupted. To continue, run the same command with --out {shlex.quote(str(folder))} --resume"
    run_until_signal(run.evaluate(targets), resume)
    verdicts = []
    for task, target in itertools.product(tasks, targets):
        # The quantized model is compared with its original, and its other layouts with its own first.
        is_beside_original = has_original and target is targets[1]
        against = targets[1] if has_original and not is_beside_original else targets[0]
        answers, baseline = run.answers(target, task), None if target is targets[0] else run.answers(against, task)
        require: Require = "exact" if flags["require"] == "auto" and target.settings else flags["require"]
        verdict = judge(
            task, answers, baseline, references.get(task.name), "statistical" if is_beside_original else require
        )
        if baseline and is_beside_original:
            verdict = replace(verdict, is_quantized=True, kl_divergence=kl_divergence(baseline, answers))
        verdicts.append(verdict)
    print(report.describe(tasks, verdicts))
    settings = {"tasks": names, **{key: flags[key] for key in ("limit", "seed", "chat", "require")}}
    report.save(folder, settings, tasks, verdicts)
    say(f"The results are in {folder}")
    sys.exit(0 if all(verdict.passed for verdict in verdicts) else 1)


def _listed(flags: tuple[str, ...]) -> list[str]:
    return [item.strip() for given in flags for item in given.split(",") if item.strip()]


def _references(given: tuple[str, ...], metrics: dict[str, str]) -> dict[str, float]:
    """The `--reference` scores by task. `json_mode` stands for that task under each grammar back end."""
    references: dict[str, float] = {}
    for item in _listed(given):
        name, _, text = item.lower().rpartition("=")
        named = [task for task in metrics if name.strip() in (task.lower(), task.lower().partition("/")[0])]
        if not named:
            raise click.UsageError(f"--reference should be TASK=SCORE for one of {', '.join(metrics)}, not {item!r}")
        try:
            score = float(text)
        except ValueError:
            score = math.nan
        least, most = (0, 100) if metrics[named[0]] == "accuracy" else (1, 10**9)
        if not least <= score <= most:
            raise click.UsageError(f"--reference: {name}'s score should be from {least} to {most:,}, not {text!r}")
        references |= dict.fromkeys(named, score)
    return references
