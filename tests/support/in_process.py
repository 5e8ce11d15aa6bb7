"""A model or a whole engine in the test's own process."""

import queue
import time
from collections import defaultdict
from concurrent.futures import Future
from functools import partial

from baton.distributed.leader import open_instance
from baton.engine.engine import Engine
from baton.engine.executor import StepExecutor
from baton.engine.loop import EngineLoop, LocalCore
from baton.engine.threads import ModelThread
from baton.grammars.compiler import GrammarCompiler
from baton.kernels.interface import TokenSpan
from baton.kv_cache.span_state import SpanState
from baton.models.config import read_model_config
from baton.protocol.request import PromptOutput
from baton.runner.model_runner import ModelRunner
from baton.runner.settings import DeviceSettings, EngineSettings, ParallelSettings
from baton.text.tokenizer import Tokenizer
from baton.worker.step_pacer import StepPacer
from tests.support.audits import audit_kv


def engine_settings(folder="", **changes):
    dtype = changes.get("dtype") or (read_model_config(folder).dtype if folder else "bfloat16")
    defaults = {"dtype": dtype, "kv_dtype": dtype, "tokens_per_block": 32, "num_blocks": 256}
    defaults |= {"max_seq_len": 1024, "max_batch_size": 64, "max_num_tokens": 1024}
    return EngineSettings(str(folder), str(folder), **{**defaults, **changes})


def load_executor(folder, kernels=None, threads=1, **changes):
    tokenizer = Tokenizer(folder)
    settings = engine_settings(folder, **changes)
    opener = partial(ModelRunner, settings, kernels) if kernels else partial(open_instance, settings, threads)
    return StepExecutor(settings, opener, len(tokenizer.token_bytes), tokenizer.stop_tokens, tokenizer.encode_plain)


def span_after(layout, tokens, start, length, logit_rows=1, **fields):
    """Returns a span of a sequence that grows to `length` in the pool's first blocks. Any state follows its KV."""
    blocks = range(layout.logical_blocks_for(length) * layout.groups)
    own = list(range(len(blocks), len(blocks) + layout.state_blocks()))
    state = SpanState(own, start, start + len(tokens)) if own else None
    return TokenSpan(tokens, start, blocks, logit_rows, state=state, **fields)


def last_logits(executor, tokens, chunk=None, blocks=None):
    """Returns the logits after `tokens`, prefilled `chunk` at a time."""
    blocks = blocks or list(range(executor.layout.logical_blocks_for(len(tokens)) * executor.layout.groups))
    for start in range(0, len(tokens), chunk or len(tokens)):
        logits = executor.forward([TokenSpan(tokens[start : start + (chunk or len(tokens))], start, blocks, 1)])
    return logits[0].clone()


def generate(folder, requests, threads=1, **changes):
    """Runs the requests together on one engine. Returns the outcomes of each, by id."""
    return run_engine(folder, [requests], threads, **changes)[0]


def run_engine(folder, rounds, threads=1, prepare=lambda executor: None, **changes):
    """Runs each round of requests once the last has ended. Returns the outcomes by id, and the engine."""
    executor, tokenizer = load_executor(folder, threads=threads, **changes), Tokenizer(folder)
    if executor.speculator or changes.get("device", DeviceSettings()).graph_sizes:
        executor.warm_up()
    prepare(executor)
    backend = GrammarCompiler(tokenizer)

    def compile_now(spec):
        future = Future()
        try:
            future.set_result(backend.compile(spec))
        except Exception as error:
            future.set_exception(error)
        return future

    engine = Engine(engine_settings(folder, **changes), executor, compile_now)
    outcomes, ends = defaultdict(list), queue.SimpleQueue()
    model = ModelThread(engine, executor, changes.get("parallel", ParallelSettings()).pipeline, StepPacer())
    loop = EngineLoop(LocalCore(engine, lambda each: outcomes[each.request_id].append(each)), model.feed, time.time)
    model.start(lambda *end: ends.put(end), ends.put)
    for requests in rounds:
        for request in requests:
            engine.add(request)
        while engine.req_states or engine.is_stepping:
            loop.turn()
            assert engine.is_stepping, "stuck"
            if isinstance(end := ends.get(), Exception):
                raise end
            loop.apply(*end)
    model.close()
    executor.runner.close()
    audit_kv(engine)
    assert engine.kv.reserved_blocks == 0
    return {name: [o for o in each if not isinstance(o, PromptOutput)] for name, each in outcomes.items()}, engine
