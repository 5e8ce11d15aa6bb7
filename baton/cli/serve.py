"""`baton serve`."""

from pathlib import Path
from typing import Any

import click

from baton.cli import common
from baton.cluster.config import ClusterConfig, ServerConfig, validate
from baton.cluster.yaml_file import read_yaml

_NO_EFFECT = "Accepted for trtllm-serve's scripts; it has no effect."


@click.command()
@click.argument("model")
@common.model_file_options
@common.host_option
@common.port_option
@common.name_option
@common.server_options
@click.option("--device", help="auto, cpu or cuda. Default: a GPU where there is one.")
@click.option("--dtype", help="Of the weights. Default: the checkpoint's.")
@click.option("--max_batch_size", type=int, help="Most requests that run at once.")
@click.option("--max_num_tokens", type=int, help="Most tokens in one step.")
@click.option("--max_seq_len", type=int, help="Most tokens in a request, prompt and output together.")
@click.option("--num_threads", type=int, help="Kernel threads. Default: one for each core.")
@click.option("--tp_size", "tensor_parallel_size", type=int, help="Must be 1.")
@click.option("--pp_size", "pipeline_parallel_size", type=int, help="Must be 1.")
@click.option(
    "--kv_cache_free_gpu_memory_fraction",
    "free_gpu_memory_fraction",
    type=float,
    help="The share of free memory that the KV pool may grow to.",
)
@click.option("--backend", help=_NO_EFFECT)
@click.option("--log_level", help=_NO_EFFECT)
@click.option("--trust_remote_code", is_flag=True, default=None, help=_NO_EFFECT)
@click.option(
    "--extra_llm_api_options",
    "--config",
    "path",
    type=Path,
    metavar="FILE",
    help="More keys, in YAML. Flags win over it.",
)
def serve(
    model: str, hostname: str | None, port: int | None, served_model_name: str | None, path: Path | None, **flags: Any
) -> None:
    """Start one worker: a whole OpenAI server, which a router can also join in either role."""
    no_effect: set[str] = set()
    from_file = validate(ServerConfig, read_yaml(path) if path else {}, str(path), no_effect)
    from_flags = validate(ServerConfig, common.given(**flags), "command line", no_effect)
    settings = {
        **from_file.model_dump(exclude_unset=True),
        **from_flags.model_dump(exclude_unset=True),
        **from_flags.over(from_file).model_dump(exclude_unset=True),
        **common.given(model=model, hostname=hostname, port=port, served_model_name=served_model_name),
        "context_servers": {"num_instances": 0},
    }
    config = validate(ClusterConfig, settings, "command line", no_effect)
    common.launch(config, no_effect, common.START_TIMEOUT_SECONDS, joinable=True)
