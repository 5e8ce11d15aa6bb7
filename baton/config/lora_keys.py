"""The keys for LoRA adapters, in vLLM's and TensorRT-LLM's spellings."""

import json
from collections.abc import Collection, Iterable
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from baton.config.sections import AS_LIST, Count, Section, Text, Unsupported
from baton.errors import SetupError
from baton.files import absolute_if_local
from baton.models.config import ModelConfig
from baton.models.locate import locate_adapter
from baton.models.lora_file import MAX_ADAPTERS, check_adapter_name, read_options
from baton.models.shard import ModelShard
from baton.runner.settings import LoraSettings

MAX_SLOTS, MAX_RANK = 256, 512


class LoraConfig(Section):
    no_effect = (
        *("max_cpu_loras", "lora_target_modules", "trtllm_modules_to_hf_modules", "swap_gate_up_proj_lora_b_weight"),
        *("overlap_lora_and_base", "cuda_graph_specialize_lora"),
    )
    unsupported = {"lora_ckpt_source": Unsupported("adapters are read as PEFT saves them", ("hf",))}
    max_loras: Count = Field(default=LoraSettings.slots, ge=1, le=MAX_SLOTS)
    max_lora_rank: Count = Field(default=LoraSettings.max_rank, ge=1, le=MAX_RANK)
    lora_dir: Annotated[list[Text], AS_LIST] = Field(default=[], max_length=MAX_ADAPTERS)

    def settings(self) -> LoraSettings:
        return LoraSettings(self.max_loras, self.max_lora_rank)

    def most_bytes(self, model: ModelConfig, part: ModelShard, element_bytes: int) -> int:
        """Returns about what a rank's slots take when each holds an adapter of every projection, at the top rank."""
        projections = (model.layer_parameters(part) - model.expert_parameters(part)) * (part.ranks + 1)
        return self.max_loras * self.max_lora_rank * projections // model.hidden_size * element_bytes


def _by_name(given: Any) -> Any:
    """Also reads vLLM's list, of `NAME=PATH` or of objects with a `name` and a `path`."""
    if not isinstance(given, list | str):
        return given
    modules: dict[Any, Any] = {}
    for item in [given] if isinstance(given, str) else given:
        if isinstance(item, str):
            name, _, path = item.partition("=")
            item = json.loads(item) if item.lstrip().startswith("{") else {"name": name, "path": path}
        if not (isinstance(item, dict) and isinstance(item.get("name"), str) and item.get("path")):
            raise ValueError("should map each adapter's name to its folder or hub id, as NAME=PATH")
        if item["name"] in modules:
            raise ValueError(f"names {item['name'][:100]!r} twice")
        modules[item["name"]] = item["path"]
    return modules


LoraModules = Annotated[dict[str, Text], BeforeValidator(_by_name), Field(max_length=MAX_ADAPTERS)]


def name_of_folder(folder: str) -> str:
    """Returns the name of an adapter of `lora_dir`."""
    return PurePath(absolute_if_local(folder)).name


def locate_lora_modules(named: dict[str, str], folders: Iterable[str], model_names: Collection[str]) -> dict[str, str]:
    """Returns the folder of each adapter, by name."""
    sources = dict(named)
    for folder in dict.fromkeys(folders):
        if sources.setdefault(name := name_of_folder(folder), folder) != folder:
            raise SetupError(f"lora_config.lora_dir: two adapters would be named {name!r}; name them in lora_modules")
    for name, source in sources.items():
        try:
            check_adapter_name(name, model_names)
            read_options(located := locate_adapter(source, "LoRA adapter"))
        except SetupError as error:
            raise SetupError(f"lora_modules: {name[:100]}: {error}") from None
        sources[name] = str(located)
    return sources
