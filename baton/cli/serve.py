import re
from pathlib import Path
from typing import Any

import click

from baton.cli import common, trtllm_flags
from baton.config.schema import ClusterConfig, ServerConfig, validate
from baton.config.yaml_file import parse_yaml, read_yaml
from baton.errors import SetupError


@click.command()
@click.argument("model")
@common.model_file_options
@common.host_option
@common.port_option
@common.name_option
@common.server_options
@click.option("--device", help="auto, cpu or cuda. Default: a GPU where there is one.")
@click.option("--dtype", help="Of the weights. Default: the checkpoint's.")
@click.option("--quantization", help="q8_0, q4_0 or fp8: quantize 16-bit weights as they load.")
@click.option("--max_batch_size", type=int, help="Most requests that run at once.")
@click.option("--max_num_tokens", type=int, help="Most tokens in one step.")
@click.option("--max_seq_len", type=int, help="Most tokens in a request, prompt and output together.")
@click.option("--num_threads", type=int, help="Kernel threads. Default: one for each core.")
@click.option(
    "--tp_size", "--tensor_parallel_size", "tensor_parallel_size", type=int, help="Ranks that share each layer."
)
@click.option(
    "--pp_size", "--pipeline_parallel_size", "pipeline_parallel_size", type=int, help="Stages that split the layers."
)
@click.option(
    "--ep_size",
    "--moe_expert_parallel_size",
    "moe_expert_parallel_size",
    type=int,
    help="Groups of those ranks that split the experts.",
)
@click.option(
    "--enable_attention_dp", is_flag=True, default=None, help="Those ranks split the requests, not the heads."
)
@click.option(
    "--kv_cache_free_gpu_memory_fraction",
    "--free_gpu_memory_fraction",
    "free_gpu_memory_fraction",
    type=float,
    help="The share of free memory that the KV pool may grow to.",
)
@click.option("--kv_cache_dtype", help="int8 or fp8 halves the KV. Default: that of the weights.")
@click.option("--server_role", help="context, generation or encoder, if a router will give it only that work.")
@trtllm_flags.of_serve
@click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any key, as kv_cache_config.dtype=fp16. It wins."
)
@click.option(
    "--extra_llm_api_options", "--config", "path", type=Path, metavar="FILE", help="More keys, in YAML. Flags win."
)
def serve(path: Path | None, assignments: tuple[str, ...], **flags: Any) -> None:
    """Start one worker: a whole OpenAI server, which a router can also join in either role."""
    no_effect: set[str] = set()
    cluster_keys = {key: flags.pop(key) for key in ("model", "hostname", "port", "served_model_name")}
    from_file = validate(ServerConfig, read_yaml(path) if path else {}, str(path), no_effect)
    from_flags = validate(ServerConfig, common.given(**flags), "command line", no_effect)
    settings = {
        **from_file.model_dump(exclude_unset=True),
        **from_flags.model_dump(exclude_unset=True),
        **from_flags.over(from_file).model_dump(exclude_unset=True),
    }
    for assignment in assignments:
        _assign(settings, assignment)
    settings = validate(ServerConfig, settings, "--set", no_effect).model_dump(exclude_unset=True)
    serve_alone(settings | common.given(**cluster_keys), no_effect)


def serve_alone(settings: dict[str, Any], no_effect: set[str]) -> None:
    config = validate(ClusterConfig, {**settings, "context_servers": {"num_instances": 0}}, "command line", no_effect)
    common.launch(config, no_effect, common.START_TIMEOUT_SECONDS, joinable=True)


def _assign(settings: dict[str, Any], assignment: str) -> None:
    if not (parts := re.fullmatch(r"\s*((?:\w+\.)?)(\w+)\s*=(.*)", assignment, re.DOTALL)):
        raise SetupError("--set takes KEY=VALUE or SECTION.KEY=VALUE")
    if section := parts[1].lower().removesuffix("."):
        settings[section] = settings[section] if isinstance(settings.get(section), dict) else {}
        settings = settings[section]
    settings |= parse_yaml(f"{parts[2]}: {parts[3]}", f"--set {parts[1]}{parts[2]}")
