"""Whole quantized models: right by `transformers`, the same bits however they run, and taken everywhere."""

import json

import pytest
import torch

from baton import LLM, Encoder, SamplingParams
from baton.config.plan import plan_only
from baton.config.schema import ClusterConfig, validate
from baton.errors import SetupError
from baton.kernels.cpu.arena import Arena
from baton.kernels.reference.backend import ReferenceKernels
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from baton.planner import roofline
from baton.protocol.request import Request, Sampling
from baton.runner.settings import ParallelSettings, SpeculationSettings
from baton.text.tokenizer import Tokenizer
from benchmarks import quantized_accuracy
from benchmarks.plan_at_scale import LLAMA_8B
from tests.engine.test_invariance import by_choice, each_alone, family_requests
from tests.models.quantized.files import ALL, folder_for, in_fp32
from tests.models.quantized.write_checkpoints import write_source
from tests.models.quantized.write_gguf import HERE, MIXED, SOURCES
from tests.support.drafters import DRAFTERS
from tests.support.in_process import generate, last_logits, load_executor, run_engine
from tests.support.tiny_encoders import TEXTS
from tests.support.tiny_model import PROSE, some_tokens, write_tiny_model

ON_LOADING = ["q8_0", "q4_0", "fp8"]
CROWDED = {"overcommits": True, "max_num_tokens": 50, "num_blocks": 30, "tokens_per_block": 16}


def assert_like_transformers(folder, source, **changes):
    """The reference multiplies the same weights in fp32. The tuned kernels first round their inputs."""
    with torch.inference_mode():
        expected = in_fp32(folder, source, **changes)(torch.tensor([tokens := some_tokens(90)])).logits[0, -1]
    for kernels, error in (ReferenceKernels(), 1e-4), (None, 0.08):
        logits = last_logits(load_executor(folder, kernels, dtype="float32", **changes), tokens, 48)
        assert (logits - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("name", ALL)
def test_each_stored_format_is_right_and_invariant(name, tmp_path):
    folder, requests = folder_for(name, tmp_path), family_requests()[:5]
    assert_like_transformers(folder, (SOURCES["mixed"] if name == "gguf" else write_source)(tmp_path / "source"))
    assert by_choice(generate(folder, requests, 3, **CROWDED)) == each_alone(folder, requests)


@pytest.mark.parametrize("quantization", ON_LOADING)
def test_quantizing_on_loading_is_right_and_invariant(quantization, tmp_path):
    folder, requests = write_tiny_model(tmp_path, attention_bias=True), family_requests()[:5]
    assert_like_transformers(folder, folder, quantization=quantization)
    dense, rounded = (in_fp32(folder, folder, quantization=each) for each in ("", quantization))
    for (name, weight), near in zip(dense.named_parameters(), rounded.parameters(), strict=True):
        most = {"q4_0": 0.07 if "layers" in name else 0.005, "q8_0": 0.005, "fp8": 0.03}[quantization]
        assert most / 2 < (near - weight).norm() / weight.norm() < most if weight.dim() == 2 else near.equal(weight)
    together = generate(folder, requests, 3, quantization=quantization, **CROWDED)
    assert by_choice(together) == each_alone(folder, requests, quantization=quantization)


@pytest.mark.slow
def test_rounded_activations_cost_a_real_model_under_a_percent_of_perplexity(real):
    tokens = Tokenizer(real).encode_plain(PROSE.read_text())
    parts = [tokens[:512], tokens[512:1024]]
    ours, same, original, divergence, bound = quantized_accuracy.compare(real, real, parts, quantization="q4_0")
    assert ours == pytest.approx(same, rel=0.01) and original < same and divergence / 3 < bound < divergence


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        ("gguf", ParallelSettings(3, 1)),
        pytest.param("gguf", ParallelSettings(2, 2), marks=pytest.mark.slow),
        *(pytest.param(name, ParallelSettings(3, 1), marks=pytest.mark.slow) for name in ("awq", "gptq", "fp8_block")),
    ],
)
def test_ranks_give_the_bits_and_the_numerics_id_of_one(name, parallel, tmp_path):
    folder, requests, ids = folder_for(name, tmp_path), family_requests()[:3], []
    found, _ = run_engine(folder, [requests], prepare=lambda each: ids.append(each.numerics_id), parallel=parallel)
    assert by_choice(found) == each_alone(folder, requests) and ids == [load_executor(folder).numerics_id]


@pytest.mark.parametrize("kind", DRAFTERS)
def test_drafts_change_no_bit_of_a_quantized_model(deep, drafters, kind):
    requests = [Request(str(seed), [5, 6, 7] * 5, Sampling(40, 2.0, seed=seed, logprobs=1)) for seed in range(4)]
    speculation = SpeculationSettings(kind, 3, drafters[kind], adapts=False)
    found, engine = run_engine(deep, [requests], quantization="q4_0", speculation=speculation)
    assert found == generate(deep, requests, quantization="q4_0") and engine.draft_tokens


def test_a_gguf_file_drafts_for_its_original_through_the_python_api(tmp_path):
    source, params = SOURCES["llama"](tmp_path / "source"), SamplingParams(max_tokens=30, temperature=0, logprobs=1)
    drafts = {"decoding_type": "DraftTarget", "speculative_model": str(HERE / "llama-Q8_0.gguf")}
    with LLM(source) as plain, LLM(source, speculative_config=drafts) as drafting:
        assert drafting.generate("Hello", params)[0].outputs == plain.generate("Hello", params)[0].outputs


def test_encoders_are_quantized_on_loading(bert, alone, scorer, t5):
    with Encoder(bert, quantization="q8_0") as encoder:
        vectors = encoder.embed(TEXTS)
        assert torch.equal(encoder.embed(TEXTS[1:2])[0], vectors[1])
    assert 0 < (vectors - alone.embed(TEXTS)).norm(dim=1).max() < 0.05
    with Encoder(scorer) as dense, Encoder(scorer, quantization="q8_0") as rounded:
        assert 0 < abs(dense.score("a cat", TEXTS[:1])[0] - rounded.score("a cat", TEXTS[:1])[0]) < 0.1
    with LLM(t5) as dense, LLM(t5, quantization="q8_0") as rounded:
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=1)
        one, other = (each.generate("yes", params)[0].outputs[0] for each in (dense, rounded))
    assert 0 < abs(one.logprobs[0] - other.logprobs[0]) < 0.1


def test_the_format_is_in_the_numerics_id(tiny, tmp_path):
    ids = [load_executor(tiny, quantization=each).numerics_id for each in ("", *ON_LOADING)]
    ids += [load_executor(folder_for(name, tmp_path)).numerics_id for name in ALL]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("name", ALL)
def test_packed_weights_take_little_more_than_their_file(name, tmp_path, monkeypatch):
    folder, sizes, take = folder_for(name, tmp_path), [], Arena.take
    monkeypatch.setattr(Arena, "take", lambda *args: (sizes.append((taken := take(*args)).nbytes), taken)[1])
    load_executor(folder)
    stored = sum(path.stat().st_size for path in folder.iterdir() if path.suffix in (".gguf", ".safetensors"))
    assert 0.8 * stored < sum(sizes) < 1.15 * stored


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"model": str(MIXED), "quantization": "q8_0"}, "is for 16-bit weights, and these are GGUF Q4_K_M already"),
        ({"context_servers": {"quantization": "q8_0"}, "generation_servers": {"quantization": "q4_0"}}, "quantization"),
        ({"quantization": "q4_k_m"}, "q4_0"),
    ],
)
def test_a_quantization_that_cannot_hold_is_refused(tiny, keys, problem):
    with pytest.raises(SetupError, match=problem):
        plan_only(validate(ClusterConfig, {"model": str(tiny), **keys}, "", set()), set())


def test_the_key_reaches_the_drafter_of_a_file_that_is_quantized_so_already():
    config = validate(ClusterConfig, {"model": str(HERE / "llama-Q8_0.gguf"), "quantization": "q8_0"}, "", set())
    assert {each.settings.engine.quantization for each in plan_only(config, set())[0].launched} == {"q8_0"}


def test_the_planner_counts_packed_bytes(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    model, mixed = read_model_config(tmp_path), read_model_config(locate_model(str(MIXED)))
    assert model.weight_bytes("bfloat16", "q8_0") == pytest.approx(8.53e9, rel=0.01)  # as its Q8_0 file
    stored = sum(path.stat().st_size for path in HERE.glob("mixed-*"))
    assert mixed.weight_bytes("bfloat16", "") == pytest.approx(stored, rel=0.05)
    dense, packed = (roofline.estimate("H100", "8B", model, "bfloat16", "bfloat16", 1, each) for each in ("", "q4_0"))
    assert packed.worker_keys["quantization"] == "q4_0" and packed.steps != dense.steps
