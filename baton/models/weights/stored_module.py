"""The tensors that one quantized matrix is stored as, with the checks and bit twiddling that the schemes share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
import torch

from baton.errors import SetupError
from baton.kernels.interface import DTYPES, format_of
from baton.kernels.quantized import BLOCK, WHOLE_ROW, QuantFormat, QuantizedWeight, QuantRows
from baton.models.weights.files import StoredQuantization

ReadRows = Callable[[int, int], np.ndarray]


@dataclass(frozen=True)
class StoredModule:
    name: str
    where: str
    tensors: dict[str, torch.Tensor]  # by the last part of their names
    outputs: int
    inputs: int
    quantization: StoredQuantization

    def error(self, key: str, problem: str) -> SetupError:
        return SetupError(f"{self.name}.{key} in {self.where} {problem}")

    def only_has(self, *keys: str) -> None:
        """Refuses any other tensor, since the weights would be wrong without it."""
        if others := self.tensors.keys() - set(keys):
            raise self.error(min(others), "belongs to a kind of quantization that is not supported")

    def get(
        self, key: str, dtypes: Collection[torch.dtype] = DTYPES.values(), shape: tuple[int, ...] = ()
    ) -> torch.Tensor:
        if (tensor := self.tensors.get(key)) is None:
            raise self.error(key, "is missing")
        if tensor.dtype not in dtypes:
            raise self.error(key, f"is {format_of(tensor)}, which is not supported there")
        if shape and tensor.shape != shape:
            raise self.error(key, f"has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        return tensor

    def span_of(self, key: str, count: int, size: int, least: int = BLOCK) -> int:
        """Returns how many of `size` rows or inputs share each of `count` scales."""
        for span in (WHOLE_ROW, *(least << power for power in range(size.bit_length()))):
            if -(-size // span) == count:
                return span
        raise self.error(key, f"has {count} scales for {size} weights, and a group must be a power of two from {least}")

    def bits_of(self, key: str, words: int) -> int:
        """Returns the width of codes that take this many 32-bit words a row."""
        for bits in 4, 8, 3, 2:
            if -(-self.inputs * bits // 32) == words:
                return bits
        raise self.error(key, f"has {words} words for {self.inputs} weights, which is not 2, 3, 4 or 8 bits for each")

    def _order(self, key: str, span: int) -> torch.Tensor | None:
        """Returns the order that puts each group's inputs side by side, if a `g_idx` scatters them."""
        if key not in self.tensors:
            return None
        groups, in_order = self.get(key, [torch.int32, torch.int64], (self.inputs,)), torch.arange(self.inputs) // span
        if (groups == in_order).all() or (groups == -1).all():  # -1 is compressed-tensors' mark for none
            return None
        if (groups[order := groups.argsort(stable=True)] != in_order).any():
            raise self.error(key, f"does not give each group {min(span, self.inputs)} inputs")
        return order.int()

    def weight(
        self,
        form: QuantFormat,
        codes: ReadRows,
        scales: Callable[[int, int], torch.Tensor],
        subscales: torch.Tensor | None = None,
        order: torch.Tensor | None = None,
    ) -> QuantizedWeight:
        def read(first: int, end: int) -> QuantRows:
            own = codes(first, end) if order is None else codes(first, end).take(order.numpy(), 1)
            return QuantRows.of(
                form, own, scales(first, end), None if subscales is None else subscales[first:end].numpy()
            )

        return QuantizedWeight(form, self.outputs, self.inputs, read, order)

    def integers(
        self, bits: int, span: int, codes: ReadRows, scales: torch.Tensor, zeros: np.ndarray | None, g_idx: str = ""
    ) -> QuantizedWeight:
        """Returns (code - zero) * scale. The last two are [outputs, spans], and `zeros` default to half the range."""
        form = QuantFormat(bits, span=span, scale=format_of(scales))
        if zeros is not None and (zeros != 1 << bits - 1).any():
            form = replace(form, minimum="zero_point")
            scales = torch.stack([scales, torch.from_numpy(zeros.astype(np.int16)).to(scales.dtype)], 2)
        return self.weight(form, codes, lambda first, end: scales[first:end], order=self._order(g_idx, span))


def unpack_fields(packed: torch.Tensor, bits: int, count: int) -> np.ndarray:
    """Returns the first `count` fields of each row, which lie end to end from its lowest bit up."""
    stored = np.ascontiguousarray(packed.numpy()).view(np.uint8)
    if 8 % bits == 0:
        fields = np.stack([stored >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2)
        return fields.reshape(len(stored), -1)[:, :count]
    stream = np.unpackbits(stored, 1, count * bits, bitorder="little")
    return np.bitwise_or.reduce([stream[:, bit::bits] << bit for bit in range(bits)])
