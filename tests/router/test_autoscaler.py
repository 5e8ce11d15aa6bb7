"""The autoscaler and the coordinator, in a closed loop with a model of a cluster's queues."""

import random
from collections import Counter

import pytest

from baton.errors import RequestError
from baton.router.scaling.coordinator import Coordinator
from baton.router.scaling.members import Change, Member, Membership
from baton.router.scaling.samples import LoadSample, merged
from baton.router.settings import Autoscaling, Role

C, G = frozenset([Role.CONTEXT]), frozenset([Role.GENERATION])
TICK, BATCH_SLOTS, START_SECONDS = 0.5, 16, 15


class Model:
    """Loads are in workers' worth: at 1, one worker of that role only just meets its target."""

    def __init__(self, contexts, generations, seed=0, **keys):
        members = {f"w{index}": Member(roles) for index, roles in enumerate([C] * contexts + [G] * generations)}
        self.coordinator = Coordinator(members, Autoscaling(2.0, 0.1, **keys), starts_instances=True)
        self.rng, self.now, self.backlog, self.changes = random.Random(seed), 0.0, 0.0, []
        self.ready_at = dict.fromkeys(members, 0.0)

    def workers(self, roles):
        members = self.coordinator.membership.members
        return [name for name, each in members.items() if each.roles == roles and self.ready_at[name] <= self.now]

    @property
    def ratio(self):
        return len(self.workers(C)), len(self.workers(G))

    def gap(self, streams_each):
        return 0.02 + 0.08 * streams_each / 10

    def sample(self, prefill, decode):
        contexts, generations, sample = self.workers(C), self.workers(G), LoadSample()
        sample.batch_slots = dict.fromkeys(contexts + generations, BATCH_SLOTS)
        arrived = prefill * TICK * self.rng.expovariate(1)
        busy = min(1, (self.backlog + arrived) / (TICK * len(contexts)))
        self.backlog = min(30, max(0, self.backlog + arrived - TICK * len(contexts)))  # beyond that, clients give up
        sample.longest_wait = self.backlog / len(contexts)
        for name in contexts:
            sample.prefilling[name] = (self.rng.random() < busy) + int(2 * sample.longest_wait)
        each = 10 * decode * self.rng.uniform(0.7, 1.3) / len(generations)
        sample.decoding = Counter(dict.fromkeys(generations, round(each)))
        sample.gaps, sample.gap_seconds = 50, 50 * self.gap(each)
        return sample

    def run(self, seconds, prefill, decode):
        for _ in range(int(seconds / TICK)):
            self.now, known = self.now + TICK, self.coordinator.membership
            membership = self.coordinator.sync("router", known, self.sample(prefill, decode), self.now)
            self.changes += [self.now] * (membership.version != known.version)
            self.ready_at = {name: self.ready_at.get(name, self.now + START_SECONDS) for name in membership.members}
        return self.ratio


@pytest.mark.parametrize("seed", range(3))
def test_roles_follow_a_swing_with_no_change_to_spare(seed):
    model = Model(2, 2, seed)
    assert model.run(300, prefill=2.5, decode=0.4) == (3, 1)
    assert model.run(300, prefill=0.4, decode=2.5) == (1, 3)
    assert len(model.changes) == 3


@pytest.mark.parametrize("prefill", [0, 0.9, 1.1, 1.5, 2.1, 9])
@pytest.mark.parametrize("decode", [0, 0.8, 1, 2.1, 9])
def test_no_steady_load_makes_it_flap(prefill, decode):
    model = Model(2, 2)
    model.run(900, prefill, decode)
    assert len(model.changes) <= 1


def test_a_burst_that_is_shorter_than_the_window_changes_nothing():
    model = Model(2, 2)
    for _ in range(20):
        model.run(5, prefill=0.1, decode=4)
        model.run(20, prefill=0.1, decode=0.5)
    assert model.changes == []


def test_a_load_that_swings_as_fast_as_it_can_follow_is_followed_ever_less():
    model = Model(1, 2)
    for _ in range(30):
        model.run(20, prefill=1.6, decode=0.2)
        model.run(40, prefill=0.05, decode=1.6)
    assert 4 < len(model.changes) < 15  # of 60 swings


def test_the_least_of_each_role_is_kept():
    assert Model(2, 3, min_generation_instances=2).run(300, prefill=9, decode=0) == (3, 2)
    assert Model(3, 2, min_context_instances=2).run(300, prefill=0, decode=9) == (2, 3)


def test_instances_are_added_one_at_a_time_up_to_the_limit_and_removed_once_the_load_has_fallen():
    model = Model(1, 1, max_instances=5)
    assert model.run(400, prefill=1.2, decode=1.5) == (2, 2) and len(model.changes) == 2
    assert sum(model.run(400, prefill=9, decode=9)) == 5
    assert sum(model.run(100, prefill=0, decode=0)) == 5
    assert model.run(900, prefill=0, decode=0) == (1, 1) and list(model.ready_at) == ["w0", "w1"]


@pytest.mark.parametrize("decode", [0.9, 1.05, 1.2, 1.9, 2.1])
def test_a_load_on_the_edge_does_not_add_and_remove_in_turn(decode):
    model = Model(1, 1, max_instances=5)
    assert sum(model.run(1000, 0.2, decode)) == 2 + len(model.changes)


def test_an_instance_that_finds_no_room_is_asked_for_once_and_given_up_in_the_end():
    model = Model(1, 1, max_instances=5)
    model.ready_at["added-0"] = float("inf")
    model.run(10.5, prefill=0, decode=3)
    model.ready_at["added-0"] = float("inf")
    model.run(300, prefill=0, decode=3)
    assert list(model.ready_at) == ["w0", "w1", "added-0"]
    model.run(30, prefill=0, decode=0)
    assert list(model.ready_at) == ["w0", "w1"]


def test_a_prompt_that_is_slow_by_itself_calls_for_no_worker():
    model = Model(1, 3)
    lone = LoadSample(dict.fromkeys(model.ready_at, BATCH_SLOTS), Counter(w0=1), longest_wait=60)
    model.sample = lambda *_: lone
    assert model.run(100, 0, 0) == (1, 3)


def test_routers_loads_are_added_up_and_a_new_coordinator_learns_from_them():
    one, other = (LoadSample({"w": 4}, decoding=Counter(w=n), longest_wait=n, gaps=n) for n in (1, 2))
    assert merged([one, other]) == LoadSample({"w": 4}, decoding=Counter(w=3), longest_wait=2, gaps=3)
    members = {"a": Member(C), "b": Member(G)}
    known = Coordinator(members, None, True).change(Membership(members), Change("start", roles=G), 0)
    after = Coordinator(members, None, True).change(known, Change("start", roles=C), 0)
    assert (after.version, list(after.members)) == (2, ["a", "b", "added-0", "added-1"])
    with pytest.raises(RequestError, match="max_instances"):
        Coordinator(members, Autoscaling(1, 1, max_instances=4), True).change(after, Change("start", roles=C), 0)


@pytest.mark.parametrize("ticks_per_token", [2, 7, 1000])
def test_streams_whose_tokens_are_rarer_than_samples_count_as_slow(ticks_per_token):
    class Crawling(Model):
        def sample(self, prefill, decode):
            sample = super().sample(prefill, decode)
            sample.gaps = 5 * (round(self.now / TICK) % ticks_per_token == 0)
            sample.gap_seconds = sample.gaps * ticks_per_token * TICK
            return sample

    assert Crawling(2, 1).run(15, 0.0, 0.5) == (1, 2)


def test_beam_searches_do_not_count_as_slow_for_giving_no_token_before_their_end():
    model = Model(2, 1)
    model.sample = lambda *_: merged(
        [LoadSample(dict.fromkeys(model.ready_at, BATCH_SLOTS), decoding=Counter(w2=4), searching=4)]
    )
    assert model.run(60, 0, 0) == (2, 1)
