"""Writes the reference of keys, docs/keys.md."""

from baton.config.key_docs import default_in_words, key_fields, topics
from baton.config.schema import ClusterConfig, GroupConfig, ServerConfig, ServingConfig, WorkerConfig

_HEAD = """\
<!-- Made by `make keys` from baton/config/keys.yaml and the keys' fields. Edit those, and not this page. -->

# Keys

This page lists every key of [a cluster's file](configuration.md#the-clusters-file). A dot stands for nesting:
`slo.itl_ms` is written `slo: {itl_ms: 50}` in a file, and `--set slo.itl_ms=50` on the command line. A size is a number
of bytes, or has a unit, as in `512MiB` or `1.5 TB`.

| Scope | Where the key may stand |
|---|---|
| worker | At the top level or in a group, in the file of `baton serve --config`, and in [`LLM`](offline.md#python) |
| model | At the top level, in the file of `baton serve --config`, and in `LLM` |
| server | At the top level, and in the file of `baton serve --config` |
| cluster | At the top level of a cluster's file |
| group | In a group of a cluster's file |
| `baton serve` | Only in the file of `baton serve --config` |
"""
_SCOPES = {WorkerConfig: "worker", ServingConfig: "model", ServerConfig: "server"}


def key_page() -> str:
    fields, parts = key_fields(), [_HEAD]
    for topic in topics():
        rows = [
            f"| `{key}` | {_scope(key)} | {default_in_words(doc, fields.get(key))} | {doc.meaning} |\n"
            for key, doc in topic.keys.items()
            if not any(other.startswith(f"{key}.") for other in fields)  # a section's keys speak for it
        ]
        table = "| Key | Scope | Default | Meaning |\n|---|---|---|---|\n" + "".join(rows)
        parts.append(f"## {topic.title}\n\n{topic.about}\n\n{table}")
    return "\n".join(parts)


def _scope(key: str) -> str:
    name = key.partition(".")[0]
    if name == "server_role":
        return "`baton serve`"
    if name in GroupConfig.model_fields and name not in WorkerConfig.model_fields:
        return "cluster, group" if name in ClusterConfig.model_fields else "group"
    return next((scope for kind, scope in _SCOPES.items() if name in kind.model_fields), "cluster")
