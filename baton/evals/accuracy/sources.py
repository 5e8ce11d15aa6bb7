"""Downloads each public set from its home into a cache that is laid out like `--data_dir`."""

import http.client
import io
import json
import os
import re
import tarfile
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from baton.errors import SetupError, first_line
from baton.evals.output import progress

MAX_DOWNLOAD_BYTES = 1 << 30
_SILENCE_SECONDS = 30
_GSM8K = "raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data"
_PIQA = "yonatanbisk.com/piqa/data"
_HUB = "huggingface.co/datasets"

Files = Iterator[tuple[str, bytes]]


def cached_set(name: str) -> Path:
    """A set's folder appears whole or not at all."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("BATON_CACHE_DIR") or user_cache / "baton") / "data-v1" / name
    if folder.is_dir():
        return folder
    try:
        files = dict(_SETS[name]())
    except (ValueError, LookupError, TypeError, EOFError, tarfile.TarError) as error:
        raise SetupError(f"the download of {name} is not what was expected: {first_line(error)}") from None
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            for relative, content in files.items():
                (path := Path(scratch, name, relative)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            Path(scratch, name).rename(folder)
    except OSError as error:
        if not folder.is_dir():  # or another run was first
            raise SetupError(f"cannot cache {name} in {folder} ({error.strerror}); set BATON_CACHE_DIR") from None
    return folder


def _fetch(place: str) -> bytes:
    mirror = os.environ.get("BATON_DATA_MIRROR")
    url, content = f"{mirror.rstrip('/')}/{place}" if mirror else f"https://{place}", bytearray()
    try:
        with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response:
            size = int(response.headers.get("Content-Length") or 0)
            with progress(place.rpartition("/")[2], size, "B") as bar:
                bar.unit_scale = True
                while part := response.read(1 << 20):
                    content += part
                    bar.update(len(part))
                    if len(content) > MAX_DOWNLOAD_BYTES:
                        raise ValueError(f"it is larger than the limit of {MAX_DOWNLOAD_BYTES >> 20} MiB")
            if len(content) < size:
                raise ValueError("it was cut short")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise SetupError(
            f"cannot download {url} ({first_line(error)}); give --data_dir, or use --tasks smoke, which needs no data"
        ) from None
    return bytes(content)


def _json_lines(place: str) -> list[Any]:
    return [json.loads(line) for line in _fetch(place).splitlines() if line.strip()]


def _parquet(place: str) -> list[dict[str, Any]]:
    import pyarrow.parquet  # large, and needed once

    return pyarrow.parquet.ParquetFile(io.BytesIO(_fetch(place))).read(use_threads=False).to_pylist()


def _as_jsonl(rows: list[Any]) -> bytes:
    if not rows:
        raise ValueError("it has no rows")
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def _gsm8k() -> Files:
    yield "test.jsonl", _as_jsonl(_json_lines(f"{_GSM8K}/test.jsonl"))
    yield "train_first100.jsonl", _as_jsonl(_json_lines(f"{_GSM8K}/train.jsonl")[:100])


def _mmlu() -> Files:
    """No name in the archive is used as a path unless it has the expected form."""
    with tarfile.open(fileobj=io.BytesIO(_fetch(f"{_HUB}/cais/mmlu/resolve/main/data.tar")), mode="r:") as archive:
        form = re.compile(r"(?:\./)?data/((dev|test)/\w+_\2\.csv)")
        members = {named[1]: each for each in archive if each.isfile() and (named := form.fullmatch(each.name))}
        if not members:
            raise ValueError("it has no data/test folder")
        for name, member in members.items():
            if content := archive.extractfile(member):
                yield name, content.read()


def _json_mode() -> Files:
    rows = _parquet(f"{_HUB}/NousResearch/json-mode-eval/resolve/main/data/train-00000-of-00001.parquet")
    yield (
        "json_mode_eval.jsonl",
        _as_jsonl([{key: row[key] for key in ("prompt", "schema", "completion")} for row in rows]),
    )


def _piqa() -> Files:
    pairs = zip(_json_lines(f"{_PIQA}/valid.jsonl"), _json_lines(f"{_PIQA}/valid-labels.lst"), strict=True)
    yield "valid.jsonl", _as_jsonl([{**row, "label": label} for row, label in pairs])


def _wikitext() -> Files:
    rows = _parquet(f"{_HUB}/Salesforce/wikitext/resolve/main/wikitext-2-raw-v1/test-00000-of-00001.parquet")
    yield "wiki.test.raw", "".join(row["text"] for row in rows).encode()


_SETS: dict[str, Callable[[], Files]] = {
    "gsm8k": _gsm8k,
    "mmlu": _mmlu,
    "json_mode_eval": _json_mode,
    "piqa": _piqa,
    "wikitext2": _wikitext,
}
