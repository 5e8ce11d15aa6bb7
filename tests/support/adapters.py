"""LoRA adapters that `peft` itself makes and saves."""

import json

import torch
from safetensors.torch import save_file

from baton.models.lora_file import LoraFile
from baton.runner.settings import LoraSettings
from tests.support.in_process import load_executor
from tests.support.tiny_model import noise

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_with_peft(model_folder, folder, seed=0, **options):
    """Returns the fp32 `peft` model whose adapter was saved. Its B matrices, which start as zeros, are made random."""
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder, dtype=torch.float32, experts_implementation="eager"
    )
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **options})).eval()
    for index, (name, weight) in enumerate(model.named_parameters()):
        if ".lora_" in name:
            weight.data = (noise(*weight.shape, seed=1000 * seed + index) / 8).bfloat16().float()
    model.save_pretrained(folder)
    return model


def write_lora(model_folder, folder, seed=0, rank=4, targets=PROJECTIONS, size=1 / 8, **options):
    """Writes an adapter of a Llama in PEFT's form, without the seconds that importing `peft` takes."""
    config = json.loads((model_folder / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = [(queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)]
    shapes = dict(zip(PROJECTIONS, [*shapes, (inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for target in targets:
            module = f"base_model.model.model.layers.{layer}.{'mlp' if len(target) > 6 else 'self_attn'}.{target}"
            for name, shape in ("A", (rank, shapes[target][1])), ("B", (shapes[target][0], rank)):
                tensors[f"{module}.lora_{name}.weight"] = size * noise(*shape, seed=1000 * seed + len(tensors))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    options = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets, **options}
    (folder / "adapter_config.json").write_text(json.dumps(options))
    return folder


def with_adapters(model_folder, folders, kernels=None, threads=1, max_rank=64, **changes):
    """Returns an executor that has the adapters in its slots, from 1 on."""
    executor = load_executor(model_folder, kernels, threads, lora=LoraSettings(4, max_rank), **changes)
    fill_slots(executor.runner, folders, max_rank)
    return executor


def fill_slots(runner, folders, max_rank=64):
    for slot, folder in enumerate(folders, 1):
        file = LoraFile(str(folder), runner.config)
        file.check_fits(runner.adaptable, max_rank)
        runner.load_adapter(slot, file.id, file.read(0, file.size))
