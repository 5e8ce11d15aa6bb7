"""The report that `baton generate` prints at its end."""

from dataclasses import dataclass
from pathlib import Path

from baton.engine.engine import Engine
from baton.offline.output_files import OutputFile
from baton.offline.results import Result

_ENDINGS = {"stop": "stop", "length": "limit", "cancelled": "cancel", "error": "failure", None: "cancel"}


@dataclass
class ReportLine:
    """The counts, times and ending of one generation. A large batch keeps these, and not its results."""

    number: int
    place: str
    problem: str | None = None
    path: Path | None = None  # None if it has no file
    ending: str = "failure"
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    first_token_seconds: float | None = None
    seconds: float = 0.0

    def record(self, result: Result, file: OutputFile) -> None:
        (output,) = result.outputs
        self.path, self.problem = file.path, file.problem or result.error
        self.ending = "failure" if file.problem else _ENDINGS[output.finish_reason]
        self.prompt_tokens, self.cached_tokens = len(result.prompt_token_ids), result.cached_tokens
        self.generated_tokens = len(output.token_ids)
        self.first_token_seconds, self.seconds = result.first_token_seconds, result.seconds

    def cells(self) -> list[str]:
        first = self.first_token_seconds
        has_rate = first is not None and self.generated_tokens > 1 and self.seconds > first
        return [
            *map(str, (self.number, self.prompt_tokens, self.cached_tokens, self.generated_tokens)),
            "-" if first is None else f"{1000 * first:.0f} ms",
            f"{(self.generated_tokens - 1) / (self.seconds - (first or 0)):.1f}" if has_rate else "-",
            self.ending,
        ]


def describe_generations(lines: list[ReportLine]) -> str:
    rows = [["n", "prompt", "cached", "generated", "first token", "tokens/s", "finished by"]]
    rows += [line.cells() for line in lines]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    files = ["file", *(str(line.path or "-") for line in lines)]
    return "\n".join("  ".join([*map(str.rjust, row, widths), file]) for row, file in zip(rows, files, strict=True))


def describe_totals(lines: list[ReportLine], not_started: int, engine: Engine, seconds: float) -> str:
    endings = [line.ending for line in lines]
    counts = [
        f"{endings.count(ending)} by {ending}" for ending in dict.fromkeys(_ENDINGS.values()) if ending in endings
    ]
    if not_started:
        counts.append(f"{not_started} not started")
    generated = sum(line.generated_tokens for line in lines)
    return (
        f"{len(lines) + not_started} generation(s) in {seconds:.2f} s and {engine.steps} steps: {', '.join(counts)}\n"
        f"prompt tokens: {engine.prompt_tokens_computed} computed, {sum(line.cached_tokens for line in lines)} cached\n"
        f"generated tokens: {generated}, {generated / seconds:.1f} a second"
    )
