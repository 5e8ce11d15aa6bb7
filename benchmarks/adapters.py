"""What LoRA adapters cost, and how long a swap of the weights takes, on a default 1x1 cluster.

python -m benchmarks.adapters [--model MODEL] [--quantization q4_0] [--peft]
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from baton.models.locate import locate_model
from tests.end_to_end.operator_calls import ADMIN_KEY, operate
from tests.support.adapters import write_lora
from tests.support.families import rewrite
from tests.support.servers import AS_SHIPPED, Server
from tests.support.tiny_model import REAL_MODEL, some_tokens

REQUESTS, ADAPTERS, RANK, PROMPT_TOKENS, OUTPUT_TOKENS = 32, 8, 16, 128, 128


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def prompts_of(count, seed):
    return [[100 + token for token in some_tokens(PROMPT_TOKENS, 1000 * seed + index)] for index in range(count)]


def rate(server, models, seed):
    """Returns the output tokens a second of one request for each of `models`, all sent at once."""

    def ask(prompt, model):
        server.complete(prompt=prompt, model=model, max_tokens=OUTPUT_TOKENS, ignore_eos=True, temperature=0)

    with ThreadPoolExecutor(len(models)) as clients:
        taken = seconds(lambda: list(clients.map(ask, prompts_of(len(models), seed), models)))
    return len(models) * OUTPUT_TOKENS / taken


def peft_rate(model, adapters, names):
    """Returns the same for one batch of `transformers` that mixes the adapters, in bf16."""
    import peft
    import transformers

    (first, folder), *others = adapters.items()
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    mixed = peft.PeftModel.from_pretrained(base, folder, first, autocast_adapter_dtype=False).eval()
    for name, folder in others:
        mixed.load_adapter(folder, name, autocast_adapter_dtype=False)
    prompts = torch.tensor(prompts_of(len(names), 0))

    def run(tokens):
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        mixed.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), adapter_names=names, **lengths)

    run(2)
    return len(names) * OUTPUT_TOKENS / seconds(partial(run, OUTPUT_TOKENS))


def swap_seconds(server, model, folder, rounds):
    """Returns the times of swaps to files that no worker has read before, each until its first answer."""
    times = []
    for step in range(rounds):
        checkpoint = shutil.copytree(model, folder / "checkpoint")
        rewrite(checkpoint, lambda all, step=step: all | {"model.norm.weight": all["model.norm.weight"] * (2 + step)})
        taken = seconds(partial(operate, server, "/admin/weights", {"model": str(checkpoint)}))
        times.append(taken + seconds(partial(server.complete, prompt="Hello", max_tokens=2)))
        shutil.rmtree(checkpoint)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peft", action="store_true", help="also time `transformers` with `peft`")
    args = parser.parse_args()
    model, keys = locate_model(args.model), {**AS_SHIPPED, "quantization": args.quantization, "admin_key": ADMIN_KEY}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        adapters = {f"a{n}": str(write_lora(model, folder / f"a{n}", n, RANK, size=0.01)) for n in range(ADAPTERS)}
        mixed = [*adapters] * (REQUESTS // ADAPTERS)
        with (
            Server.cluster(folder / "base", model, **keys) as base,
            Server.cluster(folder / "adapted", model, lora_modules=adapters, **keys) as adapted,
        ):
            cases = {
                f"{REQUESTS} requests, adapters off": (base.ready(), [None] * REQUESTS),
                f"{REQUESTS} requests, adapters on but unused": (adapted.ready(), [None] * REQUESTS),
                f"{REQUESTS} requests over {ADAPTERS} adapters": (adapted, mixed),
                "1 request, adapters off": (base, [None]),
                "1 request on an adapter": (adapted, mixed[:1]),
            }
            rates = defaultdict(list)
            for turn in range(args.rounds + 1):  # the cases take turns, and the first turn only warms up
                for number, (case, (server, models)) in enumerate(cases.items()):
                    rates[case].append(rate(server, models, turn * len(cases) + number))
            times = swap_seconds(base, model, folder, args.rounds)
        print("| Case | Tokens/s | Share of the base model's, by round |\n|---|---|---|")
        for case, (_, *own) in rates.items():
            _, *plain = rates[f"{case.partition(' ')[0]} request{'s' * ('requests' in case)}, adapters off"]
            shares = sorted(ours / theirs for ours, theirs in zip(own, plain, strict=True))
            share = f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
            print(f"| {case} | {statistics.median(own):.0f} | {share} |")
        if args.peft:
            print(f"| The same {REQUESTS} in `transformers` with `peft` | {peft_rate(model, adapters, mixed):.0f} | |")
        print(f"A swap and its first answer: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
