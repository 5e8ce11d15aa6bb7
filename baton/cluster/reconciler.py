"""Keeps one router's connections in line with the cluster's membership, and tells the coordinator its load."""

import asyncio
import contextlib
import time
import uuid
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from baton.api.http import show_address
from baton.cluster.locate_worker import locate_worker
from baton.cluster.supervisor import LocatedWorker, Supervisor
from baton.cluster.tasks import cancel_all
from baton.config.plan import ClusterPlan, JoinedWorker
from baton.config.schema import parse_address
from baton.errors import RequestError, SetupError
from baton.router.connections import WorkerConnections
from baton.router.registry import Session
from baton.router.scaling.coordinator import Coordinator
from baton.router.scaling.members import AdapterRef, Change, Member, Membership, Serving
from baton.router.scaling.samples import LoadSample, LoadSampler
from baton.router.serving import ServingControl
from baton.router.settings import Role, role_name

_LONGEST_SYNC_SECONDS, _SAMPLES_PER_WINDOW = 0.5, 16
_POLL_SECONDS, _HURRIED_SECONDS = 0.05, 0.02
_ONE_PHASE = frozenset([Role.GENERATION])


class CoordinatorClient(Protocol):
    """A router's way to the coordinator. `sync` and `change` raise a RequestError if that cannot be reached."""

    async def sync(self, router: str, known: Membership, sample: LoadSample) -> Membership: ...

    async def change(self, known: Membership, change: Change) -> Membership: ...

    async def locate(self, name: str) -> LocatedWorker | None:
        """Returns where an instance that the coordinator started is, or None while it is not ready."""


def members_of(plan: ClusterPlan) -> dict[str, Member]:
    roles = {worker.settings.name: worker.roles for worker in plan.launched}
    roles |= {show_address(*worker.address): worker.roles for worker in plan.joined}
    return {name: Member(_ONE_PHASE if plan.model.kind == "encoder" else own) for name, own in roles.items()}


class LocalCoordinator:
    """The coordinator of a cluster that has one router, in that router's process. It starts no instances."""

    def __init__(self, plan: ClusterPlan) -> None:
        self._coordinator = Coordinator(members_of(plan), plan.router.autoscaling, starts_instances=False)

    async def sync(self, router: str, known: Membership, sample: LoadSample) -> Membership:
        return self._coordinator.sync(router, known, sample, time.monotonic())

    async def change(self, known: Membership, change: Change) -> Membership:
        return self._coordinator.change(known, change, time.monotonic())

    async def locate(self, name: str) -> None:
        return None


class MembershipReconciler:
    """Applies each new membership to this router, and passes the admin routes' changes to the coordinator."""

    def __init__(
        self,
        plan: ClusterPlan,
        connections: WorkerConnections,
        supervisor: Supervisor,
        coordinator: CoordinatorClient,
        serving: ServingControl,
    ) -> None:
        self._plan = plan
        self._connections = connections
        self._supervisor = supervisor
        self._coordinator = coordinator
        self._serving = serving
        adapters = {name: AdapterRef(source) for name, source in plan.files.lora_modules.items()}
        self._membership = Membership(members_of(plan), serving=Serving(adapters=adapters))
        connections.members = self._membership.members
        serving.adopt(self._membership.serving)
        self.has_synced = asyncio.Event()  # so that a router which replaces another serves what that one did
        self._applied = 0
        self._awaited: dict[asyncio.Future[None], int] = {}  # each with the version that all routers must carry out
        self._hurry = asyncio.Event()
        self._join_tasks: dict[str, asyncio.Future[None]] = {}  # one for each worker that was added at run time
        self._leave_tasks: dict[str, asyncio.Future[None]] = {}  # one for each that is being removed
        connections.on_session = self._on_session

    async def run(self) -> None:
        """Syncs with the coordinator until it is cancelled."""
        name, sampler = uuid.uuid4().hex, LoadSampler(self._connections.registry)
        autoscaling = self._plan.router.autoscaling
        seconds = min(_LONGEST_SYNC_SECONDS, autoscaling.window_seconds / _SAMPLES_PER_WINDOW if autoscaling else 1)
        try:
            while self._plan.is_changeable:
                sample = sampler.take(time.monotonic()) if autoscaling else LoadSample()
                with contextlib.suppress(RequestError):  # nothing changes until the coordinator is back
                    await self._sync(name, sample)
                self._hurry.clear()
                is_behind = self._awaited or self._applied < self._membership.version
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HURRIED_SECONDS if is_behind else seconds):
                        await self._hurry.wait()
            self.has_synced.set()
            await asyncio.Future()
        finally:
            await cancel_all([*self._join_tasks.values(), *self._leave_tasks.values()])

    async def _sync(self, name: str, sample: LoadSample) -> None:
        if self._serving.is_settled:
            self._applied = self._membership.version
        membership = await self._coordinator.sync(name, replace(self._membership, applied=self._applied), sample)
        self._adopt(membership)
        self.has_synced.set()
        for done, version in self._awaited.items():
            if version <= membership.applied and not done.done():
                done.set_result(None)

    async def serve(self, **changes: Any) -> None:
        """Changes fields of `Serving`, and returns once every router has carried that out."""
        self._adopt(membership := await self._coordinator.change(self._membership, Change("serve", serving=changes)))
        self._awaited[done := asyncio.Future[None]()] = membership.version
        self._hurry.set()
        try:
            await done
        finally:
            del self._awaited[done]

    def describe(self) -> dict[str, Any]:
        sessions, members = self._sessions(), self._membership.members

        def row(name: str) -> dict[str, Any]:
            if not (session := sessions.get(name)):
                return {"name": name, "role": role_name(members[name].roles), "state": "absent", "requests": 0}
            worker = session.worker
            requests = worker.requests + worker.batch.requests
            state = "active" if not worker.is_draining else "draining" if requests else "drained"
            return {"name": name, "role": role_name(worker.roles), "state": state, "requests": requests}

        last_change = self._membership.changes[-1].message if self._membership.changes else ""
        return {"workers": [row(name) for name in members | sessions], "last_change": last_change}

    async def change(self, change: Change) -> None:
        if self._plan.model.kind == "encoder" and change.roles - _ONE_PHASE:
            raise RequestError("an encoder has one phase, so all its workers have the role generation", "role")
        takers = self._connections.lifecycle.open_workers
        open_names = [name for name, session in self._sessions().items() if session.worker in takers]
        if change.kind in ("drain", "remove") and open_names == [change.name]:
            raise RequestError(f"{change.name} is the last worker that takes requests", status=409)
        self._adopt(await self._coordinator.change(self._membership, change))

    async def join(self, url: str, change: Change) -> None:
        """Adds the worker at a URL. It is tried first, so that the operator hears what is wrong with it."""
        try:
            host, port = parse_address(url)
        except ValueError:
            raise RequestError("url should be the host:port of a `baton serve`", "url") from None
        name = show_address(host, port)
        if name in self._membership.members or name in self._leave_tasks:
            raise RequestError(f"{name} is a worker already", "url", 409)
        try:
            if not (address := await asyncio.to_thread(locate_worker, host, port, self._supervisor.secret)):
                raise SetupError(f"no `baton serve` is ready at {name}")
            await self._connections.check(name, address)
        except (SetupError, TimeoutError, OSError, UnicodeError) as error:
            raise RequestError(str(error) or f"the worker of {name} does not answer", "url") from None
        await self.change(replace(change, name=name, url=(host, port)))

    def _sessions(self) -> dict[str, Session]:
        return {session.name: session for session in self._connections.registry.sessions.values()}

    def _on_session(self, session: Session) -> None:
        """Gives a worker that joins, or joins again, the role and drain state that the membership has for it."""
        member = self._membership.members.get(session.name)
        session.worker.is_draining = member is None or member.is_drained
        if member:
            session.worker.roles = member.roles
        if member and member.is_added:
            asyncio.get_running_loop().call_soon(self._share_work, session)

    def _share_work(self, session: Session) -> None:
        self._connections.lifecycle.assign(session.worker, session.worker.roles, time.monotonic())

    def _adopt(self, membership: Membership) -> None:
        if membership.version <= self._membership.version:
            return
        for change in membership.changes if self.has_synced.is_set() else ():  # or they are older than this router
            if change.version > self._membership.version:
                self._connections.lifecycle.events.add(change.kind, change.name, change.message, time.monotonic())
        self._connections.members = membership.members
        before, self._membership, sessions = self._membership.members, membership, self._sessions()
        self._serving.adopt(membership.serving)
        for name, member in membership.members.items():
            if member.is_added and name not in self._join_tasks:
                self._join_tasks[name] = asyncio.ensure_future(self._keep_connected(name, member))
            if (session := sessions.get(name)) and member != (old := before.get(name, member)):
                worker = session.worker
                if member.is_drained != old.is_drained:
                    worker.is_draining, worker.is_dismissed = member.is_drained, False
                self._connections.lifecycle.assign(worker, member.roles, time.monotonic())
        for name in self._join_tasks.keys() - membership.members.keys():
            self._leave_tasks[name] = asyncio.ensure_future(self._remove_when_idle(name, self._join_tasks.pop(name)))

    async def _keep_connected(self, name: str, member: Member) -> None:
        if leave_task := self._leave_tasks.get(name):
            await asyncio.wait([leave_task])
        if member.url:
            await self._supervisor.keep_joined(JoinedWorker(member.roles, member.url), None)
        else:
            await self._supervisor.keep_connected(name, member.roles, partial(self._coordinator.locate, name))

    def _is_needed(self, session: Session) -> bool:
        """Whether a worker must stay connected. Even after it is dismissed, another may be reading its KV."""
        routed_requests = self._connections.lifecycle.routed_requests.values()
        return not session.worker.is_dismissed or any(routed.needs(session.worker) for routed in routed_requests)

    async def _remove_when_idle(self, name: str, join_task: asyncio.Future[None]) -> None:
        try:
            while (session := self._sessions().get(name)) and self._is_needed(session):
                session.worker.is_draining = True
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            await cancel_all([join_task])
            self._leave_tasks.pop(name, None)
