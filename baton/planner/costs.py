"""The costs of one worker's steps, and the file that stores them."""

import itertools
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.errors import SetupError, first_line
from baton.files import read_json_object
from baton.models.config import ModelConfig
from baton.protocol.step_costs import StepCosts

VERSION = 1
COSTS_FILE = "costs.json"

_GPUS_A_MACHINE = 8
_LONGEST_SECONDS = 3600
Seconds = Annotated[float, Meta(ge=0, le=_LONGEST_SECONDS)]
Count = Annotated[int, Meta(ge=1, le=1 << 20)]
Share = Annotated[float, Meta(ge=0, le=100)]
# A step's rows, and its time without attention.
Curve = Annotated[
    list[tuple[Count, Annotated[float, Meta(ge=1e-7, le=_LONGEST_SECONDS)]]], Meta(min_length=2, max_length=256)
]


class Steps(Struct, forbid_unknown_fields=True):
    prefill: Curve  # rows of one prompt
    decode: Curve  # rows that each draw a token
    pair_seconds: Seconds  # for each key that a prompt's token attends to
    key_seconds: Seconds  # for each key that a decode reads

    def __post_init__(self) -> None:
        for curve in self.prefill, self.decode:
            if any(a[0] >= b[0] or a[1] > b[1] for a, b in itertools.pairwise(curve)):
                raise ValueError("a curve's rows must rise, and its seconds may not fall")

    def as_costs(self) -> StepCosts:
        return StepCosts(self.prefill, self.decode, self.pair_seconds, self.key_seconds)


class Work(Struct, forbid_unknown_fields=True):
    """CPU seconds of the router or of the load's client."""

    request: Seconds = 0.0
    prompt_token: Seconds = 0.0
    report: Seconds = 0.0  # one step's tokens
    token: Seconds = 0.0


class Crowding(Struct, forbid_unknown_fields=True):
    """The share by which a CPU worker's step is longer while another worker of its machine runs one."""

    prefill: Share = 0.0
    decode: Share = 0.0  # of one stream, which does little but read the weights


class Hardware(Struct, forbid_unknown_fields=True):
    name: str
    device: Literal["cpu", "cuda"]
    cores: Count  # of a machine
    free_bytes: Annotated[int, Meta(ge=1, le=1 << 50)]  # of that machine, or of one GPU
    threads: Count  # of a rank
    ranks: Count  # tensor-parallel


class Costs(Struct, forbid_unknown_fields=True):
    version: int
    source: Literal["measured", "estimate"]
    model: str
    model_id: str
    dtype: str
    kv_dtype: str
    hardware: Hardware
    steps: Steps
    request_seconds: Seconds  # that HTTP and the router add to a first token
    handoff_seconds: Seconds  # beyond the time of its bytes
    transfer_bytes_per_second: Annotated[float, Meta(ge=1, le=1e15)]
    router: Work
    client: Work = msgspec.field(default_factory=Work)
    crowding: Crowding = msgspec.field(default_factory=Crowding)
    quantization: str = ""  # the key's value
    stored_weights: str = ""  # how the checkpoint's own files are quantized

    @property
    def is_on_cpu(self) -> bool:
        return self.hardware.device == "cpu"

    @property
    def worker_keys(self) -> dict[str, Any]:
        """The keys that a worker must be started with for these costs to hold."""
        keys: dict[str, Any] = {"device": self.hardware.device, "dtype": self.dtype}
        keys |= {"quantization": self.quantization} if self.quantization else {}
        keys |= {"num_threads": self.hardware.threads} if self.is_on_cpu else {}
        return keys | {"tensor_parallel_size": self.hardware.ranks}

    @property
    def usual_workers_per_machine(self) -> int:
        ranks = self.hardware.cores // self.hardware.threads if self.is_on_cpu else _GPUS_A_MACHINE
        return max(1, ranks // self.hardware.ranks)

    @property
    def origin(self) -> str:
        if self.source == "estimate":
            return f"ESTIMATE from a roofline for {self.hardware.name}, not a measurement"
        return f"measured on {self.hardware.name}"


def keys_seen(model: ModelConfig, start: int, end: int, by_bytes: bool = False) -> float:
    """Returns how many keys the tokens from `start` to `end` attend to in all, as the mean over the layers.

    A decode is bound by reading the keys, so for that each layer counts `by_bytes` of its KV.
    """

    def under(window: int) -> float:
        first, last = min(start, window), min(end, window)
        return (last - first) * (first + last + 1) / 2 + (end - start - (last - first)) * window

    sliding = model.sliding_share_of_kv if by_bytes else len(model.sliding_layers) / model.layers
    return (1 - sliding) * under(end) + sliding * under(model.window) if sliding else under(end)


def read_costs(path: Path) -> Costs:
    """Reads step costs from a file, or from the folder that holds it."""
    path = path / COSTS_FILE if path.is_dir() else path
    if "steps" not in (fields := read_json_object(path)):
        raise SetupError(f"{path} holds no step costs; `baton bench -c FILE --step_costs` writes them")
    if fields.get("version") != VERSION:
        raise SetupError(f"{path} has version {fields.get('version')!r}, not {VERSION}; measure the costs again")
    try:
        return msgspec.convert(fields, Costs)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}: {first_line(error)}") from None
