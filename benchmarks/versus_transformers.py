"""Prefill and single-stream decode: `baton serve` over HTTP beside `transformers` in process, on the same cores.

Each round measures Baton, the peer and the machine's limits one after another, so that the ratios compare like
with like on a noisy machine. The table gives medians over the rounds.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers

from baton.host import this_host
from baton.kernels.cpu.target import CPU_NAME, TARGET
from baton.kv_cache.layout import DTYPE_BYTES
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from benchmarks.limits import Limits, attention_flops, let_settle, prefill_flops, step_bytes
from tests.support.servers import Server
from tests.support.tiny_model import REAL_MODEL

PREFILL_TOKENS, DECODE_PROMPT_TOKENS, DECODE_TOKENS = 512, 16, 64


class Peer:
    def __init__(self, folder, dtype):
        self.dtype = dtype
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))

    @torch.inference_mode()
    def prefill_rate(self, prompt):
        start = time.perf_counter()
        self._model(torch.tensor([prompt]), logits_to_keep=1).logits.argmax()
        return len(prompt) / (time.perf_counter() - start)

    @torch.inference_mode()
    def decode_rate(self, prompt, count):
        """A bare greedy loop, which is faster than `generate`."""
        output = self._model(torch.tensor([prompt]), logits_to_keep=1)
        start = time.perf_counter()
        for _ in range(count):
            output = self._model(output.logits.argmax(-1), past_key_values=output.past_key_values)
        return count / (time.perf_counter() - start)


def prefill_rate(server, prompt):
    start = time.perf_counter()
    server.complete(prompt=prompt, max_tokens=1, temperature=0, cache_salt=str(start))  # so that nothing is reused
    return len(prompt) / (time.perf_counter() - start)


def decode_rate(server, prompt, count):
    arrivals = [
        time.perf_counter() for _ in server.events(prompt=prompt, max_tokens=count + 1, temperature=0, ignore_eos=True)
    ]
    return count / (arrivals[-1] - arrivals[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--threads", type=int, default=this_host().cores)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)
    folder = locate_model(args.model)
    config = read_model_config(folder)
    weight_bytes, flops_per_token = step_bytes(config, 0), prefill_flops(config, PREFILL_TOKENS) / PREFILL_TOKENS
    attention_share = attention_flops(config, PREFILL_TOKENS) / prefill_flops(config, PREFILL_TOKENS)
    prompt = torch.randint(config.vocab_size, (PREFILL_TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()
    short = prompt[:DECODE_PROMPT_TOKENS]

    print(f"{args.model} on {args.threads} thread(s) of {CPU_NAME}, {TARGET.name} kernels")
    trials = {}
    for dtype in DTYPE_BYTES:
        peer = Peer(folder, dtype)
        prefill = max(peer.prefill_rate(prompt[:128]) for _ in range(2))
        decode = max(peer.decode_rate(short, 8) for _ in range(2))
        print(f"  transformers {dtype}, a short trial: prefill {prefill:.0f}, decode {decode:.1f} tokens/s")
        trials[peer] = prefill, decode
    prefiller, decoder = (max(trials, key=lambda peer, work=work: trials[peer][work]) for work in (0, 1))

    limits, rows = Limits(args.threads, weight_bytes), defaultdict(list)
    flags = ["--port", 0, "--num_threads", args.threads]
    with tempfile.TemporaryDirectory() as scratch, Server(Path(scratch), "serve", folder, *flags) as server:
        server.ready()
        for _ in range(1 + args.rounds):
            ours = prefill_rate(server, prompt)
            let_settle(config)
            flops, theirs = limits.flops_per_second(config.dtype, attention_share), prefiller.prefill_rate(prompt)
            rows["prefill, Baton (tokens/s)"].append(ours)
            rows[f"prefill, transformers {prefiller.dtype} (tokens/s)"].append(theirs)
            rows["prefill, Baton / transformers"].append(ours / theirs)
            rows["arithmetic limit (GFLOP/s)"].append(flops / 1e9)
            rows["prefill, share of that limit"].append(ours * flops_per_token / flops)
            theirs = decoder.decode_rate(short, DECODE_TOKENS)
            bandwidth, ours = limits.read_bytes_per_second(), decode_rate(server, short, DECODE_TOKENS)
            rows["decode, Baton (tokens/s)"].append(ours)
            rows[f"decode, transformers {decoder.dtype} (tokens/s)"].append(theirs)
            rows["decode, Baton / transformers"].append(ours / theirs)
            rows["memory read limit (GB/s)"].append(bandwidth / 1e9)
            rows["decode, share of that limit"].append(ours * weight_bytes / bandwidth)

    print(f"{'':46}{'median':>9}{'least':>9}{'most':>9}")
    for label, (_warm_up, *values) in rows.items():
        print(f"{label:46}{statistics.median(values):9.2f}{min(values):9.2f}{max(values):9.2f}")


if __name__ == "__main__":
    main()
