"""What `baton check-gpu` covers, how it goes on after a failure, and what its report leaves out."""

import json
import signal
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from baton.errors import SetupError
from baton.gpu_check import decoders, formats, process, run, vision
from baton.gpu_check.context import Context, closeness, same_bits
from baton.gpu_check.parts import PARTS, Options, Part
from baton.gpu_check.report import FAILED, Outcome, Report
from baton.gpu_check.shapes import DECODERS, ENCODERS, VISION
from baton.kernels.gpu.launcher import OPERATIONS
from baton.kv_cache.layout import QUANTIZED_KV_DTYPES
from baton.models.weights import gguf_types
from tests.support.quantized_matrices import FORMATS


def arguments_of(function):
    return [arg for part in PARTS if part.function == f"baton.gpu_check.{function}" for arg in part.args]


def test_the_parts_reach_every_operation_in_every_format(device, tmp_path, monkeypatch):
    """Loading a pass runs it over no tokens, which looks up each of its operations."""
    context, used = Context(Options(shape="tiny"), device, tmp_path), set()
    OPERATIONS.find("rms_norm")  # loads the table
    for key, function in OPERATIONS._functions.items():

        def noting(*args, key=key, function=function, **named):
            used.add(key)
            return function(*args, **named)

        if function.__module__.startswith("baton."):  # other tests add operations of their own
            monkeypatch.setitem(OPERATIONS._functions, key, noting)
        else:
            used.add(key)
    for name in arguments_of("formats:check"):
        formats.load_pass(context, name)
    for name in arguments_of("decoders:check_cases"):
        decoders.load_case(context, DECODERS[name])
    for name in arguments_of("encoders:check"):
        decoders.load_case(context, ENCODERS[name])
    for name in arguments_of("vision:check"):
        vision.RandomTower(context, vision.vision_settings(context, name), context.kernels())
    assert used == set(OPERATIONS._functions)


def test_every_format_and_model_belongs_to_a_part():
    checked = {formats.QUANTIZED_FORMATS.get(name) for name in arguments_of("formats:check")}
    assert checked >= {*formats.QUANTIZED_FORMATS.values(), *FORMATS.values()}
    assert checked >= {form for form, _ in gguf_types.TYPES.values()}
    assert {DECODERS[name].kv_dtype for name in arguments_of("decoders:check_cases")} >= set(QUANTIZED_KV_DTYPES)
    for function, models in ("decoders:check_cases", DECODERS), ("encoders:check", ENCODERS), ("vision:check", VISION):
        assert sorted(arguments_of(function)) == sorted(models)


def test_comparisons_fail_on_wrong_rows_and_on_one_bit():
    rows = torch.ones(5, 4)
    assert closeness(rows * 1.01, rows).passes and not closeness(rows * 1.1, rows).passes
    assert not closeness(rows.index_fill(0, torch.tensor(2), torch.nan), rows).passes
    assert same_bits("", rows, rows, "").passes and not same_bits("", 0 * rows, -0.0 * rows, "").passes


@pytest.mark.slow
def test_a_wrong_kernel_a_crash_and_a_hang_are_reported_and_the_rest_goes_on(tmp_path, monkeypatch):
    (clock_file := tmp_path / "clock").write_text("0")
    sleep, seen = run.time.sleep, [0.0]

    def now():
        seen[0] = float(clock_file.read_text() or seen[0])
        return seen[0]

    for module in run, process:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=now, sleep=sleep))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    faulty, sound = "tests.kernels.gpu.faulty_parts", "baton.gpu_check.sampling:check"
    parts = (
        Part("wrong", f"{faulty}:with_a_wrong_kernel"),
        Part("crash", f"{faulty}:crash"),
        Part("dependent", sound, after="crash"),
        Part("hang", f"{faulty}:hang", (str(clock_file), "600")),
        Part("absent", sound, needs=("no_such_package",)),
        Part("sound", sound),
        Part("cut", f"{faulty}:hang", (str(clock_file), "1000")),
        Part("late", sound),
    )
    path = tmp_path / "report.json"
    assert run.check_gpu(Options(shape="tiny", budget=1000, jobs=1, report=str(path)), parts) == 1
    report = json.loads(path.read_text())
    found = {part["name"]: part for part in report["parts"]}
    assert {name: (part["verdict"], part["reason"]) for name, part in found.items()} == {
        "card": ("passed", ""),
        "wrong": ("failed", "q4_0 error"),
        "crash": ("failed", "its process ended on signal 11"),
        "dependent": ("not run", "it needs crash to pass"),
        "hang": ("failed", "it did not end in 500 s"),
        "absent": ("skipped", "not installed: no_such_package"),
        "sound": ("passed", ""),
        "cut": ("not run", "the budget ran out before it ended"),
        "late": ("not run", "the budget ran out before it began"),
    }
    wrong, *others = found["wrong"]["findings"]
    assert "linear disagrees with the reference" in wrong["text"] and [each["passes"] for each in others] == [True] * 3
    assert "Traceback" in found["wrong"]["output"] and found["crash"]["findings"][0]["name"] == "before"
    assert all(f" in {name}\n" in found[name]["output"] for name in ("crash", "hang"))
    assert (report["version"], report["verdict"]) == (1, "failed") and report["machine"]["versions"]["triton"]


def test_parts_share_the_card_as_far_as_its_memory_allows(tmp_path, monkeypatch):
    running, together = set(), []

    class EndsAtOnce:
        has_ended = True

        def __init__(self, part, *_):
            self.part = part
            running.add(part.name)
            together.append("".join(sorted(running)))

        def outcome(self):
            running.remove(self.part.name)
            return Outcome(self.part.name, "passed")

    monkeypatch.setattr(run, "PartProcess", EndsAtOnce)
    parts = [Part(name, "", gib=gib) for name, gib in zip("abcdefg", (30, 6, 6, 1, 1, 1, 1), strict=True)]
    report = Report(tmp_path / "report.json", {}, [part.name for part in parts])
    run.PartRunner(Options(), tmp_path, report, 1).run(parts, float("inf"), jobs=3, gib=10)
    assert together == ["a", "b", "c", "cd", "cde", "f", "fg"]


def test_a_report_is_incomplete_until_its_parts_end_and_holds_nothing_private(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "rack7.example.org")
    for name, value in {"HOME": "/home/grace", "USER": "grace", "HF_TOKEN": "hf_abcdef"}.items():
        monkeypatch.setenv(name, value)
    report = Report(path := tmp_path / "report.json", {}, ["part"])
    report.write()
    assert json.loads(path.read_text())["verdict"] == "incomplete"
    said = "rack7:12 /home/grace/x.py /scratch/grace/y hf_abcdef 10.1.2.3 127.0.0.1 rack7.example.org"
    report.outcomes["part"] = Outcome("part", FAILED, said, 0, [{"text": said}], said)
    report.write()
    (part,) = json.loads(path.read_text())["parts"]
    expected = "<host>:12 <home>/x.py /scratch/<user>/y <secret> <address> 127.0.0.1 <host>"
    assert part["reason"] == part["output"] == part["findings"][0]["text"] == expected


def test_a_stopped_run_removes_its_files_and_keeps_the_report_before(tmp_path, monkeypatch, capsys):
    def stop(runner, *_):
        folders.append(runner.folder)
        assert runner.part_seconds == 300  # a short budget makes no part look hung
        signal.raise_signal(signal.SIGTERM)

    folders, handler = [], signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(run.PartRunner, "run", stop)
    (path := tmp_path / "report.json").write_text("earlier")
    with pytest.raises(SystemExit, match="143"):
        run.check_gpu(Options(budget=12, report=str(path)))
    assert not folders[0].exists() and str(path) in capsys.readouterr().err
    assert (tmp_path / "report.json.previous").read_text() == "earlier" and signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize("value", ["1", "true", "ON", "y", "Yes", "0", "false", "2", ""])
def test_the_interpreters_variable_is_read_as_triton_reads_it(monkeypatch, value):
    monkeypatch.setenv("TRITON_INTERPRET", value)
    assert Options().is_tiny == triton.knobs.runtime.interpret


def test_only_takes_the_parts_that_those_it_names_come_after():
    chosen = Options(only=("serve-z", "drafts")).choose(PARTS)
    assert [part.name for part in chosen] == ["serve-plain", "serve-zmq", "drafts-eagle", "drafts-mtp"]
    assert Options(checks_only=True).choose(PARTS) == [part for part in PARTS if not part.name.startswith("speed")]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"only": ("nothing",)}, "--only nothing names no part; there are dense, "),
        ({"only": ("speed",), "checks_only": True}, "names only timed parts"),
        ({"budget": 0}, "--budget must be at least 1"),
        ({"report": "/dev/null/report.json"}, "cannot write /dev/null/report.json"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(flags, named, monkeypatch):
    monkeypatch.delattr(run, "PartProcess")
    with pytest.raises(SetupError, match=named):
        run.check_gpu(Options(**flags))
