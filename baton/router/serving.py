"""Keeps one router to what the operator has chosen to serve: the weights, the adapters, and any pause or sleep."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from baton.errors import RequestError, SetupError
from baton.models.config import ModelConfig
from baton.models.lora_file import LoraFile
from baton.protocol import messages as m
from baton.router.lifecycle import Lifecycle
from baton.router.scaling.members import AdapterRef, Serving
from baton.router.versions import MAX_VERSIONS

_log = logging.getLogger(__name__)
SWAP_SECONDS = 1800.0
_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class Binding:
    """What a request that arrives now is served with. It can be pickled, for the helper that reads a large body."""

    weights: str
    numerics_id: str
    adapters: dict[str, str]  # content hashes by name

    def fingerprint(self, adapter: str) -> str:
        return (
            "+".join(f"{each}-{adapter[:8]}" for each in self.numerics_id.split("+")) if adapter else self.numerics_id
        )


class ServingControl:
    """Use it only from the router's event loop."""

    def __init__(self, lifecycle: Lifecycle, model: ModelConfig) -> None:
        self.state = Serving()
        self.is_closed = False
        self.adapters: dict[str, LoraFile] = {}  # by name. It is replaced and never changed, so a request can keep it
        self._lifecycle, self.model = lifecycle, model
        self._ids: dict[str, str] = {}
        self._reading: dict[AdapterRef, asyncio.Task[None]] = {}
        self._files: dict[AdapterRef, LoraFile | SetupError] = {}
        self._is_resumed = asyncio.Event()
        self._is_resumed.set()
        self._awaits_workers = False  # to sleep or wake

    @property
    def is_paused(self) -> bool:
        return self.state.pause is not None

    @property
    def weights_problem(self) -> str | None:
        """Why no worker can load the weights that new requests need, if none can."""
        return self._lifecycle.versions.problem_with(self._lifecycle.versions.current.id)

    @property
    def is_settled(self) -> bool:
        """Whether the last state has been carried out."""
        versions = self._lifecycle.versions
        if self._awaits_workers and versions.sleep_level == self.state.sleep_level and versions.is_settled:
            self._awaits_workers = False
        is_draining = self.state.pause in ("abort", "wait") and versions.users > 0
        return not (self._reading or is_draining or self._awaits_workers)

    @property
    def lora_limits(self) -> m.LoraLimits | None:
        """The tightest limits of the workers, or None unless all take adapters."""
        every = [worker.limits.lora for worker in self._lifecycle.workers.values()]
        if not (limits := [each for each in every if each]) or len(limits) < len(every):
            return None
        return m.LoraLimits(
            min(each.slots for each in limits), min(each.max_rank for each in limits), limits[0].modules
        )

    @property
    def binding(self) -> Binding:
        return Binding(self._lifecycle.versions.current.id, self._lifecycle.numerics_id, self._ids)

    @contextlib.contextmanager
    def bound(self) -> Iterator[Binding]:
        """Keeps the present weights and adapters for a request, whatever is swapped or unloaded during the block."""
        versions, _files_in_use = self._lifecycle.versions, self.adapters
        versions.pin(weights := versions.current.id)
        try:
            yield self.binding
        finally:
            versions.unpin(weights)
            self._follow_sleep()

    async def wait_until_resumed(self) -> None:
        await self._is_resumed.wait()

    def close(self) -> None:
        """Lets no request wait for a resume that will not come."""
        self.is_closed = True
        self._is_resumed.set()
        if self.state.sleep_level:
            self._lifecycle.fail_all("the server is shutting down", time.monotonic())
        self._lifecycle.hold(False, time.monotonic())

    def adopt(self, state: Serving) -> None:
        before, self.state, lifecycle, now = self.state, state, self._lifecycle, time.monotonic()
        if state.aborts > before.aborts:
            lifecycle.fail_all("an operator aborted the open requests; send this one again", now)
        if state.weights != before.weights:
            lifecycle.set_weights(state.weights, lifecycle.versions.sleep_level)
            message = f"new requests get the weights of {lifecycle.versions.current.source!r}"
            lifecycle.events.add("weights", None, message, now, logging.INFO)
        if (state.pause, state.sleep_level) != (before.pause, before.sleep_level):
            kind, how = (
                ("paused", f" ({state.pause}, sleep level {state.sleep_level})") if state.pause else ("resumed", "")
            )
            lifecycle.events.add(kind, None, f"an operator has {kind} the cluster{how}", now, logging.INFO)
        self._awaits_workers |= state.sleep_level != before.sleep_level
        (self._is_resumed.clear if state.pause else self._is_resumed.set)()
        self._follow_sleep()
        lifecycle.hold(state.pause == "keep", now)
        self._files = {ref: file for ref, file in self._files.items() if ref in state.adapters.values()}
        for ref in {*state.adapters.values()} - self._files.keys() - self._reading.keys():
            if file := lifecycle.adapter_files.get(ref.id):
                self._files[ref] = file
            else:
                self._reading[ref] = asyncio.create_task(self._read(ref))
        self._name_adapters()

    async def check_adapters(self) -> None:
        """Waits for the adapters to be read. Raises a SetupError if one of the file's cannot be served."""
        while self._reading:
            await asyncio.wait(self._reading.values())
        for name, ref in self.state.adapters.items():
            try:
                if not ref.id and isinstance(file := self._files[ref], SetupError):
                    raise file
                if not ref.id and self._lifecycle.workers:
                    self._check_fits(self.adapters[name])
            except SetupError as error:
                raise SetupError(f"lora_modules: {name}: {error}") from None

    async def read_adapter(self, source: str) -> LoraFile:
        """Returns an adapter that the workers can serve. `adopt` finds it by its id, as long as it is kept."""
        self._check_fits(None)
        self._check_fits(file := await asyncio.to_thread(LoraFile, source, self.model))
        return self._lifecycle.adapter_files.setdefault(file.id, file)

    @contextlib.asynccontextmanager
    async def staged(self, source: str, aborts: bool) -> AsyncIterator[m.WeightsRef]:
        """Has every worker load a checkpoint beside its weights. They drop it after the block, unless it is adopted."""
        versions = self._lifecycle.versions
        if versions.trial:
            raise RequestError("other weights are being loaded; wait for that call to end", status=409)
        if versions.count >= MAX_VERSIONS and not aborts:
            problem = f"open requests keep {MAX_VERSIONS} versions of the weights in memory, which is the limit"
            raise RequestError(f"{problem}; wait for them, or abort them", status=409)
        trial, deadline = versions.begin_trial(source), time.monotonic() + SWAP_SECONDS
        try:
            while not trial.has_ended and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
            if not trial.weights:
                problem = trial.problem or f"the workers did not load them in {SWAP_SECONDS:g} s"
                raise RequestError(f"the weights were not changed: {problem}", "model", 400 if trial.problem else 504)
            yield trial.weights
        finally:
            versions.end_trial()

    def _follow_sleep(self) -> None:
        """Workers are told to sleep only once the requests that must finish have."""
        versions, level = self._lifecycle.versions, self.state.sleep_level
        if level != versions.sleep_level and (level < 1 or self.state.pause == "keep" or not versions.users):
            self._lifecycle.set_weights(None, level)

    def _check_fits(self, file: LoraFile | None) -> None:
        if not (limits := self.lora_limits):
            raise SetupError("every worker must take LoRA adapters; start them with `enable_lora: true`")
        if file:
            file.check_fits(limits.modules, limits.max_rank)

    async def _read(self, ref: AdapterRef) -> None:
        try:
            file = await asyncio.to_thread(LoraFile, ref.source, self.model)
            if ref.id not in ("", file.id):
                raise SetupError(f"{ref.source} has changed since another router loaded it")
            self._files[ref] = self._lifecycle.adapter_files.setdefault(file.id, file)
        except SetupError as error:
            self._files[ref] = error
            if ref.id:
                _log.error("this router cannot serve an adapter: %s", error)
        finally:
            del self._reading[ref]
        self._name_adapters()

    def _name_adapters(self) -> None:
        """A name that is being loaded again keeps its old adapter until the new one has been read."""
        found = {name: self._files.get(ref, self.adapters.get(name)) for name, ref in self.state.adapters.items()}
        self.adapters = {name: file for name, file in found.items() if isinstance(file, LoraFile)}
        self._ids = {name: file.id for name, file in self.adapters.items()}
