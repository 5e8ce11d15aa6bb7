"""A pool on a card, between transceivers."""

import os
import queue
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from baton.kernels import staged_pool
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.interface import KVCache
from baton.kv_cache.media import PoolMedia
from baton.kv_cache.store import Copy
from baton.protocol.codec import Codec
from baton.protocol.messages import Peer
from baton.protocol.request import HOST
from baton.transfer import zmq_backend
from baton.transfer.interface import Read
from baton.transfer.nixl_backend import NixlTransceiver
from baton.transfer.select import TransportSettings
from tests.support.servers import PATIENCE_SECONDS
from tests.support.tiny_model import noise
from tests.transfer.source import SECRET


def opened(backend, pool, ends):
    codec, transport = Codec(SECRET), TransportSettings(backend, "127.0.0.1")
    transceiver, _ = transport.open(pool, codec, lambda *end: ends.put(end), lambda *_: True)
    return transceiver, Peer(codec.sender, "127.0.0.1", 0, transceiver.description)


def test_zmq_stages_more_pieces_than_it_asks_for_at_once(device, monkeypatch):
    monkeypatch.setattr(zmq_backend, "_PIECE_BYTES", 2 * 80_000)  # large enough for ZMQ to send without a copy
    monkeypatch.setattr(zmq_backend, "_PIECES_AHEAD", 3)
    kernels, ends = TritonKernels(device, "float32"), queue.SimpleQueue()
    theirs, ours = kernels.place(noise(9, 20_000)), kernels.place(torch.zeros(9, 20_000))
    (_, source), (reader, _) = (opened("zmq", kernels.pool_memory(KVCache(None, d)), ends) for d in (theirs, ours))
    reader.start(read := Read(source, [0, 1, 2, 3, 4, 8, 6], [1, 2, 3, 4, 5, 0, 8]))
    assert ends.get(timeout=PATIENCE_SECONDS) == (read, None)
    assert torch.equal(ours[read.target_blocks], theirs[read.source_blocks]) and not ours[6:8].any()
    reader.start(Read(source, [9], [6]))
    assert ends.get(timeout=PATIENCE_SECONDS)[1] and not ours[6:8].any()


def test_a_host_tier_takes_blocks_from_a_card_and_gives_them_back(device, monkeypatch):
    monkeypatch.setattr(staged_pool, "_SLAB_BYTES", 200_000)
    kernels, ends = TritonKernels(device, "float32"), queue.SimpleQueue()
    pool, before = kernels.place(noise(9, 20_000)), noise(9, 20_000)
    copier = PoolMedia(5, None).open(kernels.pool_memory(KVCache(None, pool)))
    for is_load, blocks, slots in (False, [8, 0, 3], [4, 1, 2]), (True, [1, 2, 7], [2, 4, 1]):
        copier.start_copy(Copy(HOST, is_load, blocks, [b""] * 3, slots), ends.put)
        assert ends.get(timeout=PATIENCE_SECONDS) == {}
    copier.close()
    assert torch.equal(pool.cpu(), before[[0, 3, 8, 3, 4, 5, 6, 0, 8]])


def test_a_mock_nixl_is_told_which_gpu_each_pool_is_on(monkeypatch):
    """Checks only the arguments of the calls: NIXL cannot register a card's memory where there is no card."""
    nixl, ends = mock.MagicMock(), queue.SimpleQueue()
    agent = nixl.nixlAgent.return_value
    agent.getLocalMD.return_value, agent.getXferStatus.return_value = b"metadata", nixl.NIXL_SUCCESS
    monkeypatch.setitem(sys.modules, "nixl", SimpleNamespace(_bindings=nixl))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: None)
    (reader, _), (_, on_gpu), (_, on_host) = (
        opened("nixl", SimpleNamespace(address=address, blocks=4, block_bytes=10, gpu=gpu), ends)
        for address, gpu in [(1000, 0), (2000, 3), (3000, None)]
    )
    assert nixl.nixlRegDList.call_args_list[1] == mock.call(nixl.VRAM_SEG, [(2000, 40, 3, "")])
    for source, segment, piece in [(on_gpu, nixl.VRAM_SEG, (2010, 20, 3)), (on_host, nixl.DRAM_SEG, (3010, 20, 0))]:
        reader.start(read := Read(source, [1, 2], [2, 3]))
        assert ends.get(timeout=PATIENCE_SECONDS) == (read, None)
        expected = [mock.call(segment, [piece]), mock.call(nixl.VRAM_SEG, [(1020, 20, 0)])]
        assert nixl.nixlXferDList.call_args_list[-2:] == expected
        agent.loadRemoteMD.assert_called_with(b"metadata")


@pytest.mark.parametrize(("gpu", "given", "used"), [(0, None, "on"), (0, "auto", "auto"), (None, None, None)])
def test_a_mock_nixl_may_read_over_cuda_ipc_without_nvlink_unless_the_user_says(monkeypatch, gpu, given, used):
    name, nixl, seen = "UCX_CUDA_IPC_ENABLE_GET_ZCOPY", mock.MagicMock(), []
    nixl.nixlAgent.return_value.getLocalMD.return_value = b""
    nixl.nixlAgent.return_value.createBackend = lambda *_: seen.append(os.environ.get(name))
    monkeypatch.setitem(sys.modules, "nixl", SimpleNamespace(_bindings=nixl))
    monkeypatch.setattr(NixlTransceiver, "_enter_gpu", lambda _: None)
    monkeypatch.setattr(NixlTransceiver, "_run", lambda _: None)
    with mock.patch.dict(os.environ, {name: given} if given else {}, clear=True):
        opened("nixl", SimpleNamespace(address=0, blocks=4, block_bytes=10, gpu=gpu), None)
    assert seen == [used]


def test_staging_enters_a_mock_card_before_its_stream(device, monkeypatch):
    """Checks only the order of the calls. In the other order, torch makes a context on card 0 as it leaves."""
    pool, cuda = TritonKernels(device, "float32").pool_memory(KVCache(None, device.empty(2, 8))), mock.MagicMock()
    monkeypatch.setattr(pool, "_stream", cuda.own)
    monkeypatch.setattr(pool, "_copy_lines", cuda.copy)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    pool.read([1])
    order = ["device().__enter__", "stream().__enter__", "copy", "own.synchronize", "stream().__exit__"]
    assert [call[0] for call in cuda.mock_calls if call[0] not in ("device", "stream")] == [*order, "device().__exit__"]
    cuda.device.assert_called_once_with(cuda.own.device)
