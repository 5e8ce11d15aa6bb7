"""Reads the keys and the tensor list of a GGUF file, and refuses one that is cut, corrupt or of an unknown type."""

import itertools
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType

from baton.errors import SetupError, first_line, printable
from baton.models.weights.readers.gguf import DENSE_TYPES

_BLOCK_TYPES = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
SUPPORTED_TYPES = (*DENSE_TYPES, *_BLOCK_TYPES.split())
_MAX_ENTRIES = 1 << 16  # keys, or tensors
_MAX_ITEMS = 1 << 22  # of a list; the largest vocabularies have a million merges
_MAX_TEXT_BYTES = 64 << 20
_SAMPLED_BYTES = 251
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class TensorEntry:
    name: str
    type: str
    shape: tuple[int, ...]  # the outputs first
    offset: int
    bytes: int
    path: Path


def split_names(name: str) -> list[str]:
    """Returns the names of all the parts of a split model, from that of any one. A whole model has one part."""
    if not (found := _SPLIT_NAME.fullmatch(name)):
        return [name]
    return [f"{found[1]}-{part:05}-of-{found[3]}{found[4]}" for part in range(1, max(1, int(found[3])) + 1)]


def read_headers(paths: list[Path]) -> tuple[dict[str, Any], list[TensorEntry]]:
    """Returns the keys of a model, and the tensors of all its parts."""
    headers = [_read_header(path) for path in paths]
    keys, tensors = headers[0].values, [tensor for header in headers for tensor in header.entries]
    if (parts := keys.get("split.count") or 1) != len(paths):
        raise SetupError(f"{paths[0]} is one of {parts} parts; keep them together, named like NAME-00001-of-00002.gguf")
    if len({tensor.name for tensor in tensors}) != keys.get("split.tensors.count", len(tensors)):
        raise SetupError(f"{paths[0]} has a tensor twice, or its parts are not of one model")
    return keys, tensors


def _read_header(path: Path) -> "_Header":
    try:
        with path.open("rb") as file:
            start = file.read(8)
        if start[:4] != b"GGUF":
            hint = "; Git LFS has left a pointer there, so run `git lfs pull`" if start == b"version " else ""
            raise SetupError(f"{path} is not a GGUF file{hint}")
        return _Header(path)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, OverflowError, TypeError, struct.error) as error:
        raise SetupError(f"{path} is cut short or corrupt in its header ({printable(first_line(error))})") from None


class _Header(GGUFReader):
    """The library's reader, with limits. Its own takes seconds for a vocabulary, and forever for a corrupt length."""

    def __init__(self, path: Path) -> None:
        self._path, self._lists = path, dict[int, list[Any]]()
        self.entries: list[TensorEntry] = []
        super().__init__(path)

    @property
    def values(self) -> dict[str, Any]:
        lists = [GGUFValueType.ARRAY]
        return {
            name: self._lists[id(field.parts[-1])] if field.types == lists else _plain(field.parts[-1], field.types[0])
            for name, field in self.fields.items()
        }

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise SetupError(f"{self._path} is big-endian, which is not supported")
        return super()._build_fields(offs, _within(count, _MAX_ENTRIES))

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        return super()._build_tensor_info(offs, _within(count, _MAX_ENTRIES))

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if len(found := super()._get(offset, dtype, _within(count, _MAX_TEXT_BYTES), override_order)) < count:
            raise ValueError("it ends early")
        return found

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, end = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if _within(count, _MAX_ITEMS) and kind == GGUFValueType.STRING:
            items = []
            for _ in range(count):
                begin = end + 8
                end = begin + _within(struct.unpack_from("<Q", data, end)[0], _MAX_TEXT_BYTES)
                items.append(str(data[begin:end], "utf-8", "replace"))
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[kind] if count else np.uint8, count)
            items, end = numbers.tolist(), end + numbers.nbytes
        self._lists[id(stand_in := np.zeros(0))] = items
        return end - orig_offs, [np.broadcast_to(np.uint8(0), end - orig_offs), stand_in], [], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: Any) -> None:
        known = {int(kind): kind.name for kind in GGMLQuantizationType}
        for field in fields:
            *_, dimensions, (number,), (offset,) = (part.tolist() for part in field.parts)
            where, kind = f"{self._path}: tensor {printable(field.name[:100])}", known.get(number, f"number {number}")
            if kind not in SUPPORTED_TYPES:
                raise SetupError(
                    f"{where} has type {kind}, which is not supported; supported: {', '.join(SUPPORTED_TYPES)}"
                )
            block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(number)]
            if not 0 < len(dimensions) <= 4 or not all(dimensions) or dimensions[0] % block:
                raise SetupError(f"{where} is corrupt: {kind} cannot have the shape {dimensions[:5]}")
            begin, size = int(start_offs) + offset, math.prod(dimensions) // block * block_bytes
            if begin + size > len(self.data):
                raise SetupError(
                    f"{where} ends at byte {begin + size:,}, and the file is cut short at {len(self.data):,}"
                )
            self.entries.append(TensorEntry(field.name, kind, tuple(dimensions[::-1]), begin, size, self._path))
        in_order = sorted(self.entries, key=lambda entry: entry.offset)
        for one, following in itertools.pairwise(in_order):
            if not 0 <= following.offset - one.offset - one.bytes < self.alignment:
                raise SetupError(
                    f"{self._path} is corrupt: tensor {printable(one.name)} does not end where the next begins"
                )
        for last in in_order[-1:]:  # an unfinished download may have its full size, and end in zeros
            sample = self.data[last.offset : last.offset + last.bytes : last.bytes // _SAMPLED_BYTES + 1]
            if last.name.endswith(".weight") and not sample.any():
                raise SetupError(f"{self._path} is unfinished: its last tensor, {printable(last.name)}, is all zeros")


def _within(count: int, most: int) -> int:
    if count > most:
        raise ValueError(f"a length of {count} is above the limit of {most}")
    return count


def _plain(part: np.ndarray, kind: GGUFValueType) -> Any:
    if kind == GGUFValueType.STRING:
        return part.tobytes().decode(errors="replace")
    return float(str(part[0])) if kind == GGUFValueType.FLOAT32 else part[0].item()  # 1e-05, and not 9.99999974e-06
