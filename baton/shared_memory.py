"""Memory that one user's processes on a host share by name, in huge pages.

The memory is an anonymous file that each process keeps open and the next finds through /proc. So it goes with its last
user, however that ends, and no /dev/shm has to have room for it.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import weakref
from pathlib import Path

from filelock import FileLock

HUGE_PAGE_BYTES = 2 << 20
FILE_BYTES = 1 << 42  # only what is written takes memory
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25
_libc = ctypes.CDLL(None, use_errno=True)


class Window:
    """A part of a shared file, mapped at a huge page's boundary. It lies in `buffer`, from `start` on."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self.buffer = mmap.mmap(-1, size + 2 * HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        base = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))
        self.start, self.size = -base % HUGE_PAGE_BYTES, size
        self._address = base + self.start
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(*self._range(0, size), access, flags, descriptor, ctypes.c_long(offset)) == -1:
            raise OSError(ctypes.get_errno(), "cannot map shared memory")

    def commit(self, begin: int, end: int) -> bool:
        """Backs these bytes with huge pages, keeping what they hold. Returns whether that worked (Linux 6.1)."""
        is_huge = True
        for page in range(begin - begin % HUGE_PAGE_BYTES, end, HUGE_PAGE_BYTES):
            self.buffer[self.start + page]  # the kernel skips a range with no page at all
            is_huge &= _libc.madvise(*self._range(page, HUGE_PAGE_BYTES), _MADV_COLLAPSE) == 0
        return is_huge

    def forbid_writes(self) -> None:
        _libc.mprotect(*self._range(0, self.size), mmap.PROT_READ)

    def _range(self, begin: int, size: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
        return ctypes.c_void_p(self._address + begin), ctypes.c_size_t(size)


class SharedFile:
    """A named anonymous file. Each process that has it open leaves a note in `folder`, by which the next finds it."""

    def __init__(self, folder: Path, name: str) -> None:
        label = f"baton-{name}"
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            found = [_open_noted(note, label) for note in folder.glob("*.holder")]
            self.descriptor, *spare = [each for each in found if each is not None] or [_create(label)]
            note = folder / f"{os.getpid()}-{self.descriptor}.holder"
            note.touch()
        for descriptor in spare:
            os.close(descriptor)
        weakref.finalize(self, os.close, self.descriptor)


@functools.cache
def can_share() -> bool:
    """Whether shared memory gets huge pages here. Small pages would slow every step, so they are not used."""
    if sys.platform != "linux":
        return False
    with contextlib.suppress(OSError), open(_create("baton-probe"), "rb") as file:
        return Window(file.fileno(), 0, HUGE_PAGE_BYTES).commit(0, 1)
    return False


def _create(label: str) -> int:
    descriptor = os.memfd_create(label)
    os.ftruncate(descriptor, FILE_BYTES)
    return descriptor


def _open_noted(note: Path, label: str) -> int | None:
    """Opens the file that a note points to, or returns None. The note is removed if its process has gone."""
    pid, _, number = note.stem.partition("-")
    place = f"/proc/{pid}/fd/{number}"
    try:
        if not os.readlink(place).startswith(f"/memfd:{label} "):
            return None
        descriptor = os.open(place, os.O_RDWR)
    except OSError:
        note.unlink(missing_ok=True)
        return None
    # The number may have been closed and used again meanwhile, or the pid may now be another user's.
    is_same = os.readlink(f"/proc/self/fd/{descriptor}").startswith(f"/memfd:{label} ")
    if is_same and os.fstat(descriptor).st_uid == os.geteuid():
        return descriptor
    os.close(descriptor)
    return None
