from pathlib import Path
from typing import Any

import click

from baton.cli import common, worker_flags
from baton.cli.disaggregated import launch_option, read_file
from baton.cluster.learned_model import describe_without_model
from baton.cluster.secret import cluster_secret
from baton.cluster.several_models import describe_models
from baton.config.gpus import asks_for_gpu
from baton.config.joint_plan import UnreadableModel, plan_models
from baton.config.model_list import ModelEntry
from baton.config.plan import launched_workers, plan_only
from baton.config.summary import describe_plan, describe_size, format_table
from baton.config.url_plan import plan_urls
from baton.errors import SetupError
from baton.host import this_host
from baton.models.config import read_model_config
from baton.models.locate import locate_model


@click.command()
@common.cluster_options
@worker_flags.options
@common.set_option
@launch_option
def check(path: Path, launch: bool, **flags: Any) -> None:
    """Validate a cluster's file and print the resolved plan. Starts nothing, and fetches no weights.

    A file for GPUs can be checked on a machine that has none.
    """
    no_effect: set[str] = set()
    config = read_file(path, no_effect, launch, **flags)
    if isinstance(config, list):
        _check_models(config)
        return
    if config.cluster_secret_file:
        cluster_secret(True, config.cluster_secret_file)
    if not config.model:
        print(describe_without_model(config, no_effect))
        return
    if launch:
        at_urls = plan_urls(config, no_effect, with_weights=False)
        config = at_urls.router
        print(at_urls.summary)
    assert config.model
    model = read_model_config(locate_model(config.model, False, config.revision, not config.tokenizer))
    try:
        plan, _ = plan_only(config, no_effect, may_assume_gpus=True)
    except SetupError:  # such as where this machine is too small for the model
        print(f"{config.model} is supported: {describe_size(model)}")
        raise
    print(describe_plan(plan))
    if plan.is_outline and any(asks_for_gpu(worker) for *_, worker in launched_workers(config)):
        print(format_table([("not checked", "whether Ray's nodes have the GPUs, and whether the weights fit them")]))


def _check_models(entries: list[ModelEntry]) -> None:
    for entry in entries:
        if entry.config.cluster_secret_file:
            with entry.named_in_errors():
                cluster_secret(True, entry.config.cluster_secret_file)
    print(describe_models(models := plan_models(entries, this_host(), may_assume_gpus=True)))
    if unreadable := [model for model in models if isinstance(model, UnreadableModel)]:
        raise SetupError("; ".join(f"{model.entry.source}: {model.problem}" for model in unreadable))
