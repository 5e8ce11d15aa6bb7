"""Both back ends, between two real processes."""

import itertools
import json
import queue
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgpack
import numpy as np
import psutil
import pytest

from baton.errors import SetupError
from baton.kv_cache.pool_memory import HostPool
from baton.protocol import sockets
from baton.protocol.codec import BadFrame, Codec
from baton.protocol.messages import PROTOCOL_VERSION, Cancel, Peer
from baton.transfer import nixl_backend
from baton.transfer.interface import Read
from baton.transfer.select import TransportSettings
from tests.support.servers import PATIENCE_SECONDS, frozen, listening
from tests.transfer.source import POOL_SHAPE, SECRET

linux = pytest.mark.skipif(sys.platform != "linux", reason="NIXL is Linux only")
NIXL, NIXL_OVER_TCP = pytest.param("nixl", marks=linux), pytest.param("nixl over tcp", marks=linux)
DEFAULT = pytest.param("default", marks=linux)


@pytest.fixture
def pair(request, monkeypatch):
    backend = request.param.split()[0]
    monkeypatch.setenv("UCX_TLS", "tcp" if "tcp" in request.param else "all")
    command, root = [sys.executable, "-m", "tests.transfer.source", backend], Path(__file__).parents[2]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root) as process:
        told = json.loads(process.stdout.readline())
        pool, ends = np.zeros(POOL_SHAPE, np.uint8), queue.Queue()
        transport = TransportSettings(backend, "127.0.0.1")
        transceiver, _ = transport.open(HostPool(pool), Codec(SECRET), lambda *end: ends.put(end), print)
        peer = Peer(told["id"], "127.0.0.1", 0, bytes.fromhex(told["pool"]))

        def start(source_blocks, target_blocks, lease=""):
            read = Read(peer, source_blocks, target_blocks, lease)
            transceiver.start(read)
            return read

        def next_end():
            return ends.get(timeout=PATIENCE_SECONDS)

        yield SimpleNamespace(**locals())
        process.kill()


def test_neighbouring_blocks_are_merged():
    read = Read(None, [4, 5, 6, 7, 9, 10], [0, 1, 2, 3, 4, 8])
    assert read.runs(max_blocks=3) == [(4, 0, 3), (7, 3, 1), (9, 4, 1), (10, 8, 1)]


@pytest.mark.parametrize("pair", ["zmq", DEFAULT, NIXL, NIXL_OVER_TCP], indirect=True)
def test_blocks_land_where_they_should_and_nowhere_else(pair):
    source, target = [*range(3, 18), 23, 0], [*range(5, 20), 0, 23]
    reads = {pair.start(source[:9], target[:9]), pair.start(source[9:], target[9:])}
    assert {pair.next_end(), pair.next_end()} == {(read, None) for read in reads}
    expected = np.zeros(POOL_SHAPE, np.uint8)
    expected[target] = np.array(source)[:, None] + 1
    assert np.array_equal(pair.pool, expected)


@pytest.mark.parametrize("pair", ["zmq", DEFAULT, NIXL], indirect=True)
def test_a_block_outside_the_pool_is_an_error_and_the_link_lives_on(pair):
    pair.start([POOL_SHAPE[0]], [0])
    assert pair.next_end()[1] and not pair.pool.any()
    read = pair.start([1], [0])
    assert pair.next_end() == (read, None)


@pytest.mark.parametrize("pair", ["zmq"], indirect=True)
def test_zmq_serves_no_block_outside_the_readers_lease(pair):
    pair.start([1], [0], lease="another's")
    assert "lease" in pair.next_end()[1] and not pair.pool.any()


@pytest.mark.parametrize("pair", ["zmq"], indirect=True)
def test_a_link_that_zmq_closes_for_good_fails_its_reads_and_is_replaced(pair, caplog):
    server, port = sockets.listen("127.0.0.1", b"")
    faulty, links = Peer("faulty", "127.0.0.1", 0, msgpack.packb([str(port).encode()])), set()
    with server:
        for _ in range(3):
            pair.transceiver.start(read := Read(faulty, [0], [0]))
            assert server.poll(1000 * PATIENCE_SECONDS)
            links.add(link := server.recv_multipart()[0])
            server.send_multipart([link, bytes(8 << 20)])  # more than any piece
            ended, error = pair.next_end()
            assert ended is read and "too large a frame" in error
    assert len(links) == 3 and caplog.text.count("dialling again") == 2
    read = pair.start([1], [1])
    assert pair.next_end() == (read, None) and (pair.pool[1] == 2).all()


@pytest.mark.parametrize("pair", ["zmq", NIXL_OVER_TCP], indirect=True)
def test_an_abandoned_read_writes_nothing_after_its_end(pair):
    pair.start([0], [0])
    pair.next_end()
    with frozen(pair.process.pid):
        read = pair.start([1, 2], [1, 2])
        pair.transceiver.abandon(read)
        if pair.backend == "zmq":  # it can drop late data, so it need not wait for the thaw
            assert pair.next_end() == (read, "abandoned")
    if pair.backend == "nixl":
        assert pair.next_end()[0] is read
    pair.pool[1:3] = 99
    later = pair.start([3], [3])
    assert pair.next_end() == (later, None)
    assert (pair.pool[1:3] == 99).all()


@pytest.mark.parametrize("pair", [DEFAULT, NIXL, NIXL_OVER_TCP], indirect=True)
def test_a_nixl_read_from_a_dead_source_ends_in_an_error(pair):
    pair.start([0], [0])
    pair.next_end()
    pair.process.kill()
    pair.process.wait()
    pair.start([1], [1])
    assert pair.next_end()[1]


@pytest.mark.parametrize("pair", [DEFAULT], indirect=True)
def test_the_default_has_no_port_but_zmqs_and_uses_that_for_another_host(pair):
    zmq_port, nixl, _ = msgpack.unpackb(pair.peer.pool)
    assert listening([psutil.Process(pair.process.pid)]) == {("127.0.0.1", int(zmq_port))}
    near = pair.start([1], [0], lease="another's")  # only ZMQ asks the source
    assert pair.next_end() == (near, None) and (pair.pool[0] == 2).all()
    far = Peer(pair.peer.id, "127.0.0.1", 0, msgpack.packb([zmq_port, nixl, b"another host"]))
    pair.transceiver.start(Read(far, [2], [1], "another's"))
    assert "lease" in pair.next_end()[1]
    pair.transceiver.start(read := Read(far, [2], [1]))
    assert pair.next_end() == (read, None) and (pair.pool[1] == 3).all()


def test_without_nixl_the_default_is_zmq_and_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    args = HostPool(np.zeros((1, 16), np.uint8)), Codec(SECRET), print, print
    transceiver, why = TransportSettings("default", "127.0.0.1").open(*args)
    assert transceiver.name == "zmq" and "NIXL did not load" in why
    with pytest.raises(SetupError, match="NIXL did not load"):
        TransportSettings("nixl", "127.0.0.1").open(*args)


def test_frames_are_signed_msgpack():
    codec = Codec(SECRET)
    frame = codec.encode(Cancel("r"))
    assert msgpack.unpackb(frame[34:]) == [codec.sender, {"type": "Cancel", "request_id": "r", "choice": None}]
    assert Codec(SECRET).decode(frame) == (codec.sender, Cancel("r"))
    for bad, named in [
        (frame[:-1] + b"s", "secret"),
        (bytes([0, PROTOCOL_VERSION + 1]) + frame[2:], f"version {PROTOCOL_VERSION + 1}.*version {PROTOCOL_VERSION}"),
        (b"", "version"),
    ]:
        with pytest.raises(BadFrame, match=named):
            codec.decode(bad)


def test_nixl_polls_on_though_its_wait_runs_out_early(monkeypatch):
    """As when its thread is preempted. With a mock for NIXL, whose reads all take one more poll."""
    nixl, ends = mock.MagicMock(), queue.Queue()
    agent = nixl.nixlAgent.return_value
    agent.getLocalMD.return_value = b""
    statuses = itertools.cycle([nixl.NIXL_IN_PROG, nixl.NIXL_SUCCESS])
    agent.getXferStatus = lambda _: next(statuses)
    nixl.nixlXferDList = agent.createXferReq = agent.postXferReq = agent.releaseXferReq = lambda *_: None
    monkeypatch.setitem(sys.modules, "nixl", SimpleNamespace(_bindings=nixl))
    monkeypatch.setattr(nixl_backend, "_SLOWEST_POLL_SECONDS", 1e-9)
    pool = SimpleNamespace(address=0, blocks=1, block_bytes=1, gpu=None)
    reader = nixl_backend.NixlTransceiver(pool, "127.0.0.1", "reader", lambda *end: ends.put(end))
    for _ in range(3000):
        reader.start(read := Read(Peer("source", "127.0.0.1", 0, reader.description), [0], [0]))
        assert ends.get(timeout=PATIENCE_SECONDS) == (read, None)
