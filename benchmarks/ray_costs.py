"""The CPU that a streamed chunk costs under the local launcher, Ray Serve's proxy, and its direct ingress.

A chunk is one server-sent event, with one token. The model is tiny, so chunks come far faster than a real model's and
many are merged; `--pace_ms` slows each step so that they are not. Workers are left out, and so is what the same
processes spend when idle.
"""

import argparse
import contextlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support.servers import Server, free_port_range
from tests.support.tiny_model import some_tokens, write_tiny_model

IDLE_SECONDS = 5


def pace(request_id, logits, tokens):
    """A logits processor. One stream sleeps for all those in its step."""
    if request_id.startswith("first:"):
        time.sleep(float(request_id.split(":")[1]) / 1000)


def cpu_seconds(server):
    """Of the launcher and all that it started, but for the workers."""
    workers, total = {worker["pid"] for worker in server.workers()}, 0.0
    for process in [psutil.Process(server.process.pid), *server.children()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2]) * (process.pid not in workers)
    return total


def read_streams(server, streams, tokens, pace_ms):
    """Returns how many chunks came."""

    def read(index):
        body = {"prompt": some_tokens(8, index), "max_tokens": tokens, "ignore_eos": True, "seed": index}
        if pace_ms and index == 0:
            body |= {"request_id": f"first:{pace_ms}:", "logits_processors": ["pace"]}
        return sum(1 for _ in server.events(**body))

    with ThreadPoolExecutor(streams) as clients:
        return sum(clients.map(read, range(streams)))


def report(label, server, args):
    read_streams(server, 4, 16, 0)
    before = cpu_seconds(server)
    time.sleep(IDLE_SECONDS)
    idle = (cpu_seconds(server) - before) / IDLE_SECONDS
    print(f"{label}: idle, {idle:.1%} of a core")
    for pace_ms in args.pace_ms:
        for streams in args.streams:
            before, began = cpu_seconds(server), time.perf_counter()
            chunks = read_streams(server, streams, args.tokens, pace_ms)
            seconds = time.perf_counter() - began
            spent = 1e6 * (cpu_seconds(server) - before - idle * seconds) / chunks
            print(
                f"  {streams} stream(s), steps slowed by {pace_ms:g} ms: {spent:.0f} microseconds of CPU a chunk, "
                f"{chunks / seconds:,.0f} chunks/s",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--tokens", type=int, default=2000, help="in each stream")
    parser.add_argument("--pace_ms", type=float, nargs="+", default=[0, 10])
    args = parser.parse_args()
    env = {"PYTHONPATH": os.fspath(Path(__file__).parents[1])}
    keys = {"num_threads": 1, "context_servers": {"num_instances": 0}, "max_batch_size": max(args.streams)}
    keys["logits_processors"] = {"pace": "benchmarks.ray_costs:pace"}
    with tempfile.TemporaryDirectory() as scratch:
        folder, port = Path(scratch), free_port_range(1)
        model = write_tiny_model(folder / "tiny")
        with Server.cluster(folder, model, env, **keys) as server:
            report("local launcher", server.ready(), args)
        ray = {"direct_ingress_ports": [port, port]}
        with Server.cluster(folder, model, env, launcher="ray", ray=ray, **keys) as server:
            report("Serve's proxy", server.ready(), args)
            server.url = f"http://127.0.0.1:{port}"
            report("direct ingress", server, args)


if __name__ == "__main__":
    main()
