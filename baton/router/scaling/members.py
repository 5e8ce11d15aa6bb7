"""The workers that a cluster is meant to have. Each router brings its connections into line with this."""

from dataclasses import dataclass

from baton.router.settings import Role

MAX_MEMBERS = 4096


@dataclass(frozen=True)
class Member:
    roles: frozenset[Role]
    is_drained: bool = False
    url: tuple[str, int] | None = None  # of a `baton serve` that was joined at run time
    started_as: Role | None = None  # of an instance that was started at run time: the group whose keys it has

    @property
    def is_added(self) -> bool:
        return bool(self.url or self.started_as)


@dataclass(frozen=True)
class Membership:
    members: dict[str, Member]  # by name
    version: int = 0
    last_change: str = ""


@dataclass(frozen=True)
class Change:
    kind: str  # role, drain, resume, remove, join or start
    name: str = ""  # a new instance is given one
    roles: frozenset[Role] = frozenset()
    url: tuple[str, int] | None = None
    reason: str = "an operator asked"
