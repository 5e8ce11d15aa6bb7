from pathlib import Path
from typing import Any

import click

from baton.cli import common, trtllm_flags, worker_flags
from baton.config.overrides import Overrides
from baton.config.schema import ClusterConfig, ServerConfig, validate
from baton.config.yaml_file import read_yaml


@click.command()
@click.argument("model")
@common.model_file_options
@common.host_option
@common.port_option
@common.name_option
@common.server_options
@worker_flags.options
@click.option("--server_role", help="context, generation or encoder, if a router will give it only that work.")
@trtllm_flags.of_serve
@common.set_option
@click.option(
    "--extra_llm_api_options", "--config", "path", type=Path, metavar="FILE", help="More keys, in YAML. Flags win."
)
def serve(path: Path | None, assignments: tuple[str, ...], **flags: Any) -> None:
    """Start one worker: a whole OpenAI server, which a router can also join in either role."""
    no_effect: set[str] = set()

    def read(keys: dict[str, Any], source: str) -> dict[str, Any]:
        return validate(ServerConfig, keys, source, no_effect).model_dump(exclude_unset=True)

    cluster_keys = {key: flags.pop(key) for key in ("model", "hostname", "port", "served_model_name")}
    from_file = read(read_yaml(path) if path else {}, str(path))
    settings = Overrides.of(worker_flags.as_keys(flags), assignments).read(read, from_file, str(path))
    serve_alone(settings | common.given(**cluster_keys), no_effect)


def serve_alone(settings: dict[str, Any], no_effect: set[str]) -> None:
    config = validate(ClusterConfig, {**settings, "context_servers": {"num_instances": 0}}, "command line", no_effect)
    common.launch(config, no_effect, common.START_TIMEOUT_SECONDS, joinable=True)
