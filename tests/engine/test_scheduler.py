import random
import sys
from concurrent.futures import Future

import pytest

from baton.errors import RequestError
from baton.protocol.request import GrammarSpec, PromptTable
from baton.runner.settings import ParallelSettings, SpeculationSettings
from tests.engine.harness import Harness
from tests.support.fake_model import (
    HYBRID,
    LAYOUTS,
    TWO_WINDOWS,
    VOCABULARY,
    expected_tokens,
    fake_grammar,
    random_request,
)


def test_decodes_go_first_and_prefill_chunks_fill_the_budget():
    engine = Harness(max_num_tokens=10)
    engine.submit("a", 4), engine.submit("b", 20), engine.submit("c", 6)
    assert engine.step() == {"a": 4, "b": 6}
    assert engine.step() == {"a": 1, "b": 9}
    assert engine.step() == {"a": 1, "b": 5, "c": 4}
    assert engine.step() == {"a": 1, "b": 1, "c": 2}


def test_a_request_joins_as_soon_as_a_place_is_free():
    engine = Harness(max_batch_size=2)
    engine.submit("a", 3, max_tokens=1), engine.submit("b", 3), engine.submit("c", 3)
    assert engine.step() == {"a": 3, "b": 3}
    assert engine.step() == {"b": 1, "c": 3}


def test_each_choice_takes_a_batch_slot():
    engine = Harness(max_batch_size=4)
    engine.submit("a", 3, 2, n=3), engine.submit("b", 3, 2, n=6), engine.submit("c", 3, 2)
    assert [engine.step() for _ in range(4)] == [{"a": 3, "b": 3}, {"a": 3, "b": 1}, {"b": 4}, {"b": 1, "c": 3}]


def test_choices_that_outnumber_their_batch_slots_take_turns():
    engine, turns = Harness(max_batch_size=4), []
    engine.submit("a", 4, 9, n=3), engine.submit("b", 4, 9, n=3)  # after these prompts, no choice stops early
    engine.step()
    for _ in range(6):
        engine.step()
        turns.append([len(engine.tokens["b"][choice]) for choice in range(3)])
    assert turns == [[2, 1, 1], [2, 2, 1], [2, 2, 2], [3, 2, 2], [3, 3, 2], [3, 3, 3]]


def test_no_choice_falls_behind_when_there_are_more_than_batch_slots():
    engine = Harness(max_batch_size=4)
    req_state = engine.submit("a", 3, 20, n=6)
    while engine.req_states:
        engine.step()
        lengths = [len(sequence.tokens) for sequence in req_state.sequences]
        assert max(lengths) - min(lengths) <= 1


@pytest.mark.parametrize("overcommits", [False, True])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_choice_that_has_ended_holds_neither_batch_slot_nor_block(overcommits, overlaps):
    engine = Harness(max_batch_size=4, overcommits=overcommits, overlaps=overlaps)
    wide = engine.submit("wide", 3, 40, n=4)
    engine.step(), engine.step()
    for choice in range(3):
        engine.cancel("wide", choice)
    for name in "abc":
        engine.submit(name, 3, 30)
    assert set([engine.step() for _ in range(3)][-1]) == {"wide", "a", "b", "c"}
    tokens = len(wide.sequences[0].tokens) + 1 if overcommits else wide.most_tokens
    assert wide.reservation.size <= engine.layout.blocks_needed(tokens, 1024)


def test_by_default_requests_that_could_each_fill_the_pool_all_run():
    engine = Harness(num_blocks=32)
    for number in range(16):
        engine.submit(str(number), [number + 1], max_tokens=engine.longest_request - 1)
    assert len(engine.step()) == 16


def test_a_pipeline_has_a_step_for_each_stage_and_they_share_the_decodes():
    engine = Harness(max_num_tokens=10, parallel=ParallelSettings(1, 2))
    for name in "abcd":
        engine.submit(name, 2, max_tokens=9)
    assert engine.step() == dict.fromkeys("abcd", 2)
    assert [engine.step() for _ in range(2)] == [{"a": 1, "b": 1}, {"c": 1, "d": 1}]
    engine.submit("long", 99), engine.submit("longer", 99)
    steps = [engine.step() for _ in range(3)]
    assert steps == [{"a": 1, "b": 1}, {"c": 1, "d": 1, "long": 8}, {"a": 1, "b": 1, "longer": 8}]
    assert len(engine.under_way) == 1


def test_a_large_request_is_not_overtaken_for_ever():
    engine = Harness(num_blocks=4)
    engine.submit("first", 3, max_tokens=2), engine.submit("large", 15, max_tokens=1), engine.submit("small", 1)
    assert [list(engine.step()) for _ in range(4)] == [["first"], ["first"], ["large"], ["small"]]


def test_the_last_token_waits_for_its_grammar_and_holds_up_no_one():
    compiling = Future()
    engine = Harness(grammar=compiling)
    engine.submit("guided", 8, grammar=GrammarSpec("{}")), engine.submit("free", 2)
    assert engine.step() == {"guided": 7, "free": 2}
    assert engine.step() == {"free": 1}
    compiling.set_result(fake_grammar(GrammarSpec("{}")))
    assert engine.step() == {"guided": 1, "free": 1}


def test_blocks_outlast_a_cancel_until_the_running_step_ends():
    engine = Harness(overcommits=False)
    engine.submit("a", 8)

    def cancel():
        engine.cancel("a")
        assert engine.kv.reserved_blocks == 3

    engine.step(cancel)
    assert engine.kv.reserved_blocks == engine.tokens_generated == 0


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ([], {}, "at least one token"),
        ([-1], {}, "ids from 0 to 49"),
        ([VOCABULARY], {}, "ids from 0 to 49"),
        ([VOCABULARY + 1], {"table": PromptTable(1, b"abcd")}, "ids from 0 to 50"),
        ([1], {"table": PromptTable(1, b"abc")}, "1 wide"),
        ([1], {"table": PromptTable(3, b"abcd" * 3)}, "has 3 rows, and a request may have 2"),
        ([1], {"max_tokens": 0}, "nothing to generate"),
        (14, {"max_tokens": 3}, "needs 17 tokens, and this worker's limit is 16"),
        (9, {"max_tokens": 2, "n": 3}, "need 5 KV blocks, and this worker's pool has 4"),
    ],
)
@pytest.mark.parametrize("overcommits", [False, True])
def test_what_can_never_run_is_refused_at_once_with_the_numbers(prompt, options, named, overcommits):
    engine = Harness(num_blocks=4, max_prompt_table_rows=2, overcommits=overcommits)
    with pytest.raises(RequestError, match=named):
        engine.submit("bad", prompt, **options)
    engine.submit("fits exactly", 14, max_tokens=2)
    engine.drain()
    assert list(engine.tokens) == ["fits exactly"]


@pytest.mark.parametrize(("overcommits", "together"), [(False, ["a"]), (True, ["a", "b", "c"])])
def test_the_two_policies(overcommits, together):
    engine = Harness(num_blocks=6, overcommits=overcommits)
    req_states = [engine.submit(name, 4, max_tokens=14) for name in "abc"]
    assert list(engine.step()) == together
    while "a" in engine.req_states:
        assert "a" in engine.step()  # the oldest never waits
    engine.drain()
    assert (engine.scheduler.preemptions > 0) == overcommits
    assert [[engine.tokens[req_state.request.id][0]] for req_state in req_states] == [
        expected_tokens(req_state.request) for req_state in req_states
    ]


@pytest.mark.parametrize("overcommits", [False, True])
def test_a_step_does_the_same_work_however_many_wait(overcommits):
    def calls_in_steps(waiting):
        engine, calls = Harness(max_batch_size=4, num_blocks=12, overcommits=overcommits), []
        for number in range(waiting):
            engine.submit(str(number), 6, max_tokens=9)
        sys.setprofile(lambda *event: calls.append(event[1]))
        try:
            for _ in range(30):
                engine.step()
            engine.cancel(str(waiting // 2))
        finally:
            sys.setprofile(None)
        return calls.count("call")

    calls_in_steps(100)  # fills the caches of the layout
    assert calls_in_steps(10_000) == calls_in_steps(100)


@pytest.mark.parametrize("seed", range(300))
def test_random_admits_forks_cancels_and_evictions(seed):
    rng, layout, overcommits = (
        random.Random(seed),
        [*LAYOUTS, TWO_WINDOWS, HYBRID, HYBRID][seed // 2 % 6],
        seed % 2 == 1,
    )
    engine = Harness(
        layout,
        num_blocks=rng.randint(40, 60) * layout.groups + 5 * layout.state_blocks(9),
        state_snapshot_interval=rng.choice([0, 8]),
        state_snapshot_fraction=rng.choice([0.1, 1]),
        max_batch_size=rng.choice([3, 16]),
        max_num_tokens=rng.choice([2, 7, 30]),
        overcommits=overcommits,
        parallel=ParallelSettings(rng.choice([1, 1, 3]), rng.choice([1, 1, 2, 3]), attention_dp=True),
        overlaps=rng.random() < 0.5,
        speculation=rng.choice([None, SpeculationSettings("NGram", 2), SpeculationSettings("NGram", 9)]),
        reuses_partial_blocks=rng.random() < 0.8,
        max_cached_prompts=rng.choice([None, None, 1, 4]),
    )
    requests, cut = [], set()

    def cancel_some():
        if engine.req_states and rng.random() < 0.05:
            name, choice = rng.choice(list(engine.req_states)), rng.choice([None, 0, 1])
            engine.cancel(name, choice)
            cut.update((name, each) for each in range(5) if choice in (None, each))

    for number in range(25):
        requests.append(random_request(rng, str(number), requests))
        engine.add(requests[-1])
        for _ in range(rng.choice([0, 0, 1, 9])):
            cancel_some()
            engine.step(cancel_some)
    engine.drain()
    assert overcommits or engine.scheduler.preemptions == 0
    for request in requests:
        for choice, expected in enumerate(expected_tokens(request)):
            got = engine.tokens[request.id][choice]
            assert got == (expected[: len(got)] if (request.id, choice) in cut else expected)
