"""Baton beside llama.cpp's `llama-server`, over HTTP and on the same cores. Build the peer for this host yourself.

Both servers stay up, and each round measures one after the other, then the machine's limit. Ratios are medians of
the rounds' own ratios.
"""

import argparse
import contextlib
import shlex
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from baton.evals.load import workloads
from baton.host import this_host
from baton.kernels.cpu.target import CPU_NAME, INTEGERS, TARGET
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from benchmarks.limits import Limits, attention_flops, let_settle, prefill_flops, step_bytes
from benchmarks.loads import at_once, measure
from tests.support.servers import AS_SHIPPED, Server, wait_until

DECODE_PROMPT_TOKENS, DECODE_TOKENS = 16, 64
POOL_TOKENS = 16384  # as many as the peer has
SLOW_SECONDS = 15  # a row that takes 16 bits this long gets one round, and they are timed once for all the files
# No prompt is reused here, so it needs neither a copy of old ones nor one cache for all its slots.
PEER_FLAGS = "--cache-ram 0 --no-kv-unified"
ONE_SLOT, MANY_SLOTS = "--parallel 1 --ctx-size 4352", "--parallel 32 --ctx-size 16384"
SMALL_BATCHES = "--parallel 6 --ctx-size 13824 --batch-size 128 --ubatch-size 128"


def prefill(url, tokens):
    return 1000 * tokens / measure(url, at_once(1, tokens, 1))["requests"].ttft_ms.mean


def decode(url):
    return 1000 / measure(url, at_once(1, DECODE_PROMPT_TOKENS, DECODE_TOKENS))["requests"].itl_ms.mean


def batch(url):
    return measure(url, at_once(32, 256, 128))["requests"].output_tokens_per_second


ROWS = {
    "prefill_512": (lambda url: prefill(url, 512), ONE_SLOT, 9),
    "prefill_4096": (lambda url: prefill(url, 4096), ONE_SLOT, 3),
    "decode": (decode, ONE_SLOT, 9),
    "batch_32": (batch, MANY_SLOTS, 3),
}


@contextlib.contextmanager
def peer(args, gguf, flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = shlex.split(
        f"--host 127.0.0.1 --port {port} --threads {args.threads} {PEER_FLAGS} {flags} {args.peer_flags}"
    )
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([args.server, "-m", gguf, *words], stdout=log, stderr=log) as process,
    ):

        def is_up():
            if process.poll() is not None:
                log.seek(0)
                raise SystemExit(log.read()[-2000:])
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                return True

        try:
            wait_until(is_up, "llama-server is ready")
            measure(url, at_once(1, 32, 4))
            yield url
        finally:
            process.kill()


def share_of_limit(row, rate, config, limits):
    let_settle(config)
    if row == "decode":
        bandwidth = limits.read_bytes_per_second()
        return rate * step_bytes(config, DECODE_PROMPT_TOKENS + DECODE_TOKENS // 2) / bandwidth, bandwidth / 1e9
    is_batch = row == "batch_32"
    tokens = 384 if is_batch else int(row.removeprefix("prefill_"))
    work = prefill_flops(config, tokens, logit_rows=128 if is_batch else 1)
    flops = limits.flops_per_second(config.dtype, attention_flops(config, tokens) / work)
    return rate / (128 if is_batch else tokens) * work / flops, flops / 1e9


@contextlib.contextmanager
def baton(args, model, scratch):
    pool = f"kv_cache_config.max_tokens={POOL_TOKENS}"
    with Server(scratch, "serve", model, "--port", 0, "--num_threads", args.threads, "--set", pool) as server:
        measure(server.ready().url, at_once(1, 512, 4))
        yield server.url


def compare_rates(args, scratch):
    """Both serve each file. A quantized file is also compared with Baton on the first, which has 16 bits."""
    slow_rates = {}  # of 16 bits, by row
    with baton(args, args.gguf[0], scratch) as dense_url:
        for gguf in args.gguf[args.only_quantized :]:
            config, is_dense = read_model_config(locate_model(str(gguf))), gguf == args.gguf[0]
            limits = Limits(args.threads, step_bytes(config, 0))
            with contextlib.nullcontext(dense_url) if is_dense else baton(args, gguf, scratch) as url:
                for row in [row for row in args.rows if row in ROWS]:
                    (rate_of, flags, rounds), samples = ROWS[row], []
                    with peer(args, gguf, flags) as peer_url:
                        for _ in range(args.rounds or rounds):
                            theirs, ours = rate_of(peer_url), rate_of(url)
                            share, start = share_of_limit(row, ours, config, limits), time.perf_counter()
                            dense = ours if is_dense else slow_rates.get(row) or rate_of(dense_url)
                            if time.perf_counter() - start > SLOW_SECONDS:
                                slow_rates[row] = dense
                            samples.append([ours, theirs, ours / theirs, ours / dense, *share])
                            if row in slow_rates:
                                break
                    ours, theirs, ratio, gain, share, limit = map(statistics.median, zip(*samples, strict=True))
                    line = f"{gguf.name}, {row}: Baton {ours:.1f} tokens/s, llama.cpp {theirs:.1f}, ratio {ratio:.2f}"
                    line += "" if is_dense else f"; {gain:.2f} of Baton's 16 bits"
                    if is_dense or row == "decode":  # the limit on arithmetic is for floats
                        line += f"; {share:.0%} of {limit:.1f} {'GB/s' if row == 'decode' else 'GFLOP/s'}"
                    print(line, flush=True)


def compare_gaps(args, scratch):
    """Four streams, while prompts of 2,048 tokens come one after another."""
    workload = workloads.Workload(workloads.synthetic(3, 2048, 1), 1, streams=workloads.steady_streams(4, 32, 512))

    def show(name, url):
        groups = measure(url, workload)
        gaps, wait = groups["streams"].itl_ms, groups["requests"].ttft_ms.mean
        print(
            f"gaps, {name}: p50 {gaps.p50:.0f} ms, p99 {gaps.p99:.0f} ms; prompts took {wait:.0f} ms",
            flush=True,
        )

    with peer(args, args.gguf[0], SMALL_BATCHES) as url:
        show("llama.cpp", url)
    layouts = {"1x1": {}} | {
        f"aggregated, {chunk} tokens a step": {"context_servers": {"num_instances": 0}, "max_num_tokens": chunk}
        for chunk in args.chunks
    }
    for name, settings in layouts.items():
        with Server.cluster(scratch, args.gguf[0], **AS_SHIPPED, **settings) as server:
            measure(server.ready().url, at_once(1, 32, 4))
            show(name, server.url)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", required=True, help="the path of llama-server")
    parser.add_argument("--gguf", required=True, type=Path, nargs="+", help="the same model, the 16-bit file first")
    parser.add_argument("--peer_flags", default="", help="more flags for it, such as '--flash-attn on'")
    parser.add_argument("--only_quantized", action="store_true", help="do not run llama.cpp on the first file")
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, "gaps"], default=[*ROWS, "gaps"])
    parser.add_argument("--chunks", nargs="*", type=int, default=[24, 48, 128], help="for the aggregated worker's gaps")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--threads", type=int, default=this_host().cores)
    args = parser.parse_args()
    print(f"{args.threads} thread(s) of {CPU_NAME}, {TARGET.name} and {INTEGERS.name} kernels")
    with tempfile.TemporaryDirectory() as scratch:
        if ROWS.keys() & set(args.rows):
            compare_rates(args, Path(scratch))
        if "gaps" in args.rows:
            compare_gaps(args, Path(scratch))


if __name__ == "__main__":
    main()
