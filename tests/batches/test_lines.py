"""What a job makes of its lines, and how it keeps its results."""

import contextlib
import io
import json
import random
import tracemalloc

import pytest

from baton.batches.lines import JobChoices, read_line, sort_key
from baton.batches.results import Counts, ResultWriter, found_in, result_of
from baton.batches.work_list import BadInput, WorkList
from baton.errors import SetupError
from baton.offline.job.inputs import JobInputs
from baton.offline.prompt_files import stream_prompts
from tests.support.batch_files import CHAT, read_results, request_line, write_batch
from tests.support.requests import HELLO

CHOICES = JobChoices(100, "2030-01-02T03:04", {"top_k": 3, "max_tokens": 9})


def read(value, index=0):
    return read_line(value, f"line {index + 1}", index + 1, index, CHOICES)


def sent(body, url=None):
    fields = json.loads(read(request_line("a", body, url), 7)[0].body)
    return {
        key: value for key, value in fields.items() if key not in (*body, "request_id") or value != body.get(key, value)
    }


def test_a_job_fills_in_only_what_a_line_leaves_out_and_its_route_takes():
    clock = {"strftime_now": CHOICES.clock}
    assert sent({"prompt": "a", "stream": True}) == {"seed": 107, "top_k": 3, "max_tokens": 9}
    assert sent({"prompt": "a", "seed": 0, "top_k": 0, "max_tokens": 0}) == {}
    assert sent({"prompt": ["a", "a"]})["seed"] == [107, 107 + 2**32]
    chat = {"messages": HELLO, "max_completion_tokens": 2, "chat_template_kwargs": {"a": 1}}
    assert sent(chat) == {"seed": 107, "top_k": 3, "chat_template_kwargs": clock | {"a": 1}}
    answer = {"seed": 107, "top_k": 3, "max_output_tokens": 9, "store": False, "chat_template_kwargs": clock}
    assert sent({"input": "a"}, "/v1/responses") == answer
    assert sent({"input": ["a", "b"]}, "/v1/embeddings") == {}


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"custom_id": None}, "custom_id is missing"),
        ({"custom_id": ["a"]}, "custom_id should be text"),
        ({"custom_id": "\ud800"}, "not valid JSON"),
        ({"method": "GET"}, "method should be POST"),
        ({"url": "/admin/weights"}, "url should be one of"),
        ({"url": "/v1/batches"}, "url should be one of"),
        ({"url": "http://localhost/v1/completions"}, "url should be one of"),
        ({"body": "{}"}, "body should be an object"),
        ({"body": {"temperature": float("nan")}}, "not valid JSON"),
        ({"body": {"priority": "high"}}, "priority should be a whole number"),
        ({"body": {"model": {}}}, "model should be text"),
        ({"model": "m"}, "model belongs in the body"),
        ({"Temperature": 0}, "temperature belongs in the body"),
    ],
)
def test_a_bad_line_names_its_fault(changes, problem):
    assert problem in read(request_line("a", {"prompt": "a"}) | changes)[0].problem


def test_a_line_as_other_tools_write_it_is_the_same_request():
    other = {"Custom_ID": 7, "method": "post", "url": "/chat/completions", "body": {"messages": HELLO}, "note": 1}
    assert read(other) == read(request_line("7", {"messages": HELLO}, CHAT))


def test_the_order_is_by_priority_and_then_keeps_every_shared_prefix_together():
    rng = random.Random(0)
    texts = [(a * 300, b * 300, c) for a in "abc" for b in "de" for c in "fg"]
    rng.shuffle(texts)
    texts.sort(key=lambda parts: sort_key({"messages": [{"role": "user", "content": part} for part in parts]}))
    for depth, prefixes in (1, 3), (2, 6):
        assert sum(at == 0 or texts[at][:depth] != texts[at - 1][:depth] for at in range(len(texts))) == prefixes
    assert sort_key({"prompt": "z" * 999, "priority": -1}) < sort_key({"prompt": ""}) < sort_key({"priority": 1})


@pytest.fixture
def work(tmp_path):
    with contextlib.closing(WorkList(tmp_path / "work", is_new=True)) as work:
        yield work


def test_a_repeated_id_is_refused_with_both_its_lines(work):
    with pytest.raises(BadInput, match="line 3: the custom_id 'a' is repeated; it is also at line 1"):
        work.fill(read(request_line(name, {"prompt": "x"}), index) for index, name in enumerate("aba"))


def results_of(work):
    work.fill(read(request_line(name, {"prompt": "x"}), index) for index, name in enumerate("abc"))
    return [result_of(index, line, 200, '{"text":"é\u2028"}'.encode()).text for index, line in work.pending()]


def test_results_that_are_cut_at_any_byte_keep_every_whole_line_and_no_other(work, tmp_path):
    first, second, _ = results_of(work)
    for size in range(len(first + second) + 1):
        (path := tmp_path / "results").write_bytes((first + second)[:size])
        whole = (size >= len(first) - 1) + (size >= len(first + second) - 1)
        assert work.note_results(path) == Counts(whole) and path.read_bytes() == b"".join([first, second][:whole])
        assert [index for index, _ in work.pending()] == [0, 1, 2][whole:]


def test_results_end_in_the_inputs_order_without_what_a_power_cut_garbled(work, tmp_path):
    first, second, third = results_of(work)
    (path := tmp_path / "results").write_bytes(third + b"\0" * 9 + second[9:] + first + third)
    with (tmp_path / "good").open("wb") as good, (tmp_path / "bad").open("wb") as bad:
        assert work.copy_in_order(path, good, bad, ("batch_expired", "too late"))[0] == Counts(2, 1)
    assert (tmp_path / "good").read_bytes() == first + third and len(read_results((first + third).decode())) == 2
    (left,) = read_results((tmp_path / "bad").read_text())
    assert (left["custom_id"], left["error"]) == (
        "b",
        {"code": "batch_expired", "message": "line 2: too late", "line": 2},
    )


def test_another_jobs_results_are_refused_and_left_alone(work, tmp_path):
    results_of(work)
    other = result_of(0, read(request_line("a", {"prompt": "y"}))[0], problem="no").text
    for text, problem in (other, "a result of another input"), (b'{"id": 1}\n', "line 1 is no result of this job"):
        (path := tmp_path / "results").write_bytes(text)
        with pytest.raises(SetupError, match=problem):
            work.note_results(path)
        assert path.read_bytes() == text


def test_results_that_were_saved_again_are_kept_or_refused_and_never_run_twice(work, tmp_path):
    first, second, _ = results_of(work)
    (path := tmp_path / "results").write_text((first + second).decode(), "utf-8-sig", newline="\r\n")
    assert work.note_results(path) == Counts(2)
    for text in first.decode().encode("utf-16"), json.dumps(json.loads(first), indent=1).encode():
        path.write_bytes(text)
        with pytest.raises(SetupError, match="save it in UTF-8 with one result on each line"):
            work.note_results(path)
        assert path.read_bytes() == text


def test_nothing_is_written_after_a_torn_line(work, tmp_path):
    class FullOnce(io.FileIO):
        def write(self, data):
            if self.tell() == 10 and not vars(self).setdefault("has_failed", False):
                self.has_failed = True
                raise OSError("full")
            return super().write(data[:10])

    results_of(work)
    with contextlib.closing(ResultWriter(path := tmp_path / "results", Counts())) as writer:
        writer.close()
        writer._file = FullOnce(path, "a")
        for index, line in work.pending():
            with pytest.raises(OSError):
                writer.add(result_of(index, line, problem="no"))
    assert writer.counts == Counts() and path.stat().st_size == 10 and not list(found_in(path))


@pytest.mark.parametrize("name", ["batch.jsonl", "batch", "prompts.txt", "prompts.csv"])
def test_memory_does_not_grow_with_the_input(tmp_path, name):
    def peak_bytes(count):
        bodies = ({"prompt": f"{index}" + "x" * 2000} for index in range(count))
        if "batch" in name:
            write_batch(tmp_path / name, bodies)
        else:
            (tmp_path / name).write_text("prompt\n" * (name[-1] == "v") + "".join(f"{b['prompt']}\n" for b in bodies))
        tracemalloc.start()
        try:
            with contextlib.closing(WorkList(tmp_path / "work", is_new=True)) as work:
                work.fill(JobInputs(CHOICES, "model", (), 1).lines(stream_prompts(str(tmp_path / name))))
                assert sum(1 for _ in work.pending()) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(150) + 200_000 > peak_bytes(1000)  # which holds 1.7 MB more


def test_a_closed_list_holds_no_lock_however_far_it_was_read(tmp_path):
    results_of(work := WorkList(tmp_path / "work", is_new=True))
    next(pending := work.pending())
    work.close()
    with contextlib.closing(WorkList(tmp_path / "work", is_new=False)) as again:
        assert again.note_results(tmp_path / "none") == Counts() and pending


def lines_in(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [line for line, _ in JobInputs(CHOICES, "model", (), 1).lines(stream_prompts(str(path)))]


def test_a_tables_bad_row_fails_alone(tmp_path):
    table = b"custom_id,prompt,temperature\n1,a,hot\n,b,1\n3,c,d,1\n4,\xe9,1\n"
    hot, good, wide, latin = lines_in(tmp_path / "in.csv", table)
    assert (hot.custom_id, good.custom_id, good.problem, latin.line_number) == ("1", "prompt-1", None, 5)
    assert hot.problem.startswith("temperature should be") and "has 4 columns" in wide.problem
    assert latin.problem.startswith("not UTF-8")


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.txt", "in"])
def test_batch_lines_are_known_under_any_name_and_with_other_keys(tmp_path, name):
    values = [request_line(custom_id, {"prompt": "x"}) | {"text": "a note"} for custom_id in "ab"]
    for text in "\n".join(map(json.dumps, values)), json.dumps(values), json.dumps(values, indent=1):
        assert [line.digest for line in lines_in(tmp_path / name, text)] == [read(each)[0].digest for each in values]


@pytest.mark.parametrize("name", ["in.jsonl", "in.txt", "in"])
@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (lambda value: json.dumps(value, indent=2), "each value must end on its own line"),
        (str, "not valid JSON"),
        (lambda value: json.dumps(value | {"url": "/v1/complete"}), "url should be one of"),
        (lambda value: json.dumps(json.dumps(value)), "turned into JSON twice"),
        (lambda value: json.dumps({"url": value["url"], "body": value["body"]}), "custom_id is missing"),
    ],
)
def test_miswritten_batch_lines_are_not_taken_for_prompts(tmp_path, name, write, problem):
    lines = lines_in(tmp_path / name, "\n".join(write(request_line(each, {"prompt": "x"})) for each in "ab"))
    assert problem in lines[0].problem and all(line.problem for line in lines)


def test_a_title_fails_alone_and_a_prompt_may_speak_of_batch_lines(tmp_path):
    line = json.dumps(request_line("a", {"prompt": "x"}))
    lines = lines_in(tmp_path / "in.txt", f"# My batch\n# One line\n{line}")
    assert [(each.custom_id, bool(each.problem)) for each in lines] == [(None, True), (None, True), ("a", False)]
    for name, text in ("in.txt", f'Explain {line}\n{{"url": "/home"}}'), ("in", json.dumps({"prompt": line})):
        assert all(each.custom_id.startswith("prompt-") for each in lines_in(tmp_path / name, text))
