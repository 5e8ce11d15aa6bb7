"""A router that was told no model gets it from a worker: the name, and every file but the weights.

The files travel in the answer, so the router needs neither the worker's disk nor the hub.
"""

import hashlib
import json
import os
from pathlib import Path

import msgspec

from baton.api.http import show_address
from baton.cluster.locate_worker import describe_worker
from baton.cluster.secret import cluster_secret
from baton.cluster.start_stop import StartClock
from baton.config.http_settings import http_settings
from baton.config.image_keys import ImageKeys
from baton.config.schema import Address, ClusterConfig, validate
from baton.config.summary import format_table
from baton.errors import SetupError
from baton.files import cache_folder, write_atomically
from baton.frontend.input_processor import InputSettings
from baton.models.sentence_files import SENTENCE_FILES
from baton.models.vision_config import PROCESSOR_FILES
from baton.protocol.codec import MAX_FRAME_BYTES
from baton.protocol.messages import Described
from baton.text import tiktoken_file
from baton.text.chat_template import TEMPLATE_FILES

_MODEL_FILES = ("config.json", "generation_config.json", *PROCESSOR_FILES, *SENTENCE_FILES)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", tiktoken_file.NAME)
_KEYS = ("tool_parser", "reasoning_parser", "guided_decoding_backend", "generation_config")
_MAX_FILES_BYTES = MAX_FRAME_BYTES - (1 << 20)


def describe_model(settings: InputSettings, templates: dict[str, str]) -> Described:
    """Returns what a `baton serve` tells a router of its model. `templates` are its chat templates, by name."""
    paths = {name: settings.folder / name for name in _MODEL_FILES}
    paths |= {name: settings.tokenizer_folder / name for name in _TOKENIZER_FILES}
    needed = "config.json", tiktoken_file.NAME if paths[tiktoken_file.NAME].exists() else "tokenizer.json"
    paths = {name: path for name, path in paths.items() if name in needed or path.exists()}
    values = settings.tool_parser, settings.reasoning_parser, settings.grammar_backend, settings.generation_config
    keys = dict(zip(_KEYS, values, strict=True))
    images = {"limit_mm_per_prompt": {"image": settings.images.max_images}}
    keys["images"] = json.dumps(images | {"mm_processor_kwargs": settings.images.processor_keys})
    written = {TEMPLATE_FILES[name]: source.encode() for name, source in templates.items()}
    files, problem = {}, None
    try:
        if sum(path.stat().st_size for path in paths.values()) + sum(map(len, written.values())) > _MAX_FILES_BYTES:
            problem = f"they are larger than the limit of {_MAX_FILES_BYTES >> 20} MiB"
        else:
            files = {name: path.read_bytes() for name, path in paths.items()} | written
    except OSError as error:
        problem = f"it cannot read {error.filename}: {error.strerror}"
    return Described(settings.name, str(settings.folder), keys, files, problem, settings.aliases)


def model_source_url(config: ClusterConfig) -> Address | None:
    """Returns the URL to learn the model from: always the first, whichever worker starts first."""
    return next(iter([*config.generation_servers.urls, *config.context_servers.urls]), None)


def learn_model(config: ClusterConfig, clock: StartClock) -> ClusterConfig:
    """Returns `config` with a worker's model filled in. Keys that the router's own file sets are kept."""
    address = model_source_url(config)
    assert address
    name, secret = show_address(*address), cluster_secret(True, config.cluster_secret_file)
    print(f"Waiting for {name} to say which model it serves.", flush=True)
    model = clock.wait_for(name, lambda: describe_worker(*address, secret))
    if model.problem:
        raise SetupError(f"{name} cannot send the files of {model.name!r}: {model.problem}; pass --model")
    folder = _write_to_cache(model.files)
    learned: dict[str, object] = {key: model.keys[key] for key in _KEYS if model.keys.get(key, "auto") != "auto"}
    images = validate(ImageKeys, json.loads(model.keys["images"]), name, set())
    learned |= {key: value for key, value in images if value != ImageKeys.model_fields[key].default}
    learned |= {"served_model_name": [model.name, *model.aliases], "model": str(folder)}
    if any(group.launched for group in config.groups.values()):
        if not os.path.isdir(model.folder):
            raise SetupError(
                f"the workers without urls need the weights of {model.name!r}, and {name} has them in "
                f"{model.folder}, which is not on this machine; pass --model"
            )
        learned |= {"model": model.folder, "tokenizer": str(folder)}
    own = config.model_fields_set.union(*(group.model_fields_set for group in config.groups.values()))
    return config.model_copy(update={key: learned[key] for key in learned.keys() - own})


def _write_to_cache(files: dict[str, bytes]) -> Path:
    """Writes the files to the cache and returns their folder. The grammar helpers reread them at each restart."""
    files = {
        name: files[name] for name in (*_MODEL_FILES, *_TOKENIZER_FILES, *TEMPLATE_FILES.values()) if name in files
    }
    cache = cache_folder() / "learned-models-v1"
    folder = cache / hashlib.sha256(msgspec.msgpack.encode(files)).hexdigest()[:32]
    try:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, content)  # another router may be reading the same files
    except OSError as error:
        raise SetupError(
            f"cannot keep the workers' tokenizer in {cache}: {error.strerror}; set BATON_CACHE_DIR, or pass --model"
        ) from None
    return folder.absolute()


def describe_without_model(config: ClusterConfig, no_effect: set[str]) -> str:
    """Returns `baton check`'s summary of a file that names no model, without asking any worker."""
    address, http = model_source_url(config), http_settings(config)
    assert address
    if config.generation_servers.num_instances == 0:
        raise SetupError("generation_servers.num_instances must be at least 1")
    rows = [("model", f"whichever {show_address(*address)} serves"), ("router", str(http))]
    for role, group in config.groups_by_role.items():
        group.over(config)  # the keys must also hold together
        joined = ", ".join(show_address(*url) for url in group.urls)
        rows.append((role.value, f"joins {joined}" if joined else f"starts {group.launched}"))
    if no_effect:
        rows.append(("note", f"these keys have no effect: {', '.join(sorted(no_effect))}"))
    rows.append(("note", "only the keys were checked; pass --model to check the plan against a model"))
    return format_table(rows)
