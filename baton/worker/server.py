"""Connects a worker's core to sockets, the clock and the model.

One loop owns all state. The model runs on another thread, so heartbeats, leases and transfers go on during a long
step, and nothing needs a lock.
"""

import logging
import math
import os
import time
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
import torch
import zmq

from baton.ctx_worker.phase import ContextPhase
from baton.distributed.leader import Leader
from baton.distributed.transfer import open_instance_transceiver
from baton.gen_worker.phase import GenerationPhase
from baton.gen_worker.prefix_pulls import PrefixPulls
from baton.grammars.compiler import BACKENDS, GrammarCompiler
from baton.kernels.interface import NUMERICS_VERSION
from baton.protocol import messages as m
from baton.protocol import sockets
from baton.protocol.codec import BadFrame, Codec
from baton.runner.new_weights import with_first_weights_located
from baton.text.tokenizer import Tokenizer
from baton.transfer.interface import Read
from baton.transfer.select import TransportSettings
from baton.worker.core import WorkerCore, welcome_of
from baton.worker.link_speed import LinkSpeed
from baton.worker.link_trials import LinkTrials
from baton.worker.settings import WorkerSettings
from baton.worker.stats_recorder import StatsRecorder
from baton.worker.step_pacer import open_pacer
from baton.worker.threaded_engine import LONGEST_WAIT_SECONDS, ThreadedEngine

_log = logging.getLogger(__name__)


def exit_now(code: int) -> NoReturn:
    """Writes out the log, and exits without waiting for other threads, one of which may have hung."""
    logging.shutdown()
    os._exit(code)


def _end_instance(reason: str) -> None:
    """Exits at once, from any thread: the model's thread may be waiting for the rank that is gone."""
    _log.error("%s, so the instance ends", reason)
    exit_now(1)


def _end_in_error(error: Exception) -> None:
    _log.error("the model has failed", exc_info=error)
    exit_now(1)


class WorkerServer:
    def __init__(self, settings: WorkerSettings, secret: str) -> None:
        torch.set_num_threads(1)  # torch only loads the weights; its idle threads would spin beside ours
        tokenizer = Tokenizer(Path(settings.engine.tokenizer_folder), Path(settings.engine.model_folder))
        grammars = GrammarCompiler(tokenizer, owns_process=True)
        self._codec = Codec(secret)
        self._loop = sockets.SocketLoop(self._codec.link_key)
        located = with_first_weights_located(settings.engine)
        self._threaded = ThreadedEngine(
            located, settings.threads, tokenizer, grammars, self._loop.call_soon, partial(open_pacer, settings)
        )
        engine, executor = self._threaded.engine, self._threaded.executor
        self.instruction_set = executor.kernels.instruction_set
        if executor.runner.config.product == "text":
            for name in BACKENDS:  # loading one later would hold the GIL, and stall the streams
                grammars.backend(name)

        self._socket, self.port = sockets.listen(settings.host, self._codec.link_key)
        self.is_encrypted = not sockets.is_loopback(settings.host)
        self._loop.watch(self._socket, self._receive)
        self._loop.watch(sockets.disconnections_of(self._socket), self._count_closed_links)
        self._closed_links = 0

        timeout, lora = settings.transfer_timeout_seconds, settings.engine.lora
        context = ContextPhase(engine, timeout)
        transceiver, self.transport_note = open_instance_transceiver(
            executor,
            settings.engine,
            TransportSettings(settings.transport, settings.host),
            secret,
            self._codec.sender,
            partial(self._loop.call_soon, self._on_read_end),
            context.may_read,
        )
        welcome = msgspec.structs.replace(
            welcome_of(engine, settings.engine),
            pid=os.getpid(),
            config_id=executor.config_id,
            tokenizer_id=tokenizer.identity,
            model_id=executor.model_id,
            numerics_id=executor.numerics_id,
            transport=transceiver.name,
            pool=transceiver.description,
            advertised_address=settings.network.advertised_address,
            cores_id=self._threaded.pacer.cores_id,
            is_nixl_only=settings.transport == "nixl",
            kernel_family=executor.kernels.family,
            numerics_version=NUMERICS_VERSION,
            lora=m.LoraLimits(lora.slots, lora.max_rank, executor.runner.adaptable) if lora else None,
        )
        # NIXL pins the pool, except in host memory that only this host's workers read.
        is_on_host, loader = settings.engine.device.gpu is None, self._threaded.loader
        loader.frees_pool = settings.transport == "zmq" or (is_on_host and settings.transport == "default")
        generation = GenerationPhase(engine, transceiver, self._send_to_peer, timeout, welcome.arithmetic_id)
        pulls = PrefixPulls(engine.layout, transceiver, self._send_to_peer)
        speed = LinkSpeed(engine.layout.block_bytes, transceiver.name, executor.cache.data.is_cuda)
        trials = LinkTrials(engine.kv.pools[0], transceiver, self._send_to_peer, speed)
        stats = StatsRecorder(engine, executor.runner.expert_load)
        self._core = WorkerCore(engine, context, generation, pulls, welcome, loader, self._counts, trials, stats)
        self._settings = settings
        self._tick_seconds, self._next_tick = min(0.05, timeout / 8), -math.inf

    def serve(self) -> bool:
        """Returns true once the worker has drained, and false if the model hangs."""
        if isinstance(runner := self._threaded.executor.runner, Leader):
            runner.lost.add_done_callback(lambda lost: _end_instance(lost.result()))
        is_drained = self._threaded.run(self._core, self._wait, self._settings.hang_timeout_seconds, _end_in_error)
        if not is_drained:
            _log.error("the model has made no progress for %g s", self._settings.hang_timeout_seconds)
        return is_drained

    def drain(self) -> None:
        """Begins a drain. Any thread or a signal handler may call it."""
        self._loop.call_soon(_log.warning, "got SIGTERM; it exits once its requests have moved or ended")
        self._loop.call_soon(self._core.drain, time.monotonic() + self._settings.drain_timeout_seconds)

    def _wait(self) -> bool:
        """Handles the next messages, calls and deadlines. Returns false once the worker has drained."""
        core = self._core
        if core.is_drained(time.monotonic()) and self._threaded.has_saved():
            return False
        self._loop.turn(self._tick_seconds if core.has_deadlines else LONGEST_WAIT_SECONDS)
        if (now := time.monotonic()) >= self._next_tick:
            core.tick(now)
            self._next_tick = now + self._tick_seconds
        return True

    def _counts(self) -> dict[str, int]:
        progress, bad_frames = self._threaded.executor.progress, self._codec.bad_frames
        return {"progress": progress, "bad_frames": bad_frames, "closed_links": self._closed_links}

    def _count_closed_links(self, monitor: zmq.Socket) -> None:
        self._closed_links += sum(1 for _ in sockets.waiting_messages(monitor))

    def _on_read_end(self, read: Read, error: str | None) -> None:
        self._core.on_read_end(read, error, time.monotonic())

    def _receive(self, link: zmq.Socket) -> None:
        for frames in sockets.waiting_messages(link):
            route = frames[:1] if link is self._socket else []
            try:
                sender, message = self._codec.decode(frames[-1])
            except BadFrame:
                continue
            self._core.on_message(sender, message, partial(self._send, link, route), time.monotonic())

    def _send(self, link: zmq.Socket, route: list[bytes], message: m.Message) -> None:
        try:
            link.send_multipart([*route, self._codec.encode(message)])
        except zmq.Again:
            _log.warning("the link to %s is closed for good", link.getsockopt_string(zmq.LAST_ENDPOINT))

    def _send_to_peer(self, peer: m.Peer, message: m.Message) -> None:
        try:
            self._send(self._loop.dial(peer, peer.port, self._receive), [], message)
        except (OSError, zmq.ZMQError) as error:  # the handoff then times out, and is recomputed
            _log.warning("cannot reach the worker at %s:%d: %s", peer.host, peer.port, error)
