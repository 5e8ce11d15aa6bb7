"""Writes the folder that stands for a GGUF model: its config and tokenizer, and a link and an index for each part.

The folder is kept in the cache, so that a large vocabulary is read once and not by every process.
"""

import contextlib
import hashlib
import json
import math
import re
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import LlamaFileType, PoolingType

from baton.errors import SetupError
from baton.files import cache_folder
from baton.kernels.routing import MAX_EXPERTS
from baton.models.config import parse_model_config
from baton.models.gguf.architectures import ARCHITECTURES, Architecture
from baton.models.gguf.header import TensorEntry, read_headers, split_names
from baton.models.gguf.model_keys import ROPE_TENSORS, ModelKeys
from baton.models.gguf.vocabulary import Vocabulary
from baton.models.weights.readers.gguf import DENSE_TYPES, index_of, stamp_of

VERSION = 4  # of the folder's contents. Raise it with any change to them, so that old folders are not used
_TABLES = ("token_embd.weight", "output.weight", "per_layer_token_embd.weight")
_ONE_ROW = ("token_types.weight", "cls.output.weight", "ffn_gate_inp_shexp.weight")  # matrices, stored as vectors
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_POOLING_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}


def folder_of(path: Path, with_tokenizer: bool) -> Path:
    """Returns the folder for a GGUF file, or for the split model that it is a part of."""
    paths = [path.absolute().with_name(name) for name in split_names(path.name)]
    if missing := [each for each in paths if not each.is_file()]:
        raise SetupError(f"{missing[0]} is missing, and is a part of {path.name}")
    stamps = [(str(each), *stamp_of(each), each.stat().st_ctime_ns) for each in paths]
    key = hashlib.sha256(repr((VERSION, stamps, with_tokenizer)).encode()).hexdigest()[:16]
    folder = (cache_folder() / "gguf" / f"{re.sub(r'[^A-Za-z0-9._-]', '_', paths[0].stem)[:100]}-{key}").absolute()
    if folder.exists():
        return folder
    keys, tensors = read_headers(paths)
    try:
        files = _files(keys, tensors, paths, with_tokenizer)
    except SetupError as error:
        raise SetupError(f"{paths[0]}: {error}") from None
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _write(draft := Path(scratch, "draft"), files, paths)
            try:
                parse_model_config(files["config.json"], draft)
            except SetupError as error:
                problem = str(error).removeprefix(f"{draft / 'config.json'}: ").removesuffix(f" (model at {draft})")
                raise SetupError(f"{paths[0]}: {problem}") from None
            with contextlib.suppress(OSError):  # another process was first
                draft.rename(folder)
    except OSError as error:
        raise SetupError(f"cannot write to {folder.parent}: {error.strerror}; set BATON_CACHE_DIR") from None
    return folder


def _write(folder: Path, files: dict[str, Any], paths: list[Path]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    for number, path in enumerate(paths):
        (folder / _link(number)).symlink_to(path)


def _link(number: int) -> Path:
    return Path(f"{number:05}.gguf")


def _files(
    values: dict[str, Any], tensors: list[TensorEntry], paths: list[Path], with_tokenizer: bool
) -> dict[str, Any]:
    if not (architecture := ARCHITECTURES.get(name := str(values.get("general.architecture")))):
        raise SetupError(f"architecture {name[:100]!r} is not supported; supported: {', '.join(ARCHITECTURES)}")
    if values.get("general.type", "model") != "model":
        raise SetupError(f"it is no model, but of the type {str(values['general.type'])[:100]!r}")
    keys, vocabulary = ModelKeys(values, name), Vocabulary(values)
    config = architecture.read_config(keys, {tensor.name: tensor for tensor in tensors})
    config |= {"dtype": _dtype(architecture, tensors), "quantization_config": _quantization(values, tensors)}
    template: Any = str(values.get("tokenizer.chat_template") or "")
    if for_tools := values.get("tokenizer.chat_template.tool_use"):
        template = [{"name": "default", "template": template or None}, {"name": "tool_use", "template": str(for_tools)}]
    sampling = {ours: values.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING_KEYS.items()}
    files: dict[str, Any] = {"tokenizer.json": vocabulary.build().to_str()} if with_tokenizer else {}
    files |= {
        "config.json": config,
        "tokenizer_config.json": vocabulary.named_tokens | ({"chat_template": template} if template else {}),
        "generation_config.json": {key: value for key, value in sampling.items() if value is not None}
        | {"eos_token_id": vocabulary.stop_tokens},
    }
    if config["architectures"] == ["BertModel"]:  # llama.cpp normalizes every embedding, so no key says so
        modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": ""}
        files["modules.json"] = [{"type": kind, "path": place} for kind, place in modules.items()]
        files["1_Pooling/config.json"] = {"pooling_mode": _POOLING_MODES.get(keys.get("pooling_type"), "mean")}
    for number, path in enumerate(paths):
        layers = config["num_hidden_layers"]
        own = [tensor for tensor in tensors if tensor.path == path and _is_loaded(tensor.name, layers)]
        named = (each for tensor in own for each in _by_expert(architecture.name_of(tensor.name, layers), tensor))
        entries = {name: _entry(architecture, config, tensor) for name, tensor in named}
        index = {"version": VERSION, "stamp": stamp_of(path), "dtype": config["dtype"], "tensors": entries}
        files[str(index_of(_link(number)))] = index
    return files


def _is_loaded(name: str, layers: int) -> bool:
    """Of the layers for multi-token prediction, which follow the model's own, only the first is used."""
    return name not in ROPE_TENSORS and (".nextn." not in name or name.startswith(f"blk.{layers}."))


def _by_expert(name: str, tensor: TensorEntry) -> list[tuple[str, TensorEntry]]:
    """Gives each expert of a tensor that holds them all an entry of its own, so that it is read alone."""
    if "{}" not in name:
        return [(name, tensor)]
    if len(tensor.shape) < 2 or tensor.shape[0] > MAX_EXPERTS:
        raise SetupError(f"tensor {tensor.name} cannot have the shape {tensor.shape}")
    size = tensor.bytes // tensor.shape[0]
    return [
        (name.format(expert), replace(tensor, shape=tensor.shape[1:], offset=tensor.offset + expert * size, bytes=size))
        for expert in range(tensor.shape[0])
    ]


def _shape_in_safetensors(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if name.endswith(_ONE_ROW) and len(shape) == 1:
        return 1, *shape
    if name.endswith((".ssm_a", ".ssm_d", ".ssm_norm.weight")):
        return (math.prod(shape),)
    if name.endswith(".ssm_conv1d.weight"):
        return shape[0], 1, math.prod(shape[1:])
    if name.endswith((".attn_k_b.weight", ".attn_v_b.weight")):  # a matrix for each head
        return math.prod(shape[:-1]), shape[-1]
    return shape


def _entry(architecture: Architecture, config: dict[str, Any], tensor: TensorEntry) -> dict[str, Any]:
    shape = _shape_in_safetensors(tensor.name, tensor.shape)
    head = config["head_dim"] if architecture.interleaves_heads and re.search(r"\.attn_[qk]\.", tensor.name) else 0
    if (tensor.type not in DENSE_TYPES and len(shape) != 2) or shape[0] % (head or 1):
        raise SetupError(f"tensor {tensor.name} cannot have the shape {shape}")
    shift = architecture.gain_shift if tensor.name.endswith("norm.weight") and ".ssm_" not in tensor.name else 0
    return vars(tensor) | {"path": None, "shape": shape, "interleaved_head": head, "shift": shift}


def _dtype(architecture: Architecture, tensors: list[TensorEntry]) -> str:
    """Returns the dtype of the KV cache and of dense matrices: their own, unless that is fp32 beside quantized ones."""
    counts = Counter[str]()
    for tensor in tensors:
        if len(tensor.shape) > 1:
            counts[tensor.type] += math.prod(tensor.shape)
    if counts.keys() == {"F32"}:
        return "float32"
    usable = ["BF16"] if architecture.overflows_fp16 else ["F16", "BF16"]
    return next((DENSE_TYPES[kind] for kind, _ in counts.most_common() if kind in usable), architecture.dtype)


def _quantization(values: dict[str, Any], tensors: list[TensorEntry]) -> dict[str, Any]:
    def key_of(name: str) -> str:
        return "table_bits" if name in _TABLES else "expert_bits" if "_exps." in name else "bits"

    def bits(key: str) -> float:
        own = [tensor for tensor in tensors if key_of(tensor.name) == key] or tensors
        return 8 * sum(tensor.bytes for tensor in own) / sum(math.prod(tensor.shape) for tensor in own)

    name = ""
    if types := Counter(tensor.type for tensor in tensors if tensor.type not in DENSE_TYPES):
        mixes = {
            int(mix): mix.name.removeprefix("MOSTLY_") for mix in LlamaFileType if mix.name[7:9] not in ("F1", "BF")
        }
        name = f"GGUF {mixes.get(values.get('general.file_type') or -1, types.most_common(1)[0][0])}"
    return {"quant_method": "gguf", "name": name, **{key: bits(key) for key in ("bits", "table_bits", "expert_bits")}}
