"""From a hub id or a folder to files on disk."""

import os
from pathlib import Path

from baton.errors import SetupError, first_line
from baton.files import read_json_object
from baton.models.config import read_model_config

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]
_SINGLE_FILE = "model.safetensors"


def locate_model(model: str, with_weights: bool = True) -> Path:
    """A model already in the hub's cache is used as it is, so a restart needs no network and keeps its bits."""
    folder = Path(os.path.expanduser(model))
    if not os.path.isdir(folder):
        if os.path.exists(folder) or model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise SetupError(f"model {model!r} is not a folder")
        folder = _from_hub(model, with_weights)
    if with_weights and (missing := [path for path in weight_files(folder) if not path.is_file()]):
        raise SetupError(f"model {model!r} has no {missing[0].name}; weights must be in the safetensors format")
    return folder.absolute()


def weight_files(folder: Path) -> list[Path]:
    index = read_json_object(folder / "model.safetensors.index.json", optional=True).get("weight_map")
    names = sorted(set(map(str, index.values()))) if isinstance(index, dict) else [_SINGLE_FILE]
    return [folder / name for name in names]


def _from_hub(model: str, with_weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "config.json")
        if isinstance(cached, str):
            folder = Path(cached).parent
            needed = [folder / "tokenizer.json", folder / "tokenizer_config.json"]
            if all(path.is_file() for path in needed + (weight_files(folder) if with_weights else [])):
                return folder
        folder = Path(snapshot_download(model, allow_patterns=_SMALL_FILES))
        read_model_config(folder)  # refuse an unsupported model before fetching its weights
        if with_weights:
            snapshot_download(model, revision=folder.name, allow_patterns=[path.name for path in weight_files(folder)])
        return folder
    except errors.GatedRepoError:
        raise SetupError(f"model {model!r} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(f"model {model!r} is neither a folder nor a model on the Hugging Face hub") from None
    except SetupError:
        raise
    except Exception as error:  # the hub passes on whatever its HTTP client raises
        raise SetupError(
            f"model {model!r} is not a folder, and the hub did not supply it: {first_line(error)}"
        ) from None
