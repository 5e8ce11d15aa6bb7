"""Reads the sentence-transformers files that say how an encoder's output is pooled or scored."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.errors import SetupError, first_line
from baton.files import read_json_object, read_text

MODULES_FILE = "modules.json"
_MODEL_FILE, _TRANSFORMER_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
SENTENCE_FILES = [MODULES_FILE, _MODEL_FILE, _TRANSFORMER_FILE, "1_Pooling/config.json"]
_MAX_MODULES_BYTES = 1 << 20
# Each mode by its older key, in the order in which the results of several are joined.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    """How an input becomes one vector. The defaults are sentence-transformers', for a model with none of its files."""

    modes: tuple[str, ...] = ("mean",)
    normalizes: bool = False
    lowers_case: bool = False
    prompt: str = ""  # put before every text


def read_pooling(folder: Path) -> Pooling:
    if not (path := folder / MODULES_FILE).exists():
        return Pooling()
    modules = _read_modules(path)
    if (kinds := [kind for kind, _ in modules]) not in (
        ["Transformer", "Pooling"],
        ["Transformer", "Pooling", "Normalize"],
    ):
        raise SetupError(
            f"{path}: the modules {', '.join(kinds)} are not supported; supported: Transformer, Pooling, Normalize"
        )
    if modules[0][1]:
        raise SetupError(f"{path}: the Transformer module must be in the model's own folder")
    pooling = read_json_object(pooling_path := folder / modules[1][1] / "config.json")
    named = pooling.get("pooling_mode") or [mode for key, mode in _MODES.items() if pooling.get(key)] or "mean"
    modes = tuple(named) if isinstance(named, list) else (named,)
    if not all(mode in _MODES.values() for mode in modes) or len(modes) > len(_MODES):
        raise SetupError(f"{pooling_path}: {named!r} is not supported; supported: {', '.join(_MODES.values())}")
    prompt = _default_prompt(folder / _MODEL_FILE)
    if prompt and not pooling.get("include_prompt", True):
        raise SetupError(f"{pooling_path}: leaving the default prompt out of the pooling is not supported")
    lowers_case = bool(read_json_object(folder / _TRANSFORMER_FILE, optional=True).get("do_lower_case"))
    return Pooling(modes, "Normalize" in kinds, lowers_case, prompt)


def read_input_limit(folder: Path, at_most: int) -> int:
    for file, key in ((_TRANSFORMER_FILE, "max_seq_length"), ("tokenizer_config.json", "model_max_length")):
        if type(limit := read_json_object(folder / file, optional=True).get(key)) is int and limit > 0:
            return min(limit, at_most)
    return at_most


def read_score_squashing(config: dict[str, Any], folder: Path) -> bool:
    """Returns whether a cross-encoder's score goes through a sigmoid."""
    section = config.get("sentence_transformers")
    named = (
        read_json_object(folder / _MODEL_FILE, optional=True).get("activation_fn")
        or (isinstance(section, dict) and section.get("activation_fn"))
        or config.get("sbert_ce_default_activation_function")
    )
    if (name := str(named or "Sigmoid").rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise SetupError(f"the score activation {name!r} is not supported; supported: Sigmoid, Identity ({folder})")
    return name == "Sigmoid"


def _read_modules(path: Path) -> list[tuple[str, str]]:
    """Returns the class name and the folder of each module."""
    try:
        listed = json.loads(read_text(path, _MAX_MODULES_BYTES))
        modules = [(module["type"].rpartition(".")[2], module["path"]) for module in listed]
        if all(re.fullmatch(r"[\w-]*", place) for _, place in modules):
            return modules
        problem = "a path is not the name of a folder"
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError) as error:
        problem = first_line(error)
    raise SetupError(f"{path} must list modules, each with a type and a path: {problem}")


def _default_prompt(path: Path) -> str:
    settings = read_json_object(path, optional=True)
    if not (name := settings.get("default_prompt_name")):
        return ""
    prompts = settings.get("prompts")
    if not (isinstance(prompts, dict) and isinstance(prompt := prompts.get(str(name)), str)):
        raise SetupError(f"{path}: default_prompt_name {name!r} is not among its prompts")
    return prompt
