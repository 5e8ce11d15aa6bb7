"""Guided decoding over HTTP: how many real schemas are served, what it costs, and whether it stalls other streams."""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from baton.grammars.compiler import BACKENDS
from baton.grammars.validation import violation
from baton.models.locate import locate_model
from tests.support.servers import Server
from tests.support.tiny_model import REAL_MODEL

BATCH, ROUNDS, TOKENS = 32, 25, 48
RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "born": {"type": "integer"}, "is_famous": {"type": "boolean"}},
    "required": ["name", "born", "is_famous"],
}
ENDLESS = {"type": "array", "items": RECORD, "minItems": 20}


def coverage(server, schemas, max_tokens, **options):
    def outcome(schema):
        messages = [{"role": "user", "content": "Write a short example in JSON."}]
        body = {"messages": messages, "guided_json": schema, "max_tokens": max_tokens, "seed": 0, **options}
        status, text = server.http("/v1/chat/completions", body)
        if status != 200:
            return f"status {status}"
        (choice,) = json.loads(text)["choices"]
        if choice["finish_reason"] != "stop":
            return "served, and cut by max_tokens"
        return "served, INVALID" if violation(json.dumps(schema), choice["message"]["content"]) else "served, valid"

    with ThreadPoolExecutor(BATCH) as clients:
        return dict(sorted(Counter(clients.map(outcome, schemas)).items()))


def batch_rate(server, **options):
    """Greedy, since a mask makes sampling cheaper, which would hide its own cost."""
    body = {
        "prompt": "People, as JSON:",
        "n": BATCH,
        "max_tokens": TOKENS,
        "ignore_eos": True,
        "temperature": 0,
        **options,
    }
    start = time.perf_counter()
    return server.complete(**body)["usage"]["completion_tokens"] / (time.perf_counter() - start)


def longest_gap_ms(server, disturb):
    """Of one stream, while another request is dealt with."""
    with ThreadPoolExecutor(1) as other:
        stream = server.events(prompt="Once", max_tokens=4000, ignore_eos=True)
        arrivals = [next(stream) and time.perf_counter()]
        disturbing = other.submit(disturb)
        while not disturbing.done():
            arrivals.append(next(stream) and time.perf_counter())
        stream.close()
    gap = max(b - a for a, b in itertools.pairwise(arrivals))
    return f"{1000 * gap:.0f} ms, over {arrivals[-1] - arrivals[0]:.1f} s (status {disturbing.result()})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--schemas", type=Path, help="JSONL with a `schema` on each line")
    args = parser.parse_args()
    command = ["serve", locate_model(args.model), "--port", 0]
    with tempfile.TemporaryDirectory() as scratch, Server(Path(scratch), *command) as server:
        server.ready()
        kinds = {"free": {}, **{name: {"guided_json": ENDLESS, "guided_decoding_backend": name} for name in BACKENDS}}
        _warm_up, *rounds = [
            {name: batch_rate(server, **kind) for name, kind in kinds.items()} for _ in range(1 + ROUNDS)
        ]
        for name in kinds:
            rate, share = (
                statistics.median(r[name] / (r["free"] if relative else 1) for r in rounds) for relative in (0, 1)
            )
            print(f"{BATCH} sequences, {name}: {rate:.0f} tokens/s, {share:.3f} of free")

        words = {"enum": [f"{number:x} is word {number}" for number in range(8000)]}
        huge = {"prompt": "The baton passes from hand to hand. " * 120_000, "truncate_prompt_tokens": 1}
        slow = {"prompt": "x", "guided_json": words, "guided_decoding_backend": "xgrammar"}
        print("longest gap in a stream, undisturbed:", longest_gap_ms(server, lambda: time.sleep(3)))
        for label, body in [("a slow compile", slow), ("a prompt of 4 MB", huge)]:
            gap = longest_gap_ms(server, lambda body=body: server.http("/v1/completions", {**body, "max_tokens": 1})[0])
            print(f"  beside {label}: {gap}")

        if args.schemas:
            schemas = [json.loads(line)["schema"] for line in args.schemas.read_text().splitlines()]
            print(f"{len(schemas)} schemas:", coverage(server, schemas, 300))
            print("  xgrammar alone:", coverage(server, schemas, 1, guided_decoding_backend="xgrammar"))
            print("  lenient:", coverage(server, schemas, 1, guided_decoding_lenient=True))


if __name__ == "__main__":
    main()
