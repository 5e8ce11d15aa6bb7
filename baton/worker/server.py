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

import torch
import zmq

from baton.ctx_worker.phase import ContextPhase
from baton.distributed.leader import Leader, open_instance
from baton.distributed.transfer import open_instance_transceiver
from baton.engine.chunk import ScheduledChunk
from baton.engine.engine import Engine
from baton.engine.executor import StepExecutor
from baton.engine.grammar_threads import GrammarThreads
from baton.engine.model_thread import ModelThread
from baton.gen_worker.phase import GenerationPhase
from baton.grammars.compiler import BACKENDS, GrammarCompiler
from baton.kv_cache.memory_watch import MemoryWatch
from baton.protocol import messages as m
from baton.protocol import sockets
from baton.protocol.codec import BadFrame, Codec
from baton.protocol.request import Outcome
from baton.text.tokenizer import Tokenizer
from baton.transfer.interface import Read
from baton.transfer.select import TransportSettings
from baton.worker.core import WorkerCore
from baton.worker.link_trials import LinkTrials
from baton.worker.settings import WorkerSettings
from baton.worker.stats_recorder import StatsRecorder
from baton.worker.watchdog import Watchdog

_log = logging.getLogger(__name__)
_LONGEST_TICK_SECONDS = 0.5


def _end_instance(reason: str) -> None:
    """At once and from any thread: the model's may be waiting for the rank that is gone."""
    _log.error("%s, so the instance ends", reason)
    os._exit(1)


def _end_in_error(error: Exception) -> None:
    _log.error("the model has failed", exc_info=error)
    os._exit(1)


class WorkerServer:
    def __init__(self, settings: WorkerSettings, secret: str) -> None:
        torch.set_num_threads(1)  # torch only loads the weights; its idle threads would spin beside ours
        tokenizer = Tokenizer(Path(settings.engine.tokenizer_folder), Path(settings.engine.model_folder))
        opener = partial(open_instance, settings.engine, settings.threads)
        self._runner = runner = StepExecutor(
            settings.engine, opener, len(tokenizer.token_bytes), tokenizer.stop_tokens, tokenizer.encode_plain
        )
        self.instruction_set = runner.kernels.instruction_set
        runner.warm_up()
        grammars = GrammarCompiler(tokenizer, owns_process=True)
        # Loading one later would hold the GIL, and stall the streams.
        for name in BACKENDS if runner.shard.config.product == "text" else ():
            grammars.backend(name)

        self._codec = Codec(secret)
        self._loop = sockets.SocketLoop(self._codec.link_key)
        self._socket, self.port = sockets.listen(settings.host, self._codec.link_key)
        self.is_encrypted = not sockets.is_loopback(settings.host)
        self._loop.watch(self._socket, self._receive)
        self._loop.watch(sockets.disconnections_of(self._socket), self._count_closed_links)
        self._closed_links = 0

        grammar_threads = GrammarThreads(grammars, lambda _: self._loop.call_soon(lambda: None))
        engine, timeout = Engine(settings.engine, runner, grammar_threads.compile), settings.transfer_timeout_seconds
        context = ContextPhase(engine, timeout)
        transceiver, self.transport_note = open_instance_transceiver(
            runner,
            settings.engine.parallel,
            TransportSettings(settings.transport, settings.host),
            secret,
            self._codec.sender,
            partial(self._loop.call_soon, self._on_read_end),
            context.may_read,
        )

        self._memory = MemoryWatch(engine.pool, engine.layout.block_bytes, settings.engine.device.gpu is None)
        welcome = m.Welcome(
            pid=os.getpid(),
            config_id=runner.config_id,
            tokenizer_id=tokenizer.identity,
            model_id=runner.model_id,
            numerics_id=runner.numerics_id,
            kv_dtype=settings.engine.kv_dtype,
            tokens_per_block=settings.engine.tokens_per_block,
            transport=transceiver.name,
            pool=transceiver.description,
            max_seq_len=engine.longest_request,
            pool_blocks=engine.pool.total,
            max_num_tokens=settings.engine.max_num_tokens,
            max_batch_size=min(settings.engine.max_batch_size, settings.engine.max_num_tokens),
            reuses_blocks=settings.engine.reuses_blocks,
            advertised_address=settings.network.advertised_address,
            is_nixl_only=settings.transport == "nixl",
        )
        generation = GenerationPhase(engine, transceiver, self._send_to_peer, timeout, runner.numerics_id)
        self._trials = LinkTrials(engine.pool, transceiver, self._send_to_peer)
        self._recorder = StatsRecorder(engine)
        self._core = WorkerCore(engine, context, generation, welcome, self._counts, self._trials, self._recorder)
        self._settings = settings
        self._busy_tick_seconds = min(0.05, timeout / 8)

    def serve(self) -> bool:
        """Returns true once it has drained, and false if the model hangs."""
        on_step_end = partial(self._loop.call_soon, self._on_step_end)
        model = ModelThread(self._runner, self._settings.engine.parallel.pipeline, on_step_end, _end_in_error)
        if isinstance(self._runner.shard, Leader):
            self._runner.shard.lost.add_done_callback(lambda lost: _end_instance(lost.result()))
        core, watchdog, next_tick = self._core, Watchdog(self._settings.hang_timeout_seconds), -math.inf
        while not core.is_drained(time.monotonic()):
            in_handoff = core.context.leases or core.generation.handoffs
            self._loop.turn(self._busy_tick_seconds if in_handoff else _LONGEST_TICK_SECONDS)
            if (now := time.monotonic()) >= next_tick:
                if watchdog.is_hung(self._runner.progress if core.engine.is_stepping else None, now):
                    _log.error("the model has made no progress for %g s", self._settings.hang_timeout_seconds)
                    return False
                core.tick(now)
                self._memory.look()
                next_tick = now + self._busy_tick_seconds
            core.admit()
            if not core.engine.is_stepping:
                self._recorder.on_wake(now)
            model.feed(core.engine)
            core.send_reports()
        return True

    def drain(self) -> None:
        """From any thread, or a signal handler."""
        self._loop.call_soon(self._core.drain, time.monotonic() + self._settings.drain_timeout_seconds)

    def _counts(self) -> dict[str, int]:
        progress, bad_frames = self._runner.progress, self._codec.bad_frames
        return {"progress": progress, "bad_frames": bad_frames, "closed_links": self._closed_links}

    def _count_closed_links(self, monitor: zmq.Socket) -> None:
        self._closed_links += sum(1 for _ in sockets.waiting_messages(monitor))

    def _on_step_end(self, chunks: list[ScheduledChunk], results: list[list[Outcome]]) -> None:
        self._core.apply(chunks, results, time.monotonic())

    def _on_read_end(self, read: Read, error: str | None) -> None:
        reader = self._trials if read.lease == m.TRIAL_LEASE else self._core.generation
        reader.on_read_end(read, error, time.monotonic())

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
