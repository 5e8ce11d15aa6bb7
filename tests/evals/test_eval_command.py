"""`baton eval` against scripted servers: its verdicts, splits and refusals."""

import math
import socket

import pytest
from aiohttp import web

from baton.config.schema import ClusterConfig
from baton.errors import SetupError
from baton.evals.accuracy.evaluator import Completion
from baton.evals.accuracy.journal import SampleRecord
from baton.evals.accuracy.report import describe
from baton.evals.accuracy.samples import Task
from baton.evals.accuracy.verdicts import judge, score
from baton.evals.targets import split_names, split_target
from tests.evals.harness import Scripted, overloaded, refusal, run, write_jsonl


def completion(text, logprob=-0.5):
    return {"choices": [{"text": text, "logprobs": {"tokens": ["so", text], "token_logprobs": [-1.0, logprob]}}]}


def knows(count):
    """Answers the first `count` questions of `numbers` rightly."""

    async def answer(body, _):
        return completion(body["prompt"] if int(body["prompt"]) < count else "no")

    return answer


@pytest.fixture
def numbers(tmp_path):
    return write_jsonl(tmp_path / "numbers.jsonl", [{"prompt": str(n), "answer": n} for n in range(50)])


def test_one_bit_of_one_logprob_is_found(numbers, tmp_path):
    async def nearly(body, _):
        return completion(body["prompt"], math.nextafter(-0.5, 0) if body["prompt"] in ("7", "9") else -0.5)

    with Scripted(knows(50)) as first, Scripted(nearly) as second:
        flags = ["--url", f"a={first.url}", "--url", f"b={second.url}", "--tasks", numbers]
        assert run("eval", tmp_path, *flags).code == 0  # another server promises no equal bits
        ran = run("eval", tmp_path, *flags, "--require", "exact", "--resume")
    assert ran.code == 1 and "DIFFERENT: 96% identical" in ran.printed and "FAILED: b" in ran.printed
    assert "first differs in sample 7, request 0, position 1" in ran.printed


@pytest.mark.parametrize(
    ("right", "reference", "code", "said"),
    [
        (32, 80, 0, "pass (needs 63.5 or more)"),
        (31, 80, 1, "FAIL (needs 63.5 or more)"),
        (
            31,
            80,
            1,
            "passes at 63.5 or more: the reference of 80.0, less the 16.5 points that chance can explain in 50",
        ),
        (0, 1.4, 0, "cannot fail (reference"),
        (0, 1.4, 0, "any score passes: the reference of 1.4 is within the"),
    ],
)
def test_the_statistical_verdict(numbers, tmp_path, right, reference, code, said):
    with Scripted(knows(right)) as server:
        ran = run("eval", tmp_path, "--url", server.url, "--tasks", numbers, "--reference", f"numbers={reference}")
    assert ran.results["verdicts"][0]["statistical"]["threshold"] == pytest.approx(reference - 16.45)
    assert (ran.code, ran.results["passed"]) == (code, not code) and said in ran.printed


@pytest.mark.parametrize(
    ("marks", "said"),
    [
        ({"accuracy": True}, "score: accuracy (the percentage of right answers)"),
        ({"accuracy": True, "by_last_number": True}, "by_last_number (the percentage right if"),
        ({"accuracy": True, "unnormalised": True}, "unnormalised (the percentage right if"),
        ({"accuracy": True, "schema_valid": True}, "schema_valid (the percentage of answers that fit"),
        ({"loss": 8, "tokens": 4, "words": 2}, "a perplexity passes at 90.0 or less: the reference of 90.0, plus"),
    ],
)
def test_the_report_explains_every_score_and_has_no_empty_column(marks, said):
    task = Task("t", [], ("perplexity", "word_perplexity") if "loss" in marks else tuple(marks))
    records = [SampleRecord(1, "t", "t", "s", "k", "m", marks)] * 50
    printed = describe([task], [judge(task, records, None, 90, "auto")])
    assert said in printed and ("other scores" in printed.splitlines()[0]) == (len(marks) > 1)


def test_intervals():
    def scored(metric, marks):
        found = score(metric, [SampleRecord(1, "t", "t", "s", "k", "m", each) for each in marks])
        return pytest.approx((found.low, found.value, found.high), abs=0.01)

    assert scored("accuracy", [{"accuracy": n < 48} for n in range(100)]) == (38.46, 48, 57.68)
    assert scored("accuracy", [{"accuracy": False}] * 10) == (0, 0, 27.75)
    documents = [{"loss": 10, "tokens": 10}, {"loss": 30, "tokens": 10}]
    assert scored("perplexity", documents) == tuple(math.exp(2 + z) for z in (-1.96, 0, 1.96))


def test_overload_is_waited_out_failures_fail_the_run_and_resuming_asks_only_for_them(numbers, tmp_path, monkeypatch):
    async def troubled(body, request):
        if body["prompt"] == "3" and server.bodies.count(body) < 3:
            return overloaded()
        if body["prompt"] == "6":
            request.transport.close()
        odd = {"4": web.Response(status=500, text="\x1b[2Jbroken"), "5": {"choices": []}}
        return odd.get(body["prompt"], completion(body["prompt"]))

    with Scripted(troubled, key="sesame") as server:
        flags = ["--url", f"s={server.url}", "--tasks", numbers]
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        assert "OPENAI_API_KEY" in refusal("eval", tmp_path, *flags)
        ran = run("eval", tmp_path, *flags, "--api-key", "sesame")
        assert (ran.code, ran.verdict("s", "numbers")["failed"]) == (1, 3)
        assert "3 failed; first, sample 4: HTTP 500: \\x1b[2Jbroken" in ran.printed
        assert "--resume" in refusal("eval", tmp_path, *flags)

        with (tmp_path / "samples.jsonl").open("a") as journal:
            journal.write('{"version": 1, "tar')
        numbers.write_text(numbers.read_text().replace('"49"', '"049"'))
        monkeypatch.setenv("OPENAI_API_KEY", "sesame")
        server.answer, server.bodies = knows(50), []
        ran = run("eval", tmp_path, *flags, "--resume")
    assert ran.code == 0 and sorted(body["prompt"] for body in server.bodies) == ["049", "4", "5", "6"]
    assert len(ran.samples) == 54 and not any(b"sesame" in path.read_bytes() for path in tmp_path.iterdir())


TRTLLM_FILE = """
model: m
kv_cache_dtype: bfloat16
tp_size: 1
pytorch_backend_config: {cuda_graph_max_batch_size: 4, use_cuda_graph: false}
speculative_config: {decoding_type: DraftTarget, speculative_model_dir: d}
generation_servers: {cuda_graph_config: {padding_enabled: true}}
"""


def test_a_run_that_an_earlier_release_saved_resumes_whatever_the_files_spellings(tmp_path, monkeypatch):
    keys = {
        "agg": "0ced161c59d3f8f2a651ae27",
        "1x1:speculative_config.speculative_model_dir=e": "d7862829907c5732dd62e6a2",
    }
    reply = {"tokens": ["1"], "logprobs": [-0.5], "text": "1"}
    record = {"version": 1, "task": "own", "sample": "0", "model": "m", "marks": {"accuracy": True}, "replies": [reply]}
    write_jsonl(tmp_path / "samples.jsonl", [record | {"target": name, "key": key} for name, key in keys.items()])
    (file := tmp_path / "cluster.yaml").write_text(TRTLLM_FILE)
    own = write_jsonl(tmp_path / "own.jsonl", [{"prompt": "1", "answer": "1"}])
    monkeypatch.setattr("baton.evals.accuracy.runner.reach", lambda *_: pytest.fail("a question was asked again"))
    ran = run("eval", tmp_path, "-c", file, "--splits", ",".join(keys), "--tasks", own, "--resume")
    assert ran.code == 0 and len(ran.samples) == 2


def test_a_split_overrides_the_file():
    file = {"model": "m", "max_num_tokens": 9, "context_servers": {"urls": ["localhost:1"], "max_num_tokens": 7}}
    names = split_names("AGG, 2x1:zmq:max_num_tokens=64:cors_origins=[http://a, http://b],file:logits_processors.p=a:b")
    aggregated, changed, as_written = (split_target(name, file).settings for name in names)
    one_rank = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1}
    assert aggregated["context_servers"] == {"num_instances": 0, "max_num_tokens": 7, **one_rank}
    assert changed["context_servers"] == {"num_instances": 2, **one_rank} and changed["max_num_tokens"] == 64
    assert changed["cache_transceiver_config"] == {"backend": "zmq"} and len(changed["cors_origins"]) == 2
    assert as_written["context_servers"] == file["context_servers"] and as_written["logits_processors"] == {"p": "a:b"}
    assert split_target("agg", {**file, "hostname": "0.0.0.0"}).settings["hostname"] == "localhost"
    with pytest.raises(SetupError, match=r"split 1x1:dtyp=bf16: .*did you mean 'dtype'"):
        split_target("1x1:dtyp=bf16", file)


@pytest.mark.parametrize(
    ("name", "context", "generation"),
    [
        ("agg", (0, 1, 1), (1, 1, 1)),
        ("agg-tp2", (0, 1, 1), (1, 2, 1)),
        ("tp2xpp2", (1, 2, 1), (1, 1, 2)),
        ("2tp2pp3x1", (2, 2, 3), (1, 1, 1)),
        ("file", (1, 1, 3), (1, 4, 3)),
        ("1x1:tp_size=2:context_servers.pp_size=2", (1, 2, 2), (1, 2, 1)),
    ],
)
def test_a_split_has_the_ranks_that_it_names(name, context, generation):
    file = {"model": "m", "pp_size": 3, "generation_servers": {"tp_size": 4}}
    config = ClusterConfig.model_validate(split_target(name, file).settings)
    groups = [(group.launched, group.over(config)) for group in config.groups.values()]
    ranks = [(count, keys.tensor_parallel_size, keys.pipeline_parallel_size) for count, keys in groups]
    assert ranks == [context, generation]


@pytest.mark.parametrize("name", ["agg-", "agg-2", "tp2", "tpx1", "pp2tp2x1", "tp0x1", "tp9pp9x1"])
def test_a_split_with_bad_ranks_is_named(name):
    with pytest.raises(SetupError, match=name):
        split_target(name, {"model": "m"})


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("", "give a cluster's file with -c"),
        ("--splits 1x1", "--splits needs a cluster's file"),
        ("-c FILE --splits 1by1", "a split is agg, file or like 2x1"),
        ("-c FILE --splits 1x0", "generation_servers.num_instances must be at least 1"),
        ("-c FILE --splits 1x1,1x1", "two targets are named 1x1"),
        ("-c FILE --tasks gsm8", "did you mean 'gsm8k'"),
        ("-c FILE --tasks piqa --data_dir FILE", "is not a folder"),
        ("-c FILE --reference piqa=60", "for one of smoke"),
        ("-c FILE --reference smoke=nan", "should be from 0 to 100"),
        ("--url CLOSED --require exact", "needs a second target"),
        ("--url CLOSED --require statistical", "needs --reference"),
        ("--url ftp://localhost", "--url should be like"),
        ("--url CLOSED", "cannot use http://127.0.0.1"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(tmp_path, flags, problem):
    (file := tmp_path / "cluster.yaml").write_text(f"model: {tmp_path}")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        words = {"FILE": file, "CLOSED": f"127.0.0.1:{unused.getsockname()[1]}"}
        assert problem in refusal("eval", tmp_path, *(words.get(word, word) for word in flags.split()))
    assert not (tmp_path / "clusters.log").exists()


def test_null_logprobs_are_neither_a_perfect_score_nor_identical(tmp_path):
    async def nulls(body, _):
        listed = {"tokens": list("abcde"), "token_logprobs": [None] * 5, "text_offset": [0, 1, 2, 3, 4]}
        return {"choices": [{"text": "a", "logprobs": listed}]}

    rows = [{"prompt": "a", "choices": ["b", "c"], "answer": 0}, {"prompt": "a", "answer": "a"}]
    with Scripted(nulls) as server:
        targets = ["--url", f"a={server.url}", "--url", f"b={server.url}"]
        ran = run("eval", tmp_path, *targets, "--tasks", write_jsonl(tmp_path / "own.jsonl", rows))
    verdict = ran.verdict("b", "own")
    assert (ran.code, verdict["failed"], verdict["exact"]["identical"]) == (1, 1, 0) and "is null" in ran.printed


def test_equal_tokens_with_another_letter_are_not_identical():
    one, other = (
        SampleRecord(1, "t", "t", "s", "k", "m", {"accuracy": mark}, None, [Completion(["x"], [-1.0])])
        for mark in (True, False)
    )
    assert not judge(Task("t", {}, ("accuracy",)), [other], [one], None, "exact").passed


def test_a_reference_for_a_task_without_answers_is_refused(tmp_path):
    own = write_jsonl(tmp_path / "own.jsonl", [{"prompt": "a", "expected": "b"}])
    with Scripted() as server:
        assert "gets no score" in refusal("eval", tmp_path, "--url", server.url, "--tasks", own, "--reference", "own=9")
