"""A step's plan is plain data that holds only what has changed."""

import msgspec

from baton.runner.plan import PersistentBatch, PlannedChunk, StepPlan, TableUpdate
from tests.engine.harness import Harness


def plans_of(**sampling):
    engine, plans = Harness(max_num_tokens=5), []
    engine.submit("a", [1, 2, 3, 4, 5, 6, 7], 8, **sampling)
    engine.submit("b", [1, 2, 3], 2)
    while engine.req_states:
        engine.step(lambda: plans.append(engine.model.plans[0][0]))
    return plans


def test_plans_can_be_printed_compared_and_sent():
    plans = plans_of(beam_width=3)
    assert plans == plans_of(beam_width=3) != plans_of(n=3)
    assert "0x" not in repr(plans)
    received = msgspec.msgpack.decode(msgspec.msgpack.encode(plans), type=list[StepPlan])
    assert received == plans
    batch = PersistentBatch()
    for plan in received:
        batch.update(plan)
    assert [request.id for request in batch.requests.values()] == ["a"] * 3


def test_a_decode_sends_one_token_and_only_the_blocks_that_are_new():
    plans = plans_of()
    assert [new.request.id for plan in plans for new in plan.new_sequences] == ["a", "b"]
    assert [sequence for plan in plans for sequence in plan.dropped] == [2]
    opening, following = plans[-2:]
    assert opening == StepPlan(opening.chunks, tables=[TableUpdate(1, 3, opening.tables[0].blocks[:1])])
    assert following == StepPlan([PlannedChunk(1, 13, following.chunks[0].tokens[:1], [1], is_decode=True)])
