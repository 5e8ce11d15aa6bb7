"""Tests the link to another worker before a handoff needs it: one message, then one block. No I/O, no clock."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton.kv_cache.block_pool import BlockPool, Holder, Reservation
from baton.protocol.messages import TRIAL_LEASE, TRIAL_SECONDS, LeaseMessage, Peer, Renew
from baton.transfer.interface import Read, Transceiver

_MOST_BLOCKS = 4  # that trials may hold at once

OnEnd = Callable[[str, str | None], None]  # with the source's id, and what went wrong


@dataclass(eq=False)
class _Trial:
    source: Peer
    deadline: float
    askers: list[OnEnd] = field(default_factory=list)
    has_answered: bool = False
    read: Read | None = None


class LinkTrials:
    """Runs the trials. Each reads into a scratch block, which stays reserved until the read has ended."""

    def __init__(self, pool: BlockPool, transceiver: Transceiver, send: Callable[[Peer, LeaseMessage], None]) -> None:
        self._pool = pool
        self._transceiver = transceiver
        self._send = send
        self._trials: dict[str, _Trial] = {}  # by source
        self._reads: dict[Read, Reservation] = {}

    def start(self, source: Peer, on_end: OnEnd, now: float) -> None:
        """Starts a trial of `source`, or joins the one that another router has asked for."""
        if source.id not in self._trials:
            self._trials[source.id] = _Trial(source, now + TRIAL_SECONDS)
            self._send(source, Renew(TRIAL_LEASE))  # there is no such lease, and the source says so
        self._trials[source.id].askers.append(on_end)

    def on_answer(self, sender: str, now: float) -> None:
        if trial := self._trials.get(sender):
            trial.has_answered = True
            self._begin_reads(now)

    def on_read_end(self, read: Read, error: str | None, now: float) -> None:
        self._reads.pop(read).release(Holder.REQUEST)
        if (trial := self._trials.get(read.source.id)) and trial.read is read:
            self._end(trial, error and f"it answers, but a read over {self._transceiver.name} fails: {error}")
        self._begin_reads(now)

    def tick(self, now: float) -> None:
        self._begin_reads(now)
        for trial in [trial for trial in self._trials.values() if now > trial.deadline]:
            if not trial.has_answered:
                self._end(trial, f"no answer on port {trial.source.port} in {TRIAL_SECONDS:g} s")
            elif not trial.read and self._is_reading_from(trial.source):
                self._end(trial, f"it answers, but an earlier read over {self._transceiver.name} has not ended")
            elif trial.read:
                self._transceiver.abandon(trial.read)
                self._end(trial, f"it answers, but a read over {self._transceiver.name} takes over {TRIAL_SECONDS:g} s")

    def _begin_reads(self, now: float) -> None:
        """Starts the read of each trial whose source has answered, as far as the pool has room."""
        for trial in self._trials.values():
            if trial.has_answered and not trial.read and not self._is_reading_from(trial.source):
                under_way = sum(read.source.id in self._trials for read in self._reads)
                if under_way >= _MOST_BLOCKS or not (reservation := self._pool.reserve(1)):
                    return
                table = reservation.new_table()
                table.append(self._pool.take())
                trial.read, trial.deadline = Read(trial.source, [0], table, TRIAL_LEASE), now + TRIAL_SECONDS
                self._reads[trial.read] = reservation
                self._transceiver.start(trial.read)

    def _is_reading_from(self, source: Peer) -> bool:
        """Returns whether a read from `source` is open. With one at a time, a link that hangs costs one block."""
        return any(read.source.id == source.id for read in self._reads)

    def _end(self, trial: _Trial, problem: str | None) -> None:
        del self._trials[trial.source.id]
        for on_end in trial.askers:
            on_end(trial.source.id, problem)
