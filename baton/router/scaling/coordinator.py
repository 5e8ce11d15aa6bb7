"""The one place where a cluster's membership changes, however many routers it has. No I/O, no clock."""

import itertools
from dataclasses import replace

from baton.errors import RequestError
from baton.router.scaling.autoscaler import Autoscaler
from baton.router.scaling.members import MAX_MEMBERS, Change, Member, Membership, PastChange
from baton.router.scaling.samples import LoadSample, merged
from baton.router.settings import Autoscaling, Role, role_name

_KEPT_CHANGES = 32
_EVENT_KINDS = {"role": "role_changed", "drain": "drained", "resume": "resumed"}  # the others are scaling
_STALE_SAMPLE_SECONDS = 3.0


class Coordinator:
    def __init__(self, members: dict[str, Member], autoscaling: Autoscaling | None, starts_instances: bool) -> None:
        self.membership = Membership(members)
        self._starts_instances = starts_instances
        if autoscaling and not starts_instances:
            autoscaling = replace(autoscaling, max_instances=None)
        self._autoscaler = Autoscaler(autoscaling) if autoscaling else None
        self._most_instances = autoscaling.max_instances if autoscaling else None
        self._samples: dict[str, tuple[float, LoadSample]] = {}  # by router
        self._applied: dict[str, int] = {}  # likewise
        self._numbers = itertools.count()

    def sync(self, router: str, known: Membership, sample: LoadSample, now: float) -> Membership:
        """Takes a router's load, and returns the membership. A restarted coordinator recovers that from `known`."""
        self._adopt(known)
        self._samples[router] = now, sample
        self._samples = {name: each for name, each in self._samples.items() if now - each[0] < _STALE_SAMPLE_SECONDS}
        if self._autoscaler and router == min(self._samples):
            whole = merged(each for _, each in self._samples.values())
            for change in self._autoscaler.step(whole, self.membership.members, now):
                self._apply(change)
        self._applied = {name: self._applied.get(name, 0) for name in self._samples} | {router: known.applied}
        return replace(self.membership, applied=min(self._applied.values()))

    def change(self, known: Membership, change: Change, now: float) -> Membership:
        """Applies an operator's change."""
        self._adopt(known)
        if change.kind == "serve":
            serving = self.membership.serving.updated(change.serving)
            self.membership = replace(self.membership, version=self.membership.version + 1, serving=serving)
            return self.membership
        self._apply(change)
        if self._autoscaler:
            self._autoscaler.hold(now)
        return self.membership

    def _adopt(self, known: Membership) -> None:
        if known.version > self.membership.version:
            self.membership = known
        elif not self.membership.version:  # the routers have read the file's adapters
            self.membership = replace(self.membership, serving=known.serving)

    def _apply(self, change: Change) -> None:
        members, name = dict(self.membership.members), change.name
        if change.kind in ("join", "start"):
            name = self._add(change, members)
            done = f"is added, for {role_name(change.roles)}"
        elif (member := members.get(name)) is None:
            raise RequestError(f"no worker is named {name[:200]!r}", status=404)
        elif change.kind == "role":
            if Role.ENCODER in member.roles:
                raise RequestError(f"{name} only encodes images, and has no KV pool for another role", "role", 409)
            members[name], done = replace(member, roles=change.roles), f"takes the role {role_name(change.roles)}"
        elif change.kind == "remove":
            if not member.is_added:
                raise RequestError(f"{name} is in the cluster's file, so it can be drained but not removed", status=409)
            del members[name]
            done = "is removed"
        else:
            members[name] = replace(member, is_drained=change.kind == "drain")
            done = "is drained" if change.kind == "drain" else "is put back to work"
        if all(each.is_drained or Role.ENCODER in each.roles for each in members.values()):
            raise RequestError(f"{name} is the last worker that takes requests", status=409)
        if members != self.membership.members:
            version, kind = self.membership.version + 1, _EVENT_KINDS.get(change.kind, "scaled")
            changes = *self.membership.changes, PastChange(version, kind, name, f"{name} {done}: {change.reason}")
            self.membership = replace(
                self.membership, members=members, version=version, changes=changes[-_KEPT_CHANGES:]
            )

    def _add(self, change: Change, members: dict[str, Member]) -> str:
        if len(members) >= MAX_MEMBERS:
            raise RequestError(f"the cluster is at its limit of {MAX_MEMBERS} workers", status=409)
        if change.url:
            if change.name in members:
                raise RequestError(f"{change.name} is a worker already", "url", 409)
            members[change.name] = Member(change.roles, url=change.url)
            return change.name
        if not self._starts_instances:
            raise RequestError("give the url of a `baton serve`; instances are started only under Ray", "url")
        if self._most_instances and len(members) >= self._most_instances:
            raise RequestError(f"the cluster has its {self._most_instances} workers (max_instances)", status=409)
        name = next(name for number in self._numbers if (name := f"added-{number}") not in members)
        members[name] = Member(change.roles, started_as=max(change.roles))
        return name
