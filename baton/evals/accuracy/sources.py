"""Downloads each public set from its home into a cache that is laid out like `--data_dir`."""

import asyncio
import io
import json
import os
import re
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import aiohttp

from baton.errors import SetupError, first_line
from baton.evals.output import progress
from baton.files import cache_folder

MAX_DOWNLOAD_BYTES = 1 << 30
_SILENCE_SECONDS = 30
_GSM8K = "raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data"
_PIQA = "yonatanbisk.com/piqa/data"
_HUB = "huggingface.co/datasets"

Files = Iterator[tuple[str, bytes]]


def cached_set(name: str) -> Path:
    """The folder of a public set, downloaded if need be. The folder appears whole or not at all."""
    folder = cache_folder() / "data-v1" / name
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
    url = f"{mirror.rstrip('/')}/{place}" if mirror else f"https://{place}"
    try:
        return asyncio.run(_download(url))
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise SetupError(
            f"cannot download {url} ({first_line(error)}); give --data_dir, or use --tasks smoke, which needs no data"
        ) from None


async def _download(url: str) -> bytes:
    content, timeout = bytearray(), aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    # trust_env takes proxies from the environment. The hub redirects to a signed URL, which requoting would break.
    async with (
        aiohttp.ClientSession(timeout=timeout, trust_env=True, requote_redirect_url=False) as session,
        session.get(url, headers={"Accept-Encoding": "identity"}, raise_for_status=True) as response,
    ):
        with progress(url.rpartition("/")[2], response.content_length or 0, "B") as bar:
            bar.unit_scale = True
            async for part in response.content.iter_any():
                content += part
                bar.update(len(part))
                if len(content) > MAX_DOWNLOAD_BYTES:
                    raise ValueError(f"it is larger than the limit of {MAX_DOWNLOAD_BYTES >> 20} MiB")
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
    """MMLU's dev and test files. No name in the archive is used as a path unless it has the expected form."""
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
    kept = [{key: row[key] for key in ("prompt", "schema", "completion")} for row in rows]
    yield "json_mode_eval.jsonl", _as_jsonl(kept)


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
