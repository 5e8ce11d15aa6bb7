"""What the engine's features cost and save: a long queue, the prefix cache, several outputs, and loading a model."""

import argparse
import itertools
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil

from baton import LLM, SamplingParams
from baton.engine.engine import Engine
from baton.engine.loop import EngineLoop, LocalCore
from baton.engine.plan_builder import PlanBuilder
from baton.engine.request_state import ChunkOutput
from baton.models.locate import locate_model
from baton.models.weights.files import weight_files
from baton.protocol.request import Request, Sampling, Token
from tests.support.fake_model import FakeModel
from tests.support.in_process import engine_settings
from tests.support.tiny_model import REAL_MODEL, some_tokens

ROUNDS = 5
_salts = map(str, itertools.count())


def scheduling_microseconds(waiting, overcommits):
    """Admit, plan and apply, for a step of 64 sequences. No model runs."""
    model = FakeModel()
    model.layout = type(model.layout)(model.layout.specs, 32, "float32")
    engine = Engine(engine_settings(num_blocks=1024, max_num_tokens=512, overcommits=overcommits), model, None)
    names, spent, steps = map(str, itertools.count()), 0.0, 2000
    planned, plans = [], PlanBuilder()
    loop = EngineLoop(LocalCore(engine, id), planned.extend, time.monotonic)
    for _ in range(steps):
        while len(engine.req_states) < 64 + waiting:
            name = next(names)
            engine.add(Request(name, [1] * 200, Sampling(50 + int(name) % 100), cache_salt=name))
        start = time.perf_counter()
        loop.turn()
        chunks = planned.pop()
        plans.build(chunks)
        paused = time.perf_counter()
        results = [
            ChunkOutput([next_token(chunk.req_state, sequence) for sequence in chunk.samplers]) for chunk in chunks
        ]
        resumed = time.perf_counter()
        loop.apply(chunks, results)
        spent += paused - start + time.perf_counter() - resumed
    return 1e6 * spent / steps


def next_token(req_state, sequence):
    index = len(sequence.tokens) - len(req_state.request.prompt)
    return Token(req_state.request.id, index, 1, "length" if index + 1 == req_state.request.params.max_tokens else None)


def seconds(llm, prompts, **options):
    start = time.perf_counter()
    assert not any(
        result.error for result in llm.generate(prompts, options.pop("each", None) or SamplingParams(**options))
    )
    return time.perf_counter() - start


def compare(label, slow, fast):
    pairs = [(slow(), fast()) for _ in range(ROUNDS)]
    first, second = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"{label}: {first:.0f} ms against {second:.0f} ms, {statistics.median(a / b for a, b in pairs):.1f}x")


def features(model):
    prompt, salt = some_tokens(2048), next(_salts)
    long = {"max_tokens": 32, "ignore_eos": True}

    def apart(count):
        return [SamplingParams(**long, cache_salt=next(_salts)) for _ in range(count)]

    with LLM(model) as llm:
        seconds(llm, prompt, max_tokens=1, cache_salt=salt)
        compare(
            "first token of 2,048, new and cached",
            lambda: seconds(llm, prompt, max_tokens=1, cache_salt=next(_salts)),
            lambda: seconds(llm, prompt, max_tokens=1, cache_salt=salt),
        )
        for label, options in [("n=8", {"n": 8}), ("8 beams", {"use_beam_search": True, "best_of": 8})]:
            compare(
                f"512 tokens in and 32 out, as 8 requests and as {label}",
                lambda: seconds(llm, [prompt[:512]] * 8, each=apart(8)),
                lambda options=options: seconds(llm, prompt[:512], **long, **options, cache_salt=next(_salts)),
            )


def loading(model):
    """In a process of its own: the packed weights, and the peak of memory beyond the libraries', over the files."""
    before = psutil.Process().memory_info().rss
    with LLM(model) as llm:
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        packed = sum(each.rss for each in psutil.Process().memory_maps() if "memfd:baton-" in each.path)
        seconds(llm, [1], max_tokens=2)
        rate = 64 / seconds(llm, [1], max_tokens=64, ignore_eos=True)
    size = sum(path.stat().st_size for path in weight_files(locate_model(model)))
    return (
        f"{model}: {size / 1e6:.0f} MB of weights take {packed / size:.2f}x, and peak at {peak / size:.2f}x; "
        f"one stream decodes {rate:.1f} tokens/s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[REAL_MODEL], help="the first is also used for the features")
    models = parser.parse_args().models
    for model in models:  # first, since a child inherits its parent's peak
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(loading, model).result())
    for overcommits, policy in enumerate(["GUARANTEED_NO_EVICT", "MAX_UTILIZATION"]):
        short, long = (scheduling_microseconds(waiting, bool(overcommits)) for waiting in (10, 10_000))
        print(f"{policy}: a step's scheduling takes {short:.0f} us with 10 waiting, {long:.0f} us with 10,000")
    features(models[0])


if __name__ == "__main__":
    main()
