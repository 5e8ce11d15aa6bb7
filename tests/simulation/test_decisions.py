"""What the router decides, on the simulated clock."""

import contextlib
import itertools
from dataclasses import replace

import pytest

from baton.errors import Overloaded
from baton.protocol import messages as m
from baton.protocol.request import Failure, Request, Sampling
from baton.router.admission import check_length, check_wait
from baton.router.backlog import Backlog
from baton.router.lifecycle import WORKER_WAIT_SECONDS
from baton.router.settings import PHASES, RouterSettings, Routing
from baton.router.state import RequestStage
from baton.worker import core, registration
from tests.simulation.scenario import C, G, assert_answered, audit, settle
from tests.simulation.world import World
from tests.support.fake_model import expected_tokens


class Cluster(World):
    def __init__(self, roles, routing=None, engine=None, **router):
        router = RouterSettings(dict.fromkeys(PHASES, routing or Routing()), **{"lend_idle_workers": False, **router})
        super().__init__(0, roles, router=router, **{"num_blocks": 400, **(engine or {})})
        self.lifecycle.workers = dict(sorted(self.lifecycle.workers.items()))  # as if they had joined in order
        self.answers = []

    def ask(self, prompt, max_tokens=2, salt=""):
        """The prompt's last token is changed until the answer runs to its full length."""
        name = f"r{len(self.answers)}"
        requests = (Request(name, [*prompt, last], Sampling(max_tokens), cache_salt=salt) for last in range(50))
        request, received = next(each for each in requests if len(expected_tokens(each)[0]) == max_tokens), []
        self.answers.append((request, received))
        return self.submit(request, received.append)

    def prefiller(self, *request, **options):
        return self.ask(*request, **options).route.prefiller.peer.id[:2]

    def finish(self):
        settle(self)
        for answer in self.answers:
            assert_answered(*answer)
        audit(self)

    def counts(self, key):
        return [getattr(self.workers[name].core.load(), key) for name in sorted(self.workers)]


def test_round_robin_takes_turns_whatever_the_load():
    cluster = Cluster([[C], [C], [C], [G]], Routing("round_robin"))
    assert [cluster.prefiller([1] * length) for length in (60, 1, 1, 60, 1, 1)] == ["w0", "w1", "w2"] * 2


@pytest.mark.parametrize(
    ("use_tokens", "chosen"), [(False, ["w0", "w1", "w0", "w1"]), (True, ["w0", "w1", "w1", "w1"])]
)
def test_load_balancing_counts_requests_or_tokens(use_tokens, chosen):
    cluster = Cluster([[C], [C], [G]], Routing("load_balancing", use_tokens))
    assert [cluster.prefiller([1] * length) for length in (60, 5, 5, 5)] == chosen


def test_a_prompt_goes_where_its_prefix_is_cached_or_about_to_be():
    cluster = Cluster([[C], [C], [G]])
    assert [cluster.prefiller([stem] * 40) for stem in (1, 1, 2, 2)] == ["w0", "w0", "w1", "w1"]
    cluster.finish()
    assert [cluster.prefiller([stem] * 40) for stem in (2, 2, 1)] == ["w1", "w1", "w0"]
    cluster.finish()
    assert cluster.prefiller([1] * 40, salt="another tenant") == "w1"  # only its turn counts


def test_a_long_queue_outweighs_a_cached_prefix():
    cluster = Cluster([[C], [C], [G]])
    chosen = [cluster.prefiller([1] * 12 + [2 + index] * 30) for index in range(6)]
    assert chosen[0] == "w0" and "w1" in chosen


def test_an_evicted_prefix_attracts_nothing_and_a_new_session_learns_the_cache():
    cluster = Cluster([[G]], engine={"num_blocks": 24})
    first = cluster.ask([1] * 40)
    cluster.finish()
    cluster.registry.end(*cluster.registry.sessions.values(), cluster.now)
    cluster.finish()
    (worker,) = cluster.lifecycle.workers.values()
    first.generated = {0: []}
    assert first.uncached_on(worker) == 1
    cluster.ask([2] * 90)
    cluster.finish()
    assert first.uncached_on(worker) > 36


def test_a_prompt_with_little_uncached_is_prefilled_where_it_is_decoded():
    cluster = Cluster([[C], [G], [G]], max_local_prefill_length=10)
    assert [cluster.prefiller([1] * length) for length in (9, 10)] == ["w1", "w0"]
    home = cluster.ask([2] * 80).route.generation.peer.id[:2]
    cluster.finish()
    assert cluster.prefiller([2] * 80 + [3] * 5) == home
    assert cluster.prefiller([2] * 80 + [3] * 20) == "w0"
    cluster.finish()


@pytest.mark.parametrize("lends", [False, True])
def test_an_idle_generation_worker_takes_prompts(lends):
    cluster = Cluster([[C], [G]], lend_idle_workers=lends)
    for stem in range(1, 21):
        cluster.ask([stem] * 89)
    cluster.finish()
    context, generation = cluster.counts("prompt_tokens_computed")
    assert context + generation == pytest.approx(20 * 90, abs=9)  # a move may throw one step's work away
    assert (generation > 0.35 * 20 * 90) if lends else (generation == 0)


def test_an_idle_context_worker_takes_streams_with_their_kv_and_gives_them_back():
    cluster = Cluster([[C], [G]], lend_idle_workers=True, engine={"max_batch_size": 8})
    streams = []
    for stem in range(1, 5):
        streams.append(cluster.ask([stem] * 7, 100))
        cluster.run_for(0.25)
    assert sorted(routed.route.generation.peer.id[:2] for routed in streams) == ["w0", "w0", "w1", "w1"]
    cluster.ask([9] * 200)
    cluster.run_for(0.3)
    assert [routed.route.generation.peer.id[:2] for routed in streams] == ["w1"] * 4
    cluster.finish()
    assert sum(cluster.counts("prompt_tokens_computed")) == 4 * 8 + 201
    assert max(routed.attempt for routed in streams) <= 6  # lent and returned at most once for each later prompt


def test_a_draining_worker_passes_its_streams_on_with_no_recompute_and_then_exits():
    cluster = Cluster([[C], [G], [G]])
    for stem in range(1, 5):
        cluster.ask([stem] * 20, 80)
    cluster.run_for(1)
    drained = cluster.workers["w1"]
    cluster.drain("w1")
    cluster.run_for(0.5)
    assert not drained.is_alive and len(cluster.lifecycle.routed_requests) == 4
    cluster.finish()
    assert (cluster.lifecycle.moves, cluster.lifecycle.failovers) == (2, 0)
    assert sum(worker.core.load().prompt_tokens_computed for worker in cluster.workers_by_id.values()) == 4 * 21


def test_the_only_worker_finishes_its_streams_before_it_exits():
    cluster = Cluster([[G]])
    cluster.ask([1] * 20, 80)
    cluster.drain("w0")
    cluster.finish()
    assert (cluster.deaths, cluster.lifecycle.failovers) == (1, 0)


def test_a_request_waits_for_the_only_worker_to_come_back_but_not_for_ever():
    cluster = Cluster([[G]])
    cluster.ask([1] * 20, 80)
    cluster.run_for(0.5)
    cluster.kill("w0")
    cluster.finish()
    cluster.ask([1] * 20, 80)
    cluster.cut_off("w0", 10_000)
    cluster.run_for(WORKER_WAIT_SECONDS + 15)
    (ending,) = cluster.answers[-1][1]
    assert ending.status == 503


@pytest.mark.parametrize("roles", [[[G]], [[C], [G]], [[C], [C], [G], [G]]], ids=len)
@pytest.mark.parametrize("max_retries", [1, 2, 4])
@pytest.mark.parametrize(("lends", "mates"), [(False, 4), (True, 4), (True, 9), (True, 15)])
def test_a_request_that_kills_workers_fails_alone(roles, max_retries, lends, mates):
    cluster = Cluster(roles, max_retries=max_retries, lend_idle_workers=lends)
    for stem in range(10, 10 + mates):
        cluster.ask([stem] * 20, 100)
    cluster.run_for(0.5)
    cluster.poison = cluster.ask([9] * 20, 100).request.id
    _, received = cluster.answers.pop()
    cluster.finish()
    (ending,) = received
    assert isinstance(ending, Failure) and "max_retries" in ending.message
    assert 0 <= cluster.deaths - (max_retries + 1) <= lends  # a loan may take it off a step that is already running


@pytest.mark.parametrize("fault", ["kill", "cut_off"])
def test_workers_that_are_lost_together_cost_a_request_one_retry(fault):
    cluster = Cluster([[C], [G], [G], [G]], max_retries=1)
    for stem in range(1, 10):
        cluster.ask([stem] * 5, 80)
    cluster.run_for(1)
    for name in ("w1", "w2", "w3"):
        cluster.kill(name) if fault == "kill" else cluster.cut_off(name, 20)
    cluster.finish()
    assert cluster.lifecycle.failovers == 9


def test_a_beam_search_starts_over_if_its_worker_is_lost_amid_its_answers(monkeypatch):
    monkeypatch.setattr(registration, "_TOKENS_PER_REPORT", 1)
    cluster = Cluster([[G], [G]])
    request, received = Request("beams", [3, 4], Sampling(12, n=2, beam_width=3)), []
    cluster.answers.append((request, received))
    routed = cluster.submit(request, received.append)
    while not routed.has_tokens:
        cluster.clock.advance()
    (session,) = [each for each in cluster.registry.sessions.values() if each.worker is routed.route.generation]
    cluster.registry.end(session, cluster.now)
    cluster.finish()
    assert cluster.lifecycle.failovers == 1


def test_a_stand_in_gives_its_streams_back_and_a_queue_keeps_its_order():
    cluster, ended = Cluster([[C], [G]], engine={"max_batch_size": 2}), []
    streams = [cluster.ask([stem] * 5, 150) for stem in (3, 4)]
    cluster.run_for(0.3)
    cluster.kill("w1")
    cluster.run_for(3.6)
    assert [routed.route.generation.peer.id for routed in streams] == ["w1.2"] * 2
    cluster.finish()
    for index in range(20):
        cluster.submit(Request(f"q{index}", [index + 3] * 9, Sampling(1)), lambda _, index=index: ended.append(index))
    cluster.kill("w0")
    cluster.finish()
    assert ended == list(range(20))


def test_a_slow_spell_is_forgotten_after_a_quiet_one():
    backlog = Backlog()
    backlog.change(20, 0)
    backlog.change(-20, 20, is_progress=True)
    backlog.change(100, 50)
    assert backlog.wait_seconds(50.1) == pytest.approx(0.1)


def test_a_stand_in_that_is_too_small_does_not_end_a_stream():
    cluster = Cluster([[C], [G]])
    cluster.ask([1] * 20, 80)
    cluster.run_for(0.5)
    cluster.workers["w0"].core.engine.longest_request = 30
    cluster.kill("w1")
    cluster.finish()


def test_a_freeze_is_noticed_within_ten_seconds_and_a_paused_router_blames_no_one():
    cluster = Cluster([[C], [G]])
    cluster.run_for(0.9)
    cluster.freeze("w1", 60)
    cluster.run_for(6)
    assert len(cluster.lifecycle.workers) == 2
    cluster.run_for(4)
    assert list(cluster.lifecycle.workers) == ["w0.0"]
    cluster.registry.tick(cluster.now + 100)
    assert list(cluster.lifecycle.workers) == ["w0.0"]


def test_what_a_worker_says_after_it_was_given_up_is_ignored():
    cluster = Cluster([[G], [G]])
    routed = cluster.ask([1] * 20, 80)
    session = cluster.registry.sessions[routed.route.generation.peer.id]
    cluster.registry.end(session, cluster.now)
    late = m.Report(session.reports + 1, failures=[Failure(routed.wire_id, "late", 500)])
    cluster.registry.on_message(session, late, cluster.now)
    cluster.finish()


@pytest.mark.parametrize("local", [0, 100])
def test_at_five_times_capacity_the_admitted_wait_no_longer_than_the_limit(local):
    """A step of 9 tokens takes 25 ms, so a prompt of 36 takes 0.1 s."""
    cluster, waits, refusals = Cluster([[C], [G]], max_queue_seconds=1, max_local_prefill_length=local), [], []
    for index in range(1500):
        try:
            request, began = Request(str(index), [1] * 36, Sampling(2), cache_salt=str(index)), cluster.now
            check_wait(cluster.lifecycle, RouterSettings(max_queue_seconds=1), request, cluster.now)
            cluster.submit(request, lambda token, began=began: token.index or waits.append(cluster.now - began))
        except Overloaded as refusal:
            refusals.append(refusal.retry_seconds)
        cluster.run_for(0.02)
    assert len(waits) > 0.85 * 300 and max(waits) < 1.5 and min(refusals) > 0
    cluster.finish()
    assert sum(cluster.counts("prompt_tokens_computed")) == 36 * (1500 - len(refusals))


def test_queues_have_a_length_limit(monkeypatch):
    cluster, settings = Cluster([[C], [G]]), RouterSettings(max_queued_requests=3)
    check_length(cluster.lifecycle, settings, 10, cluster.now)
    cluster.ask([1]), cluster.ask([2])
    check_length(cluster.lifecycle, settings, 1, cluster.now)
    with pytest.raises(Overloaded, match="max_queued_requests"):
        check_length(cluster.lifecycle, settings, 2, cluster.now)
    monkeypatch.setattr(core, "MAX_REQUESTS", 2)
    cluster.ask([3])
    _, received = cluster.answers.pop()
    cluster.finish()
    assert [ending.status for ending in received] == [429]


def test_a_flood_gets_the_refusals_and_another_client_does_not():
    cluster, settings = Cluster([[C], [G]]), RouterSettings(max_queued_requests=40, max_queue_seconds=0.5)
    flood = [Request(str(index), [1] * 36, Sampling(2), cache_salt=str(index), address="a") for index in range(46)]
    for request in flood[1:]:
        cluster.submit(request)
    cluster.run_for(0.4)
    with pytest.raises(Overloaded, match="max_queued_requests"):
        check_length(cluster.lifecycle, settings, 1, cluster.now, "a")
    with pytest.raises(Overloaded, match="max_queue_seconds"):
        check_wait(cluster.lifecycle, settings, flood[0], cluster.now)
    check_wait(cluster.lifecycle, settings, replace(flood[0], priority=-1), cluster.now)
    check_wait(cluster.lifecycle, settings, other := replace(flood[0], address="b"), cluster.now)
    check_length(cluster.lifecycle, settings, 15, cluster.now, "b")
    with pytest.raises(Overloaded):
        check_length(cluster.lifecycle, settings, 21, cluster.now, "b")
    routed = cluster.submit(other)
    cluster.run_for(0.5)
    assert routed.stage is RequestStage.ENDED and cluster.lifecycle.queued > 25


@pytest.mark.parametrize(("addresses", "users", "queued"), [(1, 99, 16), (9, 1, 24 + 6)])
def test_neither_many_users_at_one_address_nor_many_floods_shut_a_newcomer_out(addresses, users, queued):
    cluster, settings = Cluster([[C], [G]]), RouterSettings(max_queued_requests=16)
    for address, index in itertools.product(map(str, range(addresses)), range(40)):
        with contextlib.suppress(Overloaded):
            check_length(cluster.lifecycle, settings, 1, cluster.now, address, user := str(index % users))
            cluster.submit(Request(f"{address}.{index}", [1], Sampling(2), address=address, user=user))
    assert cluster.lifecycle.queued == pytest.approx(queued, abs=1)
    check_length(cluster.lifecycle, settings, 1, cluster.now, "new")


def test_full_generation_workers_hold_prompts_back_and_no_lease_lapses():
    cluster = Cluster([[C], [C], [G]], engine={"max_batch_size": 2})
    for stem in range(1, 13):
        cluster.ask([stem] * 19, 90)
    cluster.run_for(2)  # twice as long as a lease
    assert sum(cluster.counts("prompt_tokens_computed")) == 2 * 20
    cluster.finish()
    assert cluster.counts("recomputed_requests") == [0, 0, 0]


def test_a_context_worker_lost_while_handing_over_costs_no_transfer_timeout():
    cluster = Cluster([[C], [C], [G]])
    routed = cluster.ask([1] * 5, max_tokens=3)
    while routed.stage is not RequestStage.HANDING_OVER:
        cluster.clock.advance()
    context = routed.route.context.peer.id
    cluster.cut_off(context[:2], 5)
    cluster.registry.end(cluster.registry.sessions[context], cluster.now)
    cluster.run_for(1)  # a transfer times out in 2 s
    assert routed.stage is RequestStage.ENDED
    cluster.run_for(10)
    cluster.finish()
