"""How a checkpoint says that it is quantized, and what its weights then take in memory. It imports no torch."""

import reprlib
from typing import Any

from baton.files import read_json_object
from baton.models.config_file import ConfigFile
from baton.models.weights.files import StoredQuantization

# Older exports of ModelOpt and AutoGPTQ say nothing in config.json.
MODELOPT_FILE, GPTQ_FILE = "hf_quant_config.json", "quantize_config.json"
# For each value of the `quantization` key, the bits of a weight in a layer and in a table, with their scales.
ON_LOAD_BITS = {"q8_0": (8.5, 8.5), "q4_0": (4.5, 8.5), "fp8": (8.0, 8.0)}
_MODELOPT_BITS = {"FP8": 8, "FP8_PER_CHANNEL_PER_TOKEN": 8, "FP8_PB_WO": 8, "NVFP4": 4.5, "W4A16_NVFP4": 4.5}
_INTEGER_BITS = (2, 3, 4, 8)
_SCALE_BITS = 32  # a group's scale and zero point


def read_quantization(file: ConfigFile) -> StoredQuantization | None:
    keys = file.get("quantization_config") or file.get("compression_config") or file.get("quantization")
    if not keys and (keys := read_json_object(file.folder / MODELOPT_FILE, optional=True).get("quantization")):
        keys = {"quant_method": "modelopt", **_section(file, keys)}
    if not keys and (keys := read_json_object(file.folder / GPTQ_FILE, optional=True)):
        keys = {"quant_method": "gptq", **keys}
    if not keys:
        return None
    keys = _section(file, keys)
    method = str(keys.get("quant_method") or ("modelopt" if "quant_algo" in keys else "unnamed")).lower()
    if method not in _READERS:
        raise _unsupported(file, "the quantization method", method, _READERS)
    return _READERS[method](ConfigFile(keys, file.folder))


def _section(file: ConfigFile, keys: Any) -> dict[str, Any]:
    if not isinstance(keys, dict):
        raise file.error(f"quantization_config has {reprlib.repr(keys)} where an object should be")
    return keys


def _unsupported(file: ConfigFile, what: str, value: Any, known: Any) -> Exception:
    return file.error(f"{what} {reprlib.repr(value)} is not supported; supported: {', '.join(map(str, known))}")


def _one_of(file: ConfigFile, key: str, known: Any, default: Any = None) -> Any:
    value = default if file.get(key) is None else file.get(key)
    if (value := value.lower() if isinstance(value, str) else value) not in tuple(known):
        raise _unsupported(file, f"the quantization's {key}", value, known)
    return value


def _group_size(file: ConfigFile, size: Any, least: int = 32) -> float:
    """Checks how many weights share a scale. The schemes infer it from a tensor's shape, which needs a power of two."""
    if size in (None, -1):
        return float("inf")
    if type(size) is not int or size < least or size & (size - 1):
        raise file.error(f"a quantization group must be a power of two from {least} up, not {reprlib.repr(size)}")
    return size


def _check_blocks(file: ConfigFile, key: str) -> None:
    sides = file.get(key) or []
    for side in sides if isinstance(sides, list) else [sides]:
        _group_size(file, side, least=1)


def _gguf(file: ConfigFile) -> StoredQuantization:
    bits, table_bits, expert_bits = map(file.positive, ("bits", "table_bits", "expert_bits"))
    return StoredQuantization("", str(file.get("name")), bits, table_bits, expert_bits)


def _mxfp4(file: ConfigFile) -> StoredQuantization:
    return StoredQuantization("scaled", "MXFP4", None, expert_bits=4.25)


def _fp8(file: ConfigFile) -> StoredQuantization:
    _one_of(file, "fmt", ["e4m3"], "e4m3")
    _check_blocks(file, "weight_block_size")
    return StoredQuantization("scaled", "FP8", 8.25)


def _modelopt(file: ConfigFile) -> StoredQuantization:
    name = _one_of(file, "quant_algo", [each.lower() for each in _MODELOPT_BITS]).upper()
    return StoredQuantization("scaled", f"ModelOpt {name}", _MODELOPT_BITS[name])


def _compressed_tensors(file: ConfigFile) -> StoredQuantization | None:
    if file.get("transform_config"):
        raise file.error("weights that are rotated by a transform_config are not supported")
    _one_of(ConfigFile(_section(file, file.get("sparsity_config") or {}), file.folder), "format", ["dense"], "dense")
    found = {}
    for group in _section(file, file.get("config_groups") or {}).values():
        if keys := _section(file, group).get("weights"):
            weights = ConfigFile(_section(file, keys), file.folder)
            kind = _one_of(weights, "type", ["int", "float"], "int")
            bits = _one_of(weights, "num_bits", _INTEGER_BITS if kind == "int" else (4, 8), 8)
            size = _group_size(weights, weights.get("group_size"), 32 if kind == "int" else 16)
            _check_blocks(weights, "block_structure")
            found[f"{'INT' if kind == 'int' else 'FP'}{bits}"] = bits + min(1, _SCALE_BITS / size)
    return StoredQuantization("scaled", f"compressed-tensors {'+'.join(found)}", max(found.values())) if found else None


def _awq(file: ConfigFile) -> StoredQuantization:
    _one_of(file, "version", ["gemm"], "gemm")
    _one_of(file, "backend", ["autoawq", "auto"], "autoawq")
    bits = _one_of(file, "bits", [4], 4) + _SCALE_BITS / _group_size(file, file.get("group_size"))
    return StoredQuantization("awq", "AWQ INT4", bits)


def _gptq(file: ConfigFile) -> StoredQuantization:
    layout = _one_of(file, "checkpoint_format", ["gptq", "gptq_v2"], file.get("format") or "gptq")
    bits, size = _one_of(file, "bits", _INTEGER_BITS), _group_size(file, file.get("group_size"))
    return StoredQuantization("gptq", f"GPTQ INT{bits}", bits + _SCALE_BITS / size, zero_offset=int(layout == "gptq"))


_READERS = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gguf": _gguf,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
