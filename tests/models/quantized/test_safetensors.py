"""Checkpoints that `llmcompressor`, ModelOpt, AutoAWQ and AutoGPTQ wrote."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.errors import SetupError
from baton.models.config import read_model_config
from baton.runner.model_runner import open_checkpoint
from tests.models.quantized.files import folder_for
from tests.models.quantized.write_checkpoints import WRITERS, digest, write_source
from tests.support.in_process import engine_settings, last_logits, load_executor

DOWN = "model.layers.0.mlp.down_proj"


def rewrite(folder, change=lambda tensors: None, **keys):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))
    return folder


@pytest.mark.parametrize("name", WRITERS)
def test_unpacked_weights_equal_the_tools_own(name, tmp_path):
    folder, source = folder_for(name, tmp_path), load_file(write_source(tmp_path / "source") / "model.safetensors")
    checkpoint = open_checkpoint(engine_settings(folder), read_model_config(folder))
    expected = json.loads((folder / "unpacked.json").read_text())
    assert len(expected) == 7
    for module, (dtype, hashed) in expected.items():
        weight = checkpoint.read_matrix(module, *source[f"{module}.weight"].shape)
        is_dense = name == "w4a16" and module.endswith(("k_proj", "up_proj"))
        assert digest((weight if is_dense else weight.dequantized()).to(getattr(torch, dtype))) == hashed, module


def test_deepseeks_names_for_fp8_blocks(tmp_path):
    expected = last_logits(load_executor(folder_for("fp8_block", tmp_path / "a")), [5, 6])

    def rename(tensors):
        tensors |= {f"{name}_inv": tensors.pop(name).float() for name in list(tensors) if name.endswith("weight_scale")}

    keys = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    folder = rewrite(folder_for("fp8_block", tmp_path), rename, quantization_config=keys)
    assert torch.equal(last_logits(load_executor(folder), [5, 6]), expected)


def test_an_older_modelopt_export_names_its_format_in_a_file_of_its_own(tmp_path):
    folder = rewrite(folder_for("modelopt_nvfp4", tmp_path), quantization_config=None)
    assert read_model_config(folder).weights_name("") == "ModelOpt NVFP4"


def test_so_does_an_older_autogptq_export(tmp_path):
    folder = folder_for("gptq", tmp_path)
    expected = last_logits(load_executor(folder), [5, 6])
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": True}))
    assert torch.equal(last_logits(load_executor(rewrite(folder, quantization_config=None)), [5, 6]), expected)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("awq", lambda t: t.pop(f"{DOWN}.qzeros"), ".qzeros in .* is missing"),
        ("awq", lambda t: t.update({f"{DOWN}.qweight": t[f"{DOWN}.qweight"][1:]}), r".qweight in .* has shape"),
        ("gptq", lambda t: t[f"{DOWN}.g_idx"].fill_(9), ".g_idx in .* does not give each group"),
        ("gptq", lambda t: t[f"{DOWN}.scales"][1, 77].fill_(torch.inf), " in .* is corrupt"),
        ("fp8_channel", lambda t: t[f"{DOWN}.weight"].view(torch.uint8)[99, 5].fill_(255), " in .* is corrupt"),
        ("fp8_channel", lambda t: t.pop(f"{DOWN}.weight_scale"), ".weight_scale in .* is missing"),
        ("fp8_tensor", lambda t: t.update({f"{DOWN}.weight": t[f"{DOWN}.weight"].view(torch.float8_e5m2)}), ".*e5m2"),
        ("mxfp4", lambda t: t[f"{DOWN}.weight_scale"][0, 0].fill_(255), " in .* is corrupt"),
        (
            "modelopt_fp8",
            lambda t: t.update({f"{DOWN}.pre_quant_scale": torch.ones(256)}),
            ".pre_quant_scale.*not supp",
        ),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, change, named):
    with pytest.raises(SetupError, match=DOWN + named):
        load_executor(rewrite(folder_for(name, tmp_path), change))


def test_a_cut_file_names_the_first_tensor_that_it_lacks(tmp_path):
    file = folder_for("awq", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(SetupError, match=r"model\.safetensors: tensor model\.\S+ ends at byte .* cut short"):
        load_executor(file.parent)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (None, "does not say how it is quantized"),
        ("fp8", "where an object should be"),
        ({"quant_method": "awq", "version": "GEMV"}, "'gemv' is not supported"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 48}, "a power of two"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'w4a8_awq' is not supported"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_a_kind_that_is_not_supported_is_refused_by_name(tmp_path, keys, named):
    with pytest.raises(SetupError, match=re.escape(named)):
        load_executor(rewrite(folder_for("fp8_tensor", tmp_path), quantization_config=keys))
