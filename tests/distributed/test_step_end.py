"""Blocks are offered once the leader's step ends, so by then the slowest rank must have written its part of them."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.distributed.collectives import Collectives
from baton.distributed.links import open_links
from baton.distributed.rank import Rank
from baton.protocol.request import Request, Sampling
from baton.runner.plan import NewSequence, PlannedChunk, StepPlan, TableUpdate
from baton.runner.settings import ParallelSettings
from tests.support.in_process import engine_settings
from tests.support.tiny_encoders import write_t5
from tests.support.tiny_model import some_tokens, write_tiny_model

PROMPT = some_tokens(40)


def plan_of(source_tokens):
    sequence = NewSequence(1, Request("a", PROMPT, Sampling(1), source_tokens=source_tokens))
    return StepPlan([PlannedChunk(1, 0, PROMPT)], [sequence], [TableUpdate(1, 0, [0, 1])])


CHUNK, ENCODER_ALONE = plan_of(0), plan_of(len(PROMPT))


@pytest.mark.parametrize(
    ("step", "parallel"),
    [
        (CHUNK, ParallelSettings(2, 1)),
        (CHUNK, ParallelSettings(2, 2)),
        (ENCODER_ALONE, ParallelSettings(2, 1)),
        (ENCODER_ALONE, ParallelSettings(1, 2)),
    ],
    ids=["chunk-tp2", "chunk-tp2pp2", "encoder-tp2", "encoder-pp2"],
)
def test_a_step_with_no_logits_waits_for_slow_ranks(tmp_path, monkeypatch, step, parallel):
    model = write_t5(tmp_path) if step is ENCODER_ALONE else write_tiny_model(tmp_path, num_hidden_layers=4)
    in_stage = Collectives.in_stage

    def gather_and_dawdle(collectives, widths):
        def move(*args):
            in_stage(collectives, widths)(*args)
            if collectives is not leader.collectives:
                time.sleep(0.03)

        return move

    def follow(rank):
        time.sleep(0.1)
        rank.prepare_step(step)(None, None)

    def pools():
        return [rank.cache.data[:2].clone().view(torch.uint8) for rank in ranks]

    monkeypatch.setattr(Collectives, "in_stage", gather_and_dawdle)
    settings, links = engine_settings(model, parallel=parallel), open_links(parallel, range(parallel.ranks))
    ranks = [Rank(settings, 1, rank, Collectives(settings, rank, own)) for rank, own in links.items()]
    leader = ranks[parallel.leader]
    for rank in ranks:
        rank.collectives.connect()
        rank.batch.update(step)
    with ThreadPoolExecutor(len(ranks)) as threads:
        list(threads.map(lambda rank: rank.warm_up(1), ranks))
        blank = pools()
        following = threads.map(follow, [rank for rank in ranks if rank is not leader])
        assert leader.prepare_step(step)(torch.empty(1, leader.config.vocab_size), None) == 0
        when_offered = pools()
        list(following)
    assert not any(map(torch.equal, blank, pools()))
    assert all(map(torch.equal, when_offered, pools()))
