"""A new kind of weight file is one module in `readers/`."""

import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from baton.errors import SetupError
from baton.models.locate import locate_model
from baton.models.weights import readers
from tests.support.in_process import last_logits, load_executor
from tests.support.tiny_model import write_tiny_model

NPZ_READER = """
import numpy as np

def files(folder):
    return sorted(folder.glob("*.npz"))

def list_tensors(path):
    return {name: (array.dtype.name, array.size) for name, array in np.load(path).items()}

def read_tensor(path, name):
    import torch
    return torch.from_numpy(np.load(path)[name])
"""


def test_a_throwaway_reader_loads_the_same_model(tmp_path, monkeypatch):
    folder = write_tiny_model(tmp_path / "model", dtype="float16")
    original = load_executor(folder)
    np.savez(folder / "weights.npz", **load_file(folder / "model.safetensors"))
    (folder / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=r"has no model\.safetensors"):
        locate_model(str(folder))

    (tmp_path / "npz.py").write_text(NPZ_READER)
    monkeypatch.setattr(readers, "__path__", [*readers.__path__, str(tmp_path)])
    try:
        runner = load_executor(locate_model(str(folder)))
    finally:
        sys.modules.pop(f"{readers.__name__}.npz", None)
    assert runner.numerics_id == original.numerics_id
    assert torch.equal(last_logits(runner, [5, 6, 7]), last_logits(original, [5, 6, 7]))
