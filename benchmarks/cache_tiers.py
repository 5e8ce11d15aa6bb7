"""What cache tiers gain and cost: after a restart, on a load with no reuse, and on Mooncake's conversations."""

import argparse
import asyncio
import json
import os
import statistics
import tempfile
import time
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

from baton.evals.client import connect
from baton.evals.load import workloads
from baton.evals.load.driver import LoadDriver
from baton.evals.load.prompts import Prompts, ordinary_ids
from baton.evals.load.traces import read_trace
from baton.evals.output import table
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from baton.planner.command import open_deployment
from baton.planner.simulation import Simulation, block_factor_for
from benchmarks.plan_at_scale import LLAMA_8B
from tests.support.requests import EXACT, bits, cached_tokens
from tests.support.servers import AS_SHIPPED, Server, wait_until_saved
from tests.support.tiny_model import REAL_MODEL, some_tokens

BLOCK = 32


def cluster(scratch, model, **cache):
    return Server.cluster(scratch, model, **AS_SHIPPED, kv_cache_config=cache)


def restart(options, scratch):
    """The first token of a prompt when it is new, and from disk in a cluster that has just started."""
    rounds = range(options.rounds)
    bodies = [{**EXACT, "prompt": some_tokens(options.tokens, seed), "max_tokens": 8, "seed": 1} for seed in rounds]

    def timed(server, body):
        answer = server.complete(**body)
        (timeline,) = json.loads(server.http("/perf_metrics?limit=1")[1])
        return answer, timeline["time_to_first_token"]

    with cluster(scratch, options.model, disk_cache_path="kv") as server:
        cold = [timed(server.ready(), body) for body in bodies]
        wait_until_saved(server)
    warm = []
    for body, (expected, _) in zip(bodies, cold, strict=True):
        with cluster(scratch, options.model, disk_cache_path="kv") as server:
            answer, seconds = timed(server.ready(), body)
        assert bits(answer) == bits(expected) and cached_tokens(answer) == (options.tokens - 1) // BLOCK * BLOCK
        warm.append(seconds)
    ratios = sorted(before / after for (_, before), after in zip(cold, warm, strict=True))
    print(
        f"Cold: {1000 * statistics.median(seconds for _, seconds in cold):.0f} ms. "
        f"From disk, with equal bits: {1000 * statistics.median(warm):.0f} ms, "
        f"or {statistics.median(ratios):.1f} times sooner ({ratios[0]:.1f} to {ratios[-1]:.1f})"
    )


def play(server, workload, salt=""):
    async def run():
        async with connect(server.url, None, None, 3600) as client:
            return await LoadDriver(client, workload, Prompts(await ordinary_ids(client), salt)).play()

    played = asyncio.run(run())
    assert not any(timing.failure for timing in played.timings)
    return played


def writing(options, scratch):
    """Two clusters take turns at new prompts. The tier is full, so it evicts as it writes."""
    workload = workloads.Workload(workloads.synthetic(8, 1024, 16), concurrency=4)
    with (
        cluster(scratch / "without", options.model, max_tokens=16384) as without,
        cluster(
            scratch / "with", options.model, max_tokens=16384, disk_cache_path="kv", disk_cache_size="400MB"
        ) as tiered,
    ):
        seconds = {without.ready(): [], tiered.ready(): []}
        for turn in range(-3, options.rounds):
            for server in list(seconds)[:: -1 if turn % 2 else 1]:
                began = time.perf_counter()
                play(server, workload, f"turn {turn}")
                while any(tier["is_saving"] for each in server.workers() for tier in each["cache_tiers"].values()):
                    time.sleep(0.002)
                if turn >= 0:
                    seconds[server].append(time.perf_counter() - began)
                os.sync()
        tiers = [worker["cache_tiers"]["disk"] for worker in tiered.workers()]
    ratios = [each / plain - 1 for plain, each in zip(*seconds.values(), strict=True)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"Writing costs {statistics.mean(ratios):.1%} ± {error:.1%} (median {statistics.median(ratios):.1%})")
    print(f"Blocks: {sum(t['saved_blocks'] for t in tiers)} saved, {sum(t['skipped_blocks'] for t in tiers)} skipped")


def working_set(sessions):
    """Returns the distinct tokens of a trace's prompts, and the share of them all that an unlimited cache has."""
    seen, distinct, found = set(), 0, 0
    for (call,) in (session.calls for session in sessions):
        known = sum(length for name, length in call.prompt if name in seen)
        distinct, found = (
            distinct + call.prompt_tokens - known,
            found + min(known, call.prompt_tokens - 1) // BLOCK * BLOCK,
        )
        seen.update(name for name, _ in call.prompt)
    return distinct, found / sum(session.calls[0].prompt_tokens for session in sessions)


def some_conversations(path, one_in):
    """Keeps whole conversations, which a prompt's second block names, so that reuse is as in the whole trace."""
    return [each for each in read_trace(path) if zlib.crc32(each.calls[0].prompt[:2][-1][0].encode()) % one_in == 0]


def row_of(name, played, hits, unlimited):
    ttft = statistics.mean(timing.arrivals[0] - timing.due for timing in played.timings)
    shares = ", ".join(f"{tier} {share:.1%}" for tier, share in hits.items() if share)
    return [name, f"{sum(hits.values()):.1%}", f"{sum(hits.values()) / unlimited:.0%}", f"{ttft:.2f}", shares]


HEADER = ["caches", "hits", "of unlimited", "mean TTFT, s", "from"]


def trace(options, scratch):
    """A real cluster, on some of the trace's conversations with their lengths divided by 16."""
    sessions = workloads.length_scaled(some_conversations(options.trace, options.one_in), 1 / 16, 1 / 32, 7900)
    (distinct, unlimited), rows = working_set(sessions), []
    print(f"{len(sessions)} requests, {distinct:,} distinct tokens; an unlimited cache has {unlimited:.1%}", flush=True)
    layout = read_model_config(locate_model(options.model)).kv_layout(BLOCK, "bfloat16")
    pools = {"max_tokens": distinct // 10 // 2}
    disk = {"disk_cache_path": "kv", "disk_cache_size": int(1.1 * distinct / BLOCK * layout.block_bytes)}
    for name, cache in {"pools alone": {"enable_peer_reuse": False}, "with tiers": disk}.items():
        with cluster(scratch, options.model, **pools, **cache) as server:
            played = play(server.ready(), workloads.Workload(workloads.at_rate(sessions, options.rate)))
            records = json.loads(server.http("/perf_metrics")[1])
        hits = sum((Counter(record["cached_tokens_by_tier"]) for record in records), Counter())
        tokens = sum(record["prompt_tokens"] for record in records)
        rows.append(row_of(name, played, {tier: count / tokens for tier, count in hits.items()}, unlimited))
    print(table([HEADER, *rows], (1, 2, 3)))


def simulated(options, scratch):
    """The planner's simulation of Llama 3.1 8B on H100s, on the trace's conversations at their own lengths."""
    sessions = some_conversations(options.trace, options.one_in)
    distinct, unlimited = working_set(sessions)
    print(f"{len(sessions)} requests, {distinct:,} distinct tokens; an unlimited cache has {unlimited:.1%}")
    (scratch / "config.json").write_text(json.dumps(LLAMA_8B))
    token_bytes, workers = 2 * 32 * 8 * 128 * 2, options.workers
    tiers = {"host_cache_size": distinct * token_bytes // 5 // workers, "disk_cache_size": distinct * token_bytes}
    caches = {
        "pools alone": {"enable_peer_reuse": False},
        "with peers": {},
        "with tiers": tiers | {"disk_cache_path": "kv"},
    }
    for rate in options.rates:
        rows = []
        for name, cache in caches.items():
            keys = {"model": str(scratch), "kv_cache_config": {"max_tokens": distinct // 10 // workers, **cache}}
            deployment = open_deployment(keys | {"max_queued_requests": 1 << 20}, "H100", workers)
            deployment = replace(deployment, disk_bytes_per_second=1e9 * options.disk_gbytes)
            layout = deployment.layout(workers // 2, workers - workers // 2)
            simulation = Simulation(deployment, layout, block_factor_for(layout, sessions))
            played = simulation.play(workloads.Workload(workloads.at_rate(sessions, rate)))
            rows.append(row_of(name, played, simulation.traffic.hit_shares, unlimited))
        pool_tokens = sum(count * layout.engines[role].num_blocks * BLOCK for role, count in layout.counts.items())
        print(f"{rate:g} requests/s; the pools hold {pool_tokens / distinct:.1%} of the working set")
        print(table([HEADER, *rows], (1, 2, 3)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    commands = parser.add_subparsers(required=True)
    parsers = {run: commands.add_parser(run.__name__, help=run.__doc__) for run in (restart, writing, trace, simulated)}
    for run, own in parsers.items():
        own.set_defaults(run=run)
    parsers[restart].add_argument("--tokens", type=int, default=4096)
    parsers[restart].add_argument("--rounds", type=int, default=5)
    parsers[writing].add_argument("--rounds", type=int, default=30)
    for run, one_in in (trace, 24), (simulated, 8):
        parsers[run].add_argument("--trace", type=Path, required=True, help="mooncake_conversation_trace.jsonl")
        parsers[run].add_argument("--one_in", type=int, default=one_in, help="keep one conversation in this many")
    parsers[trace].add_argument("--rate", type=float, default=2.6, help="requests a second")
    parsers[simulated].add_argument("--rates", type=float, nargs="+", default=[3, 4, 4.5])
    parsers[simulated].add_argument("--workers", type=int, default=4)
    parsers[simulated].add_argument("--disk_gbytes", type=float, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.run(options, Path(scratch))


if __name__ == "__main__":
    main()
