"""Streams and hang-ups against a 2x2 cluster, while a worker is killed at intervals. Exits with 1 if anything is amiss.

The model is tiny and random, so that there are many requests for each second of the router's time.
"""

import argparse
import itertools
import os
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support.requests import HELLO, PERSON, TOOLS, guided_by
from tests.support.servers import Server, wait_until
from tests.support.tiny_model import some_tokens, write_tiny_model

CLIENTS, BODIES, HANG_UP_SHARE, MOST_GROWTH = 8, 80, 0.2, 1.1
SPARED = "generation-1"  # never killed, so that a worker's own leak would show
KINDS = [
    {"ignore_eos": True, "logprobs": 2},
    {"ignore_eos": True, "n": 3, "max_tokens": 100},
    {"response_format": guided_by(PERSON)},
    {"prompt": None, "messages": HELLO, "tools": TOOLS, "tool_choice": "required"},
    {"ignore_eos": True, "use_beam_search": True, "best_of": 3, "max_tokens": 40},
]


def bodies():
    for seed in range(BODIES):
        prompt = some_tokens(50 * (seed % 7), seed % 7) + some_tokens(5 * seed + 1, 10 + seed)
        yield {"prompt": prompt, "seed": seed, "max_tokens": 400, "request_id": str(seed), **KINDS[seed % len(KINDS)]}


def events(server, body, most=None):
    stream = server.events(**body)
    try:
        return [re.sub(rb'"created":\d+', b"", event) for event in itertools.islice(stream, most)]
    finally:
        stream.close()


def client(server, cases, seed, until):
    draws, counts = random.Random(seed), Counter()
    while time.monotonic() < until:
        body, expected = draws.choice(cases)
        most = draws.randint(1, len(expected)) if draws.random() < HANG_UP_SHARE else None
        try:
            is_right = events(server, {**body, "cache_salt": str(draws.randrange(50))}, most) == expected[:most]
            counts["wrong" if not is_right else "hung up" if most else "whole"] += 1
        except OSError:
            counts["lost"] += 1
    return counts


def footprint(pid):
    process = psutil.Process(pid)
    return process.memory_info().rss / 1e6, process.num_fds()


def kill_in_turn(server, until, every_seconds):
    """Returns the footprints of the router and the spared worker before each kill."""
    footprints = {"router": [], SPARED: []}
    for victim in itertools.cycle(["generation-0", "context-0", "generation-0", "context-1"]):
        if time.monotonic() + every_seconds > until:
            return footprints
        time.sleep(every_seconds)
        pids = wait_until(
            lambda: len(all_ := server.workers()) == 4 and {w["name"]: w["pid"] for w in all_}, "all are up"
        )
        footprints["router"].append(footprint(server.process.pid))
        footprints[SPARED].append(footprint(pids[SPARED]))
        os.kill(pids[victim], signal.SIGKILL)


def is_flat(name, samples):
    """Compares the second quarter of the run, once pools and caches are full, with the last."""
    quarter = max(1, len(samples) // 4)
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    print(f"{name}: {early[0]:.0f} then {late[0]:.0f} MB, {early[1]:.0f} then {late[1]:.0f} descriptors")
    return all(after <= MOST_GROWTH * before for before, after in zip(early, late, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--kill_every", type=float, default=30, help="seconds")
    parser.add_argument("--transport", default="default")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = write_tiny_model(Path(scratch) / "model")
        with Server(Path(scratch) / "plain", "serve", model, "--port", 0) as plain:
            plain.ready()
            cases = [(body, events(plain, body)) for body in bodies()]
        settings = {"cache_transceiver_config": {"backend": args.transport}, "kv_cache_config": {"max_tokens": 16384}}
        groups = {f"{role}_servers": {"num_instances": 2} for role in ("context", "generation")}
        with Server.cluster(Path(scratch), model, **settings, **groups) as server, ThreadPoolExecutor(CLIENTS) as pool:
            server.ready()
            until = time.monotonic() + 60 * args.minutes
            clients = [pool.submit(client, server, cases, seed, until) for seed in range(CLIENTS)]
            footprints = kill_in_turn(server, until, args.kill_every)
            counts = sum((each.result() for each in clients), Counter())
            server.wait_until_idle()
            print(f"{len(footprints['router'])} kills, {server.router_info()['failovers']} failovers, no block held")
            print(", ".join(f"{counts[kind]} {kind}" for kind in ("whole", "hung up", "wrong", "lost")))
    flat = [is_flat(name, samples) for name, samples in footprints.items()]
    sys.exit(bool(counts["wrong"] or counts["lost"] or not all(flat)))


if __name__ == "__main__":
    main()
