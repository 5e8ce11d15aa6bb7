"""The checkpoints that other tools wrote, ready to load."""

import shutil

import torch
import transformers

from baton.kernels.quantized import QuantizedWeight
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from baton.runner.model_runner import open_checkpoint
from tests.models.quantized.write_checkpoints import HERE, WRITERS
from tests.models.quantized.write_gguf import MIXED
from tests.support.in_process import engine_settings
from tests.support.tiny_model import write_tokenizer

ALL = ["gguf", *WRITERS]


def folder_for(name, tmp_path):
    if name == "gguf":
        return locate_model(str(MIXED))
    write_tokenizer(folder := shutil.copytree(HERE / name, tmp_path / name))
    return folder


def in_fp32(folder, source, **changes):
    """Returns `transformers`' model of the config in `source`, with the weights that Baton unpacks from `folder`."""
    checkpoint = open_checkpoint(engine_settings(folder, dtype="float32", **changes), read_model_config(folder))
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    for name, target in model.named_parameters():
        if target.dim() == 2:
            stored = checkpoint.read_matrix(name.removesuffix(".weight"), *target.shape, "layers" not in name)
        else:
            stored = checkpoint.read(name, *target.shape)
        target.copy_(stored.dequantized() if isinstance(stored, QuantizedWeight) else stored)
    return model
