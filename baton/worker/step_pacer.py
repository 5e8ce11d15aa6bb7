"""Times a worker's steps, and claims the cores for each one.

Beside another worker's prefill, a step of decodes takes the fewest cores that meet its streams' target, and rests until
its tokens are due. The prefill has the other cores, and all of them during the rest.
"""

import contextlib
import logging
import math
import time
from functools import reduce
from typing import NamedTuple

from baton.core_board import CLAIM_SECONDS, MOST_RESERVED_SHARE, Claim, CoreBoard, Kind, board_name, now
from baton.engine.chunk_budget import Pacing, QueuedPrompts
from baton.engine.executor import StepExecutor
from baton.engine.request_state import ScheduledChunk
from baton.engine.step_times import StepTimes
from baton.files import cache_folder
from baton.host import this_host
from baton.protocol.step_costs import StepWork
from baton.worker.settings import WorkerSettings

_log = logging.getLogger(__name__)

_SHORTEST_REST_SECONDS = 0.001  # a shorter one would cost more in waking threads than it gives
_HANDOVER_SECONDS = 4e-4  # about a tile, for the thread that loses its core to finish there
_LONGEST_GAP_IN_STEPS = 8  # a longer rest would give a prefill little more
_EARLY_SHARE = 0.8  # of a gap: a step beside a prefill may lose its core for a while, so it rests less
_OVERRUN = 3.0  # times its predicted length, after which a step loses its reservation


class _Step(NamedTuple):
    work: StepWork
    gap_seconds: float  # that its streams aim for; infinite if it has none
    queued: QueuedPrompts
    is_backfill: bool = False  # it has only batch requests


class StepPacer:
    """The engine's thread calls `describe` and `renew`, and the model's thread the other methods."""

    def __init__(
        self,
        times: StepTimes | None = None,
        is_on_request: bool = False,
        board: CoreBoard | None = None,
        fixed_cores: int = 0,
    ) -> None:
        """`fixed_cores` is 0 for a worker whose threads obey the board's gates."""
        nearby = self._queued_nearby, self._is_pressed_nearby
        self.pacing = Pacing(times, is_on_request, self._sure_threads, *nearby) if times else None
        self.cores_id = board.name if board and not fixed_cores else ""
        self._board, self._fixed_cores = board, fixed_cores
        self._last_tokens_at = -math.inf
        self._progress = self._threads = 0
        self._began = self._renewed_at = 0.0

    def describe(self, chunks: list[ScheduledChunk]) -> _Step:
        work = reduce(lambda work, chunk: work.with_chunk(chunk.start, chunk.end), chunks, StepWork())
        if encoding := chunks[-1].encoding:
            work = work._replace(encoding=encoding.cost)
        is_backfill = all(chunk.req_state.request.is_batch for chunk in chunks)
        if is_backfill or not self.pacing:
            return _Step(work, math.inf, QueuedPrompts(), is_backfill)
        targets = self.pacing.tightest(chunk.req_state for chunk in chunks if chunk.is_decode or chunk.is_ahead)
        queued = self.pacing.queued if work.prompt_rows or work.encoding else QueuedPrompts()
        return _Step(work, targets.gap_seconds(self.pacing.stretch(targets, queued)) if targets else math.inf, queued)

    def begin(self, step: _Step) -> None:
        self._threads = self._claim(step)
        self._began = now()

    def end(self, step: _Step, is_typical: bool) -> None:
        ended = now()
        self._last_tokens_at = ended if step.work.decodes and not step.is_backfill else -math.inf
        if self.pacing and is_typical and 0 < self._threads == self._threads_now():
            self.pacing.times.note(step.work, self._threads, ended - self._began)

    def rest(self) -> None:
        if self._board:
            self._board.release()

    def renew(self, progress: int) -> None:
        """Keeps the claim of a long step, unless it hangs."""
        if self._board and progress != self._progress and (moment := now()) > self._renewed_at + CLAIM_SECONDS / 5:
            self._progress, self._renewed_at = progress, moment
            self._board.renew()

    def _neighbours(self) -> list[Claim]:
        return self._board.others() if self._board and not self._fixed_cores else []

    def _queued_nearby(self) -> QueuedPrompts:
        others = self._neighbours()
        return QueuedPrompts(sum(each.prompts for each in others), sum(each.prompt_seconds for each in others))

    def _is_pressed_nearby(self) -> bool:
        return any(each.kind in (Kind.FLEXIBLE, Kind.RESERVED) or each.prompts for each in self._neighbours())

    def _sure_threads(self) -> int:
        assert self.pacing
        threads = self.pacing.times.threads
        return max(1, threads // (1 + len(self._neighbours())))

    def _threads_now(self) -> int:
        """Returns the threads that are running, or 0 if they change too often to learn from."""
        threads = self.pacing.times.threads if self.pacing else 0
        if not (self._board and (others := self._neighbours())):
            return threads
        is_steady = all(claim.kind != Kind.RESERVED for claim in others)
        return min(threads, self._board.open_gates) if is_steady else 0

    def _claim(self, step: _Step) -> int:
        if board := self._board:
            kind = Kind.BACKFILL if step.is_backfill else Kind.FLEXIBLE
            claim = Claim(Kind.FIXED if self._fixed_cores else kind, self._fixed_cores, 0.0, *step.queued)
            if not self._fixed_cores and (reservation := self._reservation(step, board)):
                claim, seconds = reservation
                has_taker = any(each.kind == Kind.FLEXIBLE for each in board.others())
                gap = step.gap_seconds * (_EARLY_SHARE if claim.cores < board.cores else 1.0)
                due = self._last_tokens_at + min(gap, _LONGEST_GAP_IN_STEPS * seconds)
                start = due - seconds - _HANDOVER_SECONDS
                if has_taker and start > now() + _SHORTEST_REST_SECONDS:
                    claim = claim._replace(starts_at=start)
                claim = claim._replace(reserved_until=max(now(), claim.starts_at) + _OVERRUN * seconds)
            # A thread that wakes while every core is busy may wait milliseconds for one, so the core is freed first.
            if board.claim(claim) or claim.starts_at:
                time.sleep(max(0.0, claim.starts_at - now()) + _HANDOVER_SECONDS)
        return self._threads_now()

    def _reservation(self, step: _Step, board: CoreBoard) -> tuple[Claim, float] | None:
        """Returns a claim of the fewest cores that meet the target, and the step's time on them, if there are such."""
        if not self.pacing or step.gap_seconds == math.inf:
            return None
        times, most_load = self.pacing.times, MOST_RESERVED_SHARE * board.cores
        for cores in range(1, times.threads + 1):
            seconds = times.seconds(step.work, cores)
            if seconds <= step.gap_seconds and (load := cores * seconds / step.gap_seconds) <= most_load:
                return Claim(Kind.RESERVED, cores, load, *step.queued), seconds
        if not self._neighbours() and seconds <= step.gap_seconds:  # a prefill that arrives can wait for one step
            return Claim(Kind.RESERVED, times.threads, most_load, *step.queued), seconds
        return None


def open_pacer(settings: WorkerSettings, executor: StepExecutor) -> StepPacer:
    """Joins the host's board, if the worker runs on its cores, and times the model's steps."""
    board, engine = None, settings.engine
    if engine.device.gpu is None and (host := this_host()).shares_cores:
        cores = host.cores if settings.numa_node is None else settings.threads
        try:
            board = CoreBoard(cache_folder() / "cores", board_name(cores), cores)
        except OSError as error:
            _log.warning("the system will share out this worker's cores, since Baton cannot: %s", error)
    with board.quiet() if board else contextlib.nullcontext():
        costs = executor.measure_costs()
    is_flexible = (
        board and settings.shares_cores and settings.threads <= board.cores and executor.kernels.share_cores(board)
    )
    fixed_cores = 0 if is_flexible else settings.threads * engine.ranks_per_node
    times = StepTimes(costs, settings.threads) if costs else None
    return StepPacer(times, settings.paces_on_request, board, fixed_cores)
