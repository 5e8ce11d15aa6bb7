"""One worker over HTTP in several layouts of the same cores: plain, with the overlap scheduler, or on two ranks.

All stay up, and each round measures one after the other. Ratios are to the plain one, as medians of the rounds' own.
"""

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

from baton.host import this_host
from baton.models.locate import locate_model
from benchmarks.loads import at_once, measure
from benchmarks.versus_llama_cpp import decode, prefill
from tests.support.servers import Server
from tests.support.tiny_model import REAL_MODEL

LAYOUTS = {
    "plain": {"disable_overlap_scheduler": True},
    "overlap": {"disable_overlap_scheduler": False},
    "one core": {"disable_overlap_scheduler": True, "num_threads": 1},
    "one core, overlap": {"disable_overlap_scheduler": False, "num_threads": 1},
    "tp2": {"tensor_parallel_size": 2},
    "pp2": {"pipeline_parallel_size": 2},
}
WORK = {
    "prefill_512": lambda url: prefill(url, 512),
    "decode": decode,
    "batch_32": lambda url: measure(url, at_once(32, 4, 24))["requests"].output_tokens_per_second,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS)[1:], default=list(LAYOUTS)[1:])
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model, urls = locate_model(args.model), {}
    print(f"{args.model} on {this_host().cores} core(s), in tokens/s")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        for name in ["plain", *args.layouts]:
            keys = {"context_servers": {"num_instances": 0}, "kv_cache_config": {"max_tokens": 8192}, **LAYOUTS[name]}
            urls[name] = stack.enter_context(Server.cluster(Path(scratch, name), model, **keys)).ready().url
            measure(urls[name], at_once(1, 32, 4))
        for work in args.work:
            rounds = [{name: WORK[work](url) for name, url in urls.items()} for _ in range(args.rounds)]
            for name in urls:
                rate = statistics.median(each[name] for each in rounds)
                ratio = statistics.median(each[name] / each["plain"] for each in rounds)
                print(f"{work}, {name}: {rate:.1f}, ratio {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
