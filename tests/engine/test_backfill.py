"""Batch requests get only what live requests leave: of a step's time, of the queue, and of the prefix cache."""

import pytest

from baton.engine.chunk_budget import Pacing
from baton.engine.fair_queue import MOST_OVERTAKES
from baton.engine.step_times import StepTimes
from baton.protocol.request import BATCH_PRIORITY, Request, Sampling, Terms
from tests.engine.harness import Harness
from tests.engine.test_scheduling_order import COSTS, add, no_stop_token, paced, within  # noqa: F401
from tests.support.fake_model import BLOCK


def add_batch(engine, name, *sizes, terms=None):
    return add(engine, name, *sizes, terms=terms or within(), priority=BATCH_PRIORITY)


def with_a_stream(engine, itl_seconds):
    add(engine, "live", 4, 1000, within(itl_seconds=itl_seconds))
    engine.step()
    return engine


def test_a_batch_request_never_overtakes_a_live_one_however_long_it_has_waited():
    engine = Harness(max_batch_size=1)
    add_batch(engine, "batch", terms=Terms(is_resumed=True))
    for index in range(3 * MOST_OVERTAKES):
        add(engine, str(index), priority=BATCH_PRIORITY - 1)
    engine.drain()
    assert list(engine.tokens)[-1] == "batch"


def test_it_stays_out_of_a_step_that_has_a_live_prompt():
    engine = paced()
    add_batch(engine, "batch", 4, 9)
    assert engine.step() == {"batch": 4}
    add(engine, "live", 20, 9, within())
    assert engine.step() == {"live": 20}
    assert engine.step() == {"live": 1, "batch": 1}


@pytest.mark.parametrize(("itl_seconds", "rows"), [(0.1, 29), (0.02, 0)])  # two fifths of it, less the stream's 11 ms
def test_it_takes_part_of_a_live_streams_gap_and_never_stretches_it(itl_seconds, rows):
    engine = with_a_stream(paced(), itl_seconds * 1.001)
    add_batch(engine, "batch", 500)
    assert engine.step()["batch"] == rows


def test_its_decodes_count_against_the_gap_too():
    engine = Harness(pacing=Pacing(StepTimes(COSTS)), max_num_tokens=512, num_blocks=4000, max_batch_size=64)
    for index in range(40):
        add_batch(engine, str(index), 4, 9)
    assert len(engine.step()) == 40
    assert len(with_a_stream(engine, 0.1001).step()) == 1 + 29


def test_its_part_shrinks_when_steps_overrun_and_grows_back():
    engine = with_a_stream(paced(), 0.1001)
    add_batch(engine, "batch", 2, 2000), add_batch(engine, "long", 4000)

    def rows_after(steps, seconds):
        for _ in range(steps):
            counts = engine.step()
            engine.pacing.now += seconds
        return counts.total()

    first, after_overruns = rows_after(1, 0.01), rows_after(8, 0.09)
    assert first == 30 and after_overruns == 6 < rows_after(300, 0.01)


def test_with_no_live_request_a_step_is_short_beside_the_target_for_first_tokens():
    engine = paced()
    add_batch(engine, "batch", 2000, terms=within(ttft_seconds=2.001))
    assert engine.step()["batch"] == 240


def test_it_waits_while_live_requests_want_the_same_cores():
    engine = paced()
    add_batch(engine, "batch")
    engine.pacing.is_pressed_nearby = lambda: True
    assert not engine.step()
    engine.pacing.is_pressed_nearby = lambda: False
    assert engine.step()


def submit(engine, name, prompt, priority=BATCH_PRIORITY):
    engine.add(Request(name, prompt, Sampling(1), priority=priority))


def test_prompts_that_would_fit_in_one_step_still_compute_their_prefix_once():
    engine = Harness(max_num_tokens=512, num_blocks=400)
    for index in range(6):
        submit(engine, str(index), [1 + index // 3] * 10 * BLOCK + [10 + index])
    engine.drain()
    assert engine.prompt_tokens_computed == 2 * 10 * BLOCK + 6 and engine.steps == 2


def test_a_job_neither_fills_the_pool_nor_evicts_what_live_requests_have_used():
    engine = Harness(num_blocks=200, max_seq_len=8 * BLOCK)
    own, shared = [1] * (4 * BLOCK + 1), [2] * (4 * BLOCK + 1)
    for name, prompt, priority in ("own", own, 0), ("first", shared, BATCH_PRIORITY), ("shared", shared, 0):
        submit(engine, name, prompt, priority)
        engine.drain()
    for index in range(100):
        submit(engine, str(index), [3 + index % 40, 3 + index // 40] * 2 * BLOCK)
        engine.drain()
    assert engine.kv.pools[0].touched < 40
    assert engine.cached(own) == engine.cached(shared) == 4 * BLOCK
