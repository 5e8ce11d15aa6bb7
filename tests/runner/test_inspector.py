"""`debug_config`, for each kind of model."""

import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

from baton import LLM, Encoder, SamplingParams, SetupError
from baton.config.operator_keys import DebugConfig
from baton.models.config import read_model_config
from baton.runner.inspector import Inspector
from tests.support.tiny_encoders import tokens_of

pytestmark = pytest.mark.filterwarnings("ignore:debug_config slows")
TOKENS = tokens_of(20)


def answer(folder, **settings):
    if read_model_config(folder).kind == "encoder":
        with Encoder(folder, **settings) as encoder:
            return encoder.embed(TOKENS).tolist()
    with LLM(folder, **settings) as llm:
        return llm.generate(TOKENS, SamplingParams(max_tokens=6, ignore_eos=True, seed=0, logprobs=2))[0].outputs


@pytest.mark.parametrize("model", ["bert", "t5", "tiny"])
def test_looking_changes_no_bit_and_finds_every_name(request, model, tmp_path):
    folder = request.getfixturevalue(model)
    with mock.patch.object(Inspector, "__init__", side_effect=AssertionError("it is off")):
        expected = answer(folder)
    keys = {"output_dir": tmp_path, "debug_tensor_names": "*", "profile_layers": True}
    assert answer(folder, debug_config=keys) == expected
    dumps = sorted((tmp_path / "generation-0").glob("*.safetensors"))
    assert len(dumps) == (1 if model == "bert" else 4)
    assert sorted(load_file(dumps[0])) == sorted(read_model_config(folder).tensor_names)
    profile = json.loads((tmp_path / "generation-0" / "profile.json").read_text())
    layers = [row for row in profile["sections"] if row["section"] == "layers.0"]
    kinds = {"bert": {"encode": 1}, "t5": {"decode": 6}, "tiny": {"decode": 5, "prefill": 1}}
    assert {row["kind"]: row["passes"] for row in layers} == kinds[model]
    assert all(row["gflop_per_s"] > 0 and row["gb_per_s"] > 0 for row in layers)


def test_an_encoders_tensors_and_counts_are_right(bert, tmp_path):
    answer(bert, debug_config={"output_dir": tmp_path, "debug_tensor_names": ["layers.?"], "profile_layers": True})
    states = transformers.AutoModel.from_pretrained(bert)(torch.tensor([TOKENS]), output_hidden_states=True)
    dumped = load_file(tmp_path / "generation-0" / "iteration-000000.safetensors")
    expected = {f"layers.{index}": rows[0] for index, rows in enumerate(states.hidden_states[1:])}
    torch.testing.assert_close(dumped, expected, atol=1e-4, rtol=1e-4)
    sections = json.loads((tmp_path / "generation-0" / "profile.json").read_text())["sections"]
    flops = 2 * 20 * 72 * (4 * 72 + 2 * 101) + 4 * 20 * 20 * 72
    assert next(row["flops"] for row in sections if row["section"] == "layers.1") == pytest.approx(flops, rel=0.2)


def test_only_chosen_iterations_and_names_are_dumped(tiny, tmp_path):
    keys = {"output_dir": tmp_path, "debug_tensor_names": "Output", "iterations": [2]}
    (output,) = answer(tiny, debug_config=keys)
    (path,) = (tmp_path / "generation-0").iterdir()
    with safe_open(path, "pt") as dump:
        assert (path.name, dump.keys()) == ("iteration-000002.safetensors", ["output"])
        assert json.loads(dump.metadata()["spans"])[0]["tokens"] == [output.token_ids[1]]
        assert dump.get_tensor("output")[0, :267].argmax() == next(iter(output.top_logprobs[2]))


def test_a_name_that_matches_nothing_is_refused(tiny):
    with pytest.raises(SetupError, match=r"'layer\.0' matches none of embedding.*did you mean 'layers\.0'"):
        LLM(tiny, debug_config={"debug_tensor_names": ["layer.0"]})


def test_a_folder_under_an_unknown_home_is_taken_as_written(bert):
    debug = DebugConfig(output_dir="~no-such-user/dumps", profile_layers=True).settings("w", read_model_config(bert))
    assert debug.folder.endswith("/~no-such-user/dumps/w")
