"""Vision towers against `transformers`: the same tokens and pixels, and log-probabilities that differ by rounding."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from baton import LLM, SamplingParams
from baton.errors import SetupError
from tests.support.families import rewrite
from tests.support.vision_models import MODELS, TOWERS, picture, question, their_inputs, write_vision_model

CHAT = [
    question("Compare", picture(70, 50), picture(33, 90, seed=1), "with each other."),
    {"role": "assistant", "content": "They differ."},
    question(picture(20, 20, seed=2), "And this?"),
]
SIZES = [
    (1, 1),
    (1, 150),
    (150, 1),
    (33, 34),
    (34, 34),
    (35, 34),
    (90, 89),
    (89, 90),
    (301, 100),
    (97, 403),
    (640, 480),
]


@pytest.fixture(scope="module", params=MODELS)
def loaded(request, tmp_path_factory):
    folder = write_vision_model(tmp_path_factory.mktemp("vision"), request.param, dtype="float32")
    with LLM(folder, max_seq_len=1024) as llm:
        yield request.param, folder, llm


def their_logprobs(folder, name, messages, generated):
    model = getattr(transformers, MODELS[name]["architecture"]).from_pretrained(folder, dtype=torch.float32)
    inputs = their_inputs(folder, name, messages)
    prompt = inputs["input_ids"][0].tolist()
    inputs.pop("attention_mask", None)
    for key in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        inputs[key] = torch.cat([inputs[key], torch.tensor([generated]) * (key == "input_ids")], 1)
    with torch.no_grad():
        return prompt, model(**inputs).logits[0].log_softmax(1)


def test_logprobs_match_in_the_prompt_and_while_decoding(loaded):
    name, folder, llm = loaded
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=0, prompt_logprobs=0, ignore_eos=True)
    (result,) = llm.generate(CHAT, params)
    assert not result.error
    (output,) = result.outputs
    prompt, expected = their_logprobs(folder, name, CHAT, output.token_ids)
    assert result.prompt_token_ids == prompt
    tokens = prompt[1:] + output.token_ids
    ours = [each[token] for each, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)] + output.logprobs
    assert ours == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=2e-3)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_tokens_and_pixels_are_the_processors(loaded, size):
    name, folder, llm = loaded
    chat, local = [question("Look:", picture(*size), "Well?")], llm._opened()
    begun, theirs = local._begin(chat, SamplingParams(), 1, None), their_inputs(folder, name, chat)
    assert begun.request.prompt == theirs["input_ids"][0].tolist()
    runner, crops = local.driver.executor.runner, begun.request.images
    vision, tower = runner.vision, runner.tower_of(0).tower
    if "qwen" in name:  # its processor lists the patches token by token, as the tower takes them
        (crop,) = crops
        places = np.mgrid[: crop.rows, : crop.columns, : vision.merge, : vision.merge].reshape(4, -1)
        rows, columns, expected = *(places[:2] * vision.merge + places[2:]), theirs["pixel_values"]
    else:
        side, size = crops[0].rows * vision.merge, vision.patch_size
        rows, columns = np.mgrid[:side, :side].reshape(2, -1)
        images = theirs["pixel_values"].flatten(0, -4)
        expected = torch.nn.functional.unfold(images, size, stride=size).transpose(1, 2).flatten(0, 1)
    ours = [runner.image_encoder.patches_of(tower, crop, begun.pixels[crop.id], rows, columns) for crop in crops]
    assert np.array_equal(np.concatenate(ours), expected.numpy())


def test_a_sliver_that_the_processor_refuses_is_answered(loaded):
    results = loaded[2].generate([[question(picture(*size), "Well?")] for size in [(1, 5000), (60000, 2)]])
    assert [result.error for result in results] == [None, None]


@pytest.mark.parametrize("name", TOWERS)
def test_in_bf16_a_tower_is_as_close_as_theirs_and_as_the_reference(tmp_path, name):
    folder, params = write_vision_model(tmp_path, name), SamplingParams(max_tokens=1, return_generation_logits=True)
    exact = their_logprobs(folder, name, CHAT, [0])[1][-2]
    model = getattr(transformers, MODELS[name]["architecture"]).from_pretrained(folder, dtype=torch.bfloat16)
    with torch.no_grad():
        rounded = model(**their_inputs(folder, name, CHAT)).logits[0, -1].float().log_softmax(0)
    for kernels in "auto", "reference":
        with LLM(folder, max_seq_len=1024, kernels=kernels) as llm:
            ours = torch.as_tensor(llm.generate(CHAT, params)[0].outputs[0].generation_logits[0]).log_softmax(0)
        assert (ours - exact).norm() < 2 * (rounded - exact).norm()


def test_a_processor_that_was_saved_whole_is_read(tmp_path):
    folder = write_vision_model(tmp_path, "idefics3")
    keys = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": keys}))
    with LLM(folder, max_seq_len=1024) as llm:
        assert llm.generate(CHAT)[0].prompt_token_ids == their_inputs(folder, "idefics3", CHAT)["input_ids"][0].tolist()


def test_a_checkpoint_without_its_tower_says_how_to_serve_text(tmp_path):
    folder = write_vision_model(tmp_path / "whole", "gemma3")
    shutil.copytree(folder, bare := tmp_path / "bare")
    rewrite(bare, lambda tensors: {name: each for name, each in tensors.items() if "vision" not in name})
    with pytest.raises(SetupError, match=r"has no tensor vision_model.*limit_mm_per_prompt: \{image: 0\}"):
        LLM(bare)
    with LLM(bare, limit_mm_per_prompt={"image": 0}) as llm:
        text, image = llm.generate(["Hello", CHAT])
    assert not text.error and "takes no images: limit_mm_per_prompt allows none" in image.error
    (folder / "preprocessor_config.json").unlink()
    with LLM(folder) as llm:
        assert "its folder has no preprocessor_config.json" in llm.generate(CHAT)[0].error
