"""Checks the `autoscaling` section against the workers that a cluster starts with."""

from baton.config.schema import ClusterConfig
from baton.errors import SetupError


def check_autoscaling(config: ClusterConfig) -> list[str]:
    """Refuses limits that the starting cluster already breaks, and returns notes for the operator."""
    if not (keys := config.autoscaling):
        return []
    groups = {"context": config.context_servers, "generation": config.generation_servers}
    counts = {role: group.launched or len(group.urls) for role, group in groups.items()}
    for role, count in counts.items():
        if (key := f"min_{role}_instances") in keys.model_fields_set and getattr(keys, key) > count:
            raise SetupError(f"autoscaling.{key} is {getattr(keys, key)}, but {role}_servers has {count}")
    total, most = sum(counts.values()), keys.max_instances or 0
    if 0 < most < total:
        raise SetupError(f"autoscaling.max_instances is {most}, but the cluster starts with {total} workers")
    if most > total and config.launcher == "ray":
        if any(group.urls for group in groups.values()):
            raise SetupError("autoscaling.max_instances does not go with urls: Ray adds workers like those it started")
        return []
    notes = ["autoscaling.max_instances has no effect without `launcher: ray`"] if most > total else []
    if not counts["context"] or total <= keys.min_context_instances + keys.min_generation_instances:
        notes.append("autoscaling has no worker to shift until one more joins")
    return notes
