"""A worker's decisions: which router a request belongs to, and which phase a message is for. No I/O, no clock."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from baton.ctx_worker.cached_prefixes import CachedPrefixes
from baton.ctx_worker.phase import ContextPhase
from baton.engine.engine import Engine
from baton.engine.request_state import ChunkOutput, Phase, RequestStatus, ScheduledChunk
from baton.errors import Overloaded, RequestError
from baton.gen_worker.phase import GenerationPhase
from baton.gen_worker.prefix_pulls import PrefixPulls
from baton.protocol import messages as m
from baton.protocol.awake import AwakeTime
from baton.protocol.request import Failure
from baton.protocol.step_costs import StepCosts
from baton.runner.settings import EngineSettings
from baton.transfer.interface import Read
from baton.worker.adapter_fetcher import AdapterFetcher
from baton.worker.encoder_jobs import EncoderJobs
from baton.worker.image_fetcher import ImageFetcher
from baton.worker.link_trials import LinkTrials
from baton.worker.registration import Registration
from baton.worker.stats_recorder import StatsRecorder
from baton.worker.weights_keeper import ModelLoader, WeightsKeeper

MAX_REQUESTS = 16384  # from all routers together; each router bounds its own


def welcome_of(engine: Engine, settings: EngineSettings) -> m.Welcome:
    """Returns a `Welcome` with the engine's limits. A worker's process fills in its identity and transport."""
    return m.Welcome(
        pid=0,
        config_id="",
        tokenizer_id="",
        model_id="",
        numerics_id="",
        kv_dtype=settings.kv_dtype,
        tokens_per_block=settings.tokens_per_block,
        transport="",
        pool=b"",
        max_seq_len=engine.longest_request,
        pool_blocks=settings.num_blocks,
        max_num_tokens=settings.max_num_tokens,
        max_batch_size=min(settings.max_batch_size, settings.max_num_tokens),
        reuses_blocks=settings.reuses_blocks,
        block_groups=max(1, engine.layout.full_groups),
        pools=len(engine.kv.pools),
        max_draft_tokens=settings.max_draft_tokens,
        has_gaps=bool(engine.layout.state) or not engine.layout.full_groups,
        folder_id=engine.kv.shared_store.identity if engine.kv.shared_store else "",
        shares_prefixes=settings.reuses_blocks and settings.tiers.uses_peers,
    )


@dataclass(eq=False)
class WorkerCore:
    engine: Engine
    context: ContextPhase
    generation: GenerationPhase
    prefix_pulls: PrefixPulls
    welcome: m.Welcome
    loader: ModelLoader
    _outer_counts: Callable[[], dict[str, Any]] = dict  # the fields of `Load` that only the worker's process knows
    _trials: LinkTrials | None = None
    _stats: StatsRecorder | None = None

    def __post_init__(self) -> None:
        self._sessions: dict[str, Registration] = {}
        self._owners: dict[str, Registration] = {}  # of each request in the engine
        self._starting: set[str] = set()  # requests that will finish here, and have no token from here yet
        self._drain_deadline = math.inf
        self._awake = AwakeTime()
        self._prefixes = CachedPrefixes(self.engine, self.context)
        self.keeper = WeightsKeeper(self.engine, self.loader, self.welcome.model_id)
        self.keeper.on_change = self._on_holdings_change
        self.fetcher = AdapterFetcher(self.engine, self.loader, self._owners, self._cancel, self._on_adapters_change)
        peers = self.generation.send, self._cancel, self.generation.timeout_seconds, self.welcome.arithmetic_id
        self.images = ImageFetcher(self.engine, self._owners, *peers)
        self.encoder_jobs = EncoderJobs(self.engine, self._owners, self._sessions.values(), self._cancel)
        self._now = 0.0  # of the present turn
        self.engine.kv.routing_keys.listener = self._on_cache_change
        if store := self.engine.kv.shared_store:
            store.listeners.append(self._on_folder_change)
        if self.welcome.shares_prefixes:
            self.engine.loader.peers = self.prefix_pulls
        if self._stats:
            self.generation.on_handoff = self._stats.on_handoff

    def on_message(self, sender: str, message: m.Message, reply: m.Reply, now: float) -> None:
        if isinstance(message, m.LeaseMessage):
            if answer := self.context.on_message(sender, message, now):
                reply(answer)
        elif isinstance(message, m.Lapsed) and message.request_id == m.TRIAL_LEASE and self._trials:
            self._trials.on_answer(sender, now)
        elif isinstance(message, m.AskPrefix):
            self._prefixes.on_ask(sender, message, reply)
        elif isinstance(message, m.PrefixOffered):
            self.prefix_pulls.on_offer(sender, message.offer, now)
        elif isinstance(message, m.Confirmed | m.Lapsed) and message.request_id in self.prefix_pulls.pulls:
            self.prefix_pulls.on_lease_reply(sender, message, now)
        elif isinstance(message, m.Confirmed | m.Lapsed):
            self.generation.on_lease_reply(sender, message)
        elif isinstance(message, m.PixelPiece):
            self.images.on_pixels(message)
        elif isinstance(message, m.AskEmbeddings):
            self.encoder_jobs.on_ask(sender, message, reply, now)
        elif isinstance(message, m.EmbeddingPiece):
            self.images.on_embeddings(sender, message, now)
        elif isinstance(message, m.Hello):
            self._register(sender, Registration(message.router, reply, message.only_watches))
        elif (session := self._sessions.get(sender)) is None:
            reply(m.Unregistered())
        elif not isinstance(message, m.Ping):
            session.commands, session.silent_seconds = session.commands + 1, 0.0
            self._on_command(session, message, now)
        elif message.commands == session.commands:
            session.silent_seconds = 0.0
            session.report.is_draining = self._drain_deadline < math.inf  # an operator may have undone the drain
            status = m.Status(message.number, self.load(), session.reports, now)
            status.costs, status.load_costs = self._costs(), self.engine.loader.relative_costs()
            if self._stats:
                self._stats.add_to(status, message.iterations)
            reply(status)
        else:
            self._drop_session(sender)
            reply(m.Unregistered())

    def on_read_end(self, read: Read, error: str | None, now: float) -> None:
        if read.lease == m.TRIAL_LEASE and self._trials:
            self._trials.on_read_end(read, error, now)
        elif read.lease in self.prefix_pulls.pulls:
            self.prefix_pulls.on_read_end(read, error, now)
        else:
            self.generation.on_read_end(read, error, now)

    @property
    def has_deadlines(self) -> bool:
        """Whether `tick` has more to watch than the routers' silence."""
        has_images = self.images.fetches or self.encoder_jobs.jobs
        may_wait = self.engine.loader.is_loading or self.engine.scheduler.has_batch  # for a neighbour's cores
        return bool(self.context.leases or self.generation.handoffs or may_wait or has_images)

    def tick(self, now: float) -> None:
        self.context.expire(now)
        self.generation.tick(now)
        self.prefix_pulls.tick(now)
        if self._trials:
            self._trials.tick(now)
        elapsed = self._awake.since_last_look(now)
        for sender, session in list(self._sessions.items()):
            session.silent_seconds += elapsed
            if session.silent_seconds > m.SILENCE_SECONDS:
                self._drop_session(sender)

    def drain(self, deadline: float) -> None:
        """Asks the routers to move this worker's requests away, and goes on serving until they have."""
        self._drain_deadline = min(self._drain_deadline, deadline)
        for session in self._sessions.values():
            session.report.is_draining = True

    def is_drained(self, now: float) -> bool:
        if self._drain_deadline == math.inf:
            return False
        is_read = self.context.leases or self.encoder_jobs.jobs
        is_needed = is_read or not all(session.has_said_goodbye for session in self._sessions.values())
        return not is_needed or now > self._drain_deadline

    def admit(self, now: float) -> None:
        self._now = now
        self.keeper.turn(now)
        self.encoder_jobs.turn(now)
        if self.engine.pacing:
            self.engine.pacing.now = now
        if self._stats and not self.engine.is_stepping:
            self._stats.on_wake(now)
        admitted = self.engine.admit(now)
        while victim := self.engine.scheduler.batch_to_evict():
            self._owners[victim.request.id].report.evicted.append(victim.request.id)
            self._cancel(victim.request.id)
            admitted += self.engine.admit(now)
        for req_state in admitted:
            if req_state.phase is Phase.GENERATION:
                request_id, held = req_state.request.id, self.generation.on_admitted(req_state)
                self._owners[request_id].report.reserved.append((request_id, held))
                if self._stats:
                    self._stats.on_reservation(req_state)
        self._prefixes.offer_ready(now)
        if self.context.leases and self.generation.handoffs:
            self._decline_blocked_prefills()

    def _decline_blocked_prefills(self) -> None:
        """Hands back each queued prefill if another router has a reservation here that awaits its own prefill.

        The two routers give this worker opposite roles, so each prefill could wait for the other for ever.
        """
        unoffered = (handoff for handoff in self.generation.handoffs.values() if not handoff.source)
        awaiting = {self._owners[each.id] for each in unoffered if each.req_state.status is RequestStatus.RECEIVING}
        for request_id, lease in list(self.context.leases.items()) if awaiting else ():
            if lease.req_state.status is RequestStatus.WAITING and awaiting != {owner := self._owners[request_id]}:
                owner.report.declined.append(request_id)
                self._cancel(request_id)

    def apply(self, chunks: list[ScheduledChunk], outputs: list[ChunkOutput], now: float) -> None:
        if self._stats:
            self._stats.on_step(chunks, outputs, now)
        for offer in self.context.offer(chunks, now):
            self._owners[offer.request_id].report.offers.append(offer)
        for chunk in chunks if self._starting else ():
            if chunk.samplers and (request_id := chunk.req_state.request.id) in self._starting:
                self._starting.remove(request_id)
                self._owners[request_id].report.under_way.append(request_id)
        self.engine.apply(chunks, outputs)

    def send_reports(self) -> None:
        self.encoder_jobs.turn(self._now)  # the plan may have found their crops cached
        self.images.turn(self._now)
        if self._stats:
            self._stats.on_plan(self._now)
        while self._stats and self._stats.notes:
            note = self._stats.notes.popleft()
            if session := self._owners.get(note.request_id):
                session.report.notes.append(note)
                session.report.clock = self._stats.now
        outcomes = self.engine.take_outcomes()
        for outcome in outcomes:
            if session := self._owners.get(outcome.request_id):
                session.add(outcome)
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                self.context.end_lease(outcome.request_id)
            if outcome.request_id not in self.engine.req_states:
                self._forget(outcome.request_id)
        for session in self._sessions.values():
            session.send_report()

    def load(self) -> m.Load:
        return m.Load(
            active_requests=len(self.engine.req_states.keys() | self.context.leases.keys()),
            used_blocks=self.engine.kv.reserved_blocks,
            total_blocks=sum(max(pool.limit, pool.reserved) for pool in self.engine.kv.pools),
            prompt_tokens_computed=self.engine.prompt_tokens_computed,
            tokens_generated=self.engine.tokens_generated,
            blocks_received=self.generation.blocks_received,
            recomputed_requests=self.generation.recomputed_requests,
            cached_blocks=self.engine.kv.cached_blocks,
            pauses=self.engine.scheduler.preemptions,
            draft_tokens=self.engine.draft_tokens,
            accepted_draft_tokens=self.engine.accepted_draft_tokens,
            overlapped_steps=self.engine.overlapped_steps,
            adapter_loads=self.engine.adapters.loads,
            crops_encoded=self.engine.images.encoded,
            crops_received=self.images.crops_received,
            crop_cache_hits=self.engine.images.hits,
            pixel_bytes_received=self.images.pixel_bytes_received,
            queued_requests=self.engine.scheduler.queued,
            **self._outer_counts(),
            **(self._stats.counts() if self._stats else {}),
        )

    def _costs(self) -> StepCosts | None:
        return self.engine.pacing.times.costs() if self.engine.pacing else None

    def _register(self, sender: str, session: Registration) -> None:
        for earlier in [other for other, known in self._sessions.items() if known.router == session.router]:
            self._drop_session(earlier)
        self._sessions[sender] = session
        if not session.only_watches:
            self.keeper.join(session)
        # An earlier session's trial is about to be forgotten, so the router must not count on its weights.
        holdings, adapters = replace(self.keeper.holdings(session), trials={}), self.engine.adapters.held
        session.reply(replace(self.welcome, costs=self._costs(), holdings=holdings, adapters=adapters))
        session.report.is_draining = self._drain_deadline < math.inf
        for key in self.engine.kv.routing_keys.held:
            session.add_cache_event(key, True)

    def _on_holdings_change(self) -> None:
        for session in self._sessions.values():
            session.report.holdings = self.keeper.holdings(session)

    def _on_adapters_change(self) -> None:
        for session in self._sessions.values():
            session.report.adapters = self.engine.adapters.held

    def _on_cache_change(self, key: bytes, is_cached: bool) -> None:
        for session in self._sessions.values():
            session.add_cache_event(key, is_cached)

    def _on_folder_change(self, key: bytes, is_stored: bool) -> None:
        for session in self._sessions.values():
            if session.watches_folder:
                session.add_folder_event(key, is_stored)

    def _on_command(self, session: Registration, message: m.Message, now: float) -> None:
        match message:
            case m.Generate() | m.Reserve() | m.Prefill():
                self._submit(session, message, now)
            case m.Pull(offer, source):
                self.generation.on_offer(offer, source, now)
            case m.Decode():
                self.generation.on_first_tokens(message)
            case m.Cancel(request_id, choice):
                self.engine.cancel(request_id, choice)
                if request_id not in self.engine.req_states:
                    self._cancel(request_id)
            case m.TryLink(source) if self._trials:
                self._trials.start(source, session.add_link, now)
            case m.WatchFolder() if store := self.engine.kv.shared_store:
                session.watches_folder = True
                for key in store.routing_keys():
                    session.add_folder_event(key, True)
            case m.UseEncoders(encoders):
                session.encoders = encoders
            case m.ResetCache(number, only_images=True):
                self.engine.images.clear()
                session.add_reset(number, None)
            case m.ResetCache(number):
                self.engine.reset_cache(partial(session.add_reset, number))
            case m.Hold() if not session.only_watches:
                self.keeper.hold(session, message)
                session.report.holdings = self.keeper.holdings(session)
            case m.AdapterPiece():
                self.fetcher.on_piece(session, message)
            case m.Goodbye():
                session.has_said_goodbye = True

    def _submit(self, session: Registration, command: m.Submission, now: float) -> None:
        request, session.has_said_goodbye = command.request, False  # an operator may undo a drain
        if request.id in self._owners or request.id in self.context.leases:
            return
        try:
            if len(self._owners) >= MAX_REQUESTS:
                raise Overloaded(f"a worker is at its limit of {MAX_REQUESTS} requests")
            match command:
                case m.Generate():
                    self.engine.add(request, generated=command.generated, terms=command.terms)
                case m.Reserve():
                    self.generation.start(command)
                case m.Prefill():
                    self.context.start(command)
        except RequestError as error:
            session.report.refused.append(Failure(request.id, str(error), error.status))
            return
        self._owners[request.id] = session
        self.engine.req_states[request.id].arrived = now - command.terms.waited_seconds
        if self._stats:
            self._stats.on_submission(command, now)
        if not isinstance(command, m.Reserve) and command.prefix_source:
            self.prefix_pulls.sources[request.id] = command.prefix_source
        if not isinstance(command, m.Prefill):
            self._starting.add(request.id)

    def _cancel(self, request_id: str) -> None:
        self.context.end_lease(request_id)
        self.generation.cancel(request_id)
        self.engine.cancel(request_id)
        self._forget(request_id)

    def _forget(self, request_id: str) -> None:
        self._owners.pop(request_id, None)
        self._starting.discard(request_id)
        self.prefix_pulls.sources.pop(request_id, None)
        if self._stats:
            self._stats.forget(request_id)

    def _drop_session(self, sender: str) -> None:
        session = self._sessions.pop(sender)
        for request_id in [request_id for request_id, owner in self._owners.items() if owner is session]:
            self._cancel(request_id)
        self.keeper.leave(session)
        self.fetcher.on_session_end(session)
