"""Finds a checkpoint that is to replace a model's weights, and checks it before any tensor is read."""

from dataclasses import fields, replace
from pathlib import Path

from baton.errors import SetupError
from baton.host import this_host
from baton.models.config import ModelConfig, read_model_config
from baton.models.locate import locate_model
from baton.runner.settings import EngineSettings


def with_first_weights_located(settings: EngineSettings) -> EngineSettings:
    if not (source := settings.first_weights):
        return settings
    served = read_model_config(Path(settings.model_folder))
    folder = locate_new_weights(source, served, settings)
    return replace(settings, first_weights=str(folder), first_weights_source=source)


def locate_new_weights(source: str, served: ModelConfig, settings: EngineSettings) -> Path:
    """`source` is a folder, a GGUF file or a hub id."""
    config = read_model_config(locate_model(source, with_weights=False, with_tokenizer=False))
    # A trainer often saves no image processor, and the tower's tensors are checked as they are read.
    for name in (each.name for each in fields(served) if each.name not in ("dtype", "vision", "why_no_vision")):
        if (theirs := getattr(config, name, None)) != (ours := getattr(served, name)):
            theirs, ours = (
                getattr(each, "architecture", None) or getattr(each, "name", each) for each in (theirs, ours)
            )
            raise SetupError(
                f"{source} is another kind of model: its {name} is {theirs}, and the served one's is {ours}"
            )
    needed = served.weight_bytes(settings.dtype, settings.quantization) // settings.nodes.count
    free = this_host().free_bytes
    if settings.device.gpu is None and needed > free:
        sizes = f"{needed >> 20:,} MiB, and {free >> 20:,} are free"
        raise SetupError(f"another copy of the weights takes {sizes}; sleep at level 2 first")
    return locate_model(source, with_tokenizer=False)
