"""With blocks of four tokens. The fake model checks the content of every block that is reused."""

import sys
import uuid

import pytest

from baton.engine import kv_cache_manager
from baton.host import Host
from baton.kv_cache import memory_watch
from baton.kv_cache.block_pool import BlockPool
from baton.protocol.request import PromptTable
from tests.engine.harness import Harness
from tests.support.fake_model import LAYOUTS

PROMPT = list(range(1, 19))
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=["full", "sliding", "mixed"])


@every_layout
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 17, 18, 10, 15]),
        ({"reuses_partial_blocks": False}, [0, 16, 16, 8, 12]),
        ({"reuses_blocks": False}, [0] * 5),
    ],
)
def test_a_prefix_is_reused_but_the_last_token_is_computed(layout, settings, expected):
    engine = Harness(layout, **settings)
    prompts = [PROMPT, PROMPT, [*PROMPT, 40, 41], [*PROMPT[:10], 40, 41], PROMPT[:16]]
    assert [engine.cached(prompt) for prompt in prompts] == expected


def test_the_same_tokens_after_another_beginning_are_not_reused():
    engine = Harness()
    assert [engine.cached(prompt) for prompt in (PROMPT, [40, *PROMPT[1:]], PROMPT[4:])] == [0, 0, 0]


def test_the_next_turn_reuses_the_answer_too():
    engine = Harness()
    engine.cached(PROMPT, max_tokens=7)
    assert engine.cached([*PROMPT, *engine.tokens["alone"][0], 40]) == len(PROMPT) + 6


def test_salts_and_prompt_tables_keep_requests_apart():
    engine = Harness()
    kinds = [{}, {"salt": "a"}, {"salt": "b"}, {"table": PromptTable(1, b"abcd")}, {"table": PromptTable(1, b"abce")}]
    assert [engine.cached(PROMPT, **kind) for kind in kinds * 2] == [0] * 5 + [17] * 5


def test_the_fake_model_catches_a_key_that_misses_the_table(monkeypatch):
    monkeypatch.setattr(kv_cache_manager, "root_key", lambda request: kv_cache_manager.next_key(b"", []))
    engine = Harness()
    engine.cached(PROMPT)
    with pytest.raises(AssertionError, match="wrong KV"):
        engine.cached(PROMPT, table=PromptTable(1, b"abcd"))


@pytest.mark.parametrize("wish", [{"prompt_logprobs": 0}, {"context_logits": True}])
def test_a_scored_prompt_is_computed_whole_and_still_cached(wish):
    engine = Harness()
    assert [engine.cached(PROMPT, **wish), engine.cached(PROMPT, **wish), engine.cached(PROMPT)] == [0, 0, 17]


def test_the_least_recently_used_goes_first_from_its_end():
    engine = Harness(num_blocks=8, reuses_partial_blocks=False)
    old, new = [1] * 12, [2] * 12
    engine.cached(old), engine.cached(new), engine.cached([*old, 9]), engine.cached([3] * 12)
    assert [engine.cached([*old, 9]), engine.cached([*new, 9])] == [12, 4]


def test_a_pool_stops_growing_while_the_machine_is_short_of_memory(monkeypatch):
    engine = Harness()
    engine.cached([1] * 12)
    monkeypatch.setattr(memory_watch, "this_host", lambda: Host(1, 0))
    memory_watch.MemoryWatch(engine.kv.pools[0], 1000)
    engine.cached([2] * 12), engine.cached([3] * 16)
    for token in range(4, 12):
        engine.submit(str(token), [token] * 7, max_tokens=2)
    engine.drain()
    assert set(engine.model.memory) == {0, 1, 2, 3}  # the fourth for the one prompt that needed it


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows other processes' claims")
def test_pools_that_each_planned_for_the_whole_machine_share_it(monkeypatch):
    pools = [BlockPool(800), BlockPool(800)]
    monkeypatch.setattr(memory_watch, "this_host", lambda: Host(1, 1000 - sum(pool.touched for pool in pools)))
    monkeypatch.setattr(memory_watch, "_SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr(memory_watch, "_CLAIM_PREFIX", uuid.uuid4().hex)  # apart from other tests' workers
    first, second = (memory_watch.MemoryWatch(pool, 1) for pool in pools)
    for _ in range(400):
        pools[0].take()
    first.look(), second.look()
    assert [pool.limit for pool in pools] == [450, 450]
    assert pools[1].reserve(400) and not pools[1].reserve(51)
    del second
    first.look()
    assert pools[0].limit == 800


def test_only_so_many_prompts_are_kept():
    engine = Harness(max_cached_prompts=2)
    a, b, c = ([*PROMPT[:4], *[token] * 6] for token in (30, 31, 32))
    assert [engine.cached(prompt) for prompt in (a, b, a, c, a, b)] == [0, 4, 9, 4, 9, 4]


def test_requests_that_arrive_together_compute_and_hold_a_shared_prefix_once():
    engine = Harness(max_num_tokens=8, num_blocks=20)
    req_states = [engine.submit(str(number), [*PROMPT[:16], 30 + number], max_tokens=4) for number in range(8)]
    assert max(len(engine.step()) for _ in range(5)) == 8  # apart they would need 40 blocks
    engine.drain()
    assert [req_state.cached_tokens for req_state in req_states] == [0] + [16] * 7


@pytest.mark.parametrize("several", [{"n": 4}, {"beam_width": 4}])
def test_several_outputs_prefill_once_and_share_the_prompts_blocks(several):
    engine = Harness(num_blocks=4 + 4)
    req_state = engine.submit("a", PROMPT, max_tokens=3, **several)
    assert [engine.step(), engine.step()] == [{"a": 18}, {"a": 4}]
    assert len({tuple(sequence.blocks[:4]) for sequence in req_state.sequences}) == 1
    engine.drain()


@pytest.mark.parametrize(("layout", "blocks"), [(LAYOUTS[1], 5), (LAYOUTS[2], 50 + 2 * 6)])
def test_a_sliding_layer_holds_only_its_window(layout, blocks):
    engine = Harness(layout, num_blocks=blocks, max_num_tokens=8)
    assert engine.cached([1 + position % 47 for position in range(190)], max_tokens=10) == 0
