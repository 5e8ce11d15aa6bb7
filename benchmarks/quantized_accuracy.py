"""Quantized files beside `transformers`: their tokens, their perplexity, and how far they lie from their original.

The tuned kernels round their inputs. `transformers` multiplies the same weights in fp32, so the difference between
the two perplexities is what that rounding costs.
"""

import argparse
from pathlib import Path

import tokenizers
import torch
import transformers

from baton.evals.accuracy.evaluator import TOP_LOGPROBS, windows
from baton.evals.accuracy.kl_divergence import at_one_place
from baton.kernels.interface import TokenSpan
from baton.models.locate import locate_model
from baton.runner.settings import SCORED_ROWS
from baton.text.tokenizer import Tokenizer
from tests.models.quantized.files import in_fp32
from tests.support.in_process import load_executor

WINDOW_TOKENS = 512


def baton_logprobs(executor, tokens):
    blocks = list(range(executor.layout.logical_blocks_for(len(tokens))))
    chunks = {start: tokens[start : start + SCORED_ROWS] for start in range(0, len(tokens), SCORED_ROWS)}
    spans = (TokenSpan(chunk, start, blocks, len(chunk)) for start, chunk in chunks.items())
    return torch.cat([executor.forward([span]).log_softmax(-1) for span in spans])


def peer_logprobs(model, tokens):
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def likeliest(logprobs):
    values, tokens = (each.tolist() for each in logprobs.topk(TOP_LOGPROBS))
    return [dict(zip(*pair, strict=True)) for pair in zip(tokens, values, strict=True)]


@torch.inference_mode()
def compare(folder, source, parts, threads=1, **changes):
    """Returns the perplexities of Baton, the same weights and the original; then KL, and `baton eval`'s bound on it."""
    executor, same = load_executor(folder, threads=threads, **changes), in_fp32(folder, source, **changes)
    original, rows = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), []
    for part in parts:
        found = [baton_logprobs(executor, part[:-1]), *(peer_logprobs(each, part[:-1]) for each in (same, original))]
        p, q = found[2], found[0]
        bounds = torch.tensor(list(map(at_one_place, likeliest(p), likeliest(q))))
        losses = [-each[range(len(each)), part[1:]] for each in found]
        rows.append(torch.stack([*losses, (p.exp() * (p - q)).sum(1), bounds], 1))
    means = torch.cat(rows).mean(0)
    return [*means[:3].exp().tolist(), *means[3:].tolist()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="GGUF files, or values of the `quantization` key")
    parser.add_argument("--original", required=True)
    parser.add_argument("--text", required=True, type=Path, help="such as WikiText-2's wiki.test.raw")
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens, spread evenly over the text")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    source, text = locate_model(args.original), args.text.read_text()
    # The file as it is: `transformers` replaces SmolLM2's pre-tokenizer with GPT-2's, and splits "4 ½" otherwise.
    tokens = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    parts = windows(tokens, WINDOW_TOKENS)
    parts = parts[:: max(1, len(parts) // args.windows)][: args.windows]
    for name in args.files:
        folder, changes = (locate_model(name), {}) if Path(name).exists() else (source, {"quantization": name})
        ours, same, original, divergence, bound = compare(folder, source, parts, torch.get_num_threads(), **changes)
        verdict = "equal" if Tokenizer(folder).encode_plain(text) == tokens else "DIFFER FROM"
        print(
            f"{Path(name).name}: perplexity {ours:.3f}; the same weights in fp32 {same:.3f} ({ours / same - 1:+.2%}); "
            f"the original {original:.3f}. KL {divergence:.4f}, bounded by {bound:.4f}. "
            f"Its tokens {verdict} the original's {len(tokens):,}",
            flush=True,
        )


if __name__ == "__main__":
    main()
