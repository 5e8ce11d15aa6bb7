"""Dumps named tensors and times each layer of a rank's passes, as `debug_config` asks."""

import contextlib
import json
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from baton.errors import SetupError
from baton.files import write_atomically
from baton.kernels.experts import ExpertMatrices
from baton.kernels.interface import Kernels, KVCache, MaskType, Matrix, Ops, Rows, TokenSpan
from baton.kv_cache.layout import KVLayout, head_token_bytes
from baton.runner.settings import EngineSettings

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)


@dataclass
class _Work:
    """The work in one section of a pass, apart from the size of the batch."""

    weights: int = 0  # matrix elements that every row is multiplied by
    logit_weights: int = 0  # matrix elements that only the rows with logits are multiplied by
    weight_bytes: int = 0
    logit_weight_bytes: int = 0
    experts: list[tuple[ExpertMatrices, bool]] = field(default_factory=list)  # and whether they run on logit rows
    attentions: list[tuple[KVLayout, int, MaskType]] = field(default_factory=list)


@dataclass
class _Totals:
    passes: int = 0
    seconds: float = 0.0
    flops: int = 0
    bytes: int = 0


class _CountingOps:
    """Counts the work of each operation, and passes it on to the real `Ops`."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._is_on_logit_rows = False
        self.work = _Work()

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def _call(self, name: str, *args: Any, **named: Any) -> Rows:
        matrices = [arg for arg in args if isinstance(arg, Matrix) and name != "embed"]
        for matrix in (part for each in matrices for part in getattr(each, "parts", [each])):
            if isinstance(matrix, ExpertMatrices):
                self.work.experts.append((matrix, self._is_on_logit_rows))
            elif self._is_on_logit_rows:
                self.work.logit_weights += matrix.elements
                self.work.logit_weight_bytes += matrix.nbytes
            else:
                self.work.weights += matrix.elements
                self.work.weight_bytes += matrix.nbytes
        self._is_on_logit_rows |= name == "keep_logit_rows"
        return getattr(self._ops, name)(*args, **named)

    def attend(
        self, queries: Rows, cache: KVCache, layer: int, scale: float, sees: MaskType = "earlier", *more: Any
    ) -> Rows:
        self.work.attentions.append((cache.layout, layer, sees))
        return self._ops.attend(queries, cache, layer, scale, sees, *more)


class Inspector:
    def __init__(self, settings: EngineSettings, kernels: Kernels, rank: int, query_heads: int) -> None:
        assert settings.debug
        self._settings, self._kernels = settings.debug, kernels
        self._folder = folder = Path(settings.debug.folder, f"rank-{rank}" if settings.parallel.ranks > 1 else "")
        self._heads = query_heads
        self._profile: dict[tuple[str, str], _Totals] = defaultdict(_Totals)  # by kind of pass, and section
        self._tensors: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._passes: list[Sequence[TokenSpan]] = []
        self._dumps = self._times = False
        self._since = 0.0
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)  # tensors can reveal prompts
        except OSError as error:
            raise SetupError(f"cannot make debug_config.output_dir {folder}: {error.strerror}") from None

    @contextlib.contextmanager
    def step(self, iteration: int | None) -> Iterator[None]:
        """Watches one step, and writes its files afterwards. A trial at start-up has no iteration, and writes none."""
        settings = self._settings
        self._dumps = bool(settings.tensor_names) and iteration in settings.dumped_iterations
        self._times = settings.profiles and iteration is not None
        self._times &= settings.profiled_iterations is None or iteration in settings.profiled_iterations
        yield
        try:
            if self._tensors:
                self._write_tensors(iteration or 0)
            if self._times:
                self._write_profile()
        except OSError as error:
            _log.warning("cannot write to debug_config.output_dir %s: %s", self._folder, error.strerror)
        self._tensors.clear()
        self._passes, self._dumps, self._times = [], False, False

    def begin_pass(self, spans: Sequence[TokenSpan]) -> None:
        self._passes.append(spans)
        self._since = time.perf_counter()

    def counting(self, ops: Ops) -> Ops:
        return cast(Ops, _CountingOps(ops))

    def see(self, ops: Ops, name: str, x: Rows, ends_section: bool) -> None:
        if any(fnmatchcase(name, pattern) for pattern in self._settings.tensor_names):
            ops.relay(x, 1, partial(self._keep, name))
        if ends_section and self._settings.profiles:
            counted = cast(_CountingOps, ops)
            work, counted.work = counted.work, _Work()
            ops.relay(x, 1, partial(self._time, name, work))

    def _keep(self, name: str, rows: torch.Tensor, _: torch.Tensor) -> None:
        if self._dumps:
            self._kernels.finish()
            began = time.perf_counter()
            self._tensors[name].append(rows.to("cpu", torch.float32, copy=True))
            self._since += time.perf_counter() - began

    def _time(self, name: str, work: _Work, *_: torch.Tensor) -> None:
        if not self._times:
            return
        self._kernels.finish()
        seconds, spans = time.perf_counter() - self._since, self._passes[-1]
        rows, logit_rows = sum(len(span.tokens) for span in spans), sum(span.logit_rows for span in spans)
        is_decode = rows == len(spans) and not spans[0].is_source
        totals = self._profile["encode" if spans[0].is_source else "decode" if is_decode else "prefill", name]
        totals.passes += 1
        totals.seconds += seconds
        totals.flops += 2 * (rows * work.weights + logit_rows * work.logit_weights)
        totals.bytes += work.weight_bytes + (work.logit_weight_bytes if logit_rows else 0)
        for experts, is_on_logit_rows in work.experts:  # as if all experts were equally likely
            count = logit_rows if is_on_logit_rows else rows
            totals.flops += int(2 * count * experts.elements * experts.rule.share_used(1))
            totals.bytes += int(experts.nbytes * experts.rule.share_used(count))
        for layout, layer, sees in work.attentions:
            for keys, pairs in (_attended(span, layout, layer, sees) for span in spans if not span.is_foreign):
                spec = layout.spec_of(layer)
                totals.flops += 2 * pairs * self._heads * spec.pair_products
                totals.bytes += keys * spec.kv_heads * head_token_bytes(spec, layout.dtype)
        self._since = time.perf_counter()

    def _write_tensors(self, iteration: int) -> None:
        from safetensors.torch import save  # the engine runs without it until a dump is asked for

        spans = [
            {
                "tokens": list(span.tokens),
                "start": span.start,
                "kept_rows": span.logit_rows,
                "is_source": span.is_source,
                "kv_rank": span.kv_rank,
            }
            for each in self._passes
            for span in each
        ]
        metadata = {"format_version": str(FORMAT_VERSION), "iteration": str(iteration), "spans": json.dumps(spans)}
        tensors = {name: torch.cat(parts).contiguous() for name, parts in self._tensors.items()}
        write_atomically(self._folder / f"iteration-{iteration:06}.safetensors", save(tensors, metadata))

    def _write_profile(self) -> None:
        rows: list[dict[str, Any]] = [
            {"kind": kind, "section": name, **vars(totals)}
            for (kind, name), totals in sorted(self._profile.items(), key=lambda item: item[0][0])
        ]
        lines = [f"{'kind':8} {'section':20} {'passes':>8} {'ms a pass':>10} {'GFLOP/s':>9} {'GB/s':>8}"]
        for row in rows:
            row |= {"gflop_per_s": row["flops"] / row["seconds"] / 1e9, "gb_per_s": row["bytes"] / row["seconds"] / 1e9}
            figures = f"{1e3 * row['seconds'] / row['passes']:10.3f} {row['gflop_per_s']:9.1f} {row['gb_per_s']:8.1f}"
            lines.append(f"{row['kind']:8} {row['section']:20} {row['passes']:8} {figures}")
        write_atomically(
            self._folder / "profile.json", json.dumps({"version": FORMAT_VERSION, "sections": rows}).encode()
        )
        write_atomically(self._folder / "profile.txt", "\n".join([*lines, ""]).encode())


def _attended(span: TokenSpan, layout: KVLayout, layer: int, sees: MaskType) -> tuple[int, int]:
    """Returns how many keys a span reads, and how many pairs of a query and a key it scores."""
    count = len(span.tokens)
    if sees == "source":
        return span.source, count * span.source
    before = span.start - span.source
    window = layout.specs[layer].window or before + count
    return min(before, window - 1) + count, sum(min(window, before + 1 + offset) for offset in range(count))
