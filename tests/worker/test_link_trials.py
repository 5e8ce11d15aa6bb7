"""Each pair of workers tries a transfer, and a link that fails or is slow is named."""

from types import SimpleNamespace

import pytest

from baton.errors import SetupError
from baton.kv_cache.block_pool import BlockPool
from baton.protocol import messages as m
from baton.protocol import sockets
from baton.router.events import EventLog
from baton.router.link_trials import RETRY_SECONDS, SLOW_RETRY_SECONDS, SLOW_TRIALS, LinkTrialTracker
from baton.worker.link_speed import LinkSpeed
from baton.worker.link_trials import LinkTrials
from tests.support.audits import audit_pool
from tests.support.servers import free_port_range

SOURCE, LATE = m.Peer("source", "10.0.0.1", 20000, b""), m.TRIAL_SECONDS + 1
BLOCK_BYTES = 1 << 20


@pytest.fixture
def reader():
    pool, reads, ends, results = BlockPool(2), [], [], []
    transceiver = SimpleNamespace(name="nixl", start=reads.append, abandon=lambda _: None)
    trials = LinkTrials(pool, transceiver, lambda *_: None, LinkSpeed(BLOCK_BYTES, "nixl", is_on_gpu=True))

    def start(now=0):
        trials.start(SOURCE, lambda _, result: (ends.append(result.problem), results.append(result)), now)

    def end_reads(bytes_per_second=1e10, now=0, set_up_seconds=0):
        """Ends each read as a link of this rate would, and returns the time of the last."""
        now += set_up_seconds
        for read in reads:  # which grows
            now += len(read.source_blocks) * BLOCK_BYTES / bytes_per_second
            trials.on_read_end(read, None, now)
        return now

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
    reader.end_reads(now=LATE)
    assert reader.ends == [None, None]


def test_a_read_that_never_ends_keeps_one_block_however_often_it_is_tried(reader):
    for now in (0, 100):
        reader.start(now)
        reader.trials.on_answer("source", now)
        reader.trials.tick(now + LATE)
    assert "over nixl takes over 10 s" in reader.ends[0] and "has not ended" in reader.ends[1]
    assert reader.pool.reserved == 1
    reader.trials.on_read_end(*reader.reads, "reset", 200)


@pytest.mark.parametrize(
    ("rate", "sizes", "is_slow"), [(2e10, [1, 4, 32, 32], False), (5e8, [1, 4, 32, 32], True), (1e7, [1, 4], True)]
)
def test_a_rate_leaves_out_the_set_up_and_takes_one_block_of_each_pool(reader, rate, sizes, is_slow):
    reader.start()
    reader.trials.on_answer("source", 0)
    reader.end_reads(rate, set_up_seconds=3)
    (result,) = reader.results
    assert result.bytes_per_second == pytest.approx(rate) and bool(result.why_slow) == is_slow
    assert [len(read.source_blocks) for read in reader.reads] == sizes and reader.pool.touched == 1
    assert {(read.lease, *set(read.source_blocks)) for read in reader.reads} == {(m.TRIAL_LEASE, 0)}


def test_a_timed_read_that_stalls_keeps_its_block_and_fails_no_link(reader):
    reader.start()
    reader.trials.on_answer("source", 0)
    reader.trials.on_read_end(reader.reads[0], None, 1)
    reader.trials.tick(LATE)
    assert reader.ends == [None] and reader.results[0].bytes_per_second == BLOCK_BYTES and reader.pool.reserved == 1
    reader.trials.on_read_end(reader.reads[1], None, LATE)


def test_a_reader_that_is_serving_calls_no_link_slow(reader):
    request = reader.pool.reserve(1)
    reader.start()
    reader.trials.on_answer("source", 0)
    reader.end_reads(1e7)
    request.release(*request.holders)
    assert reader.results[0].bytes_per_second == pytest.approx(1e7) and not reader.results[0].why_slow


@pytest.mark.parametrize(
    ("speed", "rate", "allocator", "cause"),
    [
        (LinkSpeed(BLOCK_BYTES, "zmq", False), 1e8, "", None),  # gigabit Ethernet
        (LinkSpeed(BLOCK_BYTES, "zmq", False), 1e7, "", "the network"),
        (LinkSpeed(4096, "nixl", True), 1e3, "", None),
        (LinkSpeed(BLOCK_BYTES, "zmq", True), 5e8, "", "backend: nixl"),
        (LinkSpeed(BLOCK_BYTES, "nixl", True), 5e8, "", "neither CUDA IPC nor RDMA"),
        (LinkSpeed(BLOCK_BYTES, "nixl", True), 5e8, "expandable_segments:True", "expandable_segments"),
    ],
)
def test_what_is_slow_and_why(monkeypatch, speed, rate, allocator, cause):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", allocator)
    assert cause in speed.why_slow(rate) if cause else speed.why_slow(rate) is None


def test_a_link_is_slow_only_after_several_trials_that_take_turns(caplog):
    sessions, sent = {}, []
    links = LinkTrialTracker(sessions, lambda reader, order: sent.append((reader, order.source.id)), EventLog())
    for name in "abc":
        sessions[name] = SimpleNamespace(peer=m.Peer(name, "there", 1, b"", name=name))
    slow, fast, trials = m.LinkResult(None, 3e8, "a cause"), m.LinkResult(None, 9e9), 0
    for pair in ("a", "b"), ("a", "c"), ("b", "a"):
        links.on_result(*pair, slow, 0)
    assert not caplog.messages and not any(link["why_slow"] for link in links.slowest(9))
    for turn in range(1, 20):
        links.tick(turn * SLOW_RETRY_SECONDS)
        assert len(sent) <= 1
        if sent:
            trials, pair = trials + 1, sent.pop()
            links.on_result(*pair, fast if pair == ("b", "a") else slow, turn * SLOW_RETRY_SECONDS)
    assert trials == 2 * (SLOW_TRIALS - 1) + 1 and not links.failed
    assert caplog.messages == ["a reads KV from b at only 300.0 MB/s; a cause"]
    assert [link["why_slow"] for link in links.slowest(9)] == ["a cause", "a cause", None]
    del sessions["b"]
    links.worker_lost("b")
    assert links.slowest(9) == [{"reader": "a", "source": "c", "bytes_per_second": 3e8, "why_slow": "a cause"}]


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
        links.on_result(reader, source, m.LinkResult(problem), 0)
    assert not links.untried and links.failed == [{"reader": "a", "source": "b", "problem": "cut"}]
    links.tick(RETRY_SECONDS)
    links.on_result("a", "b", m.LinkResult(), RETRY_SECONDS)
    assert sent == ["ab"] and not links.failed
    assert caplog.messages == ["a cannot read KV from b at there: cut", "a can now read KV from b"]


def test_a_port_range_that_runs_out(monkeypatch):
    first = free_port_range(2)
    monkeypatch.setenv("BATON_WORKER_PORTS", f"{first}-{first + 1}")
    (one, one_port), (two, two_port) = (sockets.listen("127.0.0.1", bytes(32)) for _ in range(2))
    with one, two, pytest.raises(SetupError, match="every port of worker_ports"):
        sockets.listen("127.0.0.1", bytes(32))
    assert (one_port, two_port) == (first, first + 1)
