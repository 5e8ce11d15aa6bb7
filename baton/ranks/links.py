"""The tensors that ranks exchange, over `torch.distributed`. It leaves the default group to the user."""

import contextlib
import datetime
import os
import socket
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from baton.engine.settings import EngineSettings
from baton.errors import first_line
from baton.models.config import read_model_config
from baton.models.parts import divide

# Only a last resort: the leader learns of a dead rank from its pipe, and a worker's watchdog of a frozen one.
_TIMEOUT = datetime.timedelta(minutes=30)
_LOOPBACK = "127.0.0.1"
_MOST_UNRECEIVED = 64  # sends that a stage may be ahead of the next


class LinkBroken(Exception):
    """Another rank has probably died."""


class Links:
    def __init__(self, settings: EngineSettings, rank: int) -> None:
        parallel, device = settings.parallel, settings.device
        self._stage, self._index = divmod(rank, parallel.tensor)
        parts = divide(read_model_config(Path(settings.model_folder)), parallel.tensor, parallel.pipeline)
        self.stage = parts[self._stage * parallel.tensor :][: parallel.tensor]
        self.is_last_stage = self._stage == parallel.pipeline - 1
        # NCCL refuses two ranks on one card. Those go through the host.
        self._uses_nccl = device.gpu is not None and len({device.gpu, *device.other_gpus}) == parallel.ranks
        self._store: Any = None
        self._own_stage: Any = None
        self._before: Any = None
        self._after: Any = None
        self._unreceived: deque[tuple[Any, torch.Tensor]] = deque()

    def open_meeting_place(self) -> int:
        """One rank does. Returns its port."""
        listener = socket.create_server((_LOOPBACK, 0))  # the store's own would be on every interface
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(_LOOPBACK, port, None, True, _TIMEOUT, False, master_listen_fd=listener.detach())
        return port

    def connect(self, meeting_port: int) -> None:
        """Returns once the ranks that this one talks to have called it too."""
        store = self._store or dist.TCPStore(_LOOPBACK, meeting_port, timeout=_TIMEOUT)
        if len(self.stage) > 1:
            self._own_stage = self._join(store, f"stage {self._stage}", self._index, len(self.stage))
        if self._stage:
            self._before = self._join(store, f"into {self._stage}.{self._index}", 1, 2)
        if not self.is_last_stage:
            self._after = self._join(store, f"into {self._stage + 1}.{self._index}", 0, 2)

    def gather(self, widths: list[int], own: torch.Tensor, whole: torch.Tensor) -> None:
        if len(own):
            sent = self._padded(own, max(widths))
            pieces = sent.new_empty(len(widths), *sent.shape)
            if self._uses_nccl:
                _wait(lambda: self._own_stage.allgather([list(pieces)], [sent]))
            else:
                self._swap(sent, pieces)
            _set_side_by_side(widths, pieces, whole)

    def collect(self, widths: list[int], own: torch.Tensor, whole: torch.Tensor | None) -> None:
        """Like `gather`, but only the stage's first rank gets the whole."""
        if len(widths) == 1:
            if whole is not None:
                whole.copy_(own)
        elif len(own):
            sent = self._padded(own, max(widths))
            pieces = sent.new_empty(0 if whole is None else len(widths), *sent.shape)
            _wait(lambda: self._own_stage.gather([list(pieces)] if len(pieces) else [], [sent], _to_first()))
            if whole is not None:
                _set_side_by_side(widths, pieces, whole)

    def send(self, rows: torch.Tensor) -> None:
        """To the next stage, which may still be busy with earlier ones."""
        if not rows.numel():
            return
        while len(self._unreceived) >= _MOST_UNRECEIVED:
            _wait(lambda: self._unreceived[0][0])
            self._unreceived.popleft()
        sent = self._padded(rows, rows.shape[1])
        try:
            self._unreceived.append((self._after.send([sent], 1, 0), sent))
        except RuntimeError as error:
            raise LinkBroken(first_line(error)) from None

    def receive(self, rows: torch.Tensor) -> None:
        if rows.numel():
            landing = self._new_like(rows, rows.shape[1])
            _wait(lambda: self._before.recv([landing], 0, 0))
            rows.copy_(landing)

    def fence(self, device: torch.device) -> None:
        """Every rank calls it. It returns at the leader only once they all have."""
        mark, ranks = torch.zeros(1, 1, device=device), len(self.stage)
        if self._stage:
            self.receive(mark)
        if self.is_last_stage:
            self.collect([1] * ranks, mark, None if self._index else mark.new_empty(1, ranks))
        else:
            self.send(mark)

    def abort(self) -> None:
        """From any thread. Gloo sees a peer's death by itself, and NCCL would wait for it."""
        for group in (self._own_stage, self._before, self._after) if self._uses_nccl else ():
            if group is not None:
                group.abort()

    def _swap(self, sent: torch.Tensor, pieces: torch.Tensor) -> None:
        """An all-gather. Gloo's own goes through one more thread, which has to wait for a core."""
        others = [rank for rank in range(len(pieces)) if rank != self._index]
        try:
            works = [self._own_stage.recv([pieces[rank]], rank, 0) for rank in others]
            works += [self._own_stage.send([sent], rank, 0) for rank in others]
            pieces[self._index] = sent
            for work in works:
                work.wait()
        except RuntimeError as error:
            raise LinkBroken(first_line(error)) from None

    def _join(self, store: Any, name: str, rank: int, size: int) -> Any:
        named, backends = dist.PrefixStore(name, store), _any(dist)
        if self._uses_nccl:
            options = backends.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            return backends.ProcessGroupNCCL(named, rank, size, options)
        gloo = backends.ProcessGroupGloo
        options = gloo._Options()  # the plain constructor would listen on the machine's public address
        with _starting_patient_threads():
            options._devices = [gloo.create_device(hostname=_LOOPBACK)]
        options._timeout, options._threads = _TIMEOUT, 1
        return gloo(named, rank, size, options)

    def _new_like(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        return rows.new_empty(len(rows), width, device=rows.device if self._uses_nccl else "cpu")

    def _padded(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        """A contiguous copy. A collective wants the same shape from every rank."""
        copy = self._new_like(rows, width)
        copy[:, : rows.shape[1]] = rows
        return copy


@contextlib.contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Gloo's thread spins for a lock. If waking lets it push the lock's holder off the core, it wastes a time slice."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, AttributeError):  # Linux alone has this policy, and threads inherit it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _any(module: object) -> Any:
    """Which back ends `torch.distributed` has depends on its build."""
    return module


def _to_first() -> Any:
    options = _any(dist).GatherOptions()
    options.rootRank = 0
    return options


def _wait(begin: Callable[[], Any]) -> None:
    try:
        begin().wait()
    except RuntimeError as error:
        raise LinkBroken(first_line(error)) from None


def _set_side_by_side(widths: list[int], pieces: torch.Tensor, whole: torch.Tensor) -> None:
    for piece, columns in zip(pieces, whole.split(widths, 1), strict=True):
        columns.copy_(piece[:, : columns.shape[1]])
