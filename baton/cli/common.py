"""The options and the steps that several commands share."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from baton.api.http import open_port
from baton.cluster.local import run_cluster
from baton.cluster.on_ray.launcher import run_on_ray
from baton.cluster.start_stop import report_address
from baton.config.http_settings import refuse_open_access
from baton.config.overrides import Overrides
from baton.config.plan import plan_and_fetch
from baton.config.schema import ClusterConfig, validate
from baton.config.yaml_file import read_yaml
from baton.errors import SetupError

START_TIMEOUT_SECONDS = 1800

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def together(*options: Decorator) -> Decorator:
    """One decorator that adds several options, in the order that `--help` lists them."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


config_option = functools.partial(click.option, "-c", "--config", "--config_file", "path", type=Path, metavar="FILE")
port_option = click.option("--port", type=click.IntRange(0, 65535), help="The HTTP port; 0 picks a free one.")
host_option = click.option("--host", "hostname", help="The address to listen on. Default: localhost.")
name_option = click.option(
    "--served_model_name",
    multiple=True,
    callback=lambda _, __, names: list(names) or None,
    help="The model's name in the API; repeat it for several. Default: as it was given.",
)
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Any key, such as kv_cache_config.dtype=fp16. It wins over the file and the flags. May be repeated.",
)

model_file_options = together(
    click.option("--revision", help="The model's branch, tag or commit on the hub."),
    click.option("--tokenizer", help="A hub id or folder, in place of the model's own tokenizer."),
    click.option("--chat_template", help="A Jinja file, in place of the model's own template."),
    click.option("--generation_config", help="auto takes the model's sampling defaults; trtllm takes OpenAI's."),
)
server_options = together(
    click.option(
        "--lora_modules",
        multiple=True,
        metavar="NAME=PATH ...",
        callback=lambda _, __, modules: list(modules) or None,
        help="LoRA adapters, which a request chooses by its `model`.",
    ),
    click.option("--enable_lora", is_flag=True, default=None, help="Take adapters that are loaded while it runs."),
    click.option("--max_loras", type=int, help="Most adapters that a worker holds at once. Default: 8."),
    click.option("--max_lora_rank", type=int, help="The highest rank of an adapter. Default: 64."),
    click.option("--max_cpu_loras", type=int, hidden=True),
    click.option("--tool_parser", "--tool_call_parser", help="auto, off, or a format such as hermes or qwen3_coder."),
    click.option("--reasoning_parser", help="auto, off, or a format such as think."),
    click.option("--ssl_certfile", help="A PEM certificate: serve HTTPS."),
    click.option("--ssl_keyfile", help="Its key, if that is not in the same file."),
    click.option("--api_key", help="The key that clients must send. BATON_API_KEY keeps it off the command line."),
    click.option("--allow_unauthenticated", is_flag=True, default=None, help="Listen beyond loopback with no key."),
    click.option("--cluster_secret_file", metavar="FILE", help="Holds the secret that joins routers and workers."),
    click.option("--advertised_address", metavar="HOST", help="Where other machines' workers reach this one's."),
    click.option("--worker_ports", metavar="FIRST-LAST", help="The ports that workers listen on. Default: any."),
    click.option("--ucx_devices", metavar="NAMES", help="The network devices that `backend: nixl` uses. Default: all."),
    click.option("-l", "--log_level", help="debug, info, warning or error. Default: info, which logs each request."),
    click.option("--log_format", help="text or json. Default: text."),
    click.option("-r", "--request_timeout", type=float, help="Seconds that a request may take. Default: 3600."),
)
# A cluster's file, and the flags that win over it.
cluster_options = together(
    config_option(required=True, help="The cluster's YAML file."),
    click.option("--model", help="A hub id or folder, in place of the file's."),
    click.option("--launcher", help="local or ray, in place of the file's."),
    model_file_options,
    host_option,
    port_option,
    name_option,
    server_options,
)


def given(**flags: Any) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def file_settings(path: Path, assignments: Iterable[str] = (), **flags: Any) -> dict[str, Any]:
    """The keys of a cluster's file, with the flags that were given and those of `--set` in their place."""
    return Overrides.of({}, assignments).over(read_yaml(path) | given(**flags), str(path))


def read_cluster_file(path: Path, no_effect: set[str], assignments: Iterable[str] = (), **flags: Any) -> ClusterConfig:
    if "models" in (settings := file_settings(path, **flags)):
        raise SetupError(
            f"{path} lists models, and this command starts one; start the file with `baton disaggregated`, "
            "and give its --url and the model's name in place of -c"
        )
    config = cluster_config(settings, str(path), Overrides.of({}, assignments), no_effect)
    if not config.model:
        raise SetupError(f"{path} names no model; add `model:` to it, or pass --model")
    return config


def cluster_config(settings: dict[str, Any], source: str, overrides: Overrides, no_effect: set[str]) -> ClusterConfig:
    return overrides.read(functools.partial(validate, ClusterConfig, no_effect=no_effect), settings, source)


def launch(config: ClusterConfig, no_effect: set[str], start_timeout_seconds: float, joinable: bool = False) -> None:
    refuse_open_access(config)
    if config.launcher == "ray":
        run_on_ray(config, no_effect, start_timeout_seconds)
        return
    with open_port(config.hostname, config.port) as listener:
        report_address(config, listener.getsockname()[1])
        run_cluster(*plan_and_fetch(config, no_effect, joinable), listener, start_timeout_seconds)
