"""A cache tier is one class: this throwaway one keeps blocks in host memory, with no help from the engine."""

import random

import pytest

from baton.engine.engine import Engine
from baton.engine.request_state import RequestStatus
from baton.errors import SetupError
from baton.kv_cache.layout import NO_BLOCK
from baton.protocol.request import Request, Sampling, Token
from baton.runner.settings import ParallelSettings, SpeculationSettings
from tests.engine.harness import Harness
from tests.support.fake_model import BLOCK, LAYOUTS, TWO_WINDOWS, expected_tokens, random_request
from tests.support.in_process import engine_settings, load_executor
from tests.support.tiny_model import some_tokens

PROMPT = [1 + position % 47 for position in range(30)]


class HostTier:
    def __init__(self, engine, kept):
        self.engine, self.kept, self.keys, self.loads = engine, kept, {}, []
        engine.kv.managers[0].add_tier(self)
        engine.kv.managers[0].index.listeners.append(self.save)

    def save(self, cached, is_cached):
        if is_cached and NO_BLOCK not in cached.blocks:
            self.kept[cached.key] = [self.read(block) for block in cached.blocks]

    def read(self, block):
        return list(self.engine.model.memory[block])

    def write(self, block, content):
        self.engine.model.memory[block] = list(content)

    def lookup(self, request_id, keys, first):
        self.keys[request_id] = keys
        return next((index for index in range(first, len(keys)) if keys[index] not in self.kept), len(keys))

    def load(self, load):
        self.loads.append((load, self.keys[load.request_id]))

    def finish(self, error=None):
        while self.loads:
            load, keys = self.loads.pop()
            for block, entry in zip(load.blocks, load.entries, strict=True):
                index, group = divmod(entry, self.engine.layout.groups)
                self.write(block, [None] * BLOCK if error else self.kept[keys[index]][group])
            if error:
                self.kept.clear()
            self.engine.end_load(load, error)


class BytesTier(HostTier):
    """The same tier over a real model's pool."""

    def __init__(self, engine, kept, memory):
        super().__init__(engine, kept)
        self.memory = memory

    def read(self, block):
        return bytes(self.memory.read([block]))

    def write(self, block, content):
        def fill(buffer):
            buffer.cast("B")[:] = content
            return True

        self.memory.write([block], fill)


def test_a_real_model_gives_the_same_bits_from_a_tier(tiny):
    kept, answers, computed = {}, [], []
    for _ in range(2):
        executor, outcomes = load_executor(tiny), []
        engine = Engine(engine_settings(tiny), executor, None)
        tier = BytesTier(engine, kept, executor.kernels.pool_memory(executor.cache))
        engine.add(Request("a", some_tokens(100), Sampling(8, 1.0, logprobs=3, ignore_eos=True)))
        while engine.req_states:
            engine.scheduler.admit()
            tier.finish()
            engine.apply(chunks := engine.plan(), executor.run(chunks))
            outcomes += engine.take_outcomes()
        answers.append([outcome for outcome in outcomes if isinstance(outcome, Token)])
        computed.append(engine.prompt_tokens_computed)
    assert computed == [100, 4] and answers[0] == answers[1] and len(answers[0]) == 8


@pytest.mark.parametrize(
    "keys",
    [
        {"parallel": ParallelSettings(tensor=2)},
        {"parallel": ParallelSettings(pipeline=2)},
        {"speculation": SpeculationSettings("Eagle3", 3)},
    ],
)
def test_a_tier_is_refused_where_it_would_fill_only_part_of_a_block(keys):
    with pytest.raises(SetupError, match="several ranks or a draft head"):
        HostTier(Harness(**keys), {})


def loading(layout=LAYOUTS[0]):
    """An engine with an empty pool, and a request that awaits what another engine left in the tier."""
    kept, first, engine = {}, Harness(layout), Harness(layout)
    HostTier(first, kept)
    first.cached(PROMPT)
    tier, req_state = HostTier(engine, kept), engine.submit("a", PROMPT)
    assert not engine.step() and req_state.status is RequestStatus.RECEIVING
    return engine, tier, req_state


@pytest.mark.parametrize("layout", [*LAYOUTS, TWO_WINDOWS])
@pytest.mark.parametrize(("error", "computed"), [(None, 2), ("the disk is gone", 30)])
def test_a_tier_saves_a_prefill_and_a_failed_load_is_recomputed(layout, error, computed):
    engine, tier, req_state = loading(layout)
    tier.finish(error)
    engine.drain()
    assert engine.prompt_tokens_computed == computed == 30 - req_state.cached_tokens
    assert engine.tokens["a"][0] == expected_tokens(req_state.request)[0]


def test_a_cancelled_requests_blocks_stay_out_of_the_pool_until_their_load_ends():
    engine, tier, _ = loading()
    engine.cancel("a")
    assert engine.kv.reserved_blocks
    tier.finish()
    assert not engine.kv.reserved_blocks and not engine.kv.cached_blocks


@pytest.mark.parametrize("seed", range(12))
def test_random_requests_get_their_own_tokens_through_a_tier(seed):
    rng, layout, requests, loads = random.Random(seed), [*LAYOUTS, TWO_WINDOWS][seed % 4], [], 0
    engine = Harness(layout, num_blocks=45 * layout.groups, max_num_tokens=8, max_cached_prompts=1)
    tier = HostTier(engine, {})
    while len(requests) < 40 or engine.req_states:
        if len(requests) < 40 and rng.random() < 0.15:
            requests.append(random_request(rng, str(len(requests)), requests))
            engine.add(requests[-1])
        engine.step()
        if rng.random() < 0.5:
            loads += len(tier.loads)
            tier.finish()
    assert loads and not engine.kv.reserved_blocks
    for request in requests:
        assert [tokens for _, tokens in sorted(engine.tokens[request.id].items())] == expected_tokens(request)
