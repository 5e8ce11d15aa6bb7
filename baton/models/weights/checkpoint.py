"""Reads a checkpoint's tensors one at a time."""

import hashlib
import importlib
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from baton.errors import SetupError
from baton.kernels.interface import DTYPES, format_of
from baton.kernels.quantized import QuantizedWeight, QuantRows
from baton.models.weights.files import StoredQuantization, WeightNames, reader_for
from baton.models.weights.quantize import quantize
from baton.models.weights.stacked_experts import unstacked
from baton.models.weights.stored_module import StoredModule

Stored = torch.Tensor | QuantizedWeight
# Inputs are scaled as they come, and the KV cache is not quantized, so what was calibrated for those is not needed.
UNUSED_SCALES = (
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "output_scale",
    "k_scale",
    "v_scale",
    "k_bias",
    "v_bias",
)


class Weights(Protocol):
    digests: dict[str, str]  # of tensors read so far, by name, whatever files they came in

    def read(self, name: str, *shape: int) -> torch.Tensor: ...

    def read_matrix(self, module: str, outputs: int, inputs: int, is_table: bool = False) -> Stored:
        """Returns a module's weights, quantized if the file or the user says so. A table has a row for each token."""

    def read_fp32(self, name: str, *shape: int) -> torch.Tensor:
        """Returns a tensor as exactly as it is stored, whatever the `dtype` and `quantization` keys say."""

    def has_module(self, module: str) -> bool: ...


class Checkpoint:
    def __init__(
        self,
        folder: Path,
        dtype: str,
        names: WeightNames,
        stored: StoredQuantization | None = None,
        quantization: str = "",
        rank: int = 0,
        ranks: int = 1,
        experts: int = 0,
    ) -> None:
        """The `ranks` that read the same tensors share out the hashing, so each touches little but its own slices."""
        self.folder, self._dtype, self._rank, self._ranks = folder, DTYPES[dtype], rank, ranks
        self._stored, self._quantization = stored, "" if stored and stored.name else quantization
        self.digests: dict[str, str] = {}
        self.wants_finite = False  # whether to refuse dense weights as a diverged training run leaves them
        self.tensors = unstacked(names.apply(self._list_tensors()), experts)
        self._keys_by_module = defaultdict[str, list[str]](list)
        for module, _, key in (name.rpartition(".") for name in self.tensors):
            if key not in ("bias", "e_score_correction_bias", *UNUSED_SCALES):
                self._keys_by_module[module].append(key)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self._read_dense(name, shape, None)

    def read_matrix(self, module: str, outputs: int, inputs: int, is_table: bool = False) -> Stored:
        name = f"{module}.weight"
        weight = self._unpack(module, outputs, inputs) or self._read(name, (outputs, inputs))
        if isinstance(weight, torch.Tensor) and self._quantization:
            weight = replace(quantize(weight, self._quantization, is_table), label=f"{name} in {self.folder}")
            self._hash(f"{name} as", partial(repr, weight.form))
        return self._checked(weight) if isinstance(weight, QuantizedWeight) else weight

    def read_fp32(self, name: str, *shape: int) -> torch.Tensor:
        return self._read_dense(name, shape, torch.float32)

    def has_module(self, module: str) -> bool:
        return bool(self._keys_by_module.get(module))

    def _list_tensors(self) -> dict[str, Callable[[], Stored]]:
        reader = reader_for(self.folder)
        paths = reader.files(self.folder)
        return {name: partial(reader.read_tensor, path, name) for path in paths for name in reader.list_tensors(path)}

    def _open(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self.tensors:
            raise SetupError(f"the checkpoint in {self.folder} has no tensor {name}")
        if (tensor := self.tensors[name]()).shape != shape:
            raise SetupError(
                f"{name} in {self.folder} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        return tensor

    def _read_dense(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> torch.Tensor:
        packed = self._unpack(name.removesuffix(".weight"), *shape) if len(shape) == 2 else None
        if isinstance(tensor := packed or self._read(name, shape, dtype), QuantizedWeight):
            return self._checked(tensor).dequantized().to(dtype or self._dtype)
        return tensor

    def _read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Stored:
        if isinstance(tensor := self._open(name, shape), QuantizedWeight):
            self._hash(name, tensor.digest)
            return tensor
        if tensor.dtype not in DTYPES.values():
            cause = (
                "Baton reads floats of at most 32 bits"
                if tensor.dtype == torch.float64
                else "config.json does not say how it is quantized"
            )
            raise SetupError(f"{name} in {self.folder} is {format_of(tensor)}, and {cause}")
        if dtype or not self._stored or len(shape) > 1:  # a quantized file's gains and biases keep their precision
            tensor = tensor.to(dtype or self._dtype)
        self._hash(name, partial(self._finite_digest, name, tensor))
        return tensor

    def _finite_digest(self, name: str, tensor: torch.Tensor) -> str:
        # A sum is NaN or infinite if a term is, and takes a tenth of the time of testing each.
        if self.wants_finite and not tensor.sum().isfinite() and not tensor.isfinite().all():
            raise SetupError(f"{name} in {self.folder} holds a value that is not finite")
        return digest_of(tensor)

    def _unpack(self, module: str, outputs: int, inputs: int) -> QuantizedWeight | None:
        """Returns a matrix that is stored as several tensors, or None if this one is not."""
        if not (self._stored and self._stored.scheme):
            return None
        tensors: dict[str, Any] = {key: self.tensors[f"{module}.{key}"]() for key in self._keys_by_module[module]}
        scheme = importlib.import_module(f"baton.models.weights.schemes.{self._stored.scheme}")
        weight = scheme.unpack(StoredModule(module, str(self.folder), tensors, outputs, inputs, self._stored))
        if weight is None:
            return None
        for key, tensor in tensors.items():
            self._hash(f"{module}.{key}", partial(digest_of, tensor))
        self._hash(f"{module}.weight as", partial(repr, (weight.form, self._stored.zero_offset)))
        return replace(weight, label=f"{module} in {self.folder}")

    def _hash(self, name: str, digest: Callable[[], str]) -> None:
        if zlib.crc32(name.encode()) % self._ranks == self._rank:
            self.digests[name] = digest()

    @staticmethod
    def _checked(weight: QuantizedWeight) -> QuantizedWeight:
        def read(first: int, end: int) -> QuantRows:
            if not (rows := weight.read(first, end)).is_finite(weight.form):
                raise SetupError(f"{weight.label} is corrupt: it holds a scale or a weight that is not a number")
            return rows

        return replace(weight, read=read)


def digest_of(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()
