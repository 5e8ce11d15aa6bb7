"""The keys for logs, traces, autoscaling and debugging."""

import contextlib
import os
from fnmatch import filter as matching
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from baton.config.sections import AS_LIST, AS_NAME, Count, Number, Seconds, Section, Text, as_name
from baton.errors import SetupError, did_you_mean
from baton.files import expand_home
from baton.logs import LogSettings
from baton.models.config import ModelConfig
from baton.router.scaling.members import MAX_MEMBERS
from baton.router.settings import Autoscaling, Observing
from baton.runner.settings import DebugSettings

MAX_RECENT_REQUESTS = 100_000
MAX_LISTED = 1024
MAX_MILLISECONDS = 86_400_000
_DUMPED_ITERATIONS = 4
LEVEL_ALIASES = {"trace": "debug", "verbose": "debug", "warn": "warning", "internal_error": "error"}
_OTLP_HTTP_PORT = 4318


def _endpoint(text: str) -> str:
    with contextlib.suppress(ValueError):  # a port that is not one
        url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        if url.scheme in ("http", "https", "grpc", "grpcs") and url.hostname and (url.port or "://" in text):
            return url.geturl()
    raise ValueError("should be like grpc://localhost:4317 or http://localhost:4318/v1/traces")


def _level(value: Any) -> Any:
    return LEVEL_ALIASES.get(as_name(value), as_name(value)) if isinstance(value, str) else value


Milliseconds = Annotated[Number, Field(gt=0, le=MAX_MILLISECONDS)]


class OtlpConfig(Section):
    otlp_traces_endpoint: Annotated[str, AfterValidator(_endpoint)] | None = None
    protocol: Annotated[Literal["auto", "grpc", "http/protobuf"], AS_NAME] = "auto"

    def settled_protocol(self) -> str:
        if self.protocol != "auto":
            return self.protocol
        url = urlsplit(self.otlp_traces_endpoint or "")
        if url.scheme.startswith("grpc"):
            return "grpc"
        named = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        is_http = named != "grpc" if named else url.path.strip("/") or url.port == _OTLP_HTTP_PORT
        return "http/protobuf" if is_http else "grpc"


class ObservingKeys(Section):
    perf_metrics_max_requests: Count = Field(default=Observing.recent_requests, ge=0, le=MAX_RECENT_REQUESTS)
    request_log: Text | None = None
    otlp_config: OtlpConfig = OtlpConfig()
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_level)] = "info"
    log_format: Annotated[Literal["text", "json"], AS_NAME] = "text"

    @property
    def logs(self) -> LogSettings:
        return LogSettings(self.log_level, self.log_format)

    def observing(self) -> Observing:
        otlp, log = self.otlp_config, self.request_log and os.path.expanduser(self.request_log)
        return Observing(
            self.perf_metrics_max_requests, log, otlp.otlp_traces_endpoint, otlp.settled_protocol(), self.logs
        )


class SloConfig(Section):
    ttft_ms: Milliseconds | None = None
    itl_ms: Milliseconds | None = None

    @property
    def seconds(self) -> tuple[float | None, float | None]:
        return self.ttft_ms and self.ttft_ms / 1000, self.itl_ms and self.itl_ms / 1000


class AutoscalingConfig(SloConfig):
    min_context_instances: Count = Field(default=Autoscaling.min_context_instances, ge=1, le=MAX_MEMBERS)
    min_generation_instances: Count = Field(default=Autoscaling.min_generation_instances, ge=1, le=MAX_MEMBERS)
    max_instances: Count | None = Field(default=None, ge=1, le=MAX_MEMBERS)
    window_seconds: Annotated[Seconds, Field(ge=0.5, le=3600)] = Autoscaling.window_seconds
    cooldown_seconds: Seconds = Autoscaling.cooldown_seconds
    scale_down_seconds: Seconds = Autoscaling.scale_down_seconds

    def settings(self) -> Autoscaling:
        return Autoscaling(*self.seconds, **self.model_dump(exclude={"ttft_ms", "itl_ms"}))


class DebugConfig(Section):
    """Which tensors a worker dumps, and whether it times its layers."""

    no_effect = ("debug_input_tensors", "debug_output_tensors")
    output_dir: Text = "baton-debug"
    debug_tensor_names: Annotated[list[Text], AS_LIST] = Field(default=[], max_length=MAX_LISTED)
    iterations: Annotated[list[Annotated[Count, Field(ge=0)]] | None, AS_LIST] = Field(
        default=None, min_length=1, max_length=MAX_LISTED
    )
    debug_tensors_max_iterations: Count | None = Field(default=None, ge=1, le=MAX_LISTED)
    profile_layers: bool = False

    @model_validator(mode="after")
    def _one_choice_of_iterations(self) -> "DebugConfig":
        if self.iterations and self.debug_tensors_max_iterations:
            raise ValueError("give iterations or debug_tensors_max_iterations, not both")
        return self

    def settings(self, worker: str, model: ModelConfig) -> DebugSettings | None:
        """The runner's debug settings, or None if the section asks for nothing."""
        names, patterns = model.tensor_names, tuple(each.strip().lower() for each in self.debug_tensor_names)
        for pattern in patterns:
            if not matching(names, pattern):
                some = ", ".join([*names[:5], "...", names[-1]])
                hint = did_you_mean(pattern, names)
                raise SetupError(f"debug_tensor_names: {pattern[:100]!r} matches none of {some}{hint}")
        if not (patterns or self.profile_layers):
            return None
        chosen = tuple(self.iterations) if self.iterations else None
        dumped = chosen or tuple(range(self.debug_tensors_max_iterations or _DUMPED_ITERATIONS))
        folder = expand_home(self.output_dir).absolute() / worker
        return DebugSettings(str(folder), patterns, dumped, self.profile_layers, chosen)
