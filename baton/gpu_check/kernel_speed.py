"""Each kernel's time, beside torch's way to do the same. Both are replayed as CUDA graphs, from a cold L2."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from baton.gpu_check.parts import Finding
from baton.kernels.gpu import draws
from baton.kernels.gpu.device import Device
from baton.kernels.gpu.launcher import OPERATIONS, Launcher, LazySum
from baton.kernels.gpu.program import Program
from baton.kernels.interface import Matrix, Ops, Rotary, SampleSpec, TokenSpan


@dataclass
class Timing:
    name: str
    seconds: float
    peer: str
    peer_seconds: float
    bytes_moved: int = 0
    flops: int = 0

    def finding(self) -> Finding:
        text = f"{self.seconds * 1e6:,.1f} us, {self.seconds / self.peer_seconds:.2f} of the time of {self.peer}"
        if self.bytes_moved:
            text += f"; {self.bytes_moved / self.seconds / 1e9:,.0f} GB/s"
        if self.flops:
            text += f"; {self.flops / self.seconds / 1e12:,.1f} TFLOP/s"
        return Finding(self.name, text, None, asdict(self))


def _replayed(device: Device, work: Callable[[], object]) -> float:
    if not device.can_time:
        return device.seconds(work)
    work()
    return device.seconds(device.capture(work), repeats=15)


def limits(device: Device, dtype: torch.dtype, side: int) -> tuple[float, float]:
    """Returns the measured bytes a second of a plain read, and FLOP/s of cuBLAS on a large square."""
    square, data = torch.randn(side, side, device=device.place).to(dtype), device.empty(8 * side * side).zero_()
    return data.nbytes / device.seconds(data.sum), 2 * side**3 / device.seconds(partial(F.linear, square, square))


def time_product(program: Program, matrix: Matrix, shape: tuple[int, int], rows: int, adapter_slot: int) -> Timing:
    """Times a matrix of any format, beside a dense one of its shape."""
    device, dtype, (outputs, inputs) = program.device, program.dtype, shape
    x, dense = (torch.randn(height, inputs, device=device.place).to(dtype) for height in (rows, outputs))
    batch = program.lay_out([TokenSpan([0] * rows, 0, range(rows), 0, adapter_slot=adapter_slot)]).send(device)
    ours = partial(OPERATIONS.bind(Launcher(device, dtype, program.tiles, batch)).linear, LazySum(x[None]), matrix)
    times = _replayed(device, ours), "dense cuBLAS", _replayed(device, partial(F.linear, x, dense))
    return Timing(f"GEMM {rows} x {inputs} x {outputs}", *times, matrix.nbytes, 2 * rows * inputs * outputs)


def time_kernels(runner: Any, batch: int, context: int, prompt: int) -> Iterator[Timing]:
    program, layout = runner.forward, runner.layout
    device, dtype, hidden = program.device, program.dtype, runner.hidden_size
    heads, dim = program.survey.sharing_heads * layout.specs[0].kv_heads, layout.specs[0].head_dim
    runner.cache.data.normal_()

    def noise(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.randn(shape, device=device.place).to(dtype)

    def ops_for(sequences: int, start: int, count: int) -> Ops:
        blocks = layout.logical_blocks_for(start + count)
        spans = [TokenSpan([0] * count, start, range(i * blocks, (i + 1) * blocks), 1) for i in range(sequences)]
        return OPERATIONS.bind(Launcher(device, dtype, program.tiles, program.lay_out(spans).send(device)))

    def timing(name: str, ours: Callable, peer: str, theirs: Callable, *work: int) -> Timing:
        return Timing(name, _replayed(device, ours), peer, _replayed(device, theirs), *work)

    ops = ops_for(1, 0, 1)
    for matrix, activation, is_on_logit_rows in program.survey.products.values():
        outputs, inputs = matrix.weight.shape
        for rows in (1, batch) if is_on_logit_rows else (1, batch, prompt):
            x = noise(1, rows, inputs)
            ours = partial(ops.activated_linear, activation=activation) if activation else ops.linear
            name = f"{'SwiGLU' if activation else 'GEMM'} {rows} x {inputs} x {outputs}"
            work = matrix.weight.nbytes, 2 * rows * inputs * outputs
            yield timing(name, partial(ours, LazySum(x), matrix), "cuBLAS", partial(F.linear, x, matrix.weight), *work)

    for sequences, start, count in (
        (1, context - 1, 1),
        (batch, context - 1, 1),
        (batch, context - 4, 4),
        (1, 0, prompt),
    ):
        ops, rows, end = ops_for(sequences, start, count), sequences * count, start + count
        queries, (keys, values) = (
            noise(sequences, heads, count, dim),
            noise(2, sequences, layout.specs[0].kv_heads, end, dim),
        )
        ours = partial(ops.attend, LazySum(noise(1, rows, heads * dim)), runner.cache, 0, dim**-0.5)
        theirs = partial(F.scaled_dot_product_attention, queries, keys, values, is_causal=not start, enable_gqa=True)
        work = 2 * keys.nbytes, 4 * rows * heads * dim * (start + count // 2 + 1)
        yield timing(f"attention {sequences} x {count} over {end}", ours, "SDPA", theirs, *work)

    gain, rotary = noise(hidden, dtype=torch.float32), Rotary(*noise(2, prompt, dim // 2, dtype=torch.float32))
    for rows in (1, prompt):
        ops, (x, residual) = ops_for(1, 0, rows), noise(2, rows, hidden, dtype=torch.float32)
        yield timing(
            f"RMSNorm + residual {rows}",
            lambda ops=ops, x=x, residual=residual: ops.rms_norm(LazySum(x[None], residual), gain, 1e-5),
            "torch",
            lambda x=x, residual=residual: F.rms_norm(x + residual, [hidden], gain, 1e-5),
            x.nbytes * 7 // 2,
        )
        qkv = noise(1, rows, (heads + 2 * layout.specs[0].kv_heads) * dim, dtype=torch.float32)
        ours = partial(ops.rope_and_store, LazySum(qkv), rotary, runner.cache, 0)
        yield timing(
            f"RoPE + cache write {rows}", ours, "a copy", partial(qkv.to, dtype, copy=True), qkv.nbytes * 3 // 2
        )

    # These upload their arguments, so they are timed as plain launches.
    logits = 3 * noise(batch, runner.vocab_size, dtype=torch.float32)
    allowed = np.full(-(-runner.vocab_size // 32), 0x55555555, np.int32)
    for name, draw, in_torch in (
        ("greedy", SampleSpec(0), partial(logits.argmax, 1)),
        ("bitmask + greedy", SampleSpec(0, allowed=allowed), partial(logits.argmax, 1)),
        ("top-p sampling", SampleSpec(0, 0.8, top_p=0.9), lambda: logits.softmax(1).sort(1)[0].cumsum(1)),
    ):
        ours = partial(draws.start_sampling, device, logits, [draw] * batch, runner.vocab_size)
        yield Timing(f"{name} {batch}", device.seconds(ours), "torch", device.seconds(in_torch), logits.nbytes)
    data, blocks = runner.cache.data, range(0, len(runner.cache.data), max(1, len(runner.cache.data) // 32))
    gathered, index = data[: len(blocks)].clone(), torch.tensor(blocks, device=device.place)
    ours = partial(runner.kernels.copy_lines, data, blocks, gathered, range(len(blocks)))
    theirs = partial(torch.index_select, data, 0, index, out=gathered)
    yield Timing(
        f"block gather {len(blocks)}", device.seconds(ours), "torch", device.seconds(theirs), 2 * gathered.nbytes
    )
