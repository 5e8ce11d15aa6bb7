"""Batch requests beside live ones, in the router and the workers, on the simulated clock."""

import pytest

from baton.protocol.request import BATCH_PRIORITY, Request, Sampling
from baton.router.admission import check_length
from baton.router.scaling.samples import LoadSampler
from baton.router.settings import RouterSettings
from baton.router.state import Reason, RequestStage
from tests.simulation.scenario import C, G
from tests.simulation.test_decisions import Cluster


def start_job(cluster, count, prompt_tokens=8, max_tokens=60):
    started = []
    for index in range(count):
        prompt, params = [1 + index] * prompt_tokens, Sampling(max_tokens, ignore_eos=True)
        cluster.answers.append((request := Request(f"b{index}", prompt, params, priority=BATCH_PRIORITY), got := []))
        started.append(cluster.submit(request, got.append))
    return started


@pytest.mark.parametrize("roles", [[[C, G]], [[C], [G]]])
@pytest.mark.parametrize("room", [{"max_batch_size": 2}, {"num_blocks": 40, "overcommits": False}])
def test_a_live_request_takes_the_room_of_a_batch_request_which_goes_on_later(roles, room):
    cluster = Cluster(roles, engine=room)
    batch = start_job(cluster, 4)
    while [routed.stage is RequestStage.DECODING for routed in batch] != [True, True, False, False]:
        cluster.run_for(0.01)
        assert cluster.now < 60
    live = cluster.ask([40] * 30)
    while live.stage is RequestStage.RESERVING or not (live.route.context or live.has_tokens):
        cluster.run_for(0.01)
    assert [routed.attempt for routed in batch] == [1, 2, 1, 1]
    assert not any(routed.stage is RequestStage.ENDED for routed in batch)
    cluster.finish()


def test_a_job_is_no_load_to_the_overload_limit_the_autoscaler_or_the_placing_of_live_requests():
    cluster = Cluster([[C], [G]], lend_idle_workers=None)
    sampler = LoadSampler(cluster.registry)
    start_job(cluster, 30, 60, 4)
    cluster.run_for(1)
    check_length(cluster.lifecycle, RouterSettings(max_queued_requests=1), 1, cluster.now)
    sample = sampler.take(cluster.now)
    assert sum(cluster.counts("tokens_generated")) > 0
    assert sample.prefilling.total() == sample.first_tokens == sample.gaps == sample.longest_wait == 0
    route = cluster.ask([40] * 60, 4).route
    assert route.context and route.reason is Reason.FIRST_GAP  # the generation worker may be in a long step
    cluster.finish()


@pytest.mark.parametrize(("lends", "roles_at_work"), [(None, 2), (False, 1)])
def test_both_roles_prefill_a_job_unless_each_must_keep_to_its_phase(lends, roles_at_work):
    cluster = Cluster([[C], [G]], lend_idle_workers=lends)
    start_job(cluster, 12, 40, 2)
    cluster.finish()
    assert sum(computed >= 4 * 40 for computed in cluster.counts("prompt_tokens_computed")) == roles_at_work
