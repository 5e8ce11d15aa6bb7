"""What a part works with, in its child process, and the ways in which parts compare and report."""

import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from baton.errors import SetupError, first_line
from baton.gpu_check.engines import settings_for
from baton.gpu_check.parts import Finding, Options
from baton.kernels.gpu import matmul
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.gpu.device import Device
from baton.kernels.gpu.program import Program
from baton.kernels.interface import Ops, Rows
from baton.kernels.reference.backend import ReferenceKernels
from baton.runner.settings import EngineSettings

T = TypeVar("T")
# Of a row's length. Rounding to bf16 gives about a fifth of it over a few layers, and a wrong kernel far more.
TOLERANCE = 0.05


class _FewTiles(TritonKernels):
    """Leaves the products the first tile shape, the lowest and the tallest, since each must be compiled."""

    def prepare(self, forward: Callable[[Ops], Rows], max_tokens: int, max_logit_rows: int) -> Program:
        program = super().prepare(forward, max_tokens, max_logit_rows)
        every = matmul.tiles_for(program.dtype)
        lowest, *_, tallest = sorted(every, key=lambda tile: tile.rows)
        program.tiles.dropped |= set(every) - {every[0], lowest, tallest}
        return program


@dataclass
class Context:
    options: Options
    device: Device
    folder: Path  # shared by all parts

    def sized(self, real: T, tiny: T) -> T:
        return tiny if self.options.is_tiny else real

    def kernels(self, graph_sizes: Sequence[int] = (), dtype: str = "", every_tile: bool = False) -> TritonKernels:
        return (TritonKernels if every_tile else _FewTiles)(self.device, dtype or self.options.dtype, graph_sizes)

    def reference(self) -> ReferenceKernels:
        return ReferenceKernels(self.device.place)

    def settings(self, shape: dict[str, Any], **changes: Any) -> EngineSettings:
        """Writes a model's config in a new folder. The limits suit a few short requests."""
        tokens, blocks = self.sized((1024, 512), (24, 48))
        limits = {"max_seq_len": tokens, "max_num_tokens": 2 * tokens, "max_batch_size": 8, "num_blocks": blocks}
        return settings_for(Path(tempfile.mkdtemp(dir=self.folder)), shape, self.options.dtype, **limits | changes)


def guarded(subject: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    """Names the findings after their subject. An exception ends them with one that fails, and prints its traceback."""
    try:
        for finding in findings:
            yield finding._replace(name=f"{subject} {finding.name}".strip())
    except Exception as error:
        traceback.print_exc()
        kind = "" if isinstance(error, SetupError) else f"{type(error).__name__}: "
        yield Finding(f"{subject} error".strip(), kind + first_line(error), False)


def start_up(program: Any, warm_up: Any) -> Finding:
    """Runs a worker's own check of each operation and tile shape, which raises if one is wrong."""
    before = set(program.tiles.dropped)
    warm_up()
    dropped = sorted(map(str, program.tiles.dropped - before))
    text = f"each operation is near the reference; tile shapes dropped: {', '.join(dropped) or 'none'}"
    return Finding("start-up", text, True, {"dropped_tiles": dropped})


def closeness(ours: torch.Tensor, expected: torch.Tensor, *, tolerance: float = TOLERANCE) -> Finding:
    """Judges the median row, since rounding may lead a router to another expert in a few."""
    ours, expected = ours.float().cpu(), expected.float().cpu()
    errors = (ours - expected).norm(dim=1) / expected.norm(dim=1)
    if not errors.isfinite().all():
        return Finding("accuracy", "a row is not finite", False)
    median, worst = errors.median().item(), errors.max().item()
    text = f"rows are off the reference by {median:.1e}, at worst {worst:.1e}; {tolerance:g} is allowed"
    return Finding("accuracy", text, median <= tolerance, {"error": median, "worst_error": worst})


def same_bits(name: str, ours: torch.Tensor, expected: torch.Tensor, how: str, happened: bool = True) -> Finding:
    same = int((ours.cpu().view(torch.int32) == expected.cpu().view(torch.int32)).all(1).sum())
    text = f"{same} of {len(expected)} rows have the same bits, {how}"
    return Finding(name, text, happened and 0 < same == len(expected))
