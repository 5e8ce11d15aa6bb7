"""Drafters beside plain decoding, through the Python API: one stream on each kind of prompt, then a batch.

Each prompt goes to one engine after the other, with no prefix cache, and their tokens must be equal.
"""

import argparse
import contextlib
import json
import time
from collections import defaultdict
from pathlib import Path

from baton import LLM, SamplingParams
from tests.support.tiny_model import REAL_MODEL

HELD_OUT = 10  # of each kind, the first so many prompts are never trained on
_OWN_KINDS = ("translation", "summarization", "qa", "math_reasoning", "rag")


def read_questions(path):
    """By kind. MT-Bench's eight kinds are `chat`, taking turns."""
    rows, kinds = [json.loads(line) for line in path.read_text().splitlines()], defaultdict(list)
    for row in sorted(rows, key=lambda row: 0 if row["category"] in _OWN_KINDS else row["question_id"] % 10):
        kinds[row["category"] if row["category"] in _OWN_KINDS else "chat"].append(row["turns"][0])
    return kinds


def workloads(args):
    """By name: batches of (chat, parameters)."""
    sampling = {"max_tokens": args.max_tokens, "temperature": args.temperature, "seed": 0}

    def asked(text, **more):
        return [{"role": "user", "content": text}], SamplingParams(**sampling, **more)

    questions = read_questions(args.prompts)
    work = {kind: [[asked(text)] for text in texts[: args.count]] for kind, texts in questions.items()}
    for line in args.schemas.read_text().splitlines()[: args.count] if args.schemas else ():
        row = json.loads(line)
        schema = json.loads(row["schema"]) if isinstance(row["schema"], str) else row["schema"]
        text = f"Write a JSON object that follows this schema:\n{json.dumps(schema)}"
        work.setdefault("guided_json", []).append([asked(text, guided_json=schema)])
    short = [text for kind in ("chat", "translation", "qa", "math_reasoning") for text in questions[kind][:8]]
    work["batch_32"] = [[asked(text) for text in short]] * 2
    return {name: batches for name, batches in work.items() if name in (args.kinds or work)}


def timed(llm, batch):
    """The tokens, the seconds in all and after the first token, and the tokens drafted and accepted."""
    engine, start = llm._model.driver.engine, time.perf_counter()
    drafted, accepted = engine.draft_tokens, engine.accepted_draft_tokens
    results = llm.generate(*map(list, zip(*batch, strict=True)))
    seconds = time.perf_counter() - start
    assert not any(result.error for result in results), results
    decoding = seconds - min(result.first_token_seconds for result in results)
    counts = engine.draft_tokens - drafted, engine.accepted_draft_tokens - accepted
    return [result.outputs[0].token_ids for result in results], seconds, decoding, *counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", required=True, type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--schemas", type=Path, help="json-mode-eval, as JSONL")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--draft_model")
    parser.add_argument("--eagle_head")
    parser.add_argument("--kinds", nargs="+")
    parser.add_argument("--count", type=int, default=6, choices=range(1, HELD_OUT + 1), help="prompts of each kind")
    parser.add_argument("--max_tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--num_threads", type=int)
    args = parser.parse_args()
    setups = {"plain": {}, "NGram": {"speculative_config": {"decoding_type": "NGram"}}}
    for kind, model in {"DraftTarget": args.draft_model, "Eagle3": args.eagle_head}.items():
        if model:
            setups[kind] = {"speculative_config": {"decoding_type": kind, "speculative_model": model}}
    common = {"kv_cache_config": {"enable_block_reuse": False, "max_tokens": 12288}, "num_threads": args.num_threads}
    with contextlib.ExitStack() as stack:
        llms = {name: stack.enter_context(LLM(args.model, **common, **keys)) for name, keys in setups.items()}
        for kind, batches in workloads(args).items():
            runs = [{name: timed(llm, batch) for name, llm in llms.items()} for batch in batches]
            assert all(each[0] == run["plain"][0] for run in runs for each in run.values()), "the tokens differ"
            totals = {name: [sum(run[name][at] for run in runs) for at in range(1, 5)] for name in llms}
            tokens, (plain, plain_decoding, *_) = (
                sum(len(ids) for run in runs for ids in run["plain"][0]),
                totals.pop("plain"),
            )
            print(f"{kind}: {tokens} tokens, decoded at {tokens / plain_decoding:.1f} a second")
            for name, (seconds, decoding, drafted, accepted) in totals.items():
                print(
                    f"  {name:12} decode {plain_decoding / decoding:.2f}x, whole request {plain / seconds:.2f}x; "
                    f"{accepted} of {drafted} drafts accepted ({accepted / max(1, drafted):.0%})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
