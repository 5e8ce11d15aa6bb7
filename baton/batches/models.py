"""Ties a job to the models that it began with, so that its results never mix two."""

import asyncio
import time
from collections.abc import Callable, Collection
from typing import Protocol

import msgspec

from baton.api.model_facts import ModelFacts
from baton.errors import SetupError

Cards = dict[str, ModelFacts | None]  # by name; None while that model is not ready
Pins = dict[str, dict[str, str]]  # by name: a fingerprint of each part
RETRY_SECONDS = 1.0
_ARITHMETIC = "arithmetic (the KV dtype, the kind of device, or Baton's numerics version)"
_SYSTEM = "system_fingerprint"


class Unavailable(Exception):
    """The server, or a model of the job, does not answer now."""


class ModelChanged(SetupError):
    pass


class Server(Protocol):
    async def call(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        """Returns the status and the body of the response to a GET, or to a POST. Raises `Unavailable` for none."""


class _Card(msgspec.Struct):
    id: str
    owned_by: str = ""
    parent: str | None = None
    baton: ModelFacts | None = None


class _CardList(msgspec.Struct):
    data: list[_Card]


async def read_cards(server: Server) -> tuple[Cards, list[str]]:
    """Returns what a server has, and which of those names are not adapters."""
    status, body = await server.call("/v1/models")
    if status in (401, 403):
        raise SetupError("the server refuses the API key; give --api_key, or set OPENAI_API_KEY")
    if status >= 500 or status == 429:
        raise Unavailable(f"it answers with HTTP {status}")
    try:
        cards = msgspec.json.decode(body, type=_CardList).data
    except ValueError:
        cards = []
    if not cards or any(card.owned_by != "baton" for card in cards):
        raise SetupError("the server at that URL is not a Baton cluster")
    return {card.id: card.baton for card in cards}, [card.id for card in cards if not card.parent]


def ready_facts(cards: Cards, names: Collection[str]) -> dict[str, ModelFacts]:
    for name in names:
        if not cards.get(name):
            raise Unavailable(f"the model {name!r} is {'not ready' if name in cards else 'no longer served'}")
    return {name: facts for name in names if (facts := cards[name])}


async def wait_until_ready(
    server: Server, names: Collection[str], patience_seconds: float, on_wait: Callable[[str], None] = lambda cause: None
) -> dict[str, ModelFacts]:
    """Returns the models' facts, or raises `Unavailable`. `on_wait` is told why, if there is a wait."""
    deadline, has_waited = time.monotonic() + patience_seconds, False
    while True:
        try:
            return ready_facts((await read_cards(server))[0], names)
        except Unavailable as error:
            if time.monotonic() >= deadline:
                raise
            if not has_waited:
                on_wait(str(error))
            has_waited = True
        await asyncio.sleep(RETRY_SECONDS)


def pins_of(facts: dict[str, ModelFacts]) -> Pins:
    return {name: each.fingerprints | {_SYSTEM: each.system_fingerprint} for name, each in facts.items()}


def is_pinned(fingerprint: str, pins: Pins) -> bool:
    """Whether an answer came from one of the job's models. Workers that differ give "a+b", and one may be down."""
    given = set(fingerprint.split("+"))
    return any(given <= (own := set(pin[_SYSTEM].split("+"))) or own <= given for pin in pins.values())


def check_unchanged(pins: Pins, now: Pins) -> None:
    for name, pin in pins.items():
        changed = [part for part, value in pin.items() if part != _SYSTEM and now[name].get(part, value) != value]
        if not (is_pinned(now[name][_SYSTEM], {name: pin}) or {"weights", "adapter"} & set(changed)):
            changed.append(_ARITHMETIC)
        if changed:
            raise ModelChanged(
                f"the model {name!r} has changed since the job began, in its {' and its '.join(changed)}"
            )
