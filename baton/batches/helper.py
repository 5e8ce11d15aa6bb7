"""The child process that reads a router's job from end to end, which would stall the router's streams."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from baton.api.bodies import Json
from baton.batches.jobs import as_errors, choices_of
from baton.batches.lines import MAX_LINE_CHARS, JobChoices, Line, bad_line, parse_line, read_line
from baton.batches.store import describe_disk_error
from baton.batches.work_list import BadInput, WorkList
from baton.errors import RequestError, SetupError
from baton.files import filled_lines, open_private, text_lines
from baton.lifeline import Lifeline
from baton.processes import child_process

INPUT, RESULTS, WORK_LIST = "input.jsonl", "results.jsonl", "work.sqlite"
OUTPUTS = {"output_file_id": "output.jsonl", "error_file_id": "error.jsonl"}


async def ask_helper(folder: Path, job: Json, **more: Any) -> Json:
    """Lists a job's work or, given an `ending`, writes its files. The answer has `errors` if the input is refused."""
    async with child_process(__name__) as child:
        answer = await child.ask(folder=str(folder), job=job, **more)
    if problem := answer.get("disk_error"):
        raise OSError(problem)
    return answer


def _lines(path: Path, choices: JobChoices) -> Iterator[tuple[Line, bytes]]:
    with path.open("rb") as file:
        for index, (number, text, problem) in enumerate(filled_lines(text_lines(file, "the file", MAX_LINE_CHARS))):
            try:
                if problem:
                    raise RequestError(problem)
                yield read_line(parse_line(text), f"line {number}", number, index, choices)
            except RequestError as error:
                yield bad_line(f"line {number}", number, str(error), choices), b""


def _answer(folder: Path, job: Json, is_listed: bool = False, ending: tuple[str, str] | None = None) -> Json:
    answer: Json = {}
    with contextlib.closing(WorkList(folder / WORK_LIST, is_new=not is_listed)) as work:
        if not is_listed:
            try:
                answer = asdict(work.fill(_lines(folder / INPUT, choices_of(job))))
            except BadInput as error:
                return {"errors": as_errors(error.code, str(error), error.line_number)}
            except SetupError as error:
                return {"errors": as_errors("invalid_file", str(error))}
            if not answer["models"]:
                _, first = next(work.pending())
                problem = f"no line can run; {first.place}: {first.problem}"
                return {"errors": as_errors("invalid_request", problem, first.line_number)}
        if not ending:
            return answer | {"counts": asdict(work.note_results(folder / RESULTS))}
        completed, failed = (open_private(folder / name) for name in OUTPUTS.values())
        with completed, failed:
            counts, tokens = work.copy_in_order(folder / RESULTS, completed, failed, ending)
    return answer | {"counts": asdict(counts), "tokens": tokens}


def _serve() -> None:
    launcher = Lifeline()
    os.nice(19)
    question = launcher.receive()
    try:
        launcher.send(**_answer(Path(question.pop("folder")), **question))
    except (OSError, sqlite3.Error, SetupError) as error:
        launcher.send(disk_error=describe_disk_error(error))
    launcher.receive()  # until it is killed


if __name__ == "__main__":
    _serve()
