"""`baton bench` against a real cluster."""

import json

import pytest

from tests.evals.harness import refusal, run
from tests.evals.test_bench_command import SMALL, groups
from tests.support.requests import HELLO, TOOLS


def test_lengths_are_exact_and_no_trial_meets_an_earlier_ones_prompts(split, tmp_path):
    flags = ["--url", split.url, "--requests", 5, *SMALL, "--rate", "200,100"]
    first, second = (run("bench", tmp_path / name, *flags) for name in "ab")
    for group in groups(first) + groups(second):
        assert (group["failed"], group["prompt_tokens"], group["output_tokens"]) == (0, 200, 30)
        assert group["cached_tokens"] <= 3 * 5  # in so small a vocabulary, first tokens match by chance
    assert first.code == 0 and first.results["version"] == 1 and [t["rate"] for t in first.trials()] == [200, 100]
    due = [[each["due_seconds"] for each in ran.trials()[1]["requests"]] for ran in (first, second)]
    assert due[0] == pytest.approx(due[1], abs=0.01)

    both = run("bench", tmp_path / "both", "--include", first.folder, "--include", second.folder / "results.json")
    assert both.results["targets"] == first.results["targets"] + second.results["targets"]
    assert (both.folder / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_shared_prefixes_and_earlier_turns_are_cached(split, tmp_path):
    shape = ["--prefix_tokens", 64, "--turns", 2, "--requests", 4, "--concurrency", 1]
    (group,) = groups(run("bench", tmp_path, "--url", split.url, *SMALL, *shape))
    assert group["prompt_tokens"] == 2 * (104 + 150) and 0 <= group["cached_tokens"] - (104 + 64 + 104) <= 12


def test_steady_streams_are_reported_apart(split, tmp_path):
    flags = ["--streams", 3, "--stream_output_tokens", 4, "--requests", 3, "--input_tokens", 2000, "--concurrency", 1]
    ran = run("bench", tmp_path, "--url", split.url, *flags, "--output_tokens", 1)
    (long,), (streams,) = groups(ran), groups(ran, "streams")
    assert (ran.code, long["prompt_tokens"], long["itl_ms"]) == (0, 6000, None) and long["ttft_ms"]
    assert streams["requests"] >= 3 and streams["itl_ms"] and "its streams" in ran.printed
    split.wait_until_idle()


@pytest.mark.parametrize("form", ["text", "chat"])
def test_prompts_of_words_share_what_their_segments_share(split, tmp_path, form):
    shape = ["--prefix_tokens", 64, "--turns", 2, "--requests", 4, "--concurrency", 1, "--prompts", form]
    ran = run("bench", tmp_path, "--url", split.url, *SMALL, *shape)
    (group,) = groups(ran)
    assert (ran.code, group["output_tokens"]) == (0, 24) and 0.5 < group["cached_tokens"] / group["prompt_tokens"] < 0.6


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--rate 1 --concurrency 2", "give --concurrency or --rate, not both"),
        ("--length-scale 0.5", "--length_scale needs --trace"),
        ("--trace t.csv --input_tokens 5", "give --trace or --input_tokens"),
        ("--arrivals bursty", "--arrivals needs --rate"),
        ("--rate 1,nan", "not a number"),
        ("--goodput --requests 1", "have no rate"),
        ("--turns 1 --think_seconds 5", "needs --turns of 2"),
        ("--extra_body [1]", "should be a JSON object"),
        ("--model other", "serves"),
        ('--input_tokens 5 --extra_body {"colour":1}', "failed its warm-up (HTTP 400: 'colour'"),
    ],
)
def test_a_mistake_is_refused(plain, tmp_path, flags, problem):
    assert problem in refusal("bench", tmp_path, "--url", plain.url, *flags.split())


def test_a_tool_loop_is_sent_with_each_turn_on_top_of_the_last(split, tmp_path):
    shape = ["--turns", 4, "--requests", 4, "--concurrency", 1, "--prompts", "tools"]
    ran = run("bench", tmp_path, "--url", split.url, *SMALL, *shape)
    (group,), lengths = groups(ran), [each["prompt_tokens"] for each in ran.trials()[0]["requests"]]
    assert ran.code == 0 and lengths == sorted(set(lengths)) and group["cached_tokens"] >= sum(lengths[:-1]) - 3 * 32


def test_recorded_conversations_are_replayed_turn_by_turn(split, tmp_path):
    call = {"id": "a", "type": "function", "function": {"name": "wait", "arguments": "{}"}}
    loop = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Done"}]
    rows = [{"messages": [*loop, {"role": "assistant", "content": "Hi"}], "tools": TOOLS}, {"Messages": HELLO}]
    (file := tmp_path / "agents.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    flags = ["--url", split.url, "--conversations", file, "--output_tokens", 3, "--concurrency", 1]
    ran = run("bench", tmp_path / "out", *flags, "--think_seconds", 0.01)
    first, second, other = (each["prompt_tokens"] for each in ran.trials()[0]["requests"])
    assert ran.code == 0 and other < first < second and groups(ran)[0]["cached_tokens"] >= first - 32
    file.write_text('{"messages": ["Hello"]}')
    assert "line 1: each message" in refusal("bench", tmp_path / "bad", *flags)
