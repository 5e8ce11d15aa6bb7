"""KV blocks over NIXL: one-sided READs through UCX, straight from pool to pool, in host or GPU memory."""

import contextlib
import os
import queue
import struct
import threading
import time
from typing import Any

from baton.errors import first_line
from baton.kv_cache.pool_memory import PoolMemory
from baton.protocol.messages import Peer
from baton.protocol.sockets import is_loopback
from baton.transfer.interface import OnReadEnd, Read, spans_of

_POOL_LOCATION = struct.Struct("!Qi")  # a pool's address, and its GPU
_HOST = -1
_HOST_TRANSPORTS, _GPU_TRANSPORTS = "posix,cma,self", ",cuda_copy,cuda_ipc"  # System V memory is open to a group
# With no delay NIXL's progress thread spins a whole core. It still wakes at once for a peer's read.
_PROGRESS_DELAY_MICROSECONDS = 100_000
_FASTEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.0001, 0.1
_IDLE_PEER_SECONDS = 300.0


class NixlTransceiver:
    """A transceiver whose own thread has the NIXL agent, since that has no lock and may block while it copies."""

    name = "nixl"

    def __init__(
        self, pool: PoolMemory, host: str, worker_id: str, on_end: OnReadEnd, is_private: bool = False
    ) -> None:
        """A private transceiver opens no port, and reaches only the same user's processes on this host."""
        if is_private:
            os.environ["UCX_TLS"] = _HOST_TRANSPORTS + ("" if pool.gpu is None else _GPU_TRANSPORTS)
            os.environ["UCX_MM_ERROR_HANDLING"] = "y"  # NIXL takes no transport that cannot report a dead peer
        elif is_loopback(host):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        if pool.gpu is not None:
            # Without NVLink, UCX leaves CUDA IPC to writes, and takes a read through host memory or even TCP.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        # NIXL logs a failed read in several lines of its own, and the worker reports it anyway.
        os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")
        os.environ.setdefault("UCX_LOG_LEVEL", "fatal")
        from nixl import _bindings  # the public wrapper cannot set the progress thread's delay

        self._nixl: Any = _bindings
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _PROGRESS_DELAY_MICROSECONDS
        self._pool = pool
        self._gpu = _HOST if pool.gpu is None else pool.gpu
        self._enter_gpu()
        self._agent = self._nixl.nixlAgent(worker_id, config)
        self._backends = [self._agent.createBackend("UCX", {})]
        whole = pool.address, pool.blocks * pool.block_bytes, max(0, self._gpu), ""
        self._agent.registerMem(self._nixl.nixlRegDList(self._segment(self._gpu), [whole]), self._backends)
        self.description = _POOL_LOCATION.pack(pool.address, self._gpu) + self._agent.getLocalMD()
        self._on_end = on_end
        # Not a SimpleQueue: in CPython, its timed get waits forever if the time runs out while it retries its lock.
        self._requested: queue.Queue[Read] = queue.Queue()
        self._posted: dict[Read, tuple[int, float]] = {}  # NIXL's handle, and when it was posted
        self._peers_last_used: dict[str, float] = {}
        threading.Thread(target=self._run, name="nixl-transfer", daemon=True).start()

    def start(self, read: Read) -> None:
        self._requested.put(read)

    def abandon(self, read: Read) -> None:
        """Lets the read run on. Releasing its handle would stop nothing: a frozen source that thaws still writes."""

    def _enter_gpu(self) -> None:
        """Gives this thread a CUDA context, in which UCX copies."""
        if self._gpu != _HOST:
            import torch

            torch.cuda.set_device(self._gpu)
            torch.cuda.mem_get_info(self._gpu)  # a thread has no context until its first call that needs one

    def _segment(self, gpu: int) -> Any:
        return self._nixl.DRAM_SEG if gpu == _HOST else self._nixl.VRAM_SEG

    def _run(self) -> None:
        self._enter_gpu()
        while True:
            with contextlib.suppress(queue.Empty):
                self._post(self._requested.get(timeout=self._poll_seconds()))
            for read in list(self._posted):
                self._check(read)

    def _poll_seconds(self) -> float | None:
        """A read is polled less often as it ages, so that one stuck on a frozen source costs no CPU."""
        if not self._posted:
            return None
        youngest = time.monotonic() - max(posted for _, posted in self._posted.values())
        return min(max(youngest / 8, _FASTEST_POLL_SECONDS), _SLOWEST_POLL_SECONDS)

    def _post(self, read: Read) -> None:
        def pieces(base: int, gpu: int, side: int) -> Any:
            spans = [(base + offset, size, max(0, gpu)) for offset, size in self._spans(read, side)]
            return self._nixl.nixlXferDList(self._segment(gpu), spans)

        try:
            self._connect(read.source)
            address, gpu = _POOL_LOCATION.unpack_from(read.source.pool)
            theirs, ours = pieces(address, gpu, 0), pieces(self._pool.address, self._gpu, 1)
            handle = self._agent.createXferReq(self._nixl.NIXL_READ, ours, theirs, read.source.id, "", self._backends)
            self._posted[read] = handle, time.monotonic()
            self._agent.postXferReq(handle, "")
        except Exception as error:  # each NIXL status has an exception class, with no common base
            self._end(read, first_line(error))

    def _spans(self, read: Read, side: int) -> list[tuple[int, int]]:
        """Returns (offset, bytes) pieces of the source's pool for side 0, and of this pool for side 1."""
        if not read.cut:
            size = self._pool.block_bytes
            return [(run[side] * size, run[2] * size) for run in read.runs(self._pool.blocks)]
        regions = read.cut.source, read.cut.target
        return spans_of(regions[side], regions[1 - side], list((read.source_blocks, read.target_blocks)[side]))

    def _check(self, read: Read) -> None:
        try:
            status = self._agent.getXferStatus(self._posted[read][0])
        except Exception as error:
            self._end(read, first_line(error))
            return
        if status != self._nixl.NIXL_IN_PROG:
            self._end(read, None if status == self._nixl.NIXL_SUCCESS else str(status))

    def _end(self, read: Read, error: str | None) -> None:
        if read in self._posted:
            with contextlib.suppress(Exception):
                self._agent.releaseXferReq(self._posted.pop(read)[0])
        if error:
            self._forget(read.source.id)  # the next read connects afresh
        self._on_end(read, error)

    def _connect(self, peer: Peer) -> None:
        now = time.monotonic()
        if peer.id not in self._peers_last_used:
            for idle in [known for known, used in self._peers_last_used.items() if now - used > _IDLE_PEER_SECONDS]:
                self._forget(idle)
            self._agent.loadRemoteMD(peer.pool[_POOL_LOCATION.size :])
        self._peers_last_used[peer.id] = now

    def _forget(self, peer_id: str) -> None:
        if peer_id in self._peers_last_used and all(read.source.id != peer_id for read in self._posted):
            del self._peers_last_used[peer_id]
            with contextlib.suppress(Exception):  # NIXL has already dropped a peer whose link broke
                self._agent.invalidateRemoteMD(peer_id)
