"""Shares a host's cores among its workers, through a table of claims in shared memory.

A worker claims cores while it runs a step. Each of its kernel threads has a gate, which it reads between tiles and
sleeps at while that is shut. Whoever changes a claim sets every worker's gates. No lock is held and claims expire, so a
worker that freezes or dies holds nobody up.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import mmap
import os
import platform
import struct
import sys
import time
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from baton.shared_memory import SharedFile

MAX_MEMBERS, MAX_THREADS = 256, 1024
CLAIM_SECONDS = 2.0  # that a claim lasts unless it is renewed
MOST_RESERVED_SHARE = 0.8  # of the cores' time, so that decodes cannot starve a prefill
_LAYOUT_VERSION = 2
_OPEN, _SHUT = 0, 1  # any other value of a gate is the nanosecond at which it shuts
_LONGEST_TURN_SECONDS = 5.0
_FUTEX_CALLS = {"x86_64": 202, "aarch64": 98}
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_LONGEST_SLEEP = struct.pack("ll", 0, 20_000_000)  # a timespec; a claim's expiry wakes nobody
_libc = ctypes.CDLL(None)


class Kind(IntEnum):
    IDLE = 0
    FIXED = 1  # runs all its threads, and has no gates
    FLEXIBLE = 2  # takes its part of whatever is left
    RESERVED = 3  # needs `cores` to meet a target, and takes more only if nobody else wants them
    BACKFILL = 4  # as FLEXIBLE, for a step of batch requests alone


class Claim(NamedTuple):
    kind: float = Kind.IDLE
    cores: float = 0
    load: float = 0.0  # the cores that a reservation uses on average, counting its rests
    prompts: float = 0  # that the worker has queued, and their work
    prompt_seconds: float = 0.0
    starts_at: float = 0.0
    until: float = 0.0
    reserved_until: float = 0.0  # a reservation that overruns this counts as flexible


def divide_cores(claims: list[Claim], cores: int) -> list[int]:
    """Returns how many threads each claim may run. An idle worker's are not limited."""
    by_kind = {kind: [index for index, claim in enumerate(claims) if claim.kind == kind] for kind in Kind}
    free = max(1, cores - sum(int(claims[index].cores) for index in by_kind[Kind.FIXED]))
    reserved, flexible = by_kind[Kind.RESERVED], by_kind[Kind.BACKFILL] + by_kind[Kind.FLEXIBLE]
    wanted, load = sum(int(claims[index].cores) for index in reserved), sum(claims[index].load for index in reserved)
    if wanted > free or load > MOST_RESERVED_SHARE * free:
        reserved, flexible, wanted = [], sorted(reserved + flexible), 0
    threads, spare = [MAX_THREADS] * len(claims), free - wanted
    for index in reserved + flexible:
        threads[index] = int(claims[index].cores) if index in reserved else 0
    for turn, index in enumerate(takers := flexible or reserved):
        part = (spare + turn) // len(takers)
        threads[index] += max(1, part) if flexible and spare else part
    return threads


def now() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)  # the same in every process


def can_share_cores() -> bool:
    return sys.platform == "linux" and platform.machine() in _FUTEX_CALLS


def board_name(cores: int) -> str:
    """Names the cores of this process: workers share a board if they have one affinity and one cgroup."""
    places = [Path(name).read_text() for name in ("/proc/sys/kernel/random/boot_id", "/proc/self/cgroup")]
    places.append(os.readlink("/proc/self/ns/pid"))
    scope = _LAYOUT_VERSION, cores, os.geteuid(), sorted(os.sched_getaffinity(0)), places
    return "cores-" + hashlib.sha256(repr(scope).encode()).hexdigest()[:16]


class CoreBoard:
    """One worker's place on the board. Raises `OSError` if the board cannot be opened, or is full."""

    def __init__(self, folder: Path, name: str, cores: int) -> None:
        self.name, self.cores = name, min(cores, MAX_THREADS)
        self._quiet_lock = FileLock(folder / "timing.lock")
        self._file = SharedFile(folder, name)
        claim_words, gate_words = MAX_MEMBERS * len(Claim._fields), MAX_MEMBERS * MAX_THREADS
        memory = mmap.mmap(self._file.descriptor, 8 * (claim_words + gate_words) + MAX_MEMBERS)
        self._claims = np.frombuffer(memory, np.float64, claim_words).reshape(MAX_MEMBERS, -1)
        self._gates = np.frombuffer(memory, np.int64, gate_words, 8 * claim_words).reshape(MAX_MEMBERS, -1)
        self._ever_taken = np.frombuffer(memory, np.bool_, MAX_MEMBERS, 8 * (claim_words + gate_words))
        self._kinds = self._claims[:, Claim._fields.index("kind")]
        self._futex_call = _FUTEX_CALLS[platform.machine()]
        self._slot = self._take_slot()
        self.gates = self._gates[self._slot, : self.cores]  # of each thread
        self._ever_taken[self._slot] = True
        self.release()

    @property
    def open_gates(self) -> int:
        return int(np.count_nonzero(self.gates != _SHUT))

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        """Lets workers that start together time their steps in turn. None waits long for another."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(Timeout):
                stack.enter_context(self._quiet_lock.acquire(_LONGEST_TURN_SECONDS))
            yield

    def claim(self, claim: Claim) -> bool:
        """Replaces this worker's claim. Returns whether that took a core from another worker."""
        self._claims[self._slot] = claim._replace(until=max(now(), claim.starts_at) + CLAIM_SECONDS)
        return (not self._is_alone() or bool(self.gates.any())) and self._set_gates()

    def release(self) -> None:
        self.claim(Claim())

    def renew(self) -> None:
        """Keeps a long step's claim alive. Any thread may call it."""
        self._claims[self._slot, Claim._fields.index("until")] = now() + CLAIM_SECONDS
        self._set_gates()

    def others(self) -> list[Claim]:
        """Returns the claims of the other workers that are running a step, or resting before one."""
        if self._is_alone():
            return []
        return [claim for slot, claim in enumerate(self._live_claims()) if claim.kind and slot != self._slot]

    def wait_at_gate(self, thread: int) -> None:
        """Sleeps until the thread's gate opens, or for a short while."""
        if self.gates[thread] != _SHUT:  # its time has come
            self._set_gates()
        self._futex(self._slot, thread, _FUTEX_WAIT, _LONGEST_SLEEP)
        if thread == 0 and self.gates[0] == _SHUT:
            self._set_gates()

    def _is_alone(self) -> bool:
        """A quick test for the usual case, since all that happens between two steps delays a token."""
        return int(np.count_nonzero(self._kinds)) <= bool(self._kinds[self._slot])

    def _take_slot(self) -> int:
        for slot in range(MAX_MEMBERS):
            try:  # a lock on one byte, which ends with the process
                fcntl.fcntl(
                    self._file.descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi", fcntl.F_WRLCK, 0, slot, 1, 0)
                )
            except BlockingIOError:
                continue
            return slot
        raise OSError(f"{MAX_MEMBERS} workers share these cores already")

    def _live_claims(self) -> list[Claim]:
        moment, claims = now(), []
        for claim in map(Claim._make, self._claims[: np.count_nonzero(self._ever_taken)].tolist()):
            if moment > claim.until or not claim.kind:
                claim = Claim()
            elif claim.kind == Kind.RESERVED and moment > claim.reserved_until:
                claim = claim._replace(kind=Kind.FLEXIBLE)
            claims.append(claim)
        return claims

    def _set_gates(self) -> bool:
        """Sets the gates until they agree with the claims, which another worker may be changing too."""
        took_a_core, done = False, None
        while (shares := self._shares()) != done:
            present, coming, change_at = done = shares
            for slot, (count, later) in enumerate(zip(present, coming, strict=True)):
                gates, kept = self._gates[slot, : self.cores], min(count, later)
                opened = (gates[:count] == _SHUT).nonzero()[0].tolist()
                took_a_core |= slot != self._slot and bool((gates[count:] != _SHUT).any())
                gates[:kept], gates[kept:count], gates[count:] = _OPEN, int(change_at * 1e9), _SHUT
                for thread in opened:
                    self._futex(slot, thread, _FUTEX_WAKE, None)
        return took_a_core

    def _shares(self) -> tuple[list[int], list[int], float]:
        """Returns each worker's threads now and after the next claim has started, and when that is."""
        claims, moment = self._live_claims(), now()
        change_at = min((claim.starts_at for claim in claims if claim.starts_at > moment), default=0.0)

        def threads_at(when: float) -> list[int]:
            return divide_cores([claim if claim.starts_at <= when else Claim() for claim in claims], self.cores)

        present = threads_at(moment)
        return present, threads_at(change_at) if change_at else present, change_at

    def _futex(self, slot: int, thread: int, operation: int, timeout: bytes | None) -> None:
        """Sleeps if a gate's low half is `_SHUT`, or wakes its one thread. Both take the argument 1."""
        address = ctypes.c_void_p(self._gates.ctypes.data + 8 * (slot * MAX_THREADS + thread))
        _libc.syscall(ctypes.c_long(self._futex_call), address, operation, 1, timeout)
