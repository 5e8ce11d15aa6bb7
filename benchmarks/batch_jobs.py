"""Batch jobs: their memory, their reuse of shared prefixes, their speed, and what they cost live traffic."""

import argparse
import contextlib
import json
import random
import secrets
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import uvloop
import yaml

from baton.evals.client import connect
from baton.evals.load import workloads
from baton.evals.load.driver import LoadDriver
from baton.evals.load.metrics import SLO
from baton.evals.load.prompts import Prompts, ordinary_ids
from baton.host import this_host
from tests.support.batch_files import computed_tokens, read_results, write_batch
from tests.support.servers import AS_SHIPPED, BATON, Server, wait_until
from tests.support.tiny_model import REAL_MODEL, write_tiny_model

DOCUMENTS, QUESTIONS, DOCUMENT_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 20, 10, 1024, 16, 16
GOOD_SHARE = 0.9


def token_ids(rng, count):
    return [rng.randrange(1000, 20000) for _ in range(count)]


def body_of(prompt, max_tokens):
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}


def shuffled_questions():
    rng = random.Random()
    documents = [token_ids(rng, DOCUMENT_TOKENS) for _ in range(DOCUMENTS)]
    prompts = [document + token_ids(rng, QUESTION_TOKENS) for document in documents for _ in range(QUESTIONS)]
    return [body_of(prompt, ANSWER_TOKENS) for prompt in rng.sample(prompts, len(prompts))]


def unrelated_prompts(count):
    rng = random.Random()
    return [body_of(token_ids(rng, 128), 64) for _ in range(count)]


def run_job(folder, bodies, *flags):
    """Returns the job's results, and the command's seconds."""
    command = [*BATON, "generate", *flags, "--input", write_batch(folder / "in.jsonl", bodies), "--overwrite"]
    began = time.perf_counter()
    subprocess.run([*command, "--output", folder / "out.jsonl"], check=True, capture_output=True)
    return read_results((folder / "out.jsonl").read_text()), time.perf_counter() - began


def memory(folder, args):
    (folder / "tiny").mkdir()
    model, rng, peaks = write_tiny_model(folder / "tiny"), random.Random(0), {}
    for count in 10_000, 100_000:
        chats = ({"messages": [{"role": "user", "content": f"{rng.random()}?"}], "max_tokens": 4} for _ in range(count))
        files = "--input", write_batch(folder / "in.jsonl", chats), "--output", folder / f"{count}.jsonl"
        process = psutil.Popen([*BATON, "generate", model, *files], stderr=subprocess.DEVNULL)
        own = whole = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes = [each.memory_info().rss for each in [process, *process.children(recursive=True)]]
                own, whole = max(own, sizes[0]), max(whole, sum(sizes))
            time.sleep(0.1)
        peaks[count] = np.array([own, whole]) / 2**20
        print(f"{count} lines: the command {own >> 20} MiB, all processes {whole >> 20} MiB", flush=True)
    print(f"memory: ratios {(peaks[100_000] / peaks[10_000]).round(3).tolist()}")


def documents(folder, args):
    pool = {"max_tokens": 3 * (DOCUMENT_TOKENS + 64)}
    once = DOCUMENTS * (DOCUMENT_TOKENS + QUESTIONS * QUESTION_TOKENS)
    for name, contexts in ("one worker", 0), ("1x1", 1), ("2x1", 2):
        keys = {"model": args.model, "kv_cache_config": pool, "context_servers": {"num_instances": contexts}}
        with Server.cluster(folder / name, **AS_SHIPPED, **keys) as server:
            results, seconds = run_job(folder, shuffled_questions(), "--url", server.ready().url)
            computed = server.total("prompt_tokens_computed")
            assert computed >= computed_tokens(results)
            print(f"documents, {name}: {computed / once:.3f} times each once, in {seconds:.1f} s", flush=True)


def speed(folder, args):
    """The peer has no batch API, so it gets the lines in the file's order, as a script would send them."""
    if not args.peer:
        return

    def ask(body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{args.peer}/v1/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            assert json.load(response)["usage"]["completion_tokens"] == body["max_tokens"]

    for name, bodies in ("unrelated prompts", unrelated_prompts(256)), ("documents", shuffled_questions()):
        _, ours = run_job(folder, bodies, args.model)
        began = time.perf_counter()
        with ThreadPoolExecutor(args.peer_slots) as threads:
            list(threads.map(ask, bodies))
        theirs = time.perf_counter() - began
        print(f"speed, {name}: {ours:.1f} s with the start, the peer {theirs:.1f} s: {theirs / ours:.2f}", flush=True)


def live_trial(server, limits, rate, seconds, label):
    """Plays Poisson arrivals of 256 tokens in and 64 out, and returns whether enough of them met the targets."""
    sessions = workloads.arriving(workloads.synthetic(max(20, round(rate * seconds)), 256, 64), rate, 1, seed=0)
    timings, processes = [], [psutil.Process(server.process.pid), *server.children()]

    def used():
        return np.array([sum(sum(each.cpu_times()[:2]) for each in processes if each.is_running()), time.monotonic()])

    async def run():
        async with connect(server.url, None, None, 1800) as client:
            prompts = Prompts(await ordinary_ids(client), secrets.token_hex())
            await LoadDriver(
                client, workloads.Workload(sessions), prompts, goes_on=lambda t: not timings.append(t)
            ).play()

    before = used()
    uvloop.run(run())
    cpu_seconds, seconds = used() - before
    share = np.mean([limits.are_met(timing) for timing in timings])
    firsts = 1000 * np.percentile([timing.arrivals[0] - timing.due for timing in timings], [50, 99])
    gaps = 1000 * np.percentile(np.concatenate([np.diff(timing.arrivals) for timing in timings]), [50, 99])
    print(
        f"  {label} at {rate:.2f}/s: {share:.0%} of {len(timings)} good, first tokens {firsts.round()} ms, "
        f"gaps {gaps.round(1)} ms (p50, p99), {cpu_seconds / seconds / this_host().cores:.0%} busy",
        flush=True,
    )
    return share >= GOOD_SHARE


def jobs_done(server, job):
    return np.array([server.client.batches.retrieve(job.id).request_counts.completed, time.monotonic()])


def live(folder, args):
    keys = {**AS_SHIPPED, **yaml.safe_load(args.config.read_text()), "port": 0, "batch_dir": str(folder / "jobs")}
    with Server.cluster(folder / "live", **keys | json.loads(args.keys)) as server:
        live_trial(server.ready(), SLO(1, 1), 2, 0, "warm-up")
        targets = server.router_info()["slo"]
        limits, rate = SLO(targets["ttft_ms"], targets["itl_ms"], "p99"), args.first_rate
        print(f"live: {limits}", flush=True)
        while not args.capacity and live_trial(server, limits, rate, 20, "alone"):
            rate *= 1.2
        if not args.capacity and rate == args.first_rate:
            raise SystemExit("the capacity is below --first_rate; give a lower one")
        half = (args.capacity or rate / 1.2) / 2
        live_trial(server, limits, half, args.seconds, "alone")
        file = server.client.files.create(
            file=write_batch(folder / "in.jsonl", unrelated_prompts(5000)), purpose="batch"
        )
        job = server.client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
        wait_until(lambda: jobs_done(server, job)[0], "the job is under way")
        for label in "beside live traffic", "alone":
            before = jobs_done(server, job)
            if label == "alone":
                time.sleep(args.seconds)
            else:
                live_trial(server, limits, half, args.seconds, "beside a job")
            count, seconds = jobs_done(server, job) - before
            print(f"  the job {label}: {count / seconds:.2f} requests/s", flush=True)


ROWS = {row.__name__: row for row in (memory, documents, speed, live)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--peer", help="the URL of a llama.cpp server with the same model, for the speed row")
    parser.add_argument("--peer_slots", type=int, default=32)
    parser.add_argument("--config", type=Path, default=Path(__file__).parents[1] / "configs/disagg.yaml")
    parser.add_argument("--keys", default="{}", help="JSON that wins over --config")
    parser.add_argument("--first_rate", type=float, default=1.0, help="of the search for the live capacity")
    parser.add_argument("--capacity", type=float, help="in place of that search")
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    for row in args.rows:
        with tempfile.TemporaryDirectory() as scratch:
            ROWS[row](Path(scratch), args)


if __name__ == "__main__":
    main()
