"""Checks of recurrent state that every back end must pass."""

import itertools

import torch

from baton.kernels.interface import TokenSpan
from baton.kv_cache.span_state import SpanState
from tests.support.tiny_model import some_tokens

DRAFTS = 3


def assert_drafts_roll_back_and_snapshots_resume(executor, length, is_same=torch.equal):
    """Every way through a sequence gives the logits of one pass over it. The pool begins as NaN."""
    layout, tokens, size = executor.layout, some_tokens(length), executor.layout.state_blocks(DRAFTS)
    table = range(layout.logical_blocks_for(length + DRAFTS) * layout.groups)
    own, early, late = (list(range(len(table) + at, len(table) + 3 * size, 3))[::-1] for at in range(3))
    executor.cache.data.view(torch.int16).fill_(-1)

    def run(ids, start, state):
        return executor.forward([TokenSpan(ids, start, table, len(ids), state=state)]).cpu().clone()

    snapshots = [(1, early[: layout.state_blocks()]), (length - 2, late[: layout.state_blocks()])]
    whole = run(tokens, 0, SpanState(own, 0, length, snapshots))
    assert whole.isfinite().all()
    assert is_same(run(tokens[-2:], length - 2, SpanState(late, length - 2, length)), whole[-2:])

    held = start = 1
    for accepted in itertools.cycle([2, 0, DRAFTS, 1]):
        if not (right := tokens[start : start + 1 + accepted]):
            break
        logits = run(right + [7] * (1 + DRAFTS - len(right)), start, SpanState(early, held, start + 1))
        assert is_same(logits[: len(right)], whole[start : start + len(right)]), start
        held, start = start + 1, start + len(right)
