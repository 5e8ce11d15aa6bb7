"""Questions about pictures, on a cluster beside `transformers` on the same cores: python -m benchmarks.images"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from baton import LLM, SamplingParams
from baton.host import this_host
from tests.support.servers import AS_SHIPPED, Server
from tests.support.vision_models import SMOLVLM, data_url, question, real_pictures, saved, shortfalls

SECOND_QUESTION = "Is it day or night?"


def first_token_seconds(server, file, text):
    """From sending the file to the answer's one token, so decoding and resizing it count too."""
    parts = [{"type": "image_url", "image_url": {"url": data_url(file)}}, {"type": "text", "text": text}]
    began = time.perf_counter()
    events = server.events(messages=[{"role": "user", "content": parts}], max_tokens=8, temperature=0)
    next(events)
    seconds = time.perf_counter() - began
    list(events)
    return seconds


def their_seconds(model, processor, image, text):
    began = time.perf_counter()
    chat = [question(image, text)]
    inputs = processor.apply_chat_template(
        chat, tokenize=True, return_dict=True, return_tensors="pt", add_generation_prompt=True
    )
    model.generate(**inputs, max_new_tokens=1, do_sample=False)
    return time.perf_counter() - began


def gaps_beside(server, file):
    """Returns a stream's gaps between tokens, in seconds, from when a picture is sent until its answer."""
    events = server.events(prompt="Once upon a time", max_tokens=4000, ignore_eos=True, temperature=0)
    next(events)
    with ThreadPoolExecutor(1) as thread:
        asked, times = thread.submit(first_token_seconds, server, file, "What is this?"), []
        for _ in events:
            times.append(time.perf_counter())
            if asked.done():
                break
    events.close()
    return [later - earlier for earlier, later in itertools.pairwise(times)], asked.result()


def compare_answers(name, processor, pictures):
    exact = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    with LLM(name) as llm:
        for label, (image, text) in pictures.items():
            (result,) = llm.generate(chat := [question(image, text)], SamplingParams(max_tokens=48, temperature=0))
            below = shortfalls(exact, processor, chat, result)
            same = f"{below.count(0)} of {len(below)} tokens are theirs, the others within {max(below):.3f}"
            print(f"{label:10}{same}: {result.outputs[0].text[:70]!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"], help="of transformers; the best counts")
    parser.add_argument("--set", type=json.loads, default={}, help="keys of the cluster's file, as JSON")
    parser.add_argument("--answers", action="store_true", help="compare greedy answers with fp32, in place of times")
    args = parser.parse_args()
    torch.set_num_threads(this_host().cores)
    processor, pictures = AutoProcessor.from_pretrained(args.model), real_pictures()
    if args.answers:
        compare_answers(args.model, processor, pictures)
        return
    models = [AutoModelForImageTextToText.from_pretrained(args.model, dtype=dtype) for dtype in args.dtypes]
    model = min(models, key=lambda each: min(their_seconds(each, processor, *pictures["sign"]) for _ in range(2)))
    with (
        tempfile.TemporaryDirectory() as folder,
        Server.cluster(Path(folder), args.model, **AS_SHIPPED | args.set) as server,
    ):
        first_token_seconds(server.ready(), saved(pictures["sign"][0].rotate(180)), "A first request.")
        print(f"{'picture':10}{'transformers':>14}{'Baton':>8}{'ratio':>7}{'second':>8}{'ratio':>7}   ({model.dtype})")
        ratios = []
        for name, (image, text) in pictures.items():
            theirs, file = their_seconds(model, processor, image, text), saved(image)
            first, second = (first_token_seconds(server, file, each) for each in (text, SECOND_QUESTION))
            ratios.append(theirs / first)
            print(f"{name:10}{theirs:14.2f}{first:8.2f}{theirs / first:7.2f}{second:8.3f}{first / second:7.0f}")
        print(f"median ratio {statistics.median(ratios):.2f}")
        gaps, seconds = gaps_beside(server, saved(pictures["pagoda"][0].rotate(180)))
        middle, high, most = (1000 * each for each in (*statistics.quantiles(gaps, n=100)[49::49], max(gaps)))
        print(
            f"a stream beside a picture ({seconds:.1f} s): gaps of {middle:.0f} ms, p99 {high:.0f}, longest {most:.0f}"
        )


if __name__ == "__main__":
    main()
