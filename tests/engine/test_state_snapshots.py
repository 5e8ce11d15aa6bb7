"""Where a model with recurrent state hits the prefix cache, and how much room that takes."""

import pytest

from baton.protocol.request import Request, Sampling
from baton.runner.settings import SpeculationSettings
from tests.support.families import write_family
from tests.support.in_process import generate, load_executor, run_engine
from tests.support.tiny_model import some_tokens

POOL = {"tokens_per_block": 16, "num_blocks": 2000}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("hybrid"), "granite_hybrid")


def request(name, prompt, max_tokens=1):
    return Request(name, prompt, Sampling(max_tokens, 1.0, ignore_eos=True, logprobs=1))


def recomputed(model, first, second, **changes):
    """Returns how many tokens of the second request's prompt are computed. Its answer must be that of no cache."""
    found, engine = run_engine(model, [[first], [second]], **POOL | changes)
    assert found[second.id] == generate(model, [second], reuses_blocks=False)[second.id]
    return engine.prompt_tokens_computed - len(first.prompt)


@pytest.mark.parametrize("answer_tokens", [1, 11, 12, 13, 19, 20, 21, 75])
def test_the_next_turn_recomputes_at_most_two_blocks_even_if_the_answers_end_is_rewritten(hybrid, answer_tokens):
    first = request("first", some_tokens(100), answer_tokens)
    chat = first.prompt + [token.id for token in generate(hybrid, [first])["first"]]
    for kept in chat, chat[:-6]:
        assert recomputed(hybrid, first, request("second", [*kept, 1, 2, 3])) - 3 <= 2 * 16


def test_a_template_that_drops_the_answer_still_finds_the_end_of_the_prompt(hybrid):
    first = request("first", some_tokens(200), 100)
    assert recomputed(hybrid, first, request("second", [*first.prompt[:-4], 1, 2, 3])) == 199 - 192


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({}, 256),
        ({"state_snapshot_interval": 60}, 384),
        ({"state_snapshot_interval": 0}, 0),
        ({"state_snapshot_fraction": 0}, 0),
    ],
    ids=str,
)
def test_a_prompt_that_parts_from_another_finds_the_last_snapshot_before_that(hybrid, changes, found):
    stem = some_tokens(400)
    first, second = request("first", stem + some_tokens(100, 1)), request("second", [*stem, 1])
    assert recomputed(hybrid, first, second, **changes) == 401 - found


def test_snapshots_keep_to_their_share_of_the_pool_and_the_newest_stay(hybrid):
    prompts = [some_tokens(50, seed) for seed in range(30)]
    rounds = [[request(str(at), prompt)] for at, prompt in enumerate([*prompts, prompts[-1], prompts[0]])]
    _, engine = run_engine(hybrid, rounds, **POOL, state_snapshot_fraction=0.1)
    assert engine.prompt_tokens_computed == 30 * 50 + (50 - 32) + 50
    of_kv = engine.layout.groups * 30 * engine.layout.logical_blocks_for(50)
    assert 200 - 2 * engine.layout.state_blocks() < engine.kv.cached_blocks and engine.kv.cached_blocks <= 200 + of_kv


def test_a_shared_system_prompt_is_found_to_its_last_block_from_the_third_request_on(hybrid):
    requests = [request(str(user), some_tokens(700) + some_tokens(90, 1 + user)) for user in range(3)]
    found, engine = run_engine(hybrid, [[each] for each in requests], **POOL)
    assert engine.prompt_tokens_computed == 3 * 790 - 512 - 700 // 16 * 16
    assert found == generate(hybrid, requests, reuses_blocks=False, **POOL)


def test_a_long_prompts_unused_snapshots_do_not_push_out_a_prefix_that_is_reused(hybrid):
    short, long = some_tokens(100), some_tokens(900, 1)
    rounds = [[request(str(at), prompt)] for at, prompt in enumerate([short, short, long, short])]
    state_blocks = load_executor(hybrid, **POOL).layout.state_blocks()
    pool = {"num_blocks": 70 + 6 * state_blocks, "state_snapshot_fraction": 1.0, "state_snapshot_interval": 64}
    _, engine = run_engine(hybrid, rounds, **POOL | pool, max_num_tokens=64)
    assert engine.prompt_tokens_computed == 100 + 20 + 900 + 20


def test_a_recurrent_draft_model_has_a_state_for_each_of_several_sequences(hybrid, tiny):
    requests, drafts = (
        [request(str(at), some_tokens(9, at), 9) for at in range(6)],
        SpeculationSettings("DraftTarget", 2, str(hybrid), adapts=False),
    )
    small, large = (run_engine(tiny, [requests], speculation=drafts, num_blocks=blocks)[1] for blocks in (6, 2000))
    assert small.draft_tokens == large.draft_tokens > 0
