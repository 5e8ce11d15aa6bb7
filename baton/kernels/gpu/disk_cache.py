"""Where compiled kernels are kept between starts. A file that is damaged or cannot be written only costs time."""

import contextlib
import functools
import hashlib
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton
from filelock import FileLock, Timeout
from triton.runtime.cache import FileCacheManager

from baton.files import cache_folder, make_private_folder
from baton.protocol.identity import short_hash

_log = logging.getLogger(__name__)
_BRIEF_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 5, 600  # the holder of a lock may be frozen


def gpu_cache_folder() -> Path:
    return cache_folder().absolute() / "gpu-v1"


def kernels_folder() -> Path:
    return Path(os.environ.get("TRITON_CACHE_DIR") or gpu_cache_folder() / "triton")


def keep_compiled_kernels() -> None:
    """Makes this process's Triton use `CheckedCache`, unless the user has given it another manager."""
    triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or CheckedCache


class CheckedCache(FileCacheManager):
    """One entry of Triton's cache, with a digest beside each file. Triton itself would load a damaged binary."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._is_edited_by_hand = override
        if override or dump:
            super().__init__(key, override, dump)
            return
        self.key, self.cache_dir, self.lock_path = key, str(kernels_folder() / key), ""
        try:
            os.makedirs(self.cache_dir, exist_ok=True)
        except OSError as error:
            self._move_to_spare_folder(error)

    def has_file(self, filename: str) -> bool:
        return super().has_file(filename) if self._is_edited_by_hand else _is_intact(self._make_path(filename))

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename)
        if not group:
            return None
        # Triton 3.6 leaves a missing file out of the group, so the binary is looked for by name.
        is_whole = any(name.endswith((".cubin", ".hsaco")) for name in group)
        return group if is_whole and all(map(_is_intact, group.values())) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        try:
            return self._put_with_digest(content, filename)
        except OSError as error:
            self._move_to_spare_folder(error)
            return self._put_with_digest(content, filename)

    def _put_with_digest(self, content: bytes, filename: str) -> str:
        super().put(_digest(content), f"{filename}.sha256")
        return super().put(content, filename)

    def _move_to_spare_folder(self, error: OSError) -> None:
        self.cache_dir = os.path.join(_spare_folder(error.strerror), self.key)
        os.makedirs(self.cache_dir, exist_ok=True)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _is_intact(path: str) -> bool:
    try:
        return Path(f"{path}.sha256").read_bytes() == _digest(Path(path).read_bytes())
    except OSError:
        return False


@functools.cache
def _spare_folder(cause: str) -> Path:
    """Returns a folder that is this user's own, since code is loaded from it."""
    folder = Path(tempfile.gettempdir()) / f"baton-kernels-{os.getuid()}"
    try:
        make_private_folder(folder)
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="baton-kernels-"))
    _log.warning("cannot keep kernels in %s (%s), so they go to %s", kernels_folder(), cause, folder)
    return folder


@contextlib.contextmanager
def taking_turns(task: str, *identity: object) -> Iterator[None]:
    """Lets one of a host's workers do a task while those with the same one wait, and then find its results on disk.

    The block must call no collective, since the other ranks may be the ones that wait.
    """
    lock = FileLock(gpu_cache_folder() / "locks" / short_hash(socket.gethostname(), task, *identity))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # without the lock, the work is only done twice
            try:
                stack.enter_context(lock.acquire(_BRIEF_WAIT_SECONDS))
            except Timeout:
                _log.info("waiting for another worker, which is %s", task)
                stack.enter_context(lock.acquire(_LONGEST_WAIT_SECONDS))
        yield
