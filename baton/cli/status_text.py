"""Lays out a router's `/status` for a terminal."""

from datetime import datetime

from baton.errors import printable
from baton.evals.client import Json
from baton.evals.output import table
from baton.observe.explanation import counted, duration

_NAMED_REQUESTS = 5
_HEADER = (
    "worker",
    "role",
    "state",
    "running",
    "queued",
    "busy",
    "prompt tok/s",
    "output tok/s",
    "KV used",
    "cache hits",
)


def describe(status: Json, most_events: int) -> str:
    """A model that has failed has only `model`, `state` and `limit`."""
    head = [f"{status['model']}: {status['state']}", status["limit"], *(f"  {p}" for p in status.get("problems", []))]
    parts = ["\n".join(map(printable, head))]
    if "workers" in status:
        parts += [table([_HEADER, *map(_worker_row, status["workers"])], range(3, len(_HEADER))), _totals(status)]
        if most_events:
            parts.append(_events(status["events"], most_events))
    return "\n\n".join(parts)


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def _worker_row(worker: Json) -> list[str]:
    cells = [worker["name"], worker["role"], worker["state"]]
    if "pid" not in worker:
        return cells + ["-"] * (len(_HEADER) - len(cells))
    return [
        *cells,
        f"{worker['running_requests']}/{worker['max_batch_size']}",
        str(worker["queued_requests"]),
        f"{worker['busy']:.0%}",
        f"{worker['prompt_tokens_per_second']:,.0f}",
        f"{worker['output_tokens_per_second']:,.0f}",
        _share(worker["used_blocks"], worker["total_blocks"]),
        _share(worker["prefix_cache_hits"], worker["prefix_cache_queries"]),
    ]


def _totals(status: Json) -> str:
    totals, gaps = status["totals"], status["token_gaps"]
    refused = ", ".join(f"{count:,} with {code}" for code, count in status["refusals"].items()) or "none"
    lines = [
        f"Requests: {status['open_prompts']:,} open, {status['queued_prompts']:,} queued. Refused so far: {refused}.",
        f"Cache: {totals['prefix_cache_hits']:,} of {counted(totals['prefix_cache_queries'], 'prompt token')} hit. "
        f"{totals['bytes_received'] / 1e6:,.1f} MB of KV has moved.",
    ]
    if gaps:
        figures = ", ".join(f"{name} {duration(gaps[name])}" for name in ("median", "p99", "longest"))
        lines.append(f"Time between tokens: {figures}, of the last {counted(gaps['count'], 'gap')}.")
    return "\n".join(lines)


def _events(events: list[Json], most: int) -> str:
    if not events:
        return "No events since the router started."
    shown = sorted(events[:most], key=lambda event: event["number"])
    lines = [f"Events ({len(shown)} of {len(events)}):"]
    for event in shown:
        ids = event["request_ids"][:_NAMED_REQUESTS] + ["..."] * (len(event["request_ids"]) > _NAMED_REQUESTS)
        moment, named = datetime.fromtimestamp(event["time"]), f" ({', '.join(ids)})" if ids else ""
        lines.append(printable(f"  {moment:%Y-%m-%d %H:%M:%S}  {event['kind']:12}  {event['message']}{named}"))
    return "\n".join(lines)
