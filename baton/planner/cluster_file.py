"""Writes the recommended layout as a file for `baton disaggregated -c`."""

import copy
import os
from pathlib import Path

import yaml

from baton.errors import printable
from baton.planner.deployment import GROUPS, ClusterLayout, Settings, config_of, without
from baton.planner.needs import Needs
from baton.planner.report import PlanReport, in_words

CLUSTER_FILE = "cluster.yaml"
_SECRETS = {"api_key", "admin_key", "otlp_config"}


def cluster_settings(layout: ClusterLayout, needs: Needs) -> Settings:
    """Returns the planned file's settings. They use Ray if there are several machines or several routers."""
    settings, routers = copy.deepcopy(layout.settings), needs.routers
    for role, group in GROUPS.items():
        settings[group]["num_instances"] = -(-layout.counts[role] // needs.clusters)
    if settings.get("autoscaling"):
        settings["autoscaling"] = _fitting_autoscaling(settings)
    if settings["tensor_parallel_size"] == 1:
        del settings["tensor_parallel_size"]
    if needs.machines > 1 or routers > 1:
        ray = dict(settings.get("ray") or {})
        if needs.machines > 1 and ray.get("address", "local") == "local":
            ray["address"] = "auto"
        if routers > 1:
            ray["router_replicas"] = routers
        settings = without(settings, "gpus", "advertised_address") | {"launcher": "ray", "ray": ray}
    config_of(settings, "the planned file")
    groups = {group: settings.pop(group) for group in GROUPS.values()}
    return settings | groups


def _fitting_autoscaling(settings: Settings) -> Settings:
    """Returns `autoscaling` without the limits that exclude the planned counts, which would stop a start."""
    keys = config_of(settings, "the planned file").autoscaling
    assert keys
    counts = {role: settings[group]["num_instances"] for role, group in GROUPS.items()}
    unfit = {key for role, count in counts.items() if getattr(keys, key := f"min_{role}_instances") > count}
    if (keys.max_instances or 0) < sum(counts.values()):
        unfit.add("max_instances")
    return keys.model_dump(exclude_unset=True, exclude=unfit)


def write_cluster_file(path: Path, report: PlanReport) -> None:
    assert report.needs
    choice, settings = report.choice, cluster_settings(report.choice.layout, report.needs)
    comments = [
        f"From baton plan: {in_words(choice.layout)}, for a goodput of {choice.goodput:.4g} requests/s.",
        f"Step costs: {report.deployment.costs.origin}.",
    ]
    if report.needs.clusters > 1:
        comments.append(f"This is one of {report.needs.clusters} clusters that share those workers and requests.")
    mode = 0o600 if settings.keys() & _SECRETS else 0o666
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
        file.writelines(f"# {printable(comment)}\n" for comment in comments)
        yaml.safe_dump(settings, file, sort_keys=False)
