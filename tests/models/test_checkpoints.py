import json
import re

import pytest

from baton.errors import SetupError
from baton.models.config import read_model_config
from baton.models.locate import locate_model
from tests.support.in_process import load_executor
from tests.support.tiny_model import CONFIG, write_tiny_model


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "'MambaForCausalLM' is not supported"),
        ({"architectures": None, "model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes' is not supported"),
        ({"architectures": ["Gemma3ForCausalLM"], "final_logit_softcapping": 30}, "final_logit_softcapping is not"),
        ({"architectures": ["Gemma3ForCausalLM"], "layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "'dynamic' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"dtype": "int8"}, "'int8' is not supported"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"head_dim": 514}, "head_dim"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(tmp_path, changes, named):
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, **changes}))
    with pytest.raises(SetupError, match=re.escape(named)):
        read_model_config(tmp_path)


def test_a_config_saved_on_windows_reads_the_same(tmp_path, tiny):
    (tmp_path / "config.json").write_bytes(json.dumps(CONFIG, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_model_config(tmp_path) == read_model_config(tiny)


def test_weights_that_do_not_fit_the_config_are_named(tmp_path):
    write_tiny_model(tmp_path)
    for changes, named in [({"num_hidden_layers": 3}, "no tensor model.layers.2"), ({"hidden_size": 64}, "has shape")]:
        (tmp_path / "config.json").write_text(json.dumps({**CONFIG, **changes}))
        with pytest.raises(SetupError, match=named):
            load_executor(tmp_path)


@pytest.mark.parametrize("claimed", [None, "bfloat16"])
def test_the_weights_keep_their_own_precision_whatever_the_config_says(tmp_path, claimed):
    write_tiny_model(tmp_path, dtype="float16", shards=2)
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, "dtype": claimed}))
    assert read_model_config(tmp_path).dtype == "float16"


def test_a_missing_shard_is_named(tmp_path):
    (write_tiny_model(tmp_path, shards=2) / "model-1.safetensors").unlink()
    with pytest.raises(SetupError, match=r"no model-1\.safetensors"):
        locate_model(str(tmp_path))


def test_the_numerics_id_follows_the_weights_and_dtypes_alone(tmp_path, tiny):
    original = load_executor(tiny).numerics_id
    assert (
        load_executor(write_tiny_model(tmp_path / "a", shards=2), threads=2, tokens_per_block=16).numerics_id
        == original
    )
    others = [
        load_executor(write_tiny_model(tmp_path / "b", seed=1)),
        load_executor(write_tiny_model(tmp_path / "c", rope_theta=5.0)),
        load_executor(tiny, kv_dtype="float32"),
        load_executor(tiny, dtype="float32", kv_dtype="bfloat16"),
    ]
    assert len({original, *(runner.numerics_id for runner in others)}) == 5
