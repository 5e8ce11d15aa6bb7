"""Groups of ranks that each have a GPU of their own, and the store through which they meet."""

import contextlib
import datetime
import os
import socket
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
import torch.distributed as dist

from baton.distributed.groups import MOST_UNRECEIVED, LinkBroken
from baton.distributed.links import Ranks
from baton.errors import SetupError, first_line
from baton.protocol.sockets import allowed_ports
from baton.runner.settings import NodeSettings

# Only a last resort: the leader learns of a dead rank from its pipe, and a watchdog of a frozen one.
_TIMEOUT = datetime.timedelta(minutes=30)
StorePlace = tuple[str, int]  # a host and a port, or a file and 0


@contextlib.contextmanager
def serve_store(nodes: NodeSettings) -> Iterator[StorePlace]:
    """Keeps the store during the block. On one node it is a file that only this user can read."""
    if nodes.count == 1:
        with tempfile.TemporaryDirectory(prefix="baton-ranks-") as folder:
            yield f"{folder}/store", 0
        return
    listener = _listen(nodes.address)  # torch's own socket would be on every interface
    port = listener.getsockname()[1]
    _store = dist.TCPStore(nodes.address, port, None, True, _TIMEOUT, False, master_listen_fd=listener.detach())
    yield nodes.address, port


def _listen(address: str) -> socket.socket:
    problem = None
    for port in allowed_ports() or [0]:
        try:
            return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        except OSError as error:
            problem = error.strerror
    raise SetupError(f"the ranks have no port to meet at on {address} ({problem}); widen worker_ports")


def interface_of(nodes: NodeSettings) -> str:
    """Returns the NCCL_SOCKET_IFNAME that keeps NCCL to the node's address or, within one node, to loopback."""
    address = nodes.address if nodes.count > 1 else None
    named = (name for name, own in psutil.net_if_addrs().items() if address in [each.address for each in own])
    return f"={next(named, 'lo')}"


class NcclGroup:
    def __init__(self, place: StorePlace, nodes: NodeSettings, rank: int, ranks: Ranks) -> None:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface_of(nodes))
        backends: Any = dist  # which ones it has depends on its build
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        host, port = place
        store = dist.TCPStore(host, port, timeout=_TIMEOUT) if port else dist.FileStore(host, -1)
        store.set_timeout(_TIMEOUT)  # a rank waits here for the slowest one's first collective
        self._group = backends.ProcessGroupNCCL(
            dist.PrefixStore(str(ranks), store), ranks.index(rank), len(ranks), options
        )
        self._to_first = backends.GatherOptions()
        self._to_first.rootRank = 0
        self._unreceived: deque[tuple[Any, torch.Tensor]] = deque()

    def all_gather(self, sent: torch.Tensor, pieces: torch.Tensor) -> None:
        """Gathers into one tensor. Given a list, torch would gather into its own, and then copy each piece."""
        _or_broken(lambda: self._group._allgather_base(pieces.view(-1), sent.view(-1)).wait())

    def gather(self, sent: torch.Tensor, pieces: torch.Tensor) -> None:
        _or_broken(lambda: self._group.gather([list(pieces)] if len(pieces) else [], [sent], self._to_first).wait())

    def send(self, sent: torch.Tensor) -> None:
        unreceived = self._unreceived
        while unreceived and (len(unreceived) >= MOST_UNRECEIVED or _or_broken(unreceived[0][0].is_completed)):
            _or_broken(unreceived[0][0].wait)
            unreceived.popleft()
        unreceived.append((_or_broken(lambda: self._group.send([sent], 1, 0)), sent))

    def receive(self, buffer: torch.Tensor) -> None:
        _or_broken(lambda: self._group.recv([buffer], 0, 0).wait())

    def abort(self) -> None:
        self._group.abort()


def _or_broken(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except RuntimeError as error:
        raise LinkBroken(first_line(error)) from None
