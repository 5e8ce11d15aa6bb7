"""A load that swings from long prompts to long outputs, on three workers: at each fixed ratio, and autoscaled.

The rates and the latency limits follow what one worker of this machine is measured to do. Each half offers more than
one worker of its role can serve, and less than two can. The autoscaled cluster starts at the wrong ratio.
"""

import argparse
import re
import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path

import uvloop

from baton.evals.client import connect
from baton.evals.load.driver import LoadDriver
from baton.evals.load.metrics import SLO, Percentiles
from baton.evals.load.prompts import Prompts, ordinary_ids
from baton.evals.load.workloads import Call, UserSession, Workload
from baton.host import this_host
from baton.models.locate import locate_model
from benchmarks.loads import at_once, measure
from tests.support.servers import Server
from tests.support.tiny_model import REAL_MODEL

BATCH_SLOTS = 8
LONG_PROMPTS, LONG_OUTPUTS = "long prompts", "long outputs"
SHORT_PROMPT_TOKENS, SHORT_OUTPUT_TOKENS = 4, 2


@dataclass(frozen=True)
class Swing:
    workload: Workload
    halves: dict[Call, str]
    limits: SLO


def calibrate(url, args):
    """On a cluster with one context worker. Its two generation workers share the batch."""
    prefill_seconds = 1 / measure(url, at_once(3, args.prompt_tokens, 1))["requests"].requests_per_second
    full = measure(url, at_once(2 * BATCH_SLOTS, SHORT_PROMPT_TOKENS, args.output_tokens))["requests"]
    gap_seconds = full.itl_ms.p50 / 1000
    stream_seconds = gap_seconds * args.output_tokens
    shapes = {
        LONG_PROMPTS: (args.prompt_tokens, SHORT_OUTPUT_TOKENS, args.load / prefill_seconds),
        LONG_OUTPUTS: (SHORT_PROMPT_TOKENS, args.output_tokens, args.load * BATCH_SLOTS / stream_seconds),
    }
    sessions, halves = [], {}
    for turn, half in enumerate([*shapes] * args.swings):
        prompt_tokens, output_tokens, rate = shapes[half]
        for index in range(int(rate * args.seconds)):
            halves[call := Call(((f"{turn}.{index}", prompt_tokens),), output_tokens)] = half
            sessions.append(UserSession((call,), turn * args.seconds + index / rate))
    limits = SLO(1000 * max(4 * prefill_seconds, stream_seconds), 2500 * gap_seconds)
    for half, (prompt_tokens, output_tokens, rate) in shapes.items():
        print(f"{half}: {prompt_tokens} tokens in and {output_tokens} out, {rate:.2f} a second for {args.seconds:g} s")
    print(f"limits: the first token in {limits.ttft_ms:.0f} ms, and a mean gap of {limits.itl_ms:.0f} ms", flush=True)
    return Swing(Workload(tuple(sessions)), halves, limits)


def report(name, server, swing):
    async def run():
        async with connect(server.url, None, None, 1800) as client:
            prompts = Prompts(await ordinary_ids(client), secrets.token_hex())
            return await LoadDriver(client, swing.workload, prompts).play()

    timings = uvloop.run(run()).timings
    assert not any(timing.failure for timing in timings)
    good = {
        half: [swing.limits.are_met(timing) for timing in timings if swing.halves[timing.call] == half]
        for half in (LONG_PROMPTS, LONG_OUTPUTS)
    }
    shares = [sum(own) / len(own) for own in good.values()]
    first = Percentiles.in_ms([timing.arrivals[0] - timing.due for timing in timings])
    changes = len(re.findall("takes the role", server.output))
    cells = [name, *(f"{share:.0%}" for share in shares), f"{sum(map(sum, good.values())) / len(timings):.0%}"]
    print("|", " | ".join([*cells, f"{first.p50:.0f} ms", f"{first.p99:.0f} ms", str(changes)]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--seconds", type=float, default=22, help="of each half")
    parser.add_argument("--swings", type=int, default=1)
    parser.add_argument("--load", type=float, default=1.35, help="of what one worker can serve")
    parser.add_argument("--prompt_tokens", type=int, default=128)
    parser.add_argument("--output_tokens", type=int, default=32)
    args = parser.parse_args()
    model, cores = locate_model(args.model), this_host().cores
    print(f"{args.model} on {cores} core(s)")
    with tempfile.TemporaryDirectory() as scratch:

        def cluster(name, contexts, **keys):
            keys |= {"num_threads": max(1, cores // 3), "max_batch_size": BATCH_SLOTS, "max_seq_len": 2048}
            groups = {"context_servers": contexts, "generation_servers": 3 - contexts}
            keys |= {group: {"num_instances": count} for group, count in groups.items()}
            return Server.cluster(Path(scratch, name), model, **keys)

        with cluster("1x2", 1) as server:
            measure(server.ready().url, at_once(2, 32, 4))
            swing = calibrate(server.url, args)
            print("| Layout | Good, long prompts | Good, long outputs | Good, all | Median TTFT | p99 TTFT | Changes |")
            print("|---|---|---|---|---|---|---|")
            report("1x2", server, swing)
        # It acts well before the limit, since a queue goes on growing for the length of a window.
        targets = {"ttft_ms": swing.limits.ttft_ms / 2, "itl_ms": swing.limits.itl_ms}
        scaling = {"autoscaling": {**targets, "window_seconds": 1.5, "cooldown_seconds": 3}}
        for name, contexts, keys in (("2x1", 2, {}), ("autoscaled", 1, scaling)):
            with cluster(name, contexts, **keys) as server:
                measure(server.ready().url, at_once(2, 32, 4))
                report(name, server, swing)


if __name__ == "__main__":
    main()
