"""The shares of an all-gather's result, as they lie in the ranks' shared memory."""

from typing import Any

from numba import types
from numba.core import cgutils

from baton.kernels.cpu.jit import inline_kernel
from baton.kernels.cpu.vectors import I8, instruction, integers_at

SHARE_FIELDS = 3  # address, stride, width; a table has a line for each rank


@instruction(types.none, types.int64, types.int64, types.int64)
def copy_floats(b: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(b, b.inttoptr(target, I8.as_pointer()), b.inttoptr(source, I8.as_pointer()), count, 4)


@inline_kernel
def copy_share(target: int, shares: int, rank: int, row: int) -> int:
    """Copies a row of one rank's share, and returns the address after the copy."""
    share = integers_at(shares + 8 * SHARE_FIELDS * rank)
    copy_floats(target, share[0] + 4 * row * share[1], share[2])
    return target + 4 * share[2]


@inline_kernel
def join_row(target: int, shares: int, ranks: int, row: int) -> None:
    for rank in range(ranks):
        target = copy_share(target, shares, rank, row)
