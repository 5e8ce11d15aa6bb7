"""Clusters that the commands start: faults in them are found, and nothing of them is left."""

import os
import signal
from pathlib import Path

import psutil
import pytest

import tests.support
from tests.evals.harness import refusal, run, write_jsonl
from tests.evals.public_sets import ALL_TASKS, write_sets
from tests.support.servers import PATIENCE_SECONDS, Server, is_gone, wait_until


@pytest.fixture
def file(tiny, tmp_path):
    (path := tmp_path / "cluster.yaml").write_text(f"model: {tiny}\nport: 1\napi_key: sesame\n")
    return path


@pytest.mark.slow
def test_a_corrupted_kv_block_and_a_skipped_grammar_replay_are_reported(file, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(tests.support.__file__).with_name("plugins")), prepend=os.pathsep)
    corrupt, no_replay = (f"1x1:zmq:logits_processors.bug=handoff_faults:{bug}" for bug in ("corrupt_kv", "no_replay"))
    before = psutil.Process().children(recursive=True)
    data = ["--tasks", ALL_TASKS, "--data_dir", write_sets(tmp_path / "data")]
    ran = run("eval", tmp_path / "out", "-c", file, "--splits", f"{corrupt},{no_replay}", *data)
    assert ran.code == 1 and ran.printed.endswith(f"FAILED: {corrupt}, {no_replay}\n")
    assert psutil.Process().children(recursive=True) == before

    def different(target):
        verdicts = [each for each in ran.results["verdicts"] if each["target"] == target]
        assert not any(each["failed"] for each in verdicts), ran.printed
        return {each["task"]: first for each in verdicts if (first := each["exact"]["first_divergence"])}

    # Even the tasks that only score a prompt see it, at the first token that the generation worker draws.
    assert len(different(corrupt)) == 7 and different(corrupt)["gsm8k"]["position"] == 1
    assert different(no_replay).keys() == {"json_mode/llguidance", "json_mode/xgrammar"}


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_an_interrupted_run_leaves_no_process_and_keeps_its_answers(file, tmp_path, number):
    write_jsonl(tmp_path / "many.jsonl", [{"prompt": str(n), "max_tokens": 50} for n in range(5000)])
    journal, flags = (
        tmp_path / "out" / "samples.jsonl",
        ["-c", file, "--splits", "agg", "--tasks", tmp_path / "many.jsonl"],
    )
    with Server(tmp_path, "eval", *flags, "--out", "out") as command:
        wait_until(lambda: command.process.poll() or (journal.exists() and journal.stat().st_size), "it has an answer")
        children = command.children()
        command.process.send_signal(number)
        code = command.process.wait(PATIENCE_SECONDS)
    if number == signal.SIGINT:
        assert code == 130 and "--out out --resume" in command.output and "Traceback" not in command.output
        assert all(map(is_gone, children))
    assert len(children) >= 2 and wait_until(lambda: all(map(is_gone, children)), "the cluster is gone")
    assert 0 < journal.read_text().count("\n") < 5000


def test_a_cluster_that_cannot_start_says_why(file, tmp_path):
    problem = refusal("bench", tmp_path, "-c", file, "--splits", f"agg:chat_template={tmp_path / 'absent.jinja'}")
    assert "did not start: cannot read" in problem and "absent.jinja" in problem


@pytest.mark.slow
def test_bench_starts_a_split_and_shows_it_beside_a_server(file, plain, tmp_path):
    flags = ["--splits", "1x1", "--url", f"plain={plain.url}", "--requests", 4, "--output_tokens", 8]
    ran = run("bench", tmp_path / "out", "-c", file, *flags)
    assert ran.code == 0 and [each["name"] for each in ran.results["targets"]] == ["1x1", "plain"]
    assert [ran.trials(n)[0]["groups"]["requests"]["output_tokens"] for n in range(2)] == [32] * 2


@pytest.mark.slow
def test_the_real_model_passes_the_smoke_set(real, file, tmp_path):
    ran = run("eval", tmp_path / "out", "-c", file, "--model", real, "--splits", "agg", "--reference", "smoke=100")
    assert ran.code == 0 and ran.verdict("agg", "smoke")["scores"]["schema_valid"]["value"] == 100
