"""Data files, prompts, scoring and downloads."""

import csv
import io
import json
import tarfile

import pyarrow
import pyarrow.parquet
import pytest

from baton.errors import SetupError
from baton.evals.accuracy import scoring
from baton.evals.accuracy.evaluator import windows
from baton.evals.accuracy.journal import Journal
from baton.evals.accuracy.own_task import read_task
from baton.evals.accuracy.runner import EvalRun
from baton.evals.accuracy.samples import Cloze, Document, Lettered, Prompt, Task, Written
from baton.evals.accuracy.tasks import load_tasks
from baton.evals.targets import split_target
from tests.evals.harness import Scripted, write_jsonl
from tests.evals.public_sets import ALL_TASKS, FILES, SCHEMA, write_sets


def load(names, folder=None, limit=None, seed=0):
    return load_tasks(names.split(","), folder, limit, seed)


def test_the_prompts_are_the_usual_ones(tmp_path):
    gsm8k, mmlu, cloze, *json_modes, piqa, wikitext = load(ALL_TASKS, write_sets(tmp_path))
    shots = "".join(f"Question: {n} and 1?\nAnswer: Add.\n#### {n + 1}\n\n" for n in range(5))
    assert gsm8k.samples["0"].prompt.as_text() == f"{shots}Question: 999 and 1?\nAnswer:"
    assert gsm8k.samples["0"].answers == ("1000",)
    assert [turn["role"] for turn in gsm8k.samples["0"].prompt.as_messages()] == ["user", "assistant"] * 5 + ["user"]
    assert mmlu.samples["old_boats/0"].prompt.as_text() == (
        "The following are multiple choice questions (with answers) about old boats.\n\n"
        "What floats?\nA. wood\nB. lead\nC. gold\nD. iron\nAnswer: A\n\n"
        "Which, of these,\nsails?\nA. cart\nB. yawl\nC. sled\nD. None\nAnswer:"
    )
    assert cloze.samples["old_boats/1"].prompt.as_text() == (
        "The following are questions about old boats.\nQuestion: What steers?\nAnswer:"
    )
    assert piqa.samples["0"] == Cloze(Prompt("Question: Dry a cup\nAnswer:"), ("Use rain.", "Use a towel."), 1)
    assert [each.text for each in wikitext.samples.values()] == [
        " = Oar = \n It rows . \n = = Use = = \n Pull . \n",
        " = Keel = \n It is below . \n",
    ]
    assert [task.samples["0"].grammar_backend for task in json_modes] == ["llguidance", "xgrammar"]
    assert "- crew 2: Bo" in json_modes[0].samples["0"].prompt.conversation[1]["content"]
    assert "not comparable" in json_modes[0].note


def test_files_as_people_save_them_read_the_same(tmp_path):
    def resave(name, text):
        if name.endswith(".csv"):
            text = "Question,A,B,C,D,Answer\n\n" + text.replace(",B\n", ", b\n,,,,,\n")
        else:
            text = text.replace("\n", "\n\n").replace('"question"', '"Question"')
        return "\ufeff" + text.replace("\n", "\r\n") + "\r\n"

    saved = write_sets(tmp_path / "saved", resave)
    (saved / "piqa").rename(saved / "PIQA")
    assert load(ALL_TASKS, saved) == load(ALL_TASKS, write_sets(tmp_path / "clean"))


@pytest.mark.parametrize(
    ("task", "file", "row", "problem"),
    [
        ("gsm8k", "gsm8k/test.jsonl", '{"question": "x", "answer": "7"}', "line 4: answer should end in ####"),
        ("gsm8k", "gsm8k/test.jsonl", '{"question": ', "line 4: not valid JSON"),
        ("mmlu", "mmlu/test/old_boats_test.csv", "q,a,b,c,d,E", "line 5: the answer should be A, B, C or D"),
        ("mmlu", "mmlu/test/old_boats_test.csv", "q,a,b,A", "line 5: has 4 columns"),
        ("mmlu", "mmlu/test/old_boats_test.csv", '"q,a,b,c,d,A', "line 5: not valid CSV"),
        ("piqa", "piqa/valid.jsonl", '{"goal": "g", "sol1": "a", "sol2": "b", "label": 2}', "line 4: label should"),
        ("piqa", "piqa/valid.jsonl", "[1]", "line 4: should be a JSON object"),
        ("json_mode", "json_mode_eval/json_mode_eval.jsonl", '{"schema": "{"}', "line 3: schema: not valid JSON"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, task, file, row, problem):
    write_sets(tmp_path, lambda name, text: f"{text}\n{row}\n" if name == file else text)
    with pytest.raises(SetupError) as caught:
        load(task, tmp_path)
    assert str(caught.value).startswith(f"{tmp_path / file}, {problem}")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"text": "x"}, "none of the keys prompt"),
        ({"prompt": "x", "id": 0}, "an earlier row has the id"),
        ({"prompt": "x", "choices": ["a", "b"], "answer": "c"}, "answer should be a number from 0 to 1"),
        ({"prompt": "x", "match": "number", "answer": "many"}, "answer should hold a number"),
        ({"prompt": "x", "schema": {"type": "thing"}}, "schema is not valid"),
        ({"prompt": "x", "max_tokens": 0}, "max_tokens should be a number from 1"),
        ({"messages": ["hello"]}, "should have a role and a content"),
        ({"prompt": "\ud800"}, "not valid JSON"),
    ],
)
def test_a_bad_row_of_the_users_own_is_named_too(tmp_path, row, problem):
    with pytest.raises(SetupError, match=f"own.jsonl, line 2: .*{problem}"):
        load(str(write_jsonl(tmp_path / "own.jsonl", [{"prompt": "fine"}, row])))


@pytest.mark.parametrize(
    ("hint", "separator"), [("", ","), ("", ";"), ("", "\t"), ("", ", "), ("sep=;", ";"), ('"SEP=|"\r', "|")]
)
def test_the_users_csv_reads_like_their_jsonl(tmp_path, hint, separator):
    table = '\nQuestion|Answer|Max Tokens\n"2, 4,"|6|3\nHello||\n'.replace("|", separator)
    (tmp_path / "own.csv").write_text(hint + table)
    write_jsonl(tmp_path / "own.jsonl", [{"prompt": "2, 4,", "answer": 6, "max_tokens": 3}, {"prompt": "Hello"}])
    assert load(str(tmp_path / "own.csv")) == load(str(tmp_path / "own.jsonl"))


def test_a_limit_draws_a_seeded_sample(tmp_path):
    path = str(write_jsonl(tmp_path / "own.jsonl", [{"prompt": str(n)} for n in range(100)]))
    ten, again, other, five = (
        list(load(name, None, 10, seed)[0].samples)
        for name, seed in [(path, 0), (path, 0), (path, 1), (f"{path}:5", 0)]
    )
    assert ten == again != other and ten != [str(n) for n in range(10)]
    assert len(ten) == 10 and len(five) == 5 and set(five) < set(ten)


@pytest.mark.parametrize(
    ("match", "answer", "text", "marks"),
    [
        ("gsm8k", "1200", "So 3.\n#### $1,200.00", {"accuracy": True, "by_last_number": True}),
        ("gsm8k", "12", "It is 12.", {"accuracy": False, "by_last_number": True}),
        ("gsm8k", "12", "12\n#### -12", {"accuracy": False, "by_last_number": False}),
        ("exact", "New York", " new  york.\n", {"accuracy": True}),
        ("exact", "York", "New York", {"accuracy": False}),
        ("contains", "York", "New York", {"accuracy": True}),
        ("number", "8", "none", {"accuracy": False}),
    ],
)
def test_a_written_answer_is_marked(match, answer, text, marks):
    assert scoring.mark_written(Written(Prompt("q"), (answer,), match), text) == marks


def test_json_choices_and_letters_are_marked():
    sample = Written(Prompt("q"), ('{"boat": "a", "crew": []}',), schema=SCHEMA)
    texts = ['{"crew":[],"boat":"a"}', '{"boat": "b"}', '{"boat": 1}', '{"boat": "a", "cr']
    marks = [tuple(scoring.mark_written(sample, text).values()) for text in texts]
    assert marks == [(True, True), (False, True), (False, False), (False, False)]
    long_wins = scoring.mark_cloze(Cloze(Prompt("q"), ("ab", "abcdef"), 1), [-2.0, -3.0])
    assert long_wins == {"accuracy": True, "unnormalised": False}
    lettered = Lettered(Prompt("q"), ("A", "B"), 0)
    tops = [{" The": -0.1, " B": -3, " A": -2}, {" B": -1, " A": -2}, {" The": -0.1}]
    assert [scoring.mark_lettered(lettered, top)["accuracy"] for top in tops] == [True, False, False]


def test_the_keys_of_stored_samples_stay_so_that_an_old_run_resumes(tmp_path):
    prompt = Prompt("q")
    samples = [Written(prompt, ("a",)), Cloze(prompt, ("a", "b"), 1), Lettered(prompt, ("A", "B"), 0), Document("text")]
    task = Task("t", dict(zip("wcld", samples, strict=True)), ("accuracy",))
    run = EvalRun([task], Journal(tmp_path, resumes=False), tmp_path, False, 0, 1, 1)
    keys = run._keys(split_target("2x1:zmq", {"model": "m", "tp_size": 2}), task)
    assert [key[:8] for key in keys.values()] == ["bbb5f23f", "227f08d1", "97cbef7b", "7437ab1c"]


def test_windows_score_every_token_but_the_first_once():
    for length in range(12):
        assert [token for part in windows(list(range(length)), 4) for token in part[1:]] == list(range(1, length))


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


@pytest.fixture
def homes(tmp_path, monkeypatch):
    """Each set in the form that its home serves, on loopback."""
    members = {name.replace("mmlu", "data"): text for name, text in FILES.items() if name.startswith("mmlu")}
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, text in {**members, "data/test/../../../outside_test.csv": "x"}.items():
            (member := tarfile.TarInfo(name)).size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    piqa = [json.loads(line) for line in FILES["piqa/valid.jsonl"].splitlines()]
    labels = "".join(f"{row.pop('label')}\n" for row in piqa)
    asked = {"prompt": [{"role": "user", "content": "A boat?"}], "schema": json.dumps(SCHEMA), "completion": "{}"}
    gsm8k, hub = (
        "/raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data",
        "/huggingface.co/datasets",
    )
    files = {
        f"{gsm8k}/test.jsonl": FILES["gsm8k/test.jsonl"].encode(),
        f"{gsm8k}/train.jsonl": FILES["gsm8k/train_first100.jsonl"].encode(),
        f"{hub}/cais/mmlu/resolve/main/data.tar": archive.getvalue(),
        f"{hub}/NousResearch/json-mode-eval/resolve/main/data/train-00000-of-00001.parquet": parquet([asked]),
        f"{hub}/Salesforce/wikitext/resolve/main/wikitext-2-raw-v1/test-00000-of-00001.parquet": parquet(
            [{"text": line if line.strip() else ""} for line in FILES["wikitext2/wiki.test.raw"].splitlines(True)]
        ),
        "/yonatanbisk.com/piqa/data/valid.jsonl": "\n".join(map(json.dumps, piqa)).encode(),
        "/yonatanbisk.com/piqa/data/valid-labels.lst": labels.encode(),
    }
    with Scripted(files=files) as server:
        monkeypatch.setenv("BATON_DATA_MIRROR", server.url)
        monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        yield server


def test_each_set_is_downloaded_once_and_reads_like_its_copy(homes, tmp_path):
    names = ALL_TASKS.replace("json_mode,", "")
    assert load(names) == load(names) == load(names, write_sets(tmp_path / "copy"))
    with_prompts, _ = load("json_mode")
    assert with_prompts.note is None and with_prompts.samples["0"].prompt.conversation[0]["content"] == "A boat?"
    assert sorted(homes.fetched) == sorted(homes.files)
    assert not list(tmp_path.rglob("outside*"))


def test_a_download_goes_through_the_environments_proxy(homes, monkeypatch):
    with Scripted() as empty_mirror:
        monkeypatch.setenv("BATON_DATA_MIRROR", empty_mirror.url)
        monkeypatch.setenv("http_proxy", homes.url)
        monkeypatch.setenv("no_proxy", "")
        assert load("piqa")[0].samples and len(homes.fetched) == 2


@pytest.mark.parametrize("task", ["gsm8k", "mmlu", "json_mode", "piqa", "wikitext"])
def test_a_failed_download_leaves_nothing_in_the_cache(homes, tmp_path, task):
    homes.files = dict.fromkeys(homes.files, b"<html>Sign in to this network</html>")
    with pytest.raises(SetupError, match="is not what was expected"):
        load(task)
    homes.files = {}
    with pytest.raises(SetupError, match=r"cannot download .*404.*--data_dir"):
        load(task)
    assert not list(tmp_path.glob("cache/*/*"))


def test_a_csv_cell_holds_a_list_as_json(tmp_path):
    chat, choices = [{"role": "user", "content": "Hi"}], ["a", "b"]
    with (tmp_path / "own.csv").open("w", encoding="utf-8-sig", newline="") as file:
        lines = [[json.dumps(chat), json.dumps(choices), "b", ""], [], [json.dumps(chat), "", "b", "\n"]]
        csv.writer(file).writerows([["Messages", "Choices", "Answer", "Stop"], *lines])
    rows = [{"messages": chat, "choices": choices, "answer": "b"}, {"messages": chat, "answer": "b", "stop": "\n"}]
    assert read_task(tmp_path / "own.csv") == read_task(write_jsonl(tmp_path / "own.jsonl", rows))


@pytest.mark.parametrize(("choices", "right"), [([1, 9, 3, 4], 1), ([6, 7, 8, 9], 3)])
def test_a_number_among_numbers_is_a_choice_and_not_an_index(tmp_path, choices, right):
    task = read_task(write_jsonl(tmp_path / "own.jsonl", [{"prompt": "3 x 3 =", "choices": choices, "answer": 9}]))
    assert (task.samples["0"].right, task.chance) == (right, 25)
    with pytest.raises(SetupError, match="line 1: answer 2 could be a choice or an index"):
        read_task(write_jsonl(tmp_path / "own.jsonl", [{"prompt": "1 + 1 =", "choices": [1, 2, 3], "answer": 2}]))


def test_a_number_that_could_be_a_choice_in_quotes_is_refused_too(tmp_path):
    jsonl = write_jsonl(tmp_path / "own.jsonl", [{"prompt": "q", "choices": ["1", "2", "0"], "answer": 1}])
    (table := tmp_path / "own.csv").write_text('prompt,choices,answer\nq,"[1,2,0]",1')
    for path in (jsonl, table):
        with pytest.raises(SetupError, match="answer 1 could be a choice or an index"):
            read_task(path)
    table.write_text('prompt,choices,answer\nq,"[1,2,0]","""1"""\nq,"[7,8,9]",1\nq,"[7,8,9]",9')
    assert [sample.right for sample in read_task(table).samples.values()] == [0, 1, 2]


def test_a_typed_line_break_an_array_and_an_unread_key(tmp_path):
    (tmp_path / "own.csv").write_text("prompt,answer,stop,Match Type\nq,a,\\n,contains")
    rows = [{"prompt": "q", "answer": "a", "stop": "\n", "match-type": "contains"}]
    (tmp_path / "own.json").write_text(json.dumps(rows, indent=2))
    task = read_task(tmp_path / "own.csv")
    assert task == read_task(tmp_path / "own.json") and task.samples["0"].sampling["stop"] == ["\n"]
    assert task.note == "these keys have no effect: match_type"


@pytest.mark.parametrize(
    ("text", "marks"), [('{"a": 1.0}', (True, True)), ('{"a": true}', (False, True)), ('{"a": NaN}', (False, False))]
)
def test_json_is_compared_by_its_own_rules(text, marks):
    sample = Written(Prompt("q"), ('{"a": 1}',), schema={"type": "object"})
    assert tuple(scoring.mark_written(sample, text).values()) == marks
