import random
from concurrent.futures import Future

import pytest

from baton.engine.blocks import BlockPool, Holder
from baton.engine.engine import Engine
from baton.errors import RequestError
from baton.kernels.kv_layout import KVLayout
from baton.protocol.request import GrammarSpec, Request, SamplingParams, Token
from tests.support.in_process import engine_settings


def make_engine(grammar=None, **changes):
    settings = engine_settings(tokens_per_block=16, **changes)
    return Engine(settings, KVLayout(1, 1, 2, 16, "float32"), 100, lambda _: grammar)


def add(engine, name, prompt_tokens, max_tokens=5, grammar=None):
    return engine.add(Request(name, [1] * prompt_tokens, SamplingParams(max_tokens), grammar))


def step(engine, meanwhile=lambda: None):
    """Returns how many tokens each request computed."""
    engine.scheduler.admit()
    chunks = engine.plan()
    meanwhile()
    outcomes = []
    for chunk in chunks:
        request, count = chunk.sequence.request, chunk.sequence.generated_count
        reason = "length" if count + 1 == request.params.max_tokens else None
        outcomes.append(Token(request.id, count, 1, reason) if chunk.samples else None)
    engine.apply(chunks, outcomes)
    engine.pool.audit()
    return {chunk.sequence.request.id: chunk.end - chunk.start for chunk in chunks}


def test_decodes_go_first_and_prefill_chunks_fill_the_budget():
    engine = make_engine(max_num_tokens=10)
    add(engine, "a", 4), add(engine, "b", 20), add(engine, "c", 6)
    assert step(engine) == {"a": 4, "b": 6}
    assert step(engine) == {"a": 1, "b": 9}
    assert step(engine) == {"a": 1, "b": 5, "c": 4}
    assert step(engine) == {"a": 1, "b": 1, "c": 2}


def test_a_request_joins_as_soon_as_a_place_is_free():
    engine = make_engine(max_batch_size=2)
    add(engine, "a", 3, max_tokens=1), add(engine, "b", 3), add(engine, "c", 3)
    assert step(engine) == {"a": 3, "b": 3}
    assert step(engine) == {"b": 1, "c": 3}


def test_a_large_request_is_not_overtaken_for_ever():
    engine = make_engine(num_blocks=4)
    add(engine, "first", 10, max_tokens=2), add(engine, "large", 60, max_tokens=1), add(engine, "small", 1)
    assert [list(step(engine)) for _ in range(4)] == [["first"], ["first"], ["large"], ["small"]]


def test_the_last_token_waits_for_its_grammar_and_holds_up_no_one():
    compiling = Future()
    engine = make_engine(compiling)
    add(engine, "guided", 8, grammar=GrammarSpec("{}")), add(engine, "free", 2)
    assert step(engine) == {"guided": 7, "free": 2}
    assert step(engine) == {"free": 1}
    compiling.set_result(None)
    assert step(engine) == {"guided": 1, "free": 1}


def test_blocks_outlast_a_cancel_until_the_running_step_ends():
    engine = make_engine()
    add(engine, "a", 40)

    def cancel():
        engine.cancel("a")
        assert engine.pool.reserved == 3

    step(engine, cancel)
    assert engine.pool.reserved == engine.tokens_generated == 0


@pytest.mark.parametrize(("prompt", "max_tokens"), [([], 1), ([-1], 1), ([100], 1), ([1], 0), ([1] * 30, 3)])
def test_what_would_overrun_a_kernel_is_refused(prompt, max_tokens):
    engine = make_engine(num_blocks=2)
    with pytest.raises(RequestError):
        engine.add(Request("bad", prompt, SamplingParams(max_tokens)))
    add(engine, "fits exactly", 30, max_tokens=2)
    assert list(engine.sequences) == ["fits exactly"]


@pytest.mark.parametrize("seed", range(20))
def test_no_block_is_ever_shared_or_lost(seed):
    rng, pool, live = random.Random(seed), BlockPool(50), []
    for _ in range(300):
        if reservation := pool.reserve(rng.randint(1, 12)):
            live.append(reservation)
        chosen, holder = rng.choice(live), rng.choice(list(Holder))
        chosen.grow_to(rng.randint(0, chosen.size))
        chosen.release(holder) if holder in chosen.holders else chosen.hold(holder)
        live = [reservation for reservation in live if reservation.holders]
        blocks = [block for reservation in live for block in reservation.blocks]
        assert len(set(blocks)) == len(blocks) and set(blocks) <= set(range(50))
        assert pool.reserved == sum(reservation.size for reservation in live)
        pool.audit()
