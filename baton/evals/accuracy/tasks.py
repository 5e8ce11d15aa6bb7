"""The public tasks, with their usual prompts."""

import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from baton.errors import SetupError, did_you_mean
from baton.evals.accuracy import own_task
from baton.evals.accuracy.samples import GRAMMAR_BACKENDS, Cloze, Document, Lettered, Prompt, Sample, Task, Written
from baton.evals.accuracy.scoring import gsm8k_answer
from baton.evals.accuracy.sources import cached_set
from baton.files import expand_home, read_text
from baton.rows import MAX_DATA_BYTES, DataRow, numbered_lines, read_headless_csv, read_jsonl

SHOTS = 5
_LETTERS = ("A", "B", "C", "D")
_MMLU_COLUMNS = ("question", *_LETTERS, "answer")
_ARTICLE_TITLE = re.compile(r"= [^=].* =")


def load_tasks(names: list[str], data_dir: Path | None, limit: int | None, seed: int) -> list[Task]:
    """Loads the tasks. Each name is a public task's or a file's, and may end in `:N`, a limit of its own."""
    asked = [re.fullmatch(r"(?s)(.*?)(?::([1-9]\d{0,8}))?", name.strip()) for name in names]
    readers = [(_reader(match[1], data_dir), int(match[2]) if match[2] else limit) for match in asked if match]
    tasks = [sampled(task, most, seed) for read, most in readers for task in read()]
    for number, task in enumerate(tasks):
        if task.name in [other.name for other in tasks[:number]]:
            raise SetupError(f"two tasks are named {task.name}; give each once, and rename a file whose name is taken")
    return tasks


def _reader(name: str, data_dir: Path | None) -> Callable[[], list[Task]]:
    """A function that loads the named task. A wrong name is refused here, before anything is downloaded."""
    key = name.lower().replace("-", "_")
    if key == "smoke":
        return lambda: [own_task.read_task(Path(__file__).with_name("smoke.jsonl"))]
    if key in _PUBLIC:
        folder, read = _PUBLIC[key]
        return lambda: read(_find(expand_home(data_dir), folder) if data_dir else cached_set(folder))
    if Path(name).suffix or Path(name).is_file():
        return lambda: [own_task.read_task(expand_home(name))]
    known = ["smoke", *_PUBLIC]
    raise SetupError(f"{name!r} is neither a file nor one of the tasks {', '.join(known)}{did_you_mean(key, known)}")


def sampled(task: Task, limit: int | None, seed: int) -> Task:
    """The task with at most `limit` samples, in their own order. A smaller limit takes a subset of a larger one's."""
    ids = list(task.samples)
    random.Random(seed).shuffle(ids)
    kept = set(ids[:limit])
    return replace(task, samples={name: sample for name, sample in task.samples.items() if name in kept})


def _find(folder: Path, *names: str) -> Path:
    """The path of the first of `names` that is in the folder, in any letter case."""
    if not folder.is_dir():
        raise SetupError(f"{folder} is not a folder")
    present = {path.name.lower(): path for path in folder.iterdir()}
    if found := next((present[name] for name in names if name in present), None):
        return found
    raise SetupError(f"{folder / names[0]} is missing; without --data_dir the set is downloaded")


def _gsm8k(folder: Path) -> list[Task]:
    def problem(row: DataRow) -> tuple[str, str]:
        if gsm8k_answer(row.text("answer")) is None:
            row.refuse("answer should end in #### and a number")
        return f"Question: {row.text('question')}\nAnswer:", row.text("answer")

    train = _find(folder, "train_first100.jsonl", "train.jsonl")
    if len(shots := tuple(map(problem, read_jsonl(train)[:SHOTS]))) < SHOTS:
        raise SetupError(f"{train} should have at least {SHOTS} rows")
    sampling = {"max_tokens": 256, "stop": ["Question:"]}
    samples: dict[str, Sample] = {
        str(number): Written(Prompt(question, shots), (gsm8k_answer(answer) or "",), "gsm8k", sampling)
        for number, (question, answer) in enumerate(map(problem, read_jsonl(_find(folder, "test.jsonl"))))
    }
    return [Task("gsm8k", samples, ("accuracy", "by_last_number"))]


def _mmlu_rows(path: Path) -> list[tuple[str, tuple[str, ...], int]]:
    rows = read_headless_csv(path, _MMLU_COLUMNS)
    questions = []
    for row in rows:
        answer = row.text("answer").strip().upper()
        if answer in _LETTERS:
            questions.append((row.text("question"), tuple(map(row.text, _LETTERS)), _LETTERS.index(answer)))
        elif row is not rows[0] or not re.search(r"ANSWER|TARGET|LABEL|CORRECT|^5$", answer):  # or it is a header
            row.refuse(f"the answer should be A, B, C or D, not {answer[:40]!r}")
    return questions


def _mmlu_subjects(folder: Path) -> Iterator[tuple[str, Path]]:
    tests = _find(folder, "test")
    files = {path.name.lower(): path for path in tests.glob("[!.]*") if path.name.lower().endswith("_test.csv")}
    if not files:
        raise SetupError(f"{tests} has no file like anatomy_test.csv")
    return ((name.removesuffix("_test.csv"), files[name]) for name in sorted(files))


def _mmlu(folder: Path) -> list[Task]:
    def posed(question: str, choices: tuple[str, ...]) -> str:
        return "\n".join([question.strip(), *map("{}. {}".format, _LETTERS, choices), "Answer:"])

    samples: dict[str, Sample] = {}
    for subject, path in _mmlu_subjects(folder):
        preamble = f"The following are multiple choice questions (with answers) about {subject.replace('_', ' ')}.\n\n"
        examples = _mmlu_rows(_find(_find(folder, "dev"), f"{subject}_dev.csv"))[:SHOTS]
        shots = tuple((posed(question, choices), _LETTERS[right]) for question, choices, right in examples)
        for number, (question, choices, right) in enumerate(_mmlu_rows(path)):
            prompt = Prompt(posed(question, choices), shots, preamble)
            samples[f"{subject}/{number}"] = Lettered(prompt, _LETTERS, right)
    return [Task("mmlu", samples, ("accuracy",), chance=25)]


def _mmlu_cloze(folder: Path) -> list[Task]:
    samples: dict[str, Sample] = {}
    for subject, path in _mmlu_subjects(folder):
        preamble = f"The following are questions about {subject.replace('_', ' ')}.\n"
        for number, (question, choices, right) in enumerate(_mmlu_rows(path)):
            prompt = Prompt(f"Question: {question}\nAnswer:", preamble=preamble)
            samples[f"{subject}/{number}"] = Cloze(prompt, choices, right)
    return [Task("mmlu_cloze", samples, ("accuracy", "unnormalised"), chance=25)]


def _piqa(folder: Path) -> list[Task]:
    samples: dict[str, Sample] = {}
    for number, row in enumerate(read_jsonl(_find(folder, "valid.jsonl"))):
        prompt, choices = Prompt(f"Question: {row.text('goal')}\nAnswer:"), (row.text("sol1"), row.text("sol2"))
        samples[str(number)] = Cloze(prompt, choices, row.count("label", 0, 1))
    return [Task("piqa", samples, ("accuracy", "unnormalised"), chance=50)]


def _json_mode(folder: Path) -> list[Task]:
    samples, note = {}, None
    for number, row in enumerate(read_jsonl(_find(folder, "json_mode_eval.jsonl"))):
        schema, reference = own_task.schema_of(row), own_task.json_field(row, "completion")
        if "prompt" in row.fields:
            prompt = own_task.prompt_of(row, "prompt")
        else:
            prompt = _derived_prompt(schema, reference)
            note = "prompts were derived from the references, so the scores are not comparable with published ones"
        prompt = Prompt(conversation=prompt.as_messages())
        samples[str(number)] = Written(prompt, (json.dumps(reference),), sampling={"max_tokens": 512}, schema=schema)
    tasks = []
    for backend in GRAMMAR_BACKENDS:
        own: dict[str, Sample] = {name: replace(sample, grammar_backend=backend) for name, sample in samples.items()}
        tasks.append(Task(f"json_mode/{backend}", own, ("accuracy", "schema_valid"), note=note))
    return tasks


def _derived_prompt(schema: dict[str, object], reference: object) -> Prompt:
    def facts(value: object, path: str) -> Iterator[str]:
        if isinstance(value, dict) and value:
            for key, inner in value.items():
                yield from facts(inner, f"{path} {key}")
        elif isinstance(value, list) and value:
            for number, inner in enumerate(value, 1):
                yield from facts(inner, f"{path} {number}")
        else:
            yield f"-{path}: {value if isinstance(value, str) else json.dumps(value)}"

    system = f"Answer in JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"
    user = "\n".join(["Put these facts into JSON.", *facts(reference, "")])
    return Prompt(conversation=[{"role": "system", "content": system}, {"role": "user", "content": user}])


def _wikitext(folder: Path) -> list[Task]:
    articles: list[list[str]] = []
    path = _find(folder, "wiki.test.raw")
    for _, line in numbered_lines(path, read_text(path, MAX_DATA_BYTES)):
        if not articles or _ARTICLE_TITLE.fullmatch(line.strip()):
            articles.append([])
        articles[-1].append(f"{line}\n")
    if not articles:
        raise SetupError(f"{path} has no text")
    samples: dict[str, Sample] = {str(number): Document("".join(lines)) for number, lines in enumerate(articles)}
    return [Task("wikitext", samples, ("perplexity", "word_perplexity"))]


# Each task's folder, and its reader.
_PUBLIC: dict[str, tuple[str, Callable[[Path], list[Task]]]] = {
    "gsm8k": ("gsm8k", _gsm8k),
    "mmlu": ("mmlu", _mmlu),
    "mmlu_cloze": ("mmlu", _mmlu_cloze),
    "json_mode": ("json_mode_eval", _json_mode),
    "piqa": ("piqa", _piqa),
    "wikitext": ("wikitext2", _wikitext),
}
