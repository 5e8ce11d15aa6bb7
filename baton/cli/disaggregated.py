import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from baton.api.http import open_port
from baton.cli import common, trtllm_flags, worker_flags
from baton.cluster.learned_model import learn_model, model_source_url
from baton.cluster.several_models import run_models
from baton.cluster.start_stop import StartClock, answering_not_ready, report_address
from baton.cluster.url_servers import servers_running
from baton.config.http_settings import http_settings, refuse_open_access
from baton.config.joint_plan import plan_models
from baton.config.model_list import ModelEntry, read_model_list
from baton.config.overrides import Overrides
from baton.config.schema import ClusterConfig
from baton.config.url_plan import plan_urls
from baton.config.yaml_file import read_yaml
from baton.errors import SetupError
from baton.host import this_host

launch_option = click.option("--launch", is_flag=True, help="Also start the workers whose urls are on this machine.")


def read_file(
    path: Path, no_effect: set[str], launch: bool, assignments: Iterable[str] = (), **flags: Any
) -> ClusterConfig | list[ModelEntry]:
    """Reads and checks a cluster's file. It may name no model if the router can learn that from a joined worker."""
    overrides = Overrides.of(worker_flags.as_keys(flags), assignments)
    if "models" in (settings := read_yaml(path)):
        if launch:
            raise SetupError(f"--launch does not go with models; remove the urls in {path}, or start those workers")
        entries = overrides.read(read_model_list, settings, str(path))
        refuse_open_access(entries[0].config)
        http_settings(entries[0].config)  # so that its errors blame no entry
        return entries
    config = common.cluster_config(settings, str(path), overrides, no_effect)
    if not config.model and (launch or not model_source_url(config)):
        raise SetupError(f"{path} names no model{' to launch' if launch else ''}; add `model:` to it, or pass --model")
    if not config.model and config.revision:
        raise SetupError(f"{path} names no model, so the workers choose the revision; give it to them")
    if launch and config.launcher == "ray":
        raise SetupError("--launch does not go with `launcher: ray`; remove the urls, and Ray starts the workers")
    if config.server_role:
        raise SetupError(f"{path}: server_role is for `baton serve`; here a worker's group gives its role")
    refuse_open_access(config)
    return config


@click.command()
@common.cluster_options
@worker_flags.options
@common.set_option
@click.option(
    "-t",
    "--server_start_timeout",
    type=click.IntRange(1, 86400),
    default=common.START_TIMEOUT_SECONDS,
    show_default=True,
    help="Seconds to wait for every worker.",
)
@launch_option
@trtllm_flags.of_disaggregated
def disaggregated(path: Path, server_start_timeout: int, launch: bool, **flags: Any) -> None:
    """Start the router and its context and generation workers."""
    no_effect: set[str] = set()
    config, clock = read_file(path, no_effect, launch, **flags), StartClock(server_start_timeout)
    if isinstance(config, list):
        _launch_models(config, server_start_timeout)
        return
    with contextlib.ExitStack() as servers:
        if launch:
            with answering_not_ready(config):
                at_urls = plan_urls(config, no_effect, with_weights=True)
                config = at_urls.router
                servers.enter_context(servers_running(at_urls, clock))
        elif not config.model:
            with answering_not_ready(config):
                config = learn_model(config, clock)
        common.launch(config, no_effect, clock.seconds_left)


def _launch_models(entries: list[ModelEntry], start_timeout_seconds: float) -> None:
    shared = entries[0].config
    with open_port(shared.hostname, shared.port) as listener:
        report_address(shared, listener.getsockname()[1])
        run_models(plan_models(entries, this_host()), listener, start_timeout_seconds)
