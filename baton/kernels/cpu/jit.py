"""The decorators that compile kernels, and the disk cache of compiled code."""

import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock

from baton.errors import SetupError
from baton.files import cache_folder
from baton.kernels.cpu.target import CPU_FEATURES, CPU_NAME, TARGET


def source_digest(kernels: Path) -> str:
    """Hashes all that compiled code depends on. Numba itself misses edits to a callee in another file."""
    digest = hashlib.sha256(f"{numba.__version__} {CPU_NAME} {CPU_FEATURES}".encode())
    for source in [
        *sorted(kernels.glob("cpu/**/*.py")),
        kernels / "all_gather.py",
        kernels / "lora.py",
        kernels / "noise.py",
        kernels / "quantized.py",
        kernels / "quantized_kv.py",
        kernels / "recurrent.py",
    ]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _cache_directory() -> Path:
    root = cache_folder()
    directory = root / "kernels" / f"{TARGET.name}-{source_digest(Path(__file__).parents[1])}"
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
    """Compiles a function that only other compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inline_kernel(function: Callable[..., Any]) -> Any:
    """Compiles a short function into each of its callers."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def entry_point(function: Callable[..., Any]) -> Any:
    """Compiles a function that Python calls. It releases the GIL, and is cached on disk with all that it calls."""
    with _own_cache():
        return numba.njit(cache=True, **_OPTIONS)(function)


@functools.cache
def callback(task_kernel: Any, signature: Any) -> Any:
    """Compiles or loads a kernel as a C function, which compiled code can call by its `address`."""
    with compile_lock(), _own_cache():
        return numba.cfunc(signature, cache=True, **_OPTIONS)(task_kernel.py_func)


def compile_lock() -> FileLock:
    """Returns the lock under which, of workers that start together, one compiles and the others read its cache."""
    return FileLock(CACHE_DIRECTORY / "compile.lock")


@contextlib.contextmanager
def _own_cache() -> Iterator[None]:
    config: Any = numba.config
    others, config.CACHE_DIR = config.CACHE_DIR, str(CACHE_DIRECTORY)
    try:
        yield
    finally:
        config.CACHE_DIR = others
