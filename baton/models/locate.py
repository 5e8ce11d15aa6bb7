"""Finds the files of a model, given a folder or a hub id, and downloads those that are missing."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from baton.errors import SetupError, first_line
from baton.files import expand_home, read_json_object
from baton.models.config import find_family, read_model_config
from baton.models.gguf import choice
from baton.models.quantization import GPTQ_FILE, MODELOPT_FILE
from baton.models.sentence_files import MODULES_FILE, SENTENCE_FILES
from baton.models.vision_config import PROCESSOR_FILES
from baton.models.weights.files import PICKLED_FILE, weight_files
from baton.models.weights.readers.safetensors import INDEX_FILE
from baton.text import tiktoken_file
from baton.text.chat_template import TEMPLATE_FILES

_TEMPLATE_FILES = [*TEMPLATE_FILES.values(), "chat_template.json"]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", *_TEMPLATE_FILES]
_MODEL_FILES = ["config.json", INDEX_FILE, GPTQ_FILE, MODELOPT_FILE, *_TOKENIZER_FILES]
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
_DOWNLOADS_AT_ONCE = 8
_PROBE_SECONDS = 3


def locate_model(
    model: str, with_weights: bool = True, revision: str | None = None, with_tokenizer: bool = True
) -> Path:
    """Returns the model's folder. A cached model is used as it is, so a restart needs no network and keeps its bits."""
    if path := _locate_gguf(model, revision):
        from baton.models.gguf.folder import folder_of  # its library takes a while to import

        return folder_of(path, with_tokenizer)
    folder = _locate("model", model, revision, _MODEL_FILES, ["config.json", *_TOKENIZER_FILES[:2]])
    if not _as_folder("model", model):
        _fetch_usage_files(model, folder)
        if not (folder / _TOKENIZER_FILES[0]).exists():
            _download("model", model, folder, [tiktoken_file.NAME])
    if with_weights and not all(path.is_file() for path in weight_files(folder)) and not _as_folder("model", model):
        read_model_config(folder)  # refuse an unsupported model before fetching its weights
        _download("model", model, folder, [INDEX_FILE])
        _download("model", model, folder, [path.name for path in weight_files(folder)])
    if with_weights and (missing := [path for path in weight_files(folder) if not path.is_file()]):
        raise SetupError(
            f"model {model!r} has no {missing[0].name}; weights must be in the safetensors format{_gguf_hint(model)}"
        )
    return folder


def locate_tokenizer(name: str) -> Path:
    if Path(name).name == _TOKENIZER_FILES[0]:
        name = os.path.dirname(name) or "."
    elif name.lower().endswith(".gguf") or (":" in name and not os.path.exists(expand_home(name))):
        return locate_model(name)
    return _locate("tokenizer", name, None, _TOKENIZER_FILES, _TOKENIZER_FILES[:2])


def locate_adapter(name: str, kind: str = "prompt adapter") -> Path:
    return _locate(kind, name, None, ADAPTER_FILES, ADAPTER_FILES)


def locate_draft_head(name: str, with_weights: bool) -> Path:
    folder = _locate("draft head", name, None, ["config.json", INDEX_FILE], ["config.json"])
    formats = [weight_files(folder), [folder / PICKLED_FILE]]

    def is_whole() -> bool:
        return any(all(path.is_file() for path in files) for files in formats)

    for files in formats if with_weights and not _as_folder("draft head", name) else ():
        if not is_whole():
            _download("draft head", name, folder, [path.name for path in files])
    if with_weights and not is_whole():
        raise SetupError(f"draft head {name!r} has neither {formats[0][0].name} nor {PICKLED_FILE}")
    return folder


def _locate_gguf(model: str, revision: str | None) -> Path | None:
    """Returns the GGUF file that `model` stands for: a file, `FOLDER:TAG`, `REPO:TAG`, or a folder of no others."""
    path, (source, _, tag) = expand_home(model), model.rpartition(":")
    if os.path.exists(path) or not source:
        source, tag = model, ""
    if not os.path.exists(path := expand_home(source)):
        if source.lower().endswith(".gguf"):
            raise SetupError(f"model {model!r} does not exist; for a file on the hub, write REPO:FILE")
        return _download_gguf(source, tag, revision) if tag and not _as_folder("model", source) else None
    if path.is_dir():
        names = [str(each.relative_to(path)) for pattern in ("*", "*/*") for each in path.glob(pattern)]
        if not tag and (any(path.glob("*.safetensors")) or not choice.models_among(names)):
            return None
        path /= choice.choose(source, names, tag)
    elif tag:
        raise SetupError(f"model {source!r} is one file, so {tag!r} has nothing to choose among")
    if revision:
        raise SetupError(f"a revision picks a version on the hub, and model {model!r} is on this machine")
    return path


def _gguf_hint(model: str) -> str:
    return f"; if it holds GGUF files, name one, as in {model}:Q4_K_M"


def _download_gguf(repo: str, tag: str, revision: str | None) -> Path:
    from huggingface_hub import constants, hf_hub_download, list_repo_files, try_to_load_from_cache

    from baton.models.gguf.header import split_names

    with _hub_errors("model", repo, revision):
        snapshots = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots")
        seen = {"/".join(path.relative_to(snapshots).parts[1:]) for path in snapshots.glob("*/**/*")}
        cached = {name: try_to_load_from_cache(repo, name, revision=revision) for name in choice.matching(seen, tag)}
        if len(found := {name: path for name, path in cached.items() if isinstance(path, str)}) == 1:
            ((name, first),) = found.items()
        else:
            is_named = tag.lower().endswith(".gguf")  # which also works on a mirror that lists no files
            name = tag if is_named else choice.choose(repo, list_repo_files(repo, revision=revision), tag)
            first = hf_hub_download(repo, name, revision=revision)
    _download("model", repo, Path(first).parents[name.count("/")], split_names(name))
    return Path(first)


def _fetch_usage_files(model: str, folder: Path) -> None:
    """Fetches the files that say how to use the model. Were one missing, answers would be wrong with no error."""
    family = find_family(read_json_object(folder / "config.json"))
    if not family or family.product == "text":
        _download("model", model, folder, ["generation_config.json"])
        if family and family.read_vision:
            _download_if_reachable("model", model, folder, list(PROCESSOR_FILES))  # without them, images are refused
    elif family.product == "scores":
        _download_if_reachable("model", model, folder, SENTENCE_FILES)  # its config.json says how to score
    else:
        _download("model", model, folder, [MODULES_FILE])
        if (folder / MODULES_FILE).exists():
            _download("model", model, folder, SENTENCE_FILES)


def _locate(kind: str, name: str, revision: str | None, files: list[str], needed: list[str]) -> Path:
    """Returns the folder or cached snapshot of `name`, with every one of `files` that the repository has.

    Another program may have cached only some. If the hub is out of reach, the `needed` ones are enough.
    """
    if folder := _as_folder(kind, name):
        if revision:
            raise SetupError(f"a revision picks a version on the hub, and {kind} {name!r} is a folder")
        return folder
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    with _hub_errors(kind, name, revision):
        cached = try_to_load_from_cache(name, needed[0], revision=revision)
        try:
            first = cached if isinstance(cached, str) else hf_hub_download(name, needed[0], revision=revision)
        except errors.RemoteEntryNotFoundError:
            hint = _gguf_hint(name) if kind == "model" else ""
            raise SetupError(f"{kind} {name!r} has no {needed[0]}{hint}") from None
    snapshot = Path(first).parent
    if all((snapshot / file).is_file() for file in needed):
        _download_if_reachable(kind, name, snapshot, files)
    else:
        # The needed ones come last, so that a download cut short is not taken for a whole one.
        _download(kind, name, snapshot, [file for file in files if file not in needed])
        _download(kind, name, snapshot, needed)
    return snapshot


def _download_if_reachable(kind: str, name: str, snapshot: Path, files: list[str]) -> None:
    """Downloads `files` if the hub answers a quick probe. Without the probe, a download retries for half a minute."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if _unknown(name, snapshot, files):
        cached = next(path.name for path in snapshot.iterdir() if path.is_file())
        try:
            get_hf_file_metadata(hf_hub_url(name, cached, revision=snapshot.name), timeout=_PROBE_SECONDS)
        except Exception:  # the hub passes on whatever its HTTP client raises
            return
        _download(kind, name, snapshot, files)


def _unknown(name: str, snapshot: Path, files: Iterable[str]) -> list[str]:
    """Returns the files that the cache neither has nor knows to be absent."""
    from huggingface_hub import try_to_load_from_cache

    return [file for file in files if try_to_load_from_cache(name, file, revision=snapshot.name) is None]


def _as_folder(kind: str, name: str) -> Path | None:
    folder = os.path.expanduser(name)
    if os.path.isdir(folder):
        return Path(folder).absolute()
    if os.path.exists(folder) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise SetupError(f"{kind} {name!r} is not a folder")
    return None


def _download(kind: str, name: str, snapshot: Path, files: Iterable[str]) -> None:
    """Adds to a snapshot those of `files` that its commit has. The cache remembers which it has not.

    Files are asked for by name, since a mirror may serve a repository's files and not its listing.
    """
    from huggingface_hub import errors, hf_hub_download

    def download(file: str) -> None:
        try:
            hf_hub_download(name, file, revision=snapshot.name)
        except errors.RemoteEntryNotFoundError:
            pass
        except errors.LocalEntryNotFoundError as error:
            # A mirror's 404 may lack the hub's own header, and then the library does not take note of it.
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) != 404:
                why = first_line(error.__cause__ or error)
                raise SetupError(
                    f"{kind} {name!r}: the cache has no {file}, and the hub did not supply it: {why}; "
                    f"if there is no such file, name the folder {snapshot} instead"
                ) from None
            _remember_absent(snapshot, file)

    unknown = _unknown(name, snapshot, files)
    pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
    try:
        with _hub_errors(kind, name, snapshot.name):
            list(pool.map(download, unknown))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _remember_absent(snapshot: Path, file: str) -> None:
    mark = snapshot.parents[1] / ".no_exist" / snapshot.name / file
    with contextlib.suppress(OSError):  # a read-only cache asks again
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


@contextlib.contextmanager
def _hub_errors(kind: str, name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except SetupError:
        raise
    except errors.GatedRepoError:
        raise SetupError(f"{kind} {name!r} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise SetupError(f"{kind} {name!r} has no revision {revision!r}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(f"{kind} {name!r} is neither a folder nor on the Hugging Face hub") from None
    except Exception as error:  # the hub passes on whatever its HTTP client raises
        problem = first_line(error)
        raise SetupError(f"{kind} {name!r} is not a folder, and the hub did not supply it: {problem}") from None
