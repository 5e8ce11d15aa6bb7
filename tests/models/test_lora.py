"""LoRA adapters: right by `peft`, the same bits in any batch, and refused by name where they ask for more."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from baton.errors import SetupError
from baton.kernels.interface import TokenSpan
from baton.kernels.reference.backend import ReferenceKernels
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from baton.models.lora_file import LoraFile
from baton.runner.settings import LoraSettings
from tests.models.quantized.write_gguf import HERE, SOURCES
from tests.support.adapters import PROJECTIONS, save_with_peft, with_adapters, write_lora
from tests.support.families import SAVED_FAMILIES, write_family
from tests.support.in_process import load_executor, span_after
from tests.support.tiny_model import FAMILIES, some_tokens, write_tiny_model

TOKENS = some_tokens(50)


def logits_of(executor, slot=1):
    span = span_after(executor.layout, TOKENS, 0, len(TOKENS), len(TOKENS), adapter_slot=slot)
    return executor.forward([span]).clone()


def assert_matches_peft(model, adapter, tolerance=3e-4, **options):
    with torch.no_grad():
        expected = save_with_peft(model, adapter, **options)(torch.tensor([TOKENS])).logits[0]
    for kernels in None, ReferenceKernels():
        executor = with_adapters(model, [adapter], kernels, max_rank=400)
        torch.testing.assert_close(logits_of(executor), expected, atol=tolerance, rtol=0)
        assert (logits_of(executor, 0) - expected).abs().max() > 30 * tolerance


@pytest.mark.parametrize(
    "options",
    [
        {"r": 1, "lora_alpha": 5},
        {"r": 17, "lora_alpha": 3, "use_rslora": True},
        {"r": 333, "lora_alpha": 40, "target_modules": ["k_proj", "v_proj", "up_proj"]},
        {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "lora_dropout": 0.3},
        {
            "rank_pattern": {"k_proj": 9, r"layers\.1\.mlp\..*": 2, "proj": 30},
            "alpha_pattern": {r"^model\.layers\.0\.self_attn\.v_proj": 50, "v_proj": 1, "down_proj": 0.5},
            "use_rslora": True,
        },
    ],
    ids=["rank 1", "rsLoRA", "a rank in several parts", "some modules", "patterns"],
)
def test_options_match_peft(tmp_path, options):
    model = write_tiny_model(tmp_path / "model", dtype="float32", attention_bias=True, mlp_bias=True)
    assert_matches_peft(model, tmp_path / "adapter", **options)


@pytest.mark.parametrize("name", [*FAMILIES, *SAVED_FAMILIES])
def test_every_projection_that_a_family_can_adapt_matches_peft(tmp_path, name):
    if name in FAMILIES:
        model = write_tiny_model(tmp_path / "model", dtype="float32", **FAMILIES[name])
    else:
        model = write_family(tmp_path / "model", name, dtype="float32")
    theirs = AutoModelForCausalLM.from_pretrained(model)
    config, adaptable = read_model_config(model), with_adapters(model, []).runner.adaptable
    linears = {f"{key}.weight": key for key, module in theirs.named_modules() if isinstance(module, torch.nn.Linear)}
    ours = {key.removesuffix(".weight"): own for key, own in config.family.weight_names.renamed(linears).items()}
    assert adaptable.keys() <= ours.keys()
    # In these, `peft` takes any `down_proj` to mean the experts' too.
    spared = ".mlp." if name in ("qwen2_moe", "glm4_moe", "qwen3_next", "deepseek_v2", "deepseek_v3") else " "
    targets = "|".join(ours[key] for key in adaptable if spared not in key)
    assert_matches_peft(model, tmp_path / "adapter", 1e-3, target_modules=targets, lora_alpha=4)


@pytest.mark.parametrize(
    "changes",
    [{}, {"dtype": "float16"}, {"quantization": "q8_0"}, {"quantization": "q4_0"}, {"quantization": "fp8"}],
    ids=str,
)
def test_a_row_has_the_same_bits_whatever_its_batch_mates_use(tmp_path, changes):
    model = write_tiny_model(tmp_path / "model", hidden_size=96, intermediate_size=352, head_dim=16)
    shapes = [(4, PROJECTIONS), (33, ["v_proj", "up_proj"]), (16, PROJECTIONS[1:])]
    adapters = [write_lora(model, tmp_path / str(seed), seed, *shape) for seed, shape in enumerate(shapes)]
    slots, lengths = [1, 0, 3, 2, 1, 3, 0, 1], [30, 7, 1, 3, 1, 60, 1, 5]
    spans = [
        TokenSpan(some_tokens(length, at), 0, [2 * at, 2 * at + 1], 1 + length // 2, adapter_slot=slot)
        for at, (slot, length) in enumerate(zip(slots, lengths, strict=True))
    ]
    together = with_adapters(model, adapters, threads=7, **changes).forward(spans)
    alone, plain = with_adapters(model, adapters, **changes), load_executor(model, **changes)
    assert torch.equal(together, torch.cat([alone.forward([span]).clone() for span in spans]))
    for span in spans:
        assert torch.equal(alone.forward([span]), plain.forward([span])) == (span.adapter_slot == 0)
    expected = with_adapters(model, adapters, ReferenceKernels(), **changes).forward(spans)
    assert (together - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_gguf_base_takes_the_adapter_of_its_source_though_its_rows_were_reordered(tmp_path, name):
    adapters = [write_lora(source := SOURCES[name](tmp_path / "source"), tmp_path / "adapter")]
    converted = with_adapters(locate_model(str(HERE / f"{name}-Q8_0.gguf")), adapters)
    assert torch.equal(logits_of(converted), logits_of(with_adapters(source, adapters, quantization="q8_0")))
    assert not torch.equal(logits_of(converted), logits_of(converted, 0))


def test_a_slot_keeps_nothing_of_the_adapter_before(tiny, tmp_path):
    wide, narrow = write_lora(tiny, tmp_path / "wide", rank=20), write_lora(tiny, tmp_path / "narrow", 1, 2, ["k_proj"])
    executor, file = with_adapters(tiny, [wide]), LoraFile(str(narrow), read_model_config(tiny))
    executor.runner.load_adapter(1, file.id, file.read(0, file.size))
    assert torch.equal(logits_of(executor), logits_of(with_adapters(tiny, [narrow])))


def test_the_id_follows_the_weights_and_the_scale_alone(tiny, tmp_path):
    def id_of(name, **changes):
        return LoraFile(str(write_lora(tiny, tmp_path / name, **changes)), read_model_config(tiny)).id

    assert id_of("a") == id_of("b", lora_dropout=0.5)
    assert len({id_of("a"), id_of("a", seed=1), id_of("a", lora_alpha=9), id_of("a", use_rslora=True)}) == 4


def refusal(model, folder):
    with pytest.raises(SetupError) as caught:
        modules = load_executor(model, lora=LoraSettings()).runner.adaptable
        LoraFile(str(folder), read_model_config(model)).check_fits(modules, 8)
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora: true is not supported"),
        ({"lora_bias": True}, "lora_bias: true"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights: "pissa"'),
        ({"init_lora_weights": "olora"}, 'init_lora_weights: "olora"'),
        ({"bias": "all"}, 'bias: "all"'),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [0, 1]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1, 2], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "embeddings and lm_head cannot be adapted"),
        ({"target_modules": ["embed_tokens"]}, "embeddings and lm_head cannot be adapted"),
        ({"r": 9}, "its rank is 9, above the limit of 8 (lora_config.max_lora_rank)"),
    ],
    ids=str,
)
def test_other_mathematics_that_peft_saves_is_refused_by_name(tiny, tmp_path, options, cause):
    save_with_peft(tiny, tmp_path, **options)
    assert cause in refusal(tiny, tmp_path)


def test_an_adapter_of_experts_is_refused(tmp_path):
    model = write_family(tmp_path / "model", "qwen3_moe")
    save_with_peft(model, tmp_path, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    assert "target_parameters" in refusal(model, tmp_path)


def test_damaged_files_are_refused_with_their_cause(tiny, tmp_path):
    weights, first = tmp_path / "adapter_model.safetensors", "base_model.model.model.layers.0.self_attn.q_proj.lora_"

    def after(change=dict, **options):
        write_lora(tiny, tmp_path, **options)
        save_file(change({name: each.clone() for name, each in load_file(weights).items()}), weights)
        return refusal(tiny, tmp_path)

    assert "peft_type is 'IA3'" in after(peft_type="IA3")
    assert "a_future_option: 3 is not supported" in after(a_future_option=3)
    assert "has rank 4, but adapter_config.json says 5" in after(r=5)
    assert "must be a number" in after(lora_alpha="8")
    assert "no regular expression" in after(rank_pattern={"(": 4})
    assert "not finite" in after(lambda all: all | {f"{first}A.weight": torch.full((4, 72), torch.nan).bfloat16()})
    assert "needs a lora_A and a lora_B" in after(lambda all: {f"{first}A.weight": all[f"{first}A.weight"]})
    assert "(144, 70), and this model's is (144, 72)" in after(
        lambda all: all | {f"{first}A.weight": torch.ones(4, 70)}
    )
    assert "layers.7.mlp.down_proj, but" in after(lambda all: {k.replace(".1.", ".7."): v for k, v in all.items()})
    assert "adapts no module" in after(lambda _: {})
    os.truncate(weights, 5)
    assert "cannot read" in refusal(tiny, tmp_path)
    weights.rename(weights.with_suffix(".bin"))
    assert "save the adapter as safetensors" in refusal(tiny, tmp_path)
