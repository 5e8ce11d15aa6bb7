"""The workers that a cluster is meant to have, and what they serve. Each router brings itself into line with this."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from baton.protocol.messages import WeightsRef
from baton.router.settings import Role

MAX_MEMBERS = 4096
PauseMode = Literal["abort", "wait", "keep"]  # what becomes of the open requests


@dataclass(frozen=True)
class Member:
    roles: frozenset[Role]
    is_drained: bool = False
    url: tuple[str, int] | None = None  # of a `baton serve` that was joined at run time
    started_as: Role | None = None  # of an instance that was started at run time: the group whose keys it has

    @property
    def is_added(self) -> bool:
        return bool(self.url or self.started_as)


class AdapterRef(NamedTuple):
    source: str  # a folder or a hub id
    id: str = ""  # its content hash; empty for one that the cluster's file names


@dataclass(frozen=True)
class Serving:
    weights: WeightsRef | None = None  # None until the first swap
    adapters: dict[str, AdapterRef] = field(default_factory=dict)  # by name
    pause: PauseMode | None = None
    sleep_level: int = 0
    aborts: int = 0  # a router ends its open requests when this rises

    def updated(self, changes: dict[str, Any]) -> "Serving":
        """`adapters` has only those that change, with None to unload one, and `aborts` is added to the count."""
        adapters = {name: ref for name, ref in (self.adapters | changes.get("adapters", {})).items() if ref}
        return replace(replace(self, **changes), adapters=adapters, aborts=self.aborts + changes.get("aborts", 0))


class PastChange(NamedTuple):
    version: int  # that it made
    kind: str  # of its event
    name: str
    message: str


@dataclass(frozen=True)
class Membership:
    members: dict[str, Member]  # by name
    version: int = 0
    changes: tuple[PastChange, ...] = ()  # the latest ones, so that a router which syncs seldom misses none
    serving: Serving = field(default_factory=Serving)
    applied: int = 0  # the last version that a router has carried out or, from the coordinator, that all have


@dataclass(frozen=True)
class Change:
    kind: str  # role, drain, resume, remove, join, start or serve
    name: str = ""  # a new instance is given one
    roles: frozenset[Role] = frozenset()
    url: tuple[str, int] | None = None
    reason: str = "an operator asked"
    serving: dict[str, Any] = field(default_factory=dict)  # for `Serving.updated`
