"""A router that learns the model from its workers."""

import os
import shutil
from pathlib import Path

import pytest

from baton.cluster import learned_model
from baton.cluster.start_stop import StartClock
from baton.config.schema import ClusterConfig
from baton.errors import SetupError
from baton.frontend.input_processor import InputSettings


def test_files_that_the_router_cannot_get_or_keep(tiny, tmp_path, monkeypatch):
    def learn(folder, context):
        settings = InputSettings("m", folder, folder, None, {}, "xgrammar", False, "llama3", "auto")
        described = learned_model.describe_model(settings, {})
        described.folder = str(tmp_path / "elsewhere")
        monkeypatch.setattr(learned_model, "describe_worker", lambda *_: described)
        groups = {"context_servers": {"num_instances": context}, "generation_servers": {"urls": ["localhost:1"]}}
        return learned_model.learn_model(ClusterConfig.model_validate(groups), StartClock(1))

    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path))
    learned = learn(tiny, 0)
    assert (learned.tool_parser, learned.guided_decoding_backend) == ("llama3", "xgrammar")
    assert (Path(learned.model) / "tokenizer.json").read_bytes() == (tiny / "tokenizer.json").read_bytes()
    with pytest.raises(SetupError, match=r"need the weights of 'm'.*not on this machine; pass --model"):
        learn(tiny, 1)
    os.truncate(shutil.copytree(tiny, tmp_path / "vast") / "tokenizer.json", 64 << 20)
    with pytest.raises(SetupError, match="larger than the limit of 63 MiB; pass --model"):
        learn(tmp_path / "vast", 0)
    monkeypatch.setenv("BATON_CACHE_DIR", str(tiny / "config.json"))
    with pytest.raises(SetupError, match=r"cannot keep the workers' tokenizer in .*set BATON_CACHE_DIR"):
        learn(tiny, 0)
