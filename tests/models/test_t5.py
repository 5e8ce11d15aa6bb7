"""T5 against `transformers`."""

import json
import shutil

import pytest
import torch
import transformers
from transformers.models.t5.modeling_t5 import T5Attention

from baton import LLM, SamplingParams
from baton.models.layers.attention import relative_buckets
from baton.text.tokenizer import Tokenizer
from tests.support.tiny_encoders import FLAN, tokens_of, write_t5


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({}, {}),
        (FLAN, {}),
        ({**FLAN, "has_own_head": False}, {"kernels": "reference"}),
    ],
)
def test_logits_match_transformers(tmp_path, changes, settings):
    folder, prompts = write_t5(tmp_path, **changes), [tokens_of(count) for count in (1, 32, 300)]
    model = transformers.T5ForConditionalGeneration.from_pretrained(folder)
    params = SamplingParams(max_tokens=40, ignore_eos=True, seed=1, return_generation_logits=True)
    with LLM(folder, **settings) as llm, torch.no_grad():
        for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
            (output,) = result.outputs
            expected = model(torch.tensor([prompt]), labels=torch.tensor([output.token_ids])).logits[0]
            assert (output.generation_logits - expected).norm() < 1e-4 * expected.norm()
            assert result.prompt_token_ids == prompt


@pytest.mark.parametrize(("buckets", "reach"), [(32, 128), (8, 20), (64, 512)])
@pytest.mark.parametrize("sees_ahead", [True, False])
def test_distances_fall_into_the_buckets_of_transformers(buckets, reach, sees_ahead):
    expected = T5Attention._relative_position_bucket(torch.arange(-reach, reach + 1), sees_ahead, buckets, reach)
    assert relative_buckets(buckets, reach, sees_ahead) == expected.tolist()


def test_a_t5_tokenizer_makes_no_token_of_a_last_space(t5, tmp_path):
    shutil.copy(t5 / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer"}))
    assert Tokenizer(tmp_path).encode("a <unk> b: ", True) == Tokenizer(t5).encode("a<unk> b:", True)


def test_a_repetition_penalty_spares_the_encoders_tokens_as_in_transformers(t5):
    prompt, model = tokens_of(300), transformers.T5ForConditionalGeneration.from_pretrained(t5)
    with LLM(t5) as llm:
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=12, temperature=0, repetition_penalty=2.0))
    padding = list(range(len(Tokenizer(t5).token_bytes), model.config.vocab_size))  # Baton never draws these
    expected = model.generate(
        torch.tensor([prompt]), max_new_tokens=12, repetition_penalty=2.0, suppress_tokens=padding, use_cache=False
    )
    assert result.outputs[0].token_ids == expected[0, 1:].tolist()
