"""What a 1x1 cluster costs beside the model: its start, its idle CPU, its memory, a handoff and a failover."""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from baton.kv_cache.layout import DTYPE_BYTES
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from tests.support.servers import Server
from tests.support.tiny_model import REAL_MODEL, some_tokens

IDLE_SECONDS, ROUNDS_BY_PROMPT_TOKENS = 20, {512: 7, 4096: 3}


def idle_share_of_a_core(processes):
    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    return (cpu_seconds() - before) / IDLE_SECONDS


def gaps_ms(server, prompt_tokens):
    """From the first token to the second, which holds the handoff, and the median of the later gaps."""
    unshared = {"prompt": some_tokens(prompt_tokens), "cache_salt": str(time.time())}
    events = server.events(**unshared, max_tokens=16, ignore_eos=True, temperature=0)
    first, *later = (1000 * (b - a) for a, b in itertools.pairwise([time.perf_counter() for _ in events]))
    return first, statistics.median(later)


def failover_gap_ms(server):
    """The longest gap in a stream whose generation worker is killed: noticing that, and going on elsewhere."""
    (worker,), times = server.workers("generation"), []
    for _ in server.events(prompt=some_tokens(16), max_tokens=32, ignore_eos=True):
        times.append(time.perf_counter())
        if len(times) == 8:
            psutil.Process(worker["pid"]).kill()
    assert server.router_info()["failovers"] == 1
    return 1000 * max(b - a for a, b in itertools.pairwise(times))


def show_memory(server, model):
    config = read_model_config(model)
    weights, layout = config.parameters * DTYPE_BYTES[config.dtype], config.kv_layout(32, config.dtype)
    for worker in server.workers():
        held = psutil.Process(worker["pid"]).memory_full_info().pss
        kv = worker["cached_blocks"] * layout.block_bytes
        print(f"  {worker['name']}: PSS {held / 1e6:.0f} MB, with {kv / 1e6:.0f} of KV; weights {weights / 1e6:.0f}")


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
                if label == "first start":
                    processes = [psutil.Process(server.process.pid), *server.children()]
                    print(f"  idle: {idle_share_of_a_core(processes):.2%} of a core")
                    continue
                for tokens, rounds in ROUNDS_BY_PROMPT_TOKENS.items():
                    gaps = [gaps_ms(server, tokens) for _ in range(rounds)]
                    handoff, step = map(statistics.median, zip(*gaps, strict=True))
                    print(f"  {tokens} tokens: second token after {handoff:.1f} ms, later ones after {step:.1f} ms")
                show_memory(server, model)
                print(f"  a killed worker's stream paused for {failover_gap_ms(server):.0f} ms")


if __name__ == "__main__":
    main()
