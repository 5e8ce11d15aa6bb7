"""The files of the disk tier, one for each block.

A file has a section for each distinct part of the block that an instance's ranks hold, and one for any draft head's.
Each section begins with a header, so that a rank checks what it reads by itself.
"""

import errno
import os
import struct
from typing import NamedTuple

import numpy as np
import xxhash

from baton.kv_cache.copier import Medium, TierFault
from baton.kv_cache.store import Place

MAGIC, FORMAT_VERSION = b"BATON-KV", 1
_HEADER = struct.Struct("<8sI16s8s24sQ")  # magic, version, numerics id, layout id, block name, the section's offset
_CHECKSUM_BYTES = 8  # XXH3 of the block's bytes, after the header
HEADER_BYTES = _HEADER.size + _CHECKSUM_BYTES
_KINDS = {errno.ENOENT: "missing", errno.ENOSPC: "full", errno.EDQUOT: "full", errno.EFBIG: "full"}
_KINDS |= dict.fromkeys([errno.EROFS, errno.EACCES, errno.EPERM], "denied")
_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK  # whatever stands in a file's place, such as a pipe


def fault_of(error: OSError) -> TierFault:
    return TierFault(_KINDS.get(error.errno or 0, "io"), str(error))


class Section(NamedTuple):
    numerics_id: str
    layout_id: bytes  # a hash of that, and of all that decides a file's sections
    offset: int


class BlockFiles(Medium):
    """One pool's section of each file."""

    readers = 4  # a disk gives its bandwidth only to several reads at once

    def __init__(self, section: Section) -> None:
        self._section = section

    def read(self, name: bytes, place: Place, spare: np.ndarray) -> np.ndarray:
        header = bytearray(HEADER_BYTES)
        try:
            with open(os.open(str(place), os.O_RDONLY | _SAFELY), "rb") as file:
                file.seek(self._section.offset)
                size = file.readinto(header) + file.readinto(spare.data)
        except OSError as error:
            raise fault_of(error) from None
        if size >= HEADER_BYTES and not header.startswith(self._header(name)):
            raise TierFault("foreign", f"{place} is of another format, version, model or block")
        if size < HEADER_BYTES + spare.nbytes:
            raise TierFault("cut", f"{place} is too short")
        if not header.endswith(xxhash.xxh3_64(spare.data).digest()):
            raise TierFault("corrupt", f"{place} fails its checksum")
        return spare

    def write(self, name: bytes, place: Place, data: np.ndarray) -> None:
        try:
            with open(os.open(str(place), os.O_WRONLY | os.O_CREAT | _SAFELY, 0o600), "wb") as file:
                file.seek(self._section.offset)
                file.write(self._header(name) + xxhash.xxh3_64(data.data).digest())
                file.write(data.data)
        except OSError as error:
            raise fault_of(error) from None

    def _header(self, name: bytes) -> bytes:
        numerics_id, layout_id, offset = self._section
        return _HEADER.pack(MAGIC, FORMAT_VERSION, numerics_id.encode(), layout_id, name, offset)
