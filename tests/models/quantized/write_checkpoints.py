"""Has each format's own tool quantize one tiny random model, and records what that tool unpacks from its file.

The tests read the results beside this file, and need none of the tools. To write them again, run this module where
`llmcompressor`, `nvidia-modelopt`, `autoawq` and `auto-gptq` can be imported.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_model import NUM_TOKENS, some_tokens, write_tiny_model

HERE = Path(__file__).parent
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32, "num_hidden_layers": 1}
SHAPE |= {"vocab_size": NUM_TOKENS, "tie_word_embeddings": True}
_KEPT = ("config.json", "hf_quant_config.json", "model.safetensors")


def digest(weight):
    return hashlib.sha256((weight + 0.0).contiguous().view(torch.uint8).numpy().data).hexdigest()[:16]  # -0 is 0


def write_source(folder, **changes):
    """Writes a model whose rows and columns differ in size, so that no two scales are the same."""
    tensors = load_file(write_tiny_model(folder, **SHAPE | changes) / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.dim() == 2:
            rows, columns = (torch.linspace(0.5, 1, size) for size in tensor.shape)
            tensors[name] = (tensor * rows[:, None] * columns).to(tensor.dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _load(source):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)


def _linears(model):
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def llmcompressor(scheme, source, out, ignore=()):
    from compressed_tensors.compressors import decompress_module
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import PreTrainedTokenizerFast

    model, recipe = _load(source), QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head", *ignore])
    data = Dataset.from_dict({"input_ids": [some_tokens(32)], "attention_mask": [[1] * 32]})
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(source / "tokenizer.json"), pad_token="<|end|>")
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=data, num_calibration_samples=1)
    model.save_pretrained(out, save_compressed=True)
    for module in _linears(model).values():
        decompress_module(module)
    return {name: module.weight.data for name, module in _linears(model).items()}


def modelopt(config, source, out):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = mtq.quantize(_load(source), getattr(mtq, config), lambda model: model(torch.tensor([some_tokens(32)])))
    export_hf_checkpoint(model, export_dir=out)
    stored, unpacked = load_file(out / "model.safetensors"), {}
    for name, module in _linears(model).items():
        weight, scale = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
        if "NVFP4" in config:
            packed = NVFP4QTensor(torch.Size([module.out_features, module.in_features]), torch.float32, weight)
            scales = {"scale": scale, "double_scale": stored[f"{name}.weight_scale_2"], "block_sizes": {-1: 16}}
            unpacked[name] = packed.dequantize(torch.float32, **scales)
        else:
            unpacked[name] = from_quantized_weight(weight, scale, "fp8", torch.float32)
    return unpacked


def _packed_by(pack, keys, source, out):
    """Rounds each matrix to the nearest of 16 levels, and has `pack` store and unpack it."""
    model, unpacked = _load(source).half(), {}
    tensors = {name: each.half() for name, each in load_file(source / "model.safetensors").items()}
    for seed, (name, module) in enumerate(_linears(model).items()):
        groups = torch.arange(module.in_features) // keys["group_size"]
        if keys.get("desc_act"):  # the queries and keys share an order, and all others have their own
            groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(max(seed, 1)))]
        grouped = module.weight.data[:, groups.argsort()].unflatten(1, (-1, keys["group_size"])).float()
        top = 2 ** keys["bits"] - 1
        scales = ((grouped.amax(2) - grouped.amin(2)) / (top - 1.5)).half()
        zeros = (-grouped.amin(2) / scales).ceil()
        stored, unpacked[name] = pack(module, scales, zeros, groups.int(), keys)
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{key}": value.contiguous() for key, value in stored.state_dict().items()}
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"dtype": "float16", "quantization_config": keys}
    (out / "config.json").write_text(json.dumps(config, indent=1))
    return unpacked


def _awq(module, scales, zeros, groups, keys):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    stored = WQLinear_GEMM.from_linear(module, 4, keys["group_size"], scales=scales.T, zeros=zeros.T)
    return stored, dequantize_gemm(stored.qweight, stored.qzeros, stored.scales, 4, keys["group_size"]).T


def _gptq(module, scales, zeros, groups, keys):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    stored = QuantLinear(keys["bits"], keys["group_size"], module.in_features, module.out_features, False)
    stored.pack(module, scales, zeros, groups)
    return stored, stored(torch.eye(module.in_features).half()).T


_GPTQ = {"quant_method": "gptq", "group_size": 64, "sym": False}
WRITERS = {
    "fp8_tensor": partial(llmcompressor, "FP8"),
    "fp8_channel": partial(llmcompressor, "FP8_DYNAMIC"),
    "fp8_block": partial(llmcompressor, "FP8_BLOCK"),
    "w8a8": partial(llmcompressor, "W8A8"),
    "w4a16": partial(llmcompressor, "W4A16", ignore=["re:.*(k|up)_proj"]),
    "w4a16_asym": partial(llmcompressor, "W4A16_ASYM"),
    "mxfp4": partial(llmcompressor, "MXFP4A16"),
    "nvfp4": partial(llmcompressor, "NVFP4A16"),
    "modelopt_fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt_nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "awq": partial(_packed_by, _awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}),
    "gptq": partial(_packed_by, _gptq, _GPTQ | {"bits": 4, "desc_act": True}),
    "gptq_3bit": partial(_packed_by, _gptq, _GPTQ | {"bits": 3, "desc_act": False}),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or WRITERS:
        with tempfile.TemporaryDirectory() as scratch:
            (out := Path(scratch, "out")).mkdir()
            unpacked = WRITERS[name](write_source(Path(scratch, "source")), out)
            (HERE / name).mkdir(exist_ok=True)
            for file in filter(Path.exists, map(out.joinpath, _KEPT)):
                shutil.copyfile(file, HERE / name / file.name)
        digests = {key: [str(each.dtype).removeprefix("torch."), digest(each)] for key, each in unpacked.items()}
        (HERE / name / "unpacked.json").write_text(json.dumps(digests))
