"""The keys of a cluster's file, with their types, limits and defaults. The names are `trtllm-serve`'s."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, ValidationInfo, model_validator

from baton.batches.settings import BatchSettings
from baton.config import trtllm_keys
from baton.config.image_keys import ImageKeys
from baton.config.key_errors import describe_error
from baton.config.launch_keys import NetworkKeys, RayConfig
from baton.config.lora_keys import LoraConfig, LoraModules
from baton.config.operator_keys import AutoscalingConfig, DebugConfig, ObservingKeys, SloConfig
from baton.config.sections import (
    AS_LIST,
    AS_NAME,
    Bytes,
    Count,
    Number,
    Seconds,
    Section,
    Text,
    as_name,
    note_no_effect,
)
from baton.config.speculation_keys import SpeculativeConfig
from baton.errors import SetupError
from baton.models.config import ModelConfig
from baton.router.settings import Role, RouterSettings, Routing
from baton.runner.settings import EngineSettings, ParallelSettings
from baton.text.reply_formats import REASONING_FORMATS, TOOL_FORMATS

MAX_INSTANCES = 1024
MAX_RANKS = 64  # of one instance
MAX_GRAPHS = 128
BLOCK_SIZES = 16, 32, 64, 128
EXPERT_KEYS = "moe_expert_parallel_size", "moe_tensor_parallel_size"
STATE_KEYS = "state_snapshot_fraction", "mamba_state_cache_interval"
MAX_TRANSFER_MS = 240_000
MAX_MODEL_NAMES = 256
BATCH_KEYS = "enable_batches", "batch_dir", "batch_dir_size", "batch_keep_days"
DEFAULT_DISK_CACHE_BYTES = 16 << 30
TOOL_PARSER_ALIASES = {"qwen3": "hermes", "llama3_json": "llama3", "qwen3_xml": "qwen3_coder", "glm4": "glm45"}
TOOL_PARSER_ALIASES |= {"openai": "gpt_oss"}
REASONING_PARSER_ALIASES = dict.fromkeys(["deepseek-r1", "deepseek_r1", "qwen3", "glm45", "kimi_k2"], "think")
REASONING_PARSER_ALIASES |= {"openai_gptoss": "gpt_oss"}


def _parser(formats: Iterable[str], aliases: dict[str, str], value: Any) -> str:
    """A parser's name. `aliases` are other servers' names for it, and YAML reads a bare `off` as false."""
    name = "off" if value is False else str(as_name(value))
    if (name := {"none": "off", **aliases}.get(name, name)) not in (known := ["auto", *formats, "off"]):
        raise ValueError(f"should be one of {', '.join(known)}")
    return name


_reasoning_parser = partial(_parser, REASONING_FORMATS, REASONING_PARSER_ALIASES)
_tool_parser = partial(_parser, TOOL_FORMATS, TOOL_PARSER_ALIASES)


def _generation_config(value: Any) -> Any:
    """Takes vLLM's `vllm`, and `none`, for `trtllm`: each means that the checkpoint's defaults are ignored."""
    return "trtllm" if as_name(value) in ("none", "vllm") else as_name(value)


def _block_size(tokens: int) -> int:
    if tokens not in BLOCK_SIZES:
        raise ValueError("should be 16, 32, 64 or 128")
    return tokens


def _hostname(hostname: str) -> str:
    if re.search(r"[/\s]", hostname) or hostname.count(":") == 1:
        raise ValueError("should be a name or an address alone, with no scheme or port")
    return hostname.strip("[]")


def _transfer_timeout(milliseconds: int, info: ValidationInfo) -> int:
    if milliseconds > MAX_TRANSFER_MS:
        note_no_effect(info, f"kv_transfer_timeout_ms beyond {MAX_TRANSFER_MS}")
    return min(milliseconds, MAX_TRANSFER_MS)


def _origin(origin: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin := origin.strip().lower().removesuffix("/")):
        raise ValueError("should be *, or like https://app.example.com")
    return origin


def _secret_text(value: Any) -> Any:
    """Requires a secret to be text. The message does not begin with "should", which would print the value."""
    if not isinstance(value, str):
        raise ValueError("must be text; put it in quotes")
    return value


def parse_address(url: Any) -> tuple[str, int]:
    parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}") if isinstance(url, str) else None
    with contextlib.suppress(ValueError):  # a port that is not one
        if parts and parts.scheme in ("http", "https") and parts.hostname and parts.port and parts.path in ("", "/"):
            return parts.hostname, parts.port
    raise ValueError("should be host:port")


Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], AS_NAME]
KVDtype = Annotated[Literal["auto", "bfloat16", "float16", "float32", "int8", "fp8"], AS_NAME]
Address = Annotated[tuple[str, int], BeforeValidator(parse_address)]
Registry = dict[Annotated[str, Field(min_length=1), AfterValidator(str.lower)], Text]  # names match in any case


class KVCacheConfig(Section):
    no_effect = trtllm_keys.KV_CACHE_NO_EFFECT
    unsupported = trtllm_keys.KV_CACHE_UNSUPPORTED
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    max_cached_prompts: Count | None = Field(default=None, ge=1)
    state_snapshot_fraction: float = Field(default=EngineSettings.state_snapshot_fraction, ge=0, le=1)
    mamba_state_cache_interval: Count = Field(default=EngineSettings.state_snapshot_interval, ge=0)
    dtype: KVDtype = "auto"
    tokens_per_block: Annotated[Count, AfterValidator(_block_size)] = 32
    max_tokens: Count | None = Field(default=None, ge=2)
    free_gpu_memory_fraction: float | None = Field(default=None, gt=0, le=1)
    host_cache_size: Bytes = 0
    disk_cache_path: Text | None = None
    disk_cache_size: Bytes = DEFAULT_DISK_CACHE_BYTES
    enable_peer_reuse: bool = True
    load_policy: Annotated[Literal["if_faster", "always"], AS_NAME] = "if_faster"


class TransceiverConfig(Section):
    no_effect = trtllm_keys.TRANSCEIVER_NO_EFFECT
    backend: Annotated[Literal["default", "nixl", "zmq"], AS_NAME] = "default"
    kv_transfer_timeout_ms: Annotated[Count, Field(ge=10), AfterValidator(_transfer_timeout)] = 10_000


class SchedulerConfig(Section):
    no_effect = trtllm_keys.SCHEDULER_NO_EFFECT
    capacity_scheduler_policy: Annotated[Literal["guaranteed_no_evict", "max_utilization"], AS_NAME] = "max_utilization"


class RouterConfig(Section):
    no_effect = ("max_batch_size", "max_num_tokens", "tokens_per_block")  # the workers tell the router these
    type: Annotated[Literal["kv_cache_aware", "load_balancing", "round_robin"], AS_NAME] = "kv_cache_aware"
    use_tokens: bool = Routing.use_tokens


class ConditionalConfig(Section):
    max_local_prefill_length: Count | None = Field(default=RouterSettings.max_local_prefill_length, ge=0)


class CudaGraphConfig(Section):
    no_effect = ("mode",)
    batch_sizes: list[Annotated[Count, Field(ge=1)]] | None = Field(default=None, max_length=MAX_GRAPHS)
    max_batch_size: Count = Field(default=0, ge=0)  # 0 is the worker's own
    enable_padding: bool = True


class WorkerConfig(Section):
    """The keys that may stand at the top level or in a group."""

    no_effect = (*trtllm_keys.NO_EFFECT, "router", "conditional_disagg_config")
    unsupported = trtllm_keys.UNSUPPORTED
    device: Annotated[Literal["auto", "cpu", "cuda"], AS_NAME] = "auto"
    gpus: Annotated[list[Annotated[Count, Field(ge=0)]], AS_LIST] = Field(default=[], max_length=MAX_INSTANCES)
    kernels: Annotated[Literal["auto", "reference"], AS_NAME] = "auto"
    cuda_graph_config: CudaGraphConfig = CudaGraphConfig()
    use_cuda_graph: bool = True
    dtype: Dtype = "auto"
    quantization: Annotated[Literal["auto", "q8_0", "q4_0", "fp8"], AS_NAME] = "auto"
    num_threads: Count | None = Field(default=None, ge=1, le=1024)
    max_batch_size: Count | None = Field(default=None, ge=1, le=4096)
    max_num_tokens: Count | None = Field(default=None, ge=1, le=1 << 20)
    max_seq_len: Count | None = Field(default=None, ge=2)
    max_prompt_embedding_table_size: Count | None = Field(default=None, ge=0)
    tensor_parallel_size: Count = Field(default=1, ge=1, le=MAX_RANKS)
    pipeline_parallel_size: Count = Field(default=1, ge=1, le=MAX_RANKS)
    num_nodes: Count = Field(default=1, ge=1, le=MAX_RANKS)
    moe_expert_parallel_size: Count = Field(default=-1, ge=-1, le=MAX_RANKS)  # below 1 follows from the other sizes
    moe_tensor_parallel_size: Count = Field(default=-1, ge=-1, le=MAX_RANKS)
    enable_attention_dp: bool = False
    guided_decoding_backend: Annotated[Literal["auto", "xgrammar", "llguidance"], AS_NAME] = "auto"
    free_gpu_memory_fraction: float = Field(default=0.9, gt=0, le=1)
    scheduler_config: SchedulerConfig = SchedulerConfig()
    kv_cache_config: KVCacheConfig = KVCacheConfig()
    cache_transceiver_config: TransceiverConfig = TransceiverConfig()
    speculative_config: SpeculativeConfig | None = None
    enable_lora: bool | None = None  # None: if the file has other keys for adapters
    lora_config: LoraConfig = LoraConfig()
    debug_config: DebugConfig = DebugConfig()
    disable_overlap_scheduler: bool | None = None
    enable_overlap_scheduler: bool | None = None  # its older name, and the opposite

    @model_validator(mode="after")
    def _keys_agree(self) -> "WorkerConfig":
        if (ranks := self.parallel.ranks) > MAX_RANKS:
            raise ValueError(
                f"tensor_parallel_size times pipeline_parallel_size is {ranks}, above the limit of {MAX_RANKS} ranks"
            )
        if self.disable_overlap_scheduler is self.enable_overlap_scheduler is not None:
            raise ValueError("enable_overlap_scheduler contradicts disable_overlap_scheduler; give one")
        return self

    @property
    def parallel(self) -> ParallelSettings:
        return ParallelSettings(self.tensor_parallel_size, self.pipeline_parallel_size)

    @property
    def ranks_per_node(self) -> int:
        return self.parallel.ranks // self.num_nodes

    def parallel_for(self, model: ModelConfig) -> ParallelSettings:
        """Returns `parallel` with what depends on the model. One without experts has no use for their keys."""
        attention_dp = self.enable_attention_dp and self.tensor_parallel_size > 1 and model.kind == "decoder"
        parallel = replace(self.parallel, attention_dp=attention_dp)
        ranks, groups, each = self.tensor_parallel_size, self.moe_expert_parallel_size, self.moe_tensor_parallel_size
        if not model.experts:
            return parallel
        given = ", ".join(f"{key} is {getattr(self, key)}" for key in EXPERT_KEYS if getattr(self, key) > 0)
        if each < 1:
            each = ranks // max(1, groups)
        if groups < 1:
            groups = ranks // each
        if groups * each != ranks:
            raise SetupError(
                f"{' times '.join(EXPERT_KEYS)} must equal tensor_parallel_size, which is {ranks}, but {given}"
            )
        return replace(parallel, expert=groups)

    @property
    def draft_tokens(self) -> int:
        return self.speculative_config.draft_tokens if self.speculative_config else 0

    @property
    def kv_memory_fraction(self) -> float:
        return self.kv_cache_config.free_gpu_memory_fraction or self.free_gpu_memory_fraction

    def overlaps(self, default: bool) -> bool:
        if self.disable_overlap_scheduler is not None:
            return not self.disable_overlap_scheduler
        return default if self.enable_overlap_scheduler is None else self.enable_overlap_scheduler

    def over(self, defaults: "WorkerConfig") -> "WorkerConfig":
        """Merges these settings over `defaults`, key by key."""
        keys = set(WorkerConfig.model_fields)
        under, over = (each.model_dump(exclude_unset=True, include=keys) for each in (defaults, self))
        if "free_gpu_memory_fraction" in over:  # it also wins over the defaults' other spelling
            under.get("kv_cache_config", {}).pop("free_gpu_memory_fraction", None)
        if "speculative_config" in over:  # one drafter's keys do not suit another
            under.pop("speculative_config", None)
        if over.keys() & (overlap := {"disable_overlap_scheduler", "enable_overlap_scheduler"}):
            under = {key: value for key, value in under.items() if key not in overlap}
        if "cuda_graph_config" in over and defaults.cuda_graph_config.batch_sizes == []:  # which turned graphs off
            del under["cuda_graph_config"]
        merged = {
            key: {**under.get(key, {}), **value} if isinstance(value, dict) else value for key, value in over.items()
        }
        return validate(WorkerConfig, {**under, **merged}, "the merged settings", set())


class GroupConfig(WorkerConfig):
    router: RouterConfig | None = None
    num_instances: Count | None = Field(default=None, ge=0, le=MAX_INSTANCES)
    urls: Annotated[list[Address], AS_LIST] = Field(default=[], max_length=MAX_INSTANCES)

    @model_validator(mode="after")
    def _urls_match_instances(self) -> "GroupConfig":
        if self.urls and self.num_instances not in (None, len(self.urls)):
            raise ValueError(f"num_instances is {self.num_instances}, but urls lists {len(self.urls)}")
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("urls lists a worker twice")
        return self

    @property
    def launched(self) -> int:
        return 0 if self.urls else 1 if self.num_instances is None else self.num_instances

    @property
    def size(self) -> int:
        return self.launched or len(self.urls)


class ServingConfig(WorkerConfig, ImageKeys):
    """The keys that `LLM` takes: a worker's, and those that all workers share."""

    revision: Text | None = None
    tokenizer: Text | None = None
    chat_template: Text | None = None
    logits_processors: Registry = {}
    prompt_adapters: Registry = {}
    lora_modules: LoraModules = {}
    guided_decoding_lenient: bool = False
    tool_parser: Annotated[str, BeforeValidator(_tool_parser)] = "auto"
    reasoning_parser: Annotated[str, BeforeValidator(_reasoning_parser)] = "auto"
    generation_config: Annotated[Literal["auto", "trtllm"], BeforeValidator(_generation_config)] = "auto"
    worker_timeout_seconds: Annotated[Seconds, Field(ge=2)] = RouterSettings.worker_timeout_seconds


class ServerConfig(ServingConfig, NetworkKeys, ObservingKeys):
    """The keys that `baton serve --config` takes: those of `LLM`, and those of the HTTP server."""

    cors_origins: Annotated[list[Annotated[str, AfterValidator(_origin)]], AS_LIST] = []
    ssl_certfile: Text | None = None
    ssl_keyfile: Text | None = None
    api_key: Annotated[str | None, BeforeValidator(_secret_text)] = Field(default=None, repr=False)
    allow_unauthenticated: bool = False
    cluster_secret_file: Text | None = None
    slo: SloConfig = SloConfig()
    response_store_bytes: Count = Field(default=RouterSettings.response_store_bytes, ge=0)
    response_store_seconds: Seconds = RouterSettings.response_store_seconds
    enable_batches: bool = True
    batch_dir: Text | None = None
    batch_dir_size: Bytes = BatchSettings.max_bytes
    batch_keep_days: Number = Field(default=BatchSettings.keep_days, gt=0, le=3650)
    max_retries: Count = Field(default=RouterSettings.max_retries, ge=0, le=100)
    max_queued_requests: Count = Field(default=RouterSettings.max_queued_requests, ge=1, le=1 << 20)
    max_queue_seconds: Seconds | None = RouterSettings.max_queue_seconds
    request_timeout: Seconds = RouterSettings.request_timeout
    drain_timeout_seconds: Number = Field(default=RouterSettings.drain_timeout_seconds, ge=0)
    report_addr: Text | None = None
    server_role: Annotated[Literal["context", "generation", "encoder"] | None, AS_NAME] = None

    @property
    def is_meant_for_one_role(self) -> bool:
        """Whether a `baton serve` runs one phase. TensorRT-LLM marks such workers with a cache_transceiver_config."""
        return bool(self.server_role) or "cache_transceiver_config" in self.model_fields_set


class ClusterConfig(ServerConfig):
    """The keys of a cluster's file."""

    launcher: Annotated[Literal["local", "ray"], AS_NAME] = "local"
    ray: RayConfig = RayConfig()
    model: Text | None = None
    served_model_name: Annotated[list[Text], AS_LIST] = Field(default=[], max_length=MAX_MODEL_NAMES)
    hostname: Annotated[Text, AfterValidator(_hostname)] = "localhost"
    port: Count = Field(default=8000, ge=0, le=65535)
    router: RouterConfig = RouterConfig()
    conditional_disagg_config: ConditionalConfig = ConditionalConfig()
    lend_idle_workers: bool | None = RouterSettings.lend_idle_workers
    admin_key: Annotated[str | None, BeforeValidator(_secret_text)] = Field(default=None, repr=False)
    autoscaling: AutoscalingConfig | None = None
    context_servers: GroupConfig = GroupConfig()
    generation_servers: GroupConfig = GroupConfig()
    encoder_servers: GroupConfig | None = None

    @property
    def targets(self) -> SloConfig:
        """The `slo` keys, or else the autoscaler's."""
        keys = self.autoscaling or self.slo
        return SloConfig(ttft_ms=self.slo.ttft_ms or keys.ttft_ms, itl_ms=self.slo.itl_ms or keys.itl_ms)

    @property
    def lora_folders(self) -> list[str]:
        return [folder for keys in (self, *self.groups.values()) for folder in keys.lora_config.lora_dir]

    @property
    def takes_lora(self) -> bool:
        """Whether the workers take adapters. A request needs its adapter in both phases, so all do or none."""
        levels = self, *self.groups.values()
        switches = {keys.enable_lora for keys in levels} - {None}
        if False in switches and (True in switches or self.lora_modules or self.lora_folders):
            raise SetupError("enable_lora is false, but the file also turns adapters on; every worker must take them")
        return (
            True in switches
            if switches
            else bool(self.lora_modules or any(k.lora_config.model_fields_set for k in levels))
        )

    @property
    def groups(self) -> dict[str, GroupConfig]:
        return {f"{role}_servers": group for role, group in self.groups_by_role.items()}

    @property
    def groups_by_role(self) -> dict[Role, GroupConfig]:
        groups = {Role.CONTEXT: self.context_servers, Role.GENERATION: self.generation_servers}
        return groups | {Role.ENCODER: self.encoder_servers} if self.encoder_servers else groups


Kind = TypeVar("Kind", bound=Section)


def validate(kind: type[Kind], settings: dict[str, Any], source: str, no_effect: set[str]) -> Kind:
    """Reads settings as a `kind`, and adds the ignored keys to `no_effect`. `source` names them in an error."""
    try:
        return kind.model_validate(trtllm_keys.translate(settings, source), context={"no_effect": no_effect})
    except ValidationError as error:
        raise SetupError(f"{source}: {describe_error(error, kind, ClusterConfig)}") from None
