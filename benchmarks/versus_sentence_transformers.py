"""Embeds texts of mixed lengths: `baton serve` over HTTP beside sentence-transformers in process, on the same cores.

The peer gets all the texts in one call, which sorts them by length, at the batch size that a trial finds fastest.
Each round measures one after the other. The table gives medians over the rounds.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer

from baton.host import this_host
from baton.kernels.cpu.target import CPU_NAME, TARGET
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from benchmarks.limits import Limits
from tests.support.servers import Server

BATCH_SIZES = (4, 8, 16, 32, 64)


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def embed(server, texts):
    answer = server.client.embeddings.create(model=server.model, input=texts, extra_body={"truncate": True})
    return torch.tensor([each.embedding for each in answer.data])


def flops_of(config, lengths):
    """All of them, and the share that is attention's."""
    products = 2 * config.hidden_size * (4 * config.hidden_size + 2 * config.intermediate_size) * sum(lengths)
    attention = 4 * config.hidden_size * sum(length * length for length in lengths)
    return config.layers * (products + attention), attention / (products + attention)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, required=True, help="a text file; its lines are sampled")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--count", type=int, default=256)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--threads", type=int, default=this_host().cores)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    lines = [line.strip() for line in args.texts.read_text("utf-8-sig").splitlines() if line.strip()]
    texts, folder = random.Random(0).sample(lines, min(args.count, len(lines))), locate_model(args.model)
    exact = SentenceTransformer(args.model, device="cpu")
    lengths = list(map(len, exact.tokenizer(texts, truncation=True, max_length=exact.max_seq_length).input_ids))
    expected = exact.encode(texts, convert_to_tensor=True)
    flops, attention_share = flops_of(read_model_config(folder), lengths)
    limits = Limits(args.threads, 1 << 20)
    print(f"{args.model} on {args.threads} thread(s) of {CPU_NAME}, {TARGET.name} kernels")
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {statistics.mean(lengths):.0f} on average")

    for dtype in args.dtypes:
        peer = partial(SentenceTransformer(args.model, device="cpu").to(getattr(torch, dtype)).encode, texts)
        best = min(BATCH_SIZES, key=lambda size, peer=peer: timed(partial(peer, batch_size=size))[1])
        rows, flags = defaultdict(list), ["--port", 0, "--num_threads", args.threads, "--dtype", dtype]
        with tempfile.TemporaryDirectory() as scratch, Server(Path(scratch), "serve", folder, *flags) as server:
            embed(server.ready(), texts)
            for _ in range(args.rounds):
                theirs, usual = (timed(partial(peer, batch_size=size))[1] for size in (best, 32))
                limit = limits.flops_per_second(dtype, attention_share)
                vectors, ours = timed(partial(embed, server, texts))
                rows["Baton (texts/s)"].append(len(texts) / ours)
                rows[f"sentence-transformers, batches of {best} (texts/s)"].append(len(texts) / theirs)
                rows["Baton / that"].append(theirs / ours)
                rows["Baton / its default batches of 32"].append(usual / ours)
                rows["share of the arithmetic limit"].append(flops / ours / limit)
        print(f"\n{dtype}: least cosine to the fp32 peer {torch.cosine_similarity(vectors, expected).min():.6f}")
        print(f"{'':52}{'median':>9}{'least':>9}{'most':>9}")
        for label, values in rows.items():
            print(f"{label:52}{statistics.median(values):9.2f}{min(values):9.2f}{max(values):9.2f}")


if __name__ == "__main__":
    main()
