"""Makes a checkpoint out of tensors in memory, so that they take the same way to every rank as one from a file."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from baton.errors import RequestError
from baton.models.config import ModelConfig
from baton.models.weights.files import files_stamp, reader_for, weight_files
from baton.models.weights.readers import safetensors as safetensors_reader
from baton.models.weights.stacked_experts import unstacked

NamedTensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
_HEAD = "lm_head.weight"
_OWN_FILE = "~given.safetensors"  # files are read in the order of their names, and the last one's tensors win


class Overlay:
    """A temporary folder with the given tensors, and links to the files of the checkpoint that has the others."""

    folder: Path

    def __init__(self, given: NamedTensors, base: Path, base_stamp: object, earlier: "Overlay | None") -> None:
        """`earlier` is the overlay that is being served. The base's files are left out once they have changed."""
        tensors = _on_host(given)
        self.names = set(tensors)
        if reader_for(base) is not safetensors_reader:
            raise RequestError("named tensors can replace only those of a safetensors checkpoint; give a path")
        if earlier:
            with safetensors.safe_open(earlier.folder / _OWN_FILE, "pt") as file:
                tensors |= {name: file.get_tensor(name) for name in {*file.keys()} - self.names}
        self._directory = tempfile.TemporaryDirectory(prefix="baton-weights-")
        self.folder = Path(self._directory.name)
        is_intact = all(path.is_file() for path in weight_files(base)) and files_stamp(base) == base_stamp
        linked = {
            f"{number:05}.safetensors": path for number, path in enumerate(weight_files(base) if is_intact else ())
        }
        settings = (earlier.folder if earlier else base).glob("*.json")
        for path in settings:
            if path.name.endswith("config.json"):
                (self.folder / path.name).write_bytes(path.read_bytes())
        for name, path in linked.items():
            (self.folder / name).symlink_to(path.resolve())
        safetensors.torch.save_file(tensors, self.folder / _OWN_FILE)
        index = {"weight_map": {name: name for name in (*linked, _OWN_FILE)}}
        (self.folder / safetensors_reader.INDEX_FILE).write_text(json.dumps(index))

    def check_all_read(self, read: set[str], model: ModelConfig) -> None:
        """Refuses a name that loading did not ask for, since a mistyped one would leave the old tensor in place."""
        experts = model.experts.rule.experts if model.experts else 0
        own = unstacked(model.family.weight_names.renamed(dict.fromkeys(self.names, torch.Tensor)), experts)
        if model.tied_embeddings and (tied := {f"{model.build_model().embedding_name}.weight", _HEAD}) <= own.keys():
            stored = model.family.weight_names.renamed({name: name for name in self.names})
            with safetensors.safe_open(self.folder / _OWN_FILE, "pt") as file:
                if not torch.equal(*(file.get_tensor(stored[name]) for name in tied)):
                    raise RequestError(
                        f"the weights were not changed: {_HEAD} differs from the embeddings it is tied to"
                    )
            del own[_HEAD]
        if unread := sorted(own.keys() - read):
            raise RequestError(f"the weights were not changed: the model has no tensor {unread[0][:200]!r}")

    def close(self) -> None:
        self._directory.cleanup()


def _on_host(given: Any) -> dict[str, torch.Tensor]:
    try:
        tensors = dict(given)
    except (TypeError, ValueError):
        tensors = {}
    if not tensors or not all(isinstance(k, str) and isinstance(v, torch.Tensor) for k, v in tensors.items()):
        raise RequestError("weights must be a path, or names with their tensors, as in a state_dict")
    # Copies, since safetensors refuses tensors that share memory, as tied embeddings do.
    return {name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()}
