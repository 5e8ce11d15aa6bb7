"""A model's perplexity in Baton, beside that of its safetensors in `transformers` with fp32 arithmetic.

With `--kv_dtypes`, its perplexity and speed with 16-bit, int8 and fp8 KV instead.
"""

import argparse
from pathlib import Path

import tokenizers
import torch
import transformers

from baton.evals.accuracy.evaluator import windows
from baton.models.locate import locate_model
from benchmarks import kv_dtypes
from benchmarks.quantized_accuracy import WINDOW_TOKENS, baton_logprobs, peer_logprobs
from tests.support.in_process import load_executor


@torch.inference_mode()
def perplexities(folder, source, parts):
    """The two models are loaded one after the other, so that a larger one fits."""

    def perplexity(logprobs, model):
        losses = [-logprobs(model, part[:-1])[range(len(part) - 1), part[1:]] for part in parts]
        return torch.cat(losses).mean().exp().item()

    sizes = {"threads": torch.get_num_threads(), "max_seq_len": max(1024, *map(len, parts))}
    ours = perplexity(baton_logprobs, load_executor(folder, **sizes))
    return ours, perplexity(
        peer_logprobs, transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--gguf", help="a file of the same model, for Baton to run in its place")
    parser.add_argument("--text", required=True, type=Path, help="such as WikiText-2's wiki.test.raw")
    parser.add_argument("--windows", type=int, default=16, help="spread evenly over the text")
    parser.add_argument("--window_tokens", type=int, default=WINDOW_TOKENS)
    parser.add_argument("--kv_dtypes", action="store_true", help="compare the KV's dtypes, and not with transformers")
    parser.add_argument("--context", type=int, default=4096, help="the tokens at which --kv_dtypes is timed")
    parser.add_argument("--rounds", type=int, default=3, help="of that timing")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    source = locate_model(args.model)
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokens = tokenizer.encode(args.text.read_text(), add_special_tokens=False).ids
    parts = windows(tokens, args.window_tokens)
    parts = parts[:: max(1, len(parts) // args.windows)][: args.windows]
    folder = locate_model(args.gguf) if args.gguf else source
    if args.kv_dtypes:
        kv_dtypes.report(folder, parts, tokens[: args.context], args.threads, args.rounds)
        return
    ours, theirs = perplexities(folder, source, parts)
    print(f"{args.gguf or args.model}: perplexity {ours:.3f}; transformers {theirs:.3f} ({ours / theirs - 1:+.2%})")


if __name__ == "__main__":
    main()
