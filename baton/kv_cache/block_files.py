"""The files of the disk tier, one for each block.

A file has a section for each distinct part of the block that an instance's ranks hold, and one for any draft head's.
Each section is whole pages, and begins with a header, so that a rank checks what it reads by itself.
"""

import contextlib
import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from baton.kv_cache.copier import Medium, TierFault
from baton.kv_cache.store import Place

MAGIC, FORMAT_VERSION = b"BATON-KV", 1  # raise it with any change to the files, or to the layout of a KV block
PAGE_BYTES = 4096
_HEADER = struct.Struct("<8sI16s8s24sQ44x")  # magic, version, numerics id, layout id, block name, the section's offset
HEADER_BYTES = _HEADER.size + 16  # with the XXH3 of the rest of the section
_KINDS = {errno.ENOENT: "missing", errno.ENOSPC: "full", errno.EDQUOT: "full", errno.EFBIG: "full"}
_KINDS |= dict.fromkeys([errno.EROFS, errno.EACCES, errno.EPERM], "denied")


def fault_of(error: OSError) -> TierFault:
    return TierFault(_KINDS.get(error.errno or 0, "io"), str(error))


class Section(NamedTuple):
    numerics_id: str
    layout_id: bytes  # a hash of that, and of all that decides a file's sections
    offset: int


def section_bytes(block_bytes: int) -> int:
    return (size := HEADER_BYTES + block_bytes) + -size % PAGE_BYTES


class BlockFiles(Medium):
    """One pool's section of each file."""

    readers = 4  # a disk gives its bandwidth only to several reads at once

    def __init__(self, section: Section, block_bytes: int) -> None:
        self._section, self._size = section, section_bytes(block_bytes)
        self._data = slice(HEADER_BYTES, HEADER_BYTES + block_bytes)
        self.spare_bytes = self._size + PAGE_BYTES

    def read(self, name: bytes, place: Place, spare: np.ndarray) -> np.ndarray:
        whole = self._pages_of(spare)
        with _opened(place, os.O_RDONLY) as file:
            size = os.preadv(file, [whole.data], self._section.offset)
        if size >= HEADER_BYTES and whole[: _HEADER.size].tobytes() != self._header(name):
            raise TierFault("foreign", f"{place} is of another format, version, model or block")
        if size < self._size:
            raise TierFault("cut", f"{place} is too short")
        if whole[_HEADER.size : HEADER_BYTES].tobytes() != xxhash.xxh3_128_digest(whole[HEADER_BYTES:].data):
            raise TierFault("corrupt", f"{place} fails its checksum")
        return whole[self._data]

    def buffer_for(self, place: Place, spare: np.ndarray) -> np.ndarray:
        return self._pages_of(spare)[self._data]

    def write(self, name: bytes, place: Place, spare: np.ndarray) -> None:
        whole = self._pages_of(spare)
        whole[self._data.stop :] = 0
        whole.data[:HEADER_BYTES] = self._header(name) + xxhash.xxh3_128_digest(whole[HEADER_BYTES:].data)
        with _opened(place, os.O_WRONLY | os.O_CREAT) as file:
            if os.pwrite(file, whole.data, self._section.offset) < self._size:
                raise TierFault("full", f"only a part of {place} could be written")

    def _pages_of(self, spare: np.ndarray) -> np.ndarray:
        return spare[-spare.ctypes.data % PAGE_BYTES :][: self._size]

    def _header(self, name: bytes) -> bytes:
        numerics_id, layout_id, offset = self._section
        return _HEADER.pack(MAGIC, FORMAT_VERSION, numerics_id.encode(), layout_id, name, offset)


@contextlib.contextmanager
def _opened(place: Place, flags: int) -> Iterator[int]:
    """Opens a file without following a link, or waiting for a pipe, that stands in its place.

    Where it can, it bypasses the page cache, whose copies would take several times the CPU and crowd out the weights.
    """
    try:
        file = os.open(str(place), flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        try:
            with contextlib.suppress(OSError, AttributeError):
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            yield file
        finally:
            os.close(file)
    except OSError as error:
        raise fault_of(error) from None
