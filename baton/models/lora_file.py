"""Reads a LoRA adapter that PEFT saved. This file imports no torch, since routers keep the adapters."""

import hashlib
import json
import math
import os
import re
import tempfile
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from baton.errors import RequestError, SetupError, first_line, printable
from baton.files import read_json_object
from baton.kernels.activation import is_gated
from baton.models.config import ModelConfig
from baton.models.locate import ADAPTER_FILES, locate_adapter

MAX_ADAPTER_BYTES = 2 << 30
MAX_ADAPTERS = 1024  # that have a name at once
_MAX_PATTERNS = 4096
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_OTHER_TOWERS = re.compile(
    r"(?:^|\.)(?:vision_tower|vision_model|visual|audio_tower|embed_vision|embed_audio|multi_modal_projector|connector)\."
)
_EXPONENT_BITS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}
_HONOURED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
# These only steer training or choose the modules, which the tensors show. PEFT overrules `fan_in_fan_out` for a Linear.
_NEUTRAL = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
# The other ways to initialize, such as PiSSA's, also change the base model.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class LoraFile:
    """A checked copy of an adapter, which outlives any change to the files that it came from.

    Its bytes are a line of JSON with each module's two tensor names and scale, and then the safetensors file.
    """

    def __init__(self, source: str, model: ModelConfig) -> None:
        """`source` is a folder or a hub id."""
        self.source, folder = source, locate_adapter(source, "LoRA adapter")
        options, data = read_options(folder), _read_bytes(path := folder / ADAPTER_FILES[1])
        self.shapes: dict[str, tuple[int, int, int]] = {}  # by module: outputs, inputs, rank
        terms, pairs = {}, _pairs_in(path, data)
        # PEFT's `all-linear` reaches a tower even where only text is trained, and then leaves those terms at zero.
        self.adapts_tower = any(_OTHER_TOWERS.search(name) and not pair["B"][2] for name, pair in pairs.items())
        for stored, pair in pairs.items():
            if not _OTHER_TOWERS.search(stored):  # text never passes through those
                (module,) = model.family.weight_names.renamed({f"{stored}.weight": None})
                (down, (rank, inputs), _), (up, (outputs, _), _) = pair["A"], pair["B"]
                self.shapes[module := module.removesuffix(".weight")] = outputs, inputs, rank
                terms[module] = down, up, _scale_of(options, stored, rank, path)
        if not terms:
            raise SetupError(f"{path} adapts no module of the language model")
        head = json.dumps(terms, sort_keys=True).encode() + b"\n"
        (digest := hashlib.sha256(head)).update(data)
        self.id, self.size = digest.hexdigest()[:32], len(head) + len(data)
        try:
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._copy.close)
            self._copy.writelines([head, data])
            self._copy.flush()
        except OSError as error:
            raise SetupError(f"cannot keep a copy of {path} in {tempfile.gettempdir()}: {error.strerror}") from None

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._copy.fileno(), size, offset)

    def check_takes_images(self) -> None:
        if self.adapts_tower:
            problem = "this adapter changes the vision tower, which takes no LoRA terms; merge it to use it with images"
            raise RequestError(problem, "model")

    def check_fits(self, modules: Mapping[str, tuple[int, int]], max_rank: int) -> None:
        """`modules` has the outputs and inputs of each module that can be adapted."""
        for module, (outputs, inputs, rank) in self.shapes.items():
            problem = None
            if module not in modules:
                kinds = ", ".join(sorted({name.rpartition(".")[2] for name in modules}))
                problem = f"this model has no such module that can be adapted; those are its layers' {kinds}"
            elif (outputs, inputs) != modules[module]:
                problem = f"it is for a matrix of {(outputs, inputs)}, and this model's is {modules[module]}"
            elif rank > max_rank:
                problem = f"its rank is {rank}, above the limit of {max_rank} (lora_config.max_lora_rank)"
            if problem:
                raise SetupError(f"LoRA adapter {self.source!r} adapts {printable(module[:200])}, but {problem}")


def check_takes_lora(model: ModelConfig) -> None:
    if model.kind != "decoder" or not is_gated(model.activation):
        raise SetupError(f"LoRA adapters are for decoder-only models, and {model.family.architecture} is not one")


def check_adapter_name(name: str, model_names: Collection[str]) -> None:
    if name in model_names:
        raise SetupError(f"an adapter cannot be named {name!r}, as the model itself is")
    if not (0 < len(name) <= 256 and name.isprintable()):
        raise SetupError(f"an adapter's name must be 1 to 256 printable characters, unlike {name[:100]!r}")


def read_options(folder: Path) -> dict[str, Any]:
    """Returns `adapter_config.json`, unless it asks for mathematics other than LoRA's."""
    options = read_json_object(path := folder / ADAPTER_FILES[0])
    if (kind := options.get("peft_type")) != "LORA":
        raise SetupError(f"{path}: peft_type is {str(kind)[:100]!r}; supported: LORA")
    for key, value in options.items():
        if value and key not in _HONOURED | _NEUTRAL and value not in _HARMLESS.get(key, ()):
            setting = printable(f"{key[:100]}: {json.dumps(value)[:100]}")
            raise SetupError(f"{path}: {setting} is not supported; merge this adapter into the model instead")
    for key in "rank_pattern", "alpha_pattern":
        if not isinstance(patterns := options.get(key) or {}, dict) or len(patterns) > _MAX_PATTERNS:
            raise SetupError(f"{path}: {key} must map at most {_MAX_PATTERNS} patterns to numbers")
        try:
            options[key] = {re.compile(rf"(.*\.)?({each})$"): value for each, value in patterns.items()}
        except re.error as error:
            raise SetupError(f"{path}: a key of {key} is no regular expression: {error}") from None
    return options


def _scale_of(options: dict[str, Any], module: str, rank: int, path: Path) -> float:
    def chosen(key: str, patterns: str) -> Any:
        return next((value for each, value in options[patterns].items() if each.match(module)), options.get(key, 8))

    stated, alpha, name = chosen("r", "rank_pattern"), chosen("lora_alpha", "alpha_pattern"), printable(module[:200])
    if stated != rank:
        raise SetupError(f"{name} in {path} has rank {rank}, but {ADAPTER_FILES[0]} says {str(stated)[:100]}")
    if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
        raise SetupError(f"{path.with_name(ADAPTER_FILES[0])}: the lora_alpha of {name} must be a number")
    return alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)


def _read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_ADAPTER_BYTES:
            raise SetupError(f"{path} is larger than the limit of {MAX_ADAPTER_BYTES >> 30} GiB")
        return path.read_bytes()
    except OSError as error:
        hint = (
            "; a .bin file is not read, so save the adapter as safetensors" if path.with_suffix(".bin").exists() else ""
        )
        raise SetupError(f"cannot read {path}: {error.strerror}{hint}") from None


def _pairs_in(path: Path, data: bytes) -> dict[str, dict[str, tuple[str, list[int], bool]]]:
    """Returns the name and shape of each module's A and B, and whether it is all zeros."""
    try:
        tensors = sorted(safetensors.deserialize(data), key=lambda pair: pair[0])
    except safetensors.SafetensorError as error:
        raise SetupError(f"cannot read {path}: {first_line(error)}") from None
    pairs: dict[str, dict[str, tuple[str, list[int], bool]]] = {}
    for name, tensor in tensors:
        label = f"{printable(name[:200])} in {path}"
        if not (parts := _TENSOR_NAME.fullmatch(name)):
            raise SetupError(f"{label} is not a lora_A or lora_B matrix; embeddings and lm_head cannot be adapted")
        if tensor["dtype"] not in _EXPONENT_BITS or len(tensor["shape"]) != 2 or not tensor["data"]:
            raise SetupError(f"{label} must be a matrix of bf16, fp16 or fp32")
        words, exponent = _EXPONENT_BITS[tensor["dtype"]]
        if (largest := (np.frombuffer(tensor["data"], words) & exponent).max()) == exponent:
            raise SetupError(f"{label} holds a value that is not finite")
        pairs.setdefault(parts[1], {})[parts[2]] = name, tensor["shape"], not largest
    for module, pair in pairs.items():
        if len(pair) < 2 or pair["A"][1][0] != pair["B"][1][1]:
            raise SetupError(f"{printable(module[:200])} in {path} needs a lora_A and a lora_B of one rank")
    return pairs
