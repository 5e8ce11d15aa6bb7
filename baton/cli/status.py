import json
import os
from urllib.parse import urlencode

import aiohttp
import click

from baton.cli.status_text import describe
from baton.errors import SetupError
from baton.evals.client import Client, Json, RequestFailed
from baton.evals.launch import run_until_signal

NOT_READY = 3  # the exit code, since 1 says that the question failed
_PATIENCE_SECONDS = 10


@click.command()
@click.argument("url", default="localhost:8000")
@click.option("--model", help="One of the server's models. Default: all.")
@click.option("--api_key", help="The server's key. Default: BATON_API_KEY, or else OPENAI_API_KEY.")
@click.option("--events", type=click.IntRange(0), default=10, show_default=True, help="How many recent events to list.")
@click.option("--json", "as_json", is_flag=True, help="Print each model's /status, on a line of its own.")
def status(url: str, model: str | None, api_key: str | None, events: int, as_json: bool) -> None:
    """Show a running cluster's workers, load and events, and what limits it.

    URL is the router's, by default localhost:8000. The exit code is 0 if it is ready, 3 if it is in any other state,
    and 1 if it cannot be asked.
    """
    root = (url if "://" in url else f"http://{url}").partition("?")[0].rstrip("/")
    root = root.removesuffix("/v1").removesuffix("/dashboard")
    key = (api_key or os.environ.get("BATON_API_KEY") or os.environ.get("OPENAI_API_KEY") or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError("the API key should be printable ASCII")
    statuses = run_until_signal(_ask(root, key, model))
    print("\n".join(map(json.dumps, statuses)) if as_json else "\n\n".join(describe(each, events) for each in statuses))
    if any(each["state"] != "ready" for each in statuses):
        raise SystemExit(NOT_READY)


async def _ask(root: str, key: str, model: str | None) -> list[Json]:
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"} if key else {}) as session:
        client = Client(session, root, _PATIENCE_SECONDS)
        try:
            statuses = [await _status_of(client, name) for name in await _model_names(client, model)]
        except RequestFailed as failure:
            hint = "; give --api_key, or set BATON_API_KEY" if failure.kind == "HTTP 401" else ""
            cause = f"no answer in {_PATIENCE_SECONDS} s" if failure.kind == "timeout" else failure
            raise SetupError(f"cannot get the status of {root} ({cause}){hint}") from None
    return list({each["model"]: each for each in statuses}.values())  # a model may have several names


async def _model_names(client: Client, wanted: str | None) -> list[str]:
    """Returns the wanted name, or else all but the adapters'."""
    cards = (await client.ask("/v1/models")).get("data")
    if not (
        isinstance(cards, list) and cards and all(isinstance(c, dict) and c.get("owned_by") == "baton" for c in cards)
    ):
        raise SetupError(f"{client.root} is not a Baton server")
    if wanted and wanted not in (names := [card["id"] for card in cards]):
        raise SetupError(f"{client.root} serves {', '.join(map(repr, names))}, not {wanted!r}")
    return [wanted] if wanted else [card["id"] for card in cards if "parent" not in card]


async def _status_of(client: Client, name: str) -> Json:
    try:
        return await client.ask(f"/status?{urlencode({'model': name})}")
    except RequestFailed as failure:
        if failure.kind != "HTTP 503":
            raise
        return {"model": name, "state": "unavailable", "limit": str(failure).partition(": ")[2]}
