"""Tests the link to another worker before a handoff needs it. No I/O, no clock.

A message and then one block show that the link works, and set it up. A few larger reads then find its rate.
Those read the same block many times into one scratch block, so they take no more of either pool.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton.kv_cache.block_pool import BlockPool, Holder, Reservation
from baton.protocol.messages import TRIAL_LEASE, TRIAL_SECONDS, LeaseMessage, LinkResult, Peer, Renew
from baton.transfer.interface import Read, Transceiver
from baton.worker.link_speed import LinkSpeed

_MOST_BLOCKS = 4  # that trials may hold at once
_TIMING_SECONDS = 0.25  # no timed read begins later than this after the first block has come
_TIMED_READ_SECONDS = 2.0  # one that takes longer is given up, and the rate so far stands

OnEnd = Callable[[str, LinkResult], None]  # with the source's id


@dataclass(eq=False)
class _Trial:
    source: Peer
    deadline: float
    askers: list[OnEnd] = field(default_factory=list)
    has_answered: bool = False
    read: Read | None = None
    read_began: float = 0.0
    worked_at: float | None = None  # when the first block came
    sizes: list[int] = field(default_factory=list)  # in blocks, of the timed reads that are left
    best_rate: float = 0.0


class LinkTrials:
    """Runs the trials. Each reads into a scratch block, which stays reserved until the read has ended."""

    def __init__(
        self, pool: BlockPool, transceiver: Transceiver, send: Callable[[Peer, LeaseMessage], None], speed: LinkSpeed
    ) -> None:
        self._speed = speed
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
        if (trial := self._trials.get(read.source.id)) and trial.read is read:
            if not error and (blocks := self._next_size(trial, len(read.source_blocks), now)):
                self._read(trial, self._reads.pop(read), [read.target_blocks[0]] * blocks, now, _TIMED_READ_SECONDS)
                return
            self._end(trial, error and f"it answers, but a read over {self._transceiver.name} fails: {error}")
        self._reads.pop(read).release(Holder.REQUEST)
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
                problem = f"it answers, but a read over {self._transceiver.name} takes over {TRIAL_SECONDS:g} s"
                self._end(trial, problem if trial.worked_at is None else None)

    def _next_size(self, trial: _Trial, blocks: int, now: float) -> int:
        """Notes the rate of a read that has just ended, and returns the blocks of the next, or 0."""
        trial.best_rate = max(trial.best_rate, self._speed.rate(blocks, now - trial.read_began))
        if trial.worked_at is None:
            trial.worked_at, trial.sizes = now, self._speed.timed_sizes()
        return trial.sizes.pop(0) if trial.sizes and now - trial.worked_at < _TIMING_SECONDS else 0

    def _read(self, trial: _Trial, reservation: Reservation, targets: list[int], now: float, seconds: float) -> None:
        trial.read = Read(trial.source, [0] * len(targets), targets, TRIAL_LEASE)
        trial.read_began, trial.deadline = now, now + seconds
        self._reads[trial.read] = reservation
        self._transceiver.start(trial.read)

    def _begin_reads(self, now: float) -> None:
        """Starts the read of each trial whose source has answered, as far as the pool has room."""
        for trial in self._trials.values():
            if trial.has_answered and not trial.read and not self._is_reading_from(trial.source):
                under_way = sum(read.source.id in self._trials for read in self._reads)
                if under_way >= _MOST_BLOCKS or not (reservation := self._pool.reserve(1)):
                    return
                table = reservation.new_table()
                table.append(self._pool.take())
                self._read(trial, reservation, table, now, TRIAL_SECONDS)

    def _is_reading_from(self, source: Peer) -> bool:
        """Returns whether a read from `source` is open. With one at a time, a link that hangs costs one block."""
        return any(read.source.id == source.id for read in self._reads)

    def _end(self, trial: _Trial, problem: str | None) -> None:
        del self._trials[trial.source.id]
        if problem:
            result = LinkResult(problem)
        else:
            is_serving = self._pool.requests > len(self._reads)  # its own steps then delay the reads
            result = LinkResult(None, trial.best_rate, None if is_serving else self._speed.why_slow(trial.best_rate))
        for on_end in trial.askers:
            on_end(trial.source.id, result)
