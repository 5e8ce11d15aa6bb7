"""What tiers save and give back, with the real engine around a fake model."""

import random

import pytest

from baton.engine.chunk_budget import Pacing
from baton.engine.request_state import RequestStatus
from baton.engine.step_times import StepTimes
from baton.kv_cache.host_tier import HostStore
from baton.protocol.request import DISK, HOST, tokens_by_source
from baton.protocol.step_costs import StepCosts
from tests.engine.harness import Harness
from tests.support.fake_model import BLOCK, HYBRID, LAYOUTS, TWO_WINDOWS, expected_tokens, random_request
from tests.support.fake_tiers import FakeFolder, run_copy

PROMPT = [1 + position % 47 for position in range(30)]
EVERY_LAYOUT = [*LAYOUTS, TWO_WINDOWS, HYBRID]
MILLISECOND_A_TOKEN = StepCosts([(1, 0.001), (9, 0.009)], [(1, 0.001), (9, 0.009)], 0, 0)


class Tiered(Harness):
    """Its copies end when the test lets them, on a clock that the test moves."""

    def __init__(self, layout=LAYOUTS[0], folder=None, host_blocks=0, **changes):
        super().__init__(layout, **changes)
        self.folder, self.copies, self.now, self._slots = folder, {}, 0.0, {}
        self.loop.clock = lambda: self.now
        for store in filter(None, [host_blocks and HostStore(host_blocks, 1), folder]):
            self.kv.add_tier([store], self)

    def start_copy(self, copy, on_end):
        self.copies[copy] = on_end

    def abandon_copy(self, copy):
        self.copies.pop(copy)({})

    def end_copies(self):
        for copy in list(self.copies):
            self.copies.pop(copy)(run_copy(copy, self.model.memory, self._slots, self.folder))

    def drain(self, seconds_a_step=0.0):
        for _ in range(1000):
            self.step()
            if not (self.req_states or self.copies or any(tier.is_saving for tier in self.kv.tiers)):
                assert not self.kv.reserved_blocks
                return
            self.now += seconds_a_step
            self.end_copies()
        raise AssertionError("stuck")

    def hits(self, prompt, seconds_a_step=0.0, **options):
        """Runs a request alone, checks its tokens, and returns where its cached ones came from."""
        self.tokens.clear()
        req_state = self.submit("alone", prompt, 3, **options)
        self.drain(seconds_a_step)
        assert self.tokens["alone"][0] == expected_tokens(req_state.request)[0]
        return tokens_by_source(req_state.cached_tokens, req_state.cache_loads)


def filled_folder(layout=LAYOUTS[0], prompt=PROMPT):
    folder = FakeFolder(1000)
    assert not Tiered(layout, folder).hits(prompt)
    return folder


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_a_new_engine_loads_what_another_saved_and_then_has_it_in_its_pool(layout):
    engine = Tiered(layout, filled_folder(layout))
    assert [engine.hits(PROMPT).keys(), engine.hits(PROMPT).keys()] == [{DISK}, {"pool"}]
    assert Tiered(layout, engine.folder).hits(PROMPT) == {DISK: 28}
    assert not engine.hits(PROMPT, salt="another tenant")


def test_only_the_blocks_of_the_last_window_are_loaded():
    engine = Tiered(LAYOUTS[1], filled_folder(LAYOUTS[1]))
    assert engine.hits(PROMPT) == {DISK: 28} and engine.loader.loaded_bytes[DISK] == 2 * engine.layout.block_bytes


def test_the_pool_and_each_tier_give_what_those_before_them_lack():
    engine = Tiered(folder=filled_folder(), host_blocks=100, num_blocks=12)
    folder = engine.kv.managers[0].tiers.pop()
    engine.hits(PROMPT[:17])
    engine.hits([7] * 44)
    engine.hits(PROMPT[:5])
    engine.kv.managers[0].tiers.append(folder)
    assert engine.hits(PROMPT) == {"pool": 4, HOST: 12, DISK: 12}


def test_a_host_tier_smaller_than_the_pool_adds_to_it():
    engine, prompts = Tiered(host_blocks=32, num_blocks=40), [[token] * 13 for token in range(1, 19)]
    assert not any(engine.hits(prompt) for prompt in prompts)
    assert sum(engine.hits(prompts[2]).values()) == 12 and engine.loader.loaded_bytes[HOST]
    roomy = Tiered(host_blocks=32, num_blocks=4000)
    assert not roomy.hits(PROMPT) and not roomy.kv.tiers[0].saved_blocks


def test_a_full_tier_evicts_the_end_of_the_prefix_that_was_used_longest_ago():
    engine = Tiered(folder=FakeFolder(12))
    for prompt in PROMPT, [9] * 30:
        engine.hits(prompt)
    assert Tiered(folder=engine.folder).hits(PROMPT) == {DISK: 4 * BLOCK}


@pytest.mark.parametrize("layout", [LAYOUTS[0], TWO_WINDOWS])
def test_a_prompt_that_is_longer_than_the_tier_keeps_its_start(layout):
    keys = {"num_blocks": 120 * layout.groups, "max_num_tokens": 16}
    prompt, folder = PROMPT * 12, FakeFolder(20 * layout.groups)
    Tiered(layout, folder, **keys).hits(prompt)
    assert [Tiered(layout, folder, **keys).hits(prompt) for _ in range(2)] == [{DISK: 20 * BLOCK}] * 2


def test_a_tier_that_never_answers_delays_no_step_and_its_queue_is_bounded():
    engine = Tiered(folder=FakeFolder(1000), num_blocks=12)
    for number in range(60):
        engine.submit(str(number), [1 + number % 40] * 30, 2)
        Harness.drain(engine)
    (tier,) = engine.kv.tiers
    assert len(engine.copies) == 1 and tier.skipped_blocks and tier._queued_keys <= 16 * 12
    engine.drain()
    assert sum(Tiered(folder=engine.folder).hits([20] * 30).values()) == 28
    assert not Tiered(folder=engine.folder).hits([1] * 30), "its blocks were reused while they were being saved"


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_lost_blocks_are_counted_computed_and_saved_again(layout):
    folder = filled_folder(layout)
    folder.files.clear()
    assert not Tiered(layout, folder).hits(PROMPT) and folder.faults.counts["corrupt"] > 1
    assert Tiered(layout, folder).hits(PROMPT).keys() == {DISK}


def test_a_cancelled_requests_blocks_stay_out_of_the_pool_until_their_load_ends():
    engine = Tiered(folder=filled_folder())
    engine.abandon_copy = lambda copy: None
    assert engine.submit("a", PROMPT).status is RequestStatus.WAITING and not engine.step()
    engine.cancel("a")
    assert not engine.step() and engine.kv.reserved_blocks
    engine.drain()
    assert not engine.kv.cached_blocks


def test_a_tier_is_used_while_it_is_faster_than_computing_and_is_tried_again_later():
    engine = Tiered(folder=filled_folder(), pacing=Pacing(StepTimes(MILLISECOND_A_TOKEN)))

    def hits(seconds_a_load):
        engine.kv.managers[0].index.clear()
        return engine.hits(PROMPT, seconds_a_load)

    assert hits(0.01) == hits(0.01) == hits(0.4) == {DISK: 28}
    assert not hits(0.01)
    engine.now += 300
    assert hits(0.01) == {DISK: 28}


def test_a_load_that_hangs_is_given_up_even_in_a_pool_with_room_for_one_request():
    engine = Tiered(folder=filled_folder(), pacing=Pacing(StepTimes(MILLISECOND_A_TOKEN)), num_blocks=9)
    req_state = engine.submit("a", PROMPT, 3)
    assert not engine.step() and req_state.status is RequestStatus.RECEIVING
    engine.now += 1
    engine.step()
    Harness.drain(engine)
    assert engine.tokens["a"][0] == expected_tokens(req_state.request)[0]
    assert engine.folder.faults.counts == {"timeout": 1} and engine.prompt_tokens_computed == 30


@pytest.mark.parametrize("layout", EVERY_LAYOUT)
def test_a_reset_leaves_nothing_even_of_a_running_request_or_a_save_under_way(layout):
    engine, problems = Tiered(layout, filled_folder(layout, [5] * 30), host_blocks=9000), []
    req_state = engine.submit("a", PROMPT, 20)
    while not engine.copies:
        engine.step()
    engine.reset_cache(problems.append)
    engine.drain()
    assert problems == [None] and engine.tokens["a"][0] == expected_tokens(req_state.request)[0]
    assert not (engine.kv.cached_blocks or engine.kv.routing_keys.held or any(t.store.held for t in engine.kv.tiers))


@pytest.mark.parametrize("seed", range(15))
def test_random_requests_get_their_own_tokens_through_small_tiers(seed):
    rng, layout, requests = random.Random(seed), EVERY_LAYOUT[seed % 5], []
    blocks = 45 * layout.groups + 5 * layout.state_blocks()
    engine = Tiered(layout, FakeFolder(2 * blocks), blocks, num_blocks=blocks, max_num_tokens=8, max_cached_prompts=1)
    while len(requests) < 40 or engine.req_states:
        if len(requests) < 40 and rng.random() < 0.15:
            requests.append(random_request(rng, str(len(requests)), requests))
            engine.add(requests[-1])
        engine.step()
        if rng.random() < 0.5:
            engine.end_copies()
    assert (engine.loader.loaded_bytes or layout.state) and not engine.kv.reserved_blocks  # a state seldom hits
    for request in requests:
        assert [tokens for _, tokens in sorted(engine.tokens[request.id].items())] == expected_tokens(request)


def test_a_load_saves_nothing_where_a_longer_step_was_measured_as_no_slower():
    loader, flat = Tiered(host_blocks=8).loader, [(1, 0.001), (4, 0.005), (8, 0.005)]
    loader.times = StepTimes(StepCosts(flat, flat, 0, 0))
    assert loader.relative_costs() == {HOST: 1.0}
