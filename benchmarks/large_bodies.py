"""What a body near the limits costs a stream beside it: its longest gap between tokens, and the router's memory."""

import json
import multiprocessing
import os
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from baton.models.locate import locate_model
from tests.support.servers import Server
from tests.support.tiny_model import REAL_MODEL

PATIENCE_SECONDS = 60
SENTENCE, MOST_BYTES = "The baton passes from hand to hand, lap after lap. ", 31 << 20


def text(size):
    return SENTENCE * (size // len(SENTENCE))


BODIES = {
    "nothing large": ("/tokenize", lambda: {"prompt": text(100)}),
    "1 MiB of text, refused": ("/v1/completions", lambda: {"prompt": text(1_000_000)}),
    "31 MiB cut to 100 tokens": (
        "/v1/completions",
        lambda: {"prompt": text(MOST_BYTES), "truncate_prompt_tokens": 100},
    ),
    "31 MiB to /tokenize": ("/tokenize", lambda: {"prompt": text(MOST_BYTES)}),
    "4 million ids to /detokenize": ("/detokenize", lambda: {"tokens": [12345] * 4_000_000}),
    "2 million keys of metadata": (
        "/v1/completions",
        lambda: {"prompt": "a", "metadata": dict.fromkeys(map(str, range(2_000_000)), "")},
    ),
    "2,048 prompts of 2,000 ids, for 10 s": (
        "/v1/completions",
        lambda: {"prompt": [[300 + n] * 2000 for n in range(2048)], "request_timeout": 10},
    ),
}


def send(url, name):
    """In a process of its own, so that it takes no GIL from the stream's reader. Returns the status and the time."""
    path, body = BODIES[name]
    data, start = json.dumps(body()).encode(), time.perf_counter()
    try:
        with urllib.request.urlopen(url + path, data, PATIENCE_SECONDS) as response:
            response.read()
            return response.status, time.perf_counter() - start
    except OSError as error:
        return getattr(error, "code", "no answer"), time.perf_counter() - start


def router_bytes(server):
    """With its helpers, and without the workers."""
    processes = [child for child in server.children() if "baton.cluster.large_bodies" in child.cmdline()]
    return sum(each.memory_info().rss for each in [psutil.Process(server.process.pid), *processes])


def measure(server, name, sender):
    answer, gaps, peak = sender.submit(send, server.url, name), [], [router_bytes(server)]

    def watch_memory():
        while not answer.done():
            peak.append(router_bytes(server))
            time.sleep(0.1)

    threading.Thread(target=watch_memory, daemon=True).start()
    last = None
    for _ in server.events(prompt="Once", max_tokens=8000, ignore_eos=True):
        now = time.perf_counter()
        gaps.append(now - (last or now))
        last = now
        if answer.done() and len(gaps) > 100:
            break
    status, seconds = answer.result()
    print(f"{name}: {status} after {seconds:.1f} s; longest gap {1000 * max(gaps):.0f} ms; {max(peak) >> 20} MiB")


def main():
    model, context = locate_model(REAL_MODEL), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, Server.cluster(Path(folder), model) as server:
        server.ready()
        with ProcessPoolExecutor(1, context, os.nice, [10]) as sender:
            sender.submit(len, "").result()
            for name in BODIES:
                measure(server, name, sender)


if __name__ == "__main__":
    main()
