"""What an operator can do to the weights and the adapters, whichever server's route asks for it."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from baton.api.adapter import not_ready
from baton.api.app import HttpServer
from baton.api.bodies import Json
from baton.errors import RequestError, SetupError
from baton.files import absolute_if_local
from baton.models.lora_file import MAX_ADAPTERS, check_adapter_name, check_takes_lora
from baton.router.connections import WorkerConnections
from baton.router.scaling.members import AdapterRef, PauseMode


@dataclass(eq=False)
class ServingActions:
    """Each action returns once every router has carried it out."""

    http: HttpServer
    connections: WorkerConnections
    _serve: Callable[..., Awaitable[None]]  # changes fields of `Serving`

    def __post_init__(self) -> None:
        self.serving, self._lifecycle = self.http.serving, self.connections.lifecycle

    def describe(self) -> Json:
        versions, state = self._lifecycle.versions, self.serving.state
        current, workers = versions.current, sorted(self._lifecycle.workers.values(), key=lambda each: each.peer.name)
        return {
            "model": current.source or str(self.http.files.folder),
            "system_fingerprint": self._lifecycle.numerics_id,
            "is_paused": self.serving.is_paused,
            "sleep_level": state.sleep_level,
            "workers": [
                {
                    "name": worker.peer.name,
                    "has_weights": current.id in worker.holdings.weights,
                    "versions": len(worker.holdings.weights),
                    "is_asleep": worker.holdings.is_asleep,
                    "problem": worker.holdings.problems.get(current.id),
                }
                for worker in workers
            ],
        }

    async def update_weights(self, source: str, aborts: bool) -> None:
        self._require_open()
        async with self.serving.staged(absolute_if_local(source), aborts) as weights:
            level = {"sleep_level": 1} if self.serving.state.sleep_level == 2 else {}  # or they would be dropped again
            await self._serve(weights=weights, aborts=int(aborts), **level)

    async def pause(self, mode: PauseMode, sleep_level: int | None = None) -> None:
        self._require_open()
        level = max(self.serving.state.sleep_level, sleep_level or 0)
        if mode == "keep" and level == 2:
            raise RequestError("level 2 drops the weights that open requests began with; use abort or wait", "mode")
        if mode == "wait" and self.serving.state.sleep_level and self._lifecycle.versions.users:
            raise RequestError("the open requests cannot finish while the workers sleep; wake them first", "mode", 409)
        await self._serve(pause=mode, sleep_level=level, aborts=int(mode == "abort"))

    async def resume(self) -> None:
        if self.serving.state.sleep_level:
            raise RequestError("the workers are asleep; call /wake_up", status=409)
        await self._serve(pause=None)

    async def wake(self, is_whole: bool) -> None:
        """Unless it `is_whole`, only the weights come back."""
        if not is_whole:
            await self._serve(sleep_level=min(1, self.serving.state.sleep_level))
            return
        await self._serve(sleep_level=0, pause=None)
        if not self.http.is_ready:
            raise not_ready()
        if problem := self.serving.weights_problem:
            raise RequestError(f"{problem}; load others with POST /admin/weights", status=409)

    async def load_adapter(self, name: str, source: str, replaces: bool) -> None:
        def check_name() -> None:
            check_adapter_name(name, self.http.model_names)
            if name not in self.serving.adapters and name in self.http.names_on_port():
                raise SetupError(f"another model on this port, or an adapter of one, is named {name!r}")
            if name in self.serving.adapters and not replaces:
                raise SetupError(f"an adapter named {name!r} is loaded; unload it first, or set load_inplace")
            if len({*self.serving.state.adapters, name}) > MAX_ADAPTERS:
                raise SetupError(f"the limit of {MAX_ADAPTERS} adapters is reached; unload one first")

        if not self.http.is_ready:
            raise not_ready()
        try:
            check_takes_lora(self.serving.model)
            check_name()
            file = await self.serving.read_adapter(absolute_if_local(source))
            check_name()
        except SetupError as error:
            is_absent = source.startswith(("/", ".")) and not os.path.exists(source)
            raise RequestError(str(error), status=404 if is_absent else 400) from None
        await self._serve(adapters={name: AdapterRef(file.source, file.id)})

    async def unload_adapter(self, name: str) -> None:
        if name not in self.serving.state.adapters:
            raise RequestError(f"no adapter is named {name!r}", "lora_name", 404, "model_not_found")
        await self._serve(adapters={name: None})

    def _require_open(self) -> None:
        if not self.http.is_open:
            raise not_ready()
