"""What a 1x1 cluster costs beside the model: its start, its idle CPU, its memory, and the handoff on each transport."""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from baton.models.locate import locate_model
from tests.support.servers import Server
from tests.support.tiny_model import REAL_MODEL, some_tokens

IDLE_SECONDS, PROMPT_TOKENS, ROUNDS = 20, 512, 7


def idle_share_of_a_core(processes):
    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    return (cpu_seconds() - before) / IDLE_SECONDS


def gaps_ms(server):
    """From the first token to the second, which holds the handoff, and the median of the later gaps."""
    unshared = {"prompt": some_tokens(PROMPT_TOKENS), "cache_salt": str(time.time())}
    events = server.events(**unshared, max_tokens=16, ignore_eos=True, temperature=0)
    first, *later = (1000 * (b - a) for a, b in itertools.pairwise([time.perf_counter() for _ in events]))
    return first, statistics.median(later)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    model = locate_model(parser.parse_args().model)
    with tempfile.TemporaryDirectory() as scratch:
        env = {"BATON_CACHE_DIR": scratch}
        for label, transport in [("first start", "default"), ("second start", "default"), ("third start", "zmq")]:
            start = time.perf_counter()
            with Server.cluster(Path(scratch), model, env, cache_transceiver_config={"backend": transport}) as server:
                server.ready()
                print(f"{label}, {server.workers()[0]['transport']}: ready in {time.perf_counter() - start:.1f} s")
                handoff, step = map(statistics.median, zip(*(gaps_ms(server) for _ in range(ROUNDS)), strict=True))
                print(f"  second token after {handoff:.1f} ms, later ones after {step:.1f} ms")
                processes = [psutil.Process(server.process.pid), *server.children()]
                print(f"  idle: {idle_share_of_a_core(processes):.2%} of a core")
                print(f"  resident: {sum(process.memory_info().rss for process in processes) / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
