"""Tables of virtual-token embeddings, from a request or a PEFT adapter. Only safetensors is read, never pickle."""

import base64
from pathlib import Path

import numpy as np
import safetensors

from baton.errors import RequestError, SetupError, first_line
from baton.files import read_json_object
from baton.models.locate import ADAPTER_FILES
from baton.protocol.request import PromptTable

MAX_TABLE_BYTES = 48 << 20  # in fp32; a request has to fit in one frame
_PARAM = "prompt_embedding_table"
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def table_from_array(values: np.ndarray, width: int) -> PromptTable:
    """Checks an fp32 array of [rows, width], and returns it as a prompt table."""
    if values.ndim != 2 or values.shape[1] != width or not len(values):
        raise RequestError(f"a prompt table must have the shape [rows, {width}], not {list(values.shape)}", _PARAM)
    if values.nbytes > MAX_TABLE_BYTES:
        raise RequestError(f"the prompt table is larger than the limit of {MAX_TABLE_BYTES >> 20} MiB in fp32", _PARAM)
    if not (is_finite := np.isfinite(values).all(1)).all():
        raise RequestError(f"row {is_finite.argmin()} of the prompt table holds a value that is not finite", _PARAM)
    return PromptTable(len(values), values.tobytes())


def table_from_base64(text: str, width: int) -> PromptTable:
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise RequestError(f"{_PARAM} must be a safetensors file in base64", _PARAM) from None
    return _table_from_safetensors(data, width)


def read_adapter(name: str, folder: Path, width: int) -> PromptTable:
    config, weights = (folder / file for file in ADAPTER_FILES)
    if (kind := read_json_object(config).get("peft_type")) != "PROMPT_TUNING":
        raise SetupError(f"prompt adapter {name!r} is of type {kind!r}; supported: PROMPT_TUNING")
    try:
        with weights.open("rb") as file:
            return _table_from_safetensors(file.read(2 * MAX_TABLE_BYTES), width)
    except OSError as error:
        raise SetupError(f"prompt adapter {name!r}: cannot read {weights}: {error.strerror}") from None
    except RequestError as error:
        raise SetupError(f"prompt adapter {name!r}: {error}") from None


def _table_from_safetensors(data: bytes, width: int) -> PromptTable:
    try:
        tensors = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        raise RequestError(f"the prompt table is not a safetensors file: {first_line(error)}", _PARAM) from None
    if len(tensors) != 1:
        raise RequestError(f"a prompt table's file must hold one tensor, not {len(tensors)}", _PARAM)
    tensor = tensors[0][1]
    if tensor["dtype"] not in _STORED_AS:
        raise RequestError(f"a prompt table must be bf16, fp16 or fp32, not {tensor['dtype']}", _PARAM)
    values = np.frombuffer(tensor["data"], _STORED_AS[tensor["dtype"]])
    if tensor["dtype"] == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if len(tensor["shape"]) != 2 or not len(values):  # NumPy could not even hold some of these shapes
        raise RequestError(f"a prompt table must have the shape [rows, {width}], not {tensor['shape'][:8]}", _PARAM)
    return table_from_array(values.astype(np.float32).reshape(tensor["shape"]), width)
