"""Idefics3, whose small models are called SmolVLM: a Llama behind a SigLIP tower."""

from baton.models.config import Family, ModelConfig
from baton.models.config_file import ConfigFile
from baton.models.families import llama
from baton.models.vision.siglip import read_idefics3
from baton.models.weights.files import WeightNames

_NAMES = WeightNames({r"^model\.text_model\.": "model.", r"^model\.(?=vision_model\.|connector\.)": ""})


def read_config(family: Family, file: ConfigFile) -> ModelConfig:
    file.section("text_config").only("model_type", "llama")
    return llama.read_config(family, file)


FAMILIES = [
    Family(name, model_type, read_config, llama.build, _NAMES, text_part_of=name, read_vision=read_idefics3)
    for name, model_type in {
        "Idefics3ForConditionalGeneration": "idefics3",
        "SmolVLMForConditionalGeneration": "smolvlm",
    }.items()
]
