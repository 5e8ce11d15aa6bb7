"""Each pair of workers tries a transfer, and a link that fails is named."""

from types import SimpleNamespace

import pytest

from baton.errors import SetupError
from baton.kv_cache.block_pool import BlockPool
from baton.protocol import messages as m
from baton.protocol import sockets
from baton.router.events import EventLog
from baton.router.link_trials import RETRY_SECONDS, LinkTrialTracker
from baton.worker.link_trials import LinkTrials
from tests.support.audits import audit_pool
from tests.support.servers import free_port_range

SOURCE, LATE = m.Peer("source", "10.0.0.1", 20000, b""), m.TRIAL_SECONDS + 1


@pytest.fixture
def reader():
    pool, reads, ends = BlockPool(2), [], []
    transceiver = SimpleNamespace(name="nixl", start=reads.append, abandon=lambda _: None)
    trials = LinkTrials(pool, transceiver, lambda *_: None)

    def start(now=0):
        trials.start(SOURCE, lambda _, problem: ends.append(problem), now)

    yield SimpleNamespace(**locals())
    audit_pool(pool)
    assert pool.reserved == 0


def test_a_source_that_does_not_answer(reader):
    reader.start()
    reader.trials.tick(LATE)
    assert reader.ends == ["no answer on port 20000 in 10 s"] and not reader.reads


def test_a_trial_waits_for_room_and_answers_every_router(reader):
    everything = reader.pool.reserve(2)
    reader.start()
    reader.start()
    reader.trials.on_answer("source", 0)
    reader.trials.tick(LATE)
    assert not reader.ends and not reader.reads
    everything.release(*everything.holders)
    reader.trials.tick(LATE)
    reader.trials.on_read_end(*reader.reads, None, LATE)
    assert reader.ends == [None, None]


def test_a_read_that_never_ends_keeps_one_block_however_often_it_is_tried(reader):
    for now in (0, 100):
        reader.start(now)
        reader.trials.on_answer("source", now)
        reader.trials.tick(now + LATE)
    assert "over nixl takes over 10 s" in reader.ends[0] and "has not ended" in reader.ends[1]
    assert reader.pool.reserved == 1
    reader.trials.on_read_end(*reader.reads, "reset", 200)


def test_a_failed_link_is_named_once_and_tried_until_it_works(caplog):
    sessions, sent = {}, []
    links = LinkTrialTracker(sessions, lambda reader, order: sent.append(reader + order.source.id), EventLog())
    for name in "abc":
        sessions[name] = SimpleNamespace(peer=m.Peer(name, "there", 1, b"", name=name))
        links.worker_joined(name)
    assert sorted(sent) == ["ab", "ac", "ba", "bc", "ca", "cb"]
    del sessions["c"], sent[:]
    links.worker_lost("c")
    for reader, source, problem in [("a", "c", "gone"), ("b", "a", None), ("a", "b", "cut"), ("a", "b", "cut")]:
        links.on_result(reader, source, problem, 0)
    assert not links.untried and links.failed == [{"reader": "a", "source": "b", "problem": "cut"}]
    links.tick(RETRY_SECONDS)
    links.on_result("a", "b", None, RETRY_SECONDS)
    assert sent == ["ab"] and not links.failed
    assert caplog.messages == ["a cannot read KV from b at there: cut", "a can now read KV from b"]


def test_a_port_range_that_runs_out(monkeypatch):
    first = free_port_range(2)
    monkeypatch.setenv("BATON_WORKER_PORTS", f"{first}-{first + 1}")
    (one, one_port), (two, two_port) = (sockets.listen("127.0.0.1", bytes(32)) for _ in range(2))
    with one, two, pytest.raises(SetupError, match="every port of worker_ports"):
        sockets.listen("127.0.0.1", bytes(32))
    assert (one_port, two_port) == (first, first + 1)
