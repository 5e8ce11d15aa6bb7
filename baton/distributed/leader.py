import contextlib
import queue
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial

import torch

from baton.distributed import messages as m
from baton.distributed.collectives import Collectives
from baton.distributed.follower import BLAME_SECONDS
from baton.distributed.groups import LinkBroken
from baton.distributed.links import RankLinks, open_links
from baton.distributed.nccl import serve_store
from baton.distributed.rank import Rank
from baton.distributed.remote import RemoteRank
from baton.errors import SetupError, first_line
from baton.host import allow_many_sockets
from baton.kernels.interface import empty_logits
from baton.runner.model_runner import ModelRunner, StartedPass, open_kernels
from baton.runner.plan import StepPlan
from baton.runner.settings import EngineSettings

_POLL_SECONDS = 0.05
_STOPPED_SECONDS = 10.0  # while starting, when there are no steps for a watchdog to count


class RankLost(SetupError):
    """A rank died or froze, so the instance cannot go on. The message says which rank, and how."""


def open_instance(settings: EngineSettings, threads: int) -> ModelRunner:
    """Returns the runner of a whole instance, and starts its other ranks. Each rank gets `threads` threads."""
    if settings.parallel.ranks > 1:
        return Leader(settings, threads)
    return ModelRunner(settings, open_kernels(settings, threads))


def _merged_digests(own: dict[str, str], answers: list[m.Done]) -> dict[str, str]:
    """Returns the digests of all ranks. Where two nodes have read one tensor, they must have found the same."""
    digests = dict(own)
    for name, digest in (item for answer in answers for item in answer.digests.items()):
        if digests.setdefault(name, digest) != digest:
            raise SetupError(f"a worker's nodes have different weights: their {name} differs")
    return digests


class Leader(Rank):
    """The rank that the engine calls as if it ran the whole model. When one rank is lost, it kills the others."""

    def __init__(self, settings: EngineSettings, threads: int) -> None:
        parallel = settings.parallel
        self.rank = parallel.leader
        self.followers: list[RemoteRank] = []
        self.lost: Future[str] = Future()
        self._losing = threading.Lock()
        self._is_closed = False
        self._store = contextlib.ExitStack()
        allow_many_sockets()
        links = open_links(parallel, settings.ranks_beside(self.rank))
        self.collectives = Collectives(settings, self.rank, links.pop(self.rank))
        with self.closed_on_error(), self._watching_start():
            self._start_followers(settings, threads, links)
            super().__init__(settings, threads, self.rank, self.collectives)
            loaded = self.answers()
            for follower, each in zip(self.followers, loaded, strict=True):
                self._require_same_facts(follower, each.facts)
                self.adaptable = self.adaptable | each.adaptable
            self.digests = _merged_digests(self.digests, loaded)
            self._connect(loaded)
        self._logits = empty_logits(self.max_logit_rows, self.config.output_width, self.cache.data.device)

    def warm_up(self, num_tokens: int) -> None:
        self._broadcast(m.WarmUp(num_tokens))
        with self._watching_start(), self._naming_lost_rank():
            super().warm_up(num_tokens)
            self.answers()

    def start(self, plan: StepPlan) -> StartedPass:
        self._broadcast(m.Step(plan))
        run = self.prepare_step(plan)

        def finish(meanwhile: Callable[[], None] | None) -> torch.Tensor:
            with self._naming_lost_rank():
                return self._logits[: run(self._logits, meanwhile)]

        return finish

    @property
    def progress(self) -> int:
        return super().progress + sum(follower.progress for follower in self.followers)

    def expert_load(self) -> dict[int, list[int]]:
        stages = [*(follower.expert_load for follower in self.followers), super().expert_load()]
        return {layer: counts for stage in stages for layer, counts in stage.items()}

    def expect_writes(self, blocks: range) -> None:
        self._broadcast(m.ExpectWrites(blocks.start, blocks.stop))
        super().expect_writes(blocks)

    def load_weights(self, handle: int, folder: str, source: str = "") -> dict[str, str]:
        own = partial(super().load_weights, handle, folder)
        return self._load_everywhere(m.LoadWeights(handle, folder, source), own)

    def drop_weights(self, handle: int) -> None:
        self._broadcast(m.DropWeights(handle))
        super().drop_weights(handle)

    def load_adapter(self, slot: int, adapter_id: str, data: bytes) -> None:
        own = partial(super().load_adapter, slot, adapter_id, data)
        self._load_everywhere(m.LoadAdapter(slot, adapter_id, data), own)

    def keep_pool(self, is_kept: bool) -> None:
        super().keep_pool(is_kept)
        self._broadcast(m.KeepPool(is_kept))

    def _load_everywhere(self, message: m.RankMessage, own: Callable[[], dict[str, str] | None]) -> dict[str, str]:
        """Returns the digests of all ranks, or raises once all have ended."""
        self._broadcast(message)
        try:
            digests = own() or {}
        finally:
            answers = self.answers()
        if problem := next((answer.problem for answer in answers if answer.problem), None):
            raise SetupError(problem)
        return _merged_digests(digests, answers)

    def close(self) -> None:
        self._is_closed = True
        for follower in self.followers:
            follower.kill()
        self.collectives.abort()
        self._store.close()

    def answers(self) -> list[m.Done]:
        """Waits for one `Done` from each follower."""
        return [self.answer_of(follower) for follower in self.followers]

    @contextlib.contextmanager
    def _naming_lost_rank(self) -> Iterator[None]:
        """Turns a broken link into a `RankLost` that names the rank whose death broke it."""
        try:
            yield
        except LinkBroken as error:
            with contextlib.suppress(TimeoutError):
                self.lost.result(BLAME_SECONDS)
            self._lose(f"the link between two ranks broke: {error}")
            raise RankLost(self.lost.result() if self.lost.done() else str(error)) from None

    @contextlib.contextmanager
    def _watching_start(self) -> Iterator[None]:
        has_started = threading.Event()

        def watch() -> None:
            stopped: set[int] = set()
            while not has_started.wait(_STOPPED_SECONDS):
                earlier, stopped = stopped, {follower.rank for follower in self.followers if follower.is_stopped}
                if frozen := earlier & stopped:
                    self._lose(f"rank {min(frozen)} is frozen")

        threading.Thread(target=watch, name="start", daemon=True).start()
        try:
            yield
        finally:
            has_started.set()

    def _start_followers(self, settings: EngineSettings, threads: int, links: dict[int, RankLinks]) -> None:
        instance = uuid.uuid4().hex
        try:
            for rank in range(settings.parallel.ranks):
                if rank != self.rank:
                    own = links.pop(rank, None)
                    self.followers.append(RemoteRank(settings, threads, rank, own, instance, self._lose))
        finally:
            for unused in links.values():
                unused.close()

    def _require_same_facts(self, follower: RemoteRank, theirs: dict[str, str]) -> None:
        for what, ours in self.facts.items():
            if theirs[what] != ours:
                raise SetupError(
                    f"a worker's ranks need the same {what}, but rank {self.rank} has {ours}, "
                    f"and rank {follower.rank} on {follower.host or 'the same node'} has {theirs[what]}"
                )

    def _connect(self, loaded: list[m.Done]) -> None:
        addresses = {follower.rank: each.mesh for follower, each in zip(self.followers, loaded, strict=True)}
        meshes = {rank: address for rank, address in {**addresses, self.rank: self.mesh_address}.items() if address}
        try:
            store = self._store.enter_context(serve_store(self._settings.nodes)) if self._settings.uses_nccl else None
            self._broadcast(m.Connect(meshes, store))
            self.connect(meshes, store)
        except RuntimeError as error:
            raise SetupError(f"the ranks cannot connect: {first_line(error)}") from None
        self.answers()

    def answer_of(self, follower: RemoteRank) -> m.Done:
        while not self.lost.done():
            with contextlib.suppress(queue.Empty):
                return follower.answers.get(timeout=_POLL_SECONDS)
        raise RankLost(self.lost.result())

    def _broadcast(self, message: m.RankMessage) -> None:
        for follower in self.followers:
            follower.send(message)

    def _lose(self, reason: str) -> None:
        with self._losing:
            if self._is_closed or self.lost.done():
                return
            self.close()
            self.lost.set_result(reason)
