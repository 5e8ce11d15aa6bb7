"""The parts of the check, most valuable first, and the options that they share. It imports no other package."""

from dataclasses import dataclass
from typing import NamedTuple

from baton.errors import SetupError
from baton.runner.settings import is_interpreted

SHAPES = "llama-8b", "tiny"
DTYPES = "bfloat16", "float16", "float32"
REPORT_FILE = "baton-gpu-report.json"
_CARD_BUDGET_SECONDS, _INTERPRETER_BUDGET_SECONDS = 600, 3600
_SERVING = "click", "msgspec", "psutil", "pydantic", "safetensors", "starlette", "tokenizers", "uvicorn", "yaml", "zmq"

HELP = {
    "shape": "Published models' widths, or tiny ones. Default: llama-8b, or tiny under TRITON_INTERPRET=1.",
    "dtype": "Of the weights. Default: bfloat16.",
    "gpu": "The card, among the visible ones. Default: 0.",
    "layers": "Of the timed model. Default: as many of its 32 as fit the card.",
    "checks_only": "Time nothing.",
    "only": "Run this part, or those whose names begin so. May be repeated.",
    "budget": "Seconds for the whole run. Default: 600, or 3600 under TRITON_INTERPRET=1.",
    "jobs": "Most parts at once. Default: one for every two cores, as far as memory allows.",
    "report": f"The file to write. Default: {REPORT_FILE}.",
}


class Finding(NamedTuple):
    """One result of a part. `passes` is None for a measurement, which has no verdict."""

    name: str
    text: str
    passes: bool | None = None
    figures: dict[str, object] | None = None


@dataclass(frozen=True)
class Part:
    name: str
    function: str  # module:name. It takes a `Context` and then `args`, and yields findings
    args: tuple[str, ...] = ()
    gib: int = 5  # about how much of the card it takes
    needs: tuple[str, ...] = ()  # modules beyond torch, Triton and NumPy
    after: str = ""  # a part that must end first
    is_timed: bool = False  # it then has the card and the host to itself


def _part(name: str, function: str, *args: str, **fields: object) -> Part:
    return Part(name, f"baton.gpu_check.{function}", args, **fields)  # type: ignore[arg-type]


def _served(layout: str, *needs: str) -> Part:
    return _part(f"serve-{layout}", "serving:check_layout", layout, needs=_SERVING + needs, after="serve-plain")


CARD = _part("card", "card:describe")
PARTS = (
    _part("dense", "decoders:check_dense", gib=14),
    _part("serve-plain", "serving:record_plain_answers", needs=_SERVING),
    _served("nixl", "nixl"),
    _served("zmq"),
    _served("ranks"),
    _part("sampling", "sampling:check"),
    _part("formats-float", "formats:check", "bfloat16", "float16", "float32", "joined"),
    _part("formats-fp8-fp4", "formats:check", "fp8", "fp8_block", "nvfp4", "mxfp4"),
    _part("formats-awq-gptq", "formats:check", "awq", "gptq", "int8"),
    _part("experts-windows-sinks", "decoders:check_cases", "gpt-oss"),
    _part("kv-8-bit", "decoders:check_cases", "int8 KV", "fp8 KV"),
    _part("formats-gguf", "formats:check", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"),
    _part("formats-gguf-k", "formats:check", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"),
    _part("lora", "formats:check", "lora"),
    _part("recurrent-delta", "decoders:check_cases", "Qwen3.5"),
    _part("latent-attention", "decoders:check_cases", "DeepSeek-V3"),
    _part("drafts-eagle", "drafts:check_eagle"),
    _part("drafts-mtp", "drafts:check_mtp", needs=("safetensors",)),
    _part("shared-kv", "decoders:check_cases", "Gemma 4"),
    _part("recurrent-mamba", "decoders:check_cases", "Granite 4"),
    _part("encoders", "encoders:check", "BERT", "T5"),
    _part("vision", "vision:check", "Qwen3.5", "Gemma 3"),
    _part("speed-dense", "speed:time_dense", is_timed=True),
    _part("speed-formats", "speed:time_formats", is_timed=True),
    _part("speed-families", "speed:time_families", is_timed=True),
)


@dataclass(frozen=True)
class Options:
    """The flags. `HELP` describes them, and None takes the default that it names."""

    shape: str | None = None
    dtype: str = "bfloat16"
    gpu: int = 0
    layers: int | None = None
    checks_only: bool = False
    only: tuple[str, ...] = ()
    budget: int | None = None
    jobs: int | None = None
    report: str = REPORT_FILE

    def __post_init__(self) -> None:
        for name, least in ("gpu", 0), ("layers", 1), ("budget", 1), ("jobs", 1):
            if (value := getattr(self, name)) is not None and value < least:
                raise SetupError(f"--{name} must be at least {least}, not {value}")

    @property
    def is_tiny(self) -> bool:
        return self.shape == "tiny" if self.shape else is_interpreted()

    @property
    def budget_seconds(self) -> int:
        return self.budget or (_INTERPRETER_BUDGET_SECONDS if is_interpreted() else _CARD_BUDGET_SECONDS)

    def choose(self, parts: tuple[Part, ...]) -> list[Part]:
        """Returns the parts that the flags ask for, with those that they come after."""
        for prefix in self.only:
            if not (named := [part for part in parts if part.name.startswith(prefix)]):
                raise SetupError(f"--only {prefix} names no part; there are {', '.join(part.name for part in parts)}")
            if self.checks_only and all(part.is_timed for part in named):
                raise SetupError(f"--only {prefix} names only timed parts, which --checks_only leaves out")
        parts = tuple(part for part in parts if not (self.checks_only and part.is_timed))
        asked = [part for part in parts if part.name.startswith(tuple(self.only) or "")]
        return [part for part in parts if part in asked or any(each.after == part.name for each in asked)]
