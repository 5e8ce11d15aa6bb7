"""`baton bench` against scripted servers that stream in many ways."""

import asyncio
import itertools
import json
import re
from unittest import mock

import pytest
from aiohttp import web

from baton.evals.load import stream
from baton.evals.load.stream import Timing
from baton.evals.load.workloads import Call
from tests.evals.harness import Scripted, overloaded, refusal, run

SMALL = ["--input_tokens", 40, "--output_tokens", 6]
NO_LIMITS = ["--ttft_ms", 1e9, "--itl_ms", 1e9]


def chunk(text, finish_reason=None, **others):
    return {"choices": [{"text": text, "finish_reason": finish_reason}], **others}


async def streamed(request, events, after_first=None):
    """Streams the events with CRLF and comments, each event cut in two."""
    await (response := web.StreamResponse()).prepare(request)
    for number, event in enumerate(events):
        data = f": note\r\ndata:{json.dumps(event)}\r\n\r\n".encode()
        await response.write(data[:20])
        await response.write(data[20:])
        if after_first and not number:
            await after_first()
    await response.write(b"data: [DONE]\n\n")
    return response


async def well(body, request, after_first=None):
    return await streamed(request, [*[chunk("a")] * (body["max_tokens"] - 1), chunk("a", "length")], after_first)


def groups(ran, name="requests"):
    return [trial["groups"][name] for trial in ran.trials()]


def test_tokens_are_counted_however_they_are_streamed(tmp_path):
    usage = {"usage": {"prompt_tokens": 40, "completion_tokens": 6}}
    scripts = [
        [chunk("abc"), chunk("def", "length"), {"choices": [], **usage}],
        [chunk(""), *[chunk("a")] * 4, chunk("", "length"), {"choices": [], **usage}],
        [*[chunk("a")] * 6, chunk("", "length", **usage)],  # as llama-server ends
        [chunk("abcdef", "length")],
        [chunk("a", "stop", usage={"completion_tokens": 1})],
        [chunk("a")],
        [chunk("a"), {"error": {"message": "a worker died"}}],
        ["text"],
        None,
    ]

    async def answer(body, request):
        return await streamed(request, script) if (script := scripts[len(server.bodies) - 1]) else overloaded()

    with Scripted(answer) as server:
        flags = ["--requests", 9, "--concurrency", 1, "--warm_up", 0, "--extra_body", '{"top_p": 0.5}']
        ran = run("bench", tmp_path, "--url", server.url, *SMALL, *NO_LIMITS, *flags)
    (trial,), (group,) = ran.trials(), groups(ran)
    assert [each["output_tokens"] for each in trial["requests"][:4]] == [6] * 4 and group["output_tokens"] == 24
    assert list(group["failures"]) == ["wrong length", "cut short", "error in stream", "bad answer", "HTTP 429"]
    assert (ran.code, group["failed"], group["rejected"], trial["good_share"]) == (1, 5, 1, 4 / 9)
    assert all(body["ignore_eos"] and body["top_p"] == 0.5 and len(body["prompt"]) == 40 for body in server.bodies)


@pytest.mark.parametrize(("flags", "at_once"), [(["--rate", 5000], 1000), (["--concurrency", 4], 4)])
def test_the_loop_is_open_or_closed_as_asked(tmp_path, flags, at_once):
    """No stream ends until that many are open."""
    barrier, open_counts = asyncio.Barrier(at_once), [0]

    async def answer(body, request):
        async def wait_for_the_others():
            open_counts.append(open_counts[-1] + 1)
            await barrier.wait()
            open_counts.append(open_counts[-1] - 1)

        return await well(body, request, wait_for_the_others)

    with Scripted(answer) as server:
        flags = [*flags, "--requests", max(at_once, 12), "--warm_up", 0, "--timeout", 200]
        assert run("bench", tmp_path, "--url", server.url, *SMALL, *flags).code == 0
    assert max(open_counts) == at_once


def test_goodput_allows_one_miss_in_ten_and_counts_rejections(tmp_path):
    async def answer(body, request):
        trial, number = divmod(len(server.bodies) - 1, 10)
        return overloaded() if number >= 10 - [0, 1, 2, 2][trial] else await well(body, request)

    with Scripted(answer) as server:
        flags = ["--goodput", "--rate", 500, "--precision", 0.5, "--requests", 10, "--warm_up", 0]
        ran = run("bench", tmp_path, "--url", f"s={server.url}", *SMALL, *NO_LIMITS, *flags)
    assert [round(trial["rate"]) for trial in ran.trials()] == [500, 1000, 2000, 1414]
    assert ran.code == 0 and ran.results["targets"][0]["goodput"]["passed_rate"] == 1000
    assert "Goodput of s: 1000 requests/s (1414 failed)" in ran.printed


def test_a_server_that_dies_in_the_search_has_no_goodput(tmp_path):
    async def answer(body, request):
        return await well(body, request) if len(server.bodies) <= 10 else web.Response(status=503)

    with Scripted(answer) as server:
        flags = ["--goodput", "--rate", 500, "--requests", 10, "--warm_up", 0, *SMALL, *NO_LIMITS]
        assert "stopped answering at 1000/s" in refusal("bench", tmp_path, "--url", server.url, *flags)
    (target,) = json.loads((tmp_path / "results.json").read_text())["targets"]
    assert len(target["trials"]) == 2 and target["goodput"] is None


@pytest.mark.parametrize(
    ("texts", "kept"),
    [(["", "a", "b"], [1, 2]), (["", "a", "b", ""], [1, 2]), (["", "a", ""], [0, 1]), (["", "", ""], [0, 1])],
)
def test_a_chunk_that_only_opens_the_stream_is_no_token(texts, kept):
    """Each chunk arrives at its number. The connection then stays open, which must not matter."""
    events = [chunk(text) for text in texts[:-1]] + [chunk(texts[-1], "length")]
    parts = [f"data: {json.dumps(event)}\n".encode() for event in events] + [b"data: [DONE]\n"]
    timing, content = Timing(Call((), 2), "requests", 0), mock.Mock(readany=mock.AsyncMock(side_effect=parts))
    with mock.patch("baton.evals.load.stream.time", perf_counter=itertools.count().__next__):
        asyncio.run(stream._read(content, timing, None))
    assert timing.arrivals == kept


def test_a_chat_has_roles(tmp_path):
    with Scripted(well) as server:
        flags = ["--prefix_tokens", 3, "--turns", 2, "--requests", 2, "--prompts", "chat", "--warm_up", 0]
        run("bench", tmp_path, "--url", server.url, *SMALL, *flags)
    turns = [(each["role"], len(each["content"].split())) for each in server.bodies[1]["messages"]]
    assert turns == [("system", 3), ("user", 40), ("assistant", 6), ("user", 40)]


def test_a_trial_whose_steady_streams_failed_does_not_pass(tmp_path):
    async def answer(body, request):
        return overloaded() if body["max_tokens"] == 512 else await well(body, request)

    with Scripted(answer) as server:
        flags = ["--goodput", "--rate", 5000, "--requests", 2, "--streams", 1, *SMALL, *NO_LIMITS]
        assert "none; even" in run("bench", tmp_path, "--url", server.url, *flags).printed


def test_a_target_that_fails_leaves_the_others_measured(tmp_path):
    async def broken(body, request):
        return web.Response(status=400)

    with Scripted(broken) as bad, Scripted(well) as good:
        flags = ["--url", f"bad={bad.url}", "--url", f"good={good.url}", "--requests", 2, *SMALL]
        assert re.match("bad failed its warm-up.*--prompts text", refusal("bench", tmp_path / "a", *flags))
    results = json.loads((path := tmp_path / "a" / "results.json").read_text())
    assert [each["name"] for each in results["targets"]] == ["good"]
    assert "judged with --ttft_ms 2000" in refusal("bench", tmp_path / "b", "--include", path, "--ttft_ms", 100)

    (trial,) = results["targets"][0]["trials"]
    results["targets"][0]["goodput"], trial["rate"] = {"first_rate": 8, "precision": 0.1, "passed_rate": 8}, 8
    for name, waits, is_growing in (("c", [100, 900, 1900], True), ("d", [900, 1900, 1000], False)):
        trial["requests"] = [{**trial["requests"][0], "ttft_ms": wait} for wait in waits]
        path.write_text(json.dumps(results))
        assert ("may not last" in run("bench", tmp_path / name, "--include", path).printed) == is_growing


def test_one_miss_does_not_read_as_all_good(tmp_path):
    async def answer(body, request):
        return overloaded() if body is server.bodies[0] else await well(body, request)

    with Scripted(answer) as server:
        ran = run("bench", tmp_path, "--url", server.url, "--requests", 250, "--warm_up", 0, *SMALL, *NO_LIMITS)
    assert ran.printed.splitlines()[2].endswith(" 99%")


def test_a_prompt_seed_repeats_the_prompts_and_a_failed_turn_fails_the_rest(tmp_path):
    async def answer(body, request):
        return overloaded()

    with Scripted(answer) as server:
        flags = ["--url", server.url, "--prompt_seed", 1, "--requests", 3, "--turns", 3, "--warm_up", 1]
        first, _ = (run("bench", tmp_path / name, *flags) for name in "ab")
    assert server.bodies[:2] == server.bodies[2:] and groups(first)[0]["failures"] == {"HTTP 429": 1, "not sent": 2}
