"""Bodies of many megabytes, which helper processes prepare."""

import json
import socket
from urllib.parse import urlsplit

import pytest

from tests.support.requests import EXACT, HELLO, TOOLS, bits
from tests.support.servers import is_gone, wait_until

TEXT = "the rain in the hills. "
PADDING = {"metadata": {"filler": "x" * (2 << 20)}}


def helpers(server):
    return [
        child for child in server.children() if not is_gone(child) and "baton.cluster.large_bodies" in child.cmdline()
    ]


def peak_bytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.parametrize(
    "body",
    [
        {**EXACT, "prompt": ["a", [5, 6]], "echo": True, "n": 2, "stop": "<|start|>", "guided_regex": "[a-z]+"},
        {"messages": HELLO, "tools": TOOLS, "tool_choice": "required", "max_tokens": 90},
    ],
)
def test_a_large_body_gets_the_answer_or_error_of_a_small_one(split, body):
    assert bits(split.complete(**body, **PADDING, seed=1)) == bits(split.complete(**body, seed=1))
    assert split.http("/v1/completions", {"prompt": 5, **PADDING}) == split.http("/v1/completions", {"prompt": 5})


def test_memory_follows_what_is_kept(split):
    asked = {**EXACT, "truncate_prompt_tokens": 100, "seed": 1, "echo": True}
    expected = bits(split.complete(prompt=TEXT * 99, **asked))
    assert bits(split.complete(prompt=TEXT * ((31 << 20) // len(TEXT)), **asked)) == expected

    few, many = (json.loads(split.http("/tokenize", {"prompt": TEXT * n})[1])["tokens"] for n in (2, 200_000))
    assert many[: len(few) - 1] == few[:-1] and many[-10:] == few[-10:]
    assert json.loads(split.http("/detokenize", {"tokens": many})[1])["prompt"] == TEXT * 200_000
    assert max(peak_bytes(helper.pid) for helper in helpers(split)) < 700 << 20


def test_the_work_ends_when_its_client_leaves(split):
    def cpu_seconds():
        return {helper: sum(helper.cpu_times()[:2]) for helper in helpers(split)}

    split.http("/tokenize", {"prompt": "a", **PADDING})  # so that the helper which goes first has started
    before, url = cpu_seconds(), urlsplit(split.url)
    body = json.dumps({"prompt": TEXT * ((31 << 20) // len(TEXT))}).encode()
    with socket.create_connection((url.hostname, url.port)) as client:
        client.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        (busy,) = wait_until(
            lambda: [each for each, used in cpu_seconds().items() if used > before.get(each, 9e9) + 0.3],
            "it is being read",
        )
    wait_until(lambda: is_gone(busy), "the helper has been ended")
    assert split.http("/tokenize", {"prompt": "a", **PADDING})[0] == 200


def test_what_is_sent_with_each_prompt_has_a_limit(split):
    status, text = split.http("/v1/completions", {"prompt": ["a"] * 2000, "guided_choice": ["x" * 500_000]})
    assert status == 400 and "send fewer prompts" in text
