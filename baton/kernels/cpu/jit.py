"""The `kernel` decorator, and the disk cache of compiled kernels."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from baton.errors import SetupError
from baton.kernels.cpu.target import CPU_FEATURES, CPU_NAME, TARGET


def _cache_directory() -> Path:
    """Numba misses edits to a callee in another file, so the directory is keyed by all the sources."""
    digest = hashlib.sha256(f"{numba.__version__} {CPU_NAME} {CPU_FEATURES}".encode())
    here = Path(__file__).parent
    for source in [*sorted(here.glob("*.py")), here.parent / "noise.py"]:
        digest.update(source.read_bytes())
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("BATON_CACHE_DIR") or user_cache / "baton")
    directory = root / "kernels" / f"{TARGET.name}-{digest.hexdigest()[:16]}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise SetupError(f"cannot cache kernels in {root} ({error.strerror}); set BATON_CACHE_DIR") from None
    return directory


CACHE_DIRECTORY = _cache_directory()

# No fast-math: LLVM may neither reorder nor fuse float operations. Kernels allocate nothing, so no reference counts.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Callable[..., Any]) -> Any:
    """Compiled code that only other compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inline_kernel(function: Callable[..., Any]) -> Any:
    """The same for a few instructions in an inner loop."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def entry_point(function: Callable[..., Any]) -> Any:
    """Compiled code that Python calls. It releases the GIL, and is cached on disk with all that it calls."""
    config: Any = numba.config
    others, config.CACHE_DIR = config.CACHE_DIR, str(CACHE_DIRECTORY)
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    finally:
        config.CACHE_DIR = others
