"""Decides which requests are admitted, and how many tokens each computes. It does no I/O and reads no clock.

`FairQueue` gives the order. Only the head of the queue is ever looked at, so a long queue costs nothing, and the oldest
request of the best priority is never preempted, so some request always gets on. Batch requests have a queue of their
own, and get only the room and the time that the live ones leave.
"""

from functools import partial

from baton.engine.adapter_cache import AdapterCache
from baton.engine.backfill import Backfill
from baton.engine.cache_loader import CacheLoader
from baton.engine.chunk_budget import ChunkBudget, Pacing, StepBudget
from baton.engine.encoder_cache import EncoderCache
from baton.engine.fair_queue import FairQueue
from baton.engine.kv_ranks import KVRanks
from baton.engine.request_state import Phase, RequestState, RequestStatus, ScheduledChunk, Sequence
from baton.kv_cache.block_pool import Holder
from baton.protocol.request import Awaited
from baton.runner.settings import SCORED_ROWS, EngineSettings

_Work = list[tuple[RequestState, Sequence]]


class Scheduler:
    """Admission reserves what a request needs now if the settings overcommit, and otherwise all that it can need."""

    def __init__(
        self, kv: KVRanks, loader: CacheLoader, images: EncoderCache, settings: EngineSettings, pacing: Pacing | None
    ) -> None:
        self.adapters = AdapterCache(settings.lora.slots if settings.lora else 0)
        self.preemptions = 0
        self._pacing, self._backfill = pacing, Backfill(pacing, kv)
        self._kv, self._loader, self._images = kv, loader, images
        self._overcommits = settings.overcommits
        self._max_num_tokens = settings.max_num_tokens
        # With no more sequences than tokens, every decode gets its token and a prefill still gets at least one.
        self._batch_slots = min(settings.max_batch_size, settings.max_num_tokens)
        self._batch_slots_taken = 0
        self._max_draft_tokens = settings.max_draft_tokens
        self._stages = settings.parallel.pipeline
        self._last_weights = ""
        self._queue, self._batch_queue = FairQueue(), FairQueue()
        self._admitted_batch: dict[RequestState, None] = {}  # oldest first
        self._admitted: dict[RequestState, int] = {}  # oldest first, with its batch slots
        self._short_of_room: set[RequestState] = set()
        self._queue_awaits = Awaited.BATCH_SLOT  # what stopped its head, and so holds up the rest

    @property
    def queued(self) -> int:
        return len(self._queue) + len(self._batch_queue)

    @property
    def has_batch(self) -> bool:
        return bool(self._admitted_batch)

    def add(self, req_state: RequestState) -> None:
        self._queue_of(req_state).add(req_state)

    def admit(self) -> list[RequestState]:
        admitted = []
        while self.queued:
            req_state = (queue := self._queue or self._batch_queue).first()
            if lacking := self._reserve(req_state):
                self._queue_awaits = lacking
                break
            self.adapters.admit(req_state)
            queue.admit(req_state)
            if req_state.phase is Phase.GENERATION:
                queue.serve(req_state)
            if req_state.request.is_batch:
                self._admitted_batch[req_state] = None
            self._admitted[req_state] = req_state.width
            self._batch_slots_taken += req_state.width
            on_loaded = partial(self._on_loaded, req_state)
            awaits_kv = req_state.phase is Phase.GENERATION or self._loader.begin(req_state, on_loaded)
            req_state.move_to(RequestStatus.RECEIVING if awaits_kv else RequestStatus.RUNNING)
            admitted.append(req_state)
        return admitted

    def _reserve(self, req_state: RequestState) -> Awaited | None:
        """Reserves a request's blocks, or returns what it lacks."""
        if self._batch_slots_taken >= self._batch_slots:
            return Awaited.BATCH_SLOT
        if any(req_state.request.is_batch or not other.request.is_batch for other in self._short_of_room):
            return Awaited.KV_BLOCKS
        if not self.adapters.has_room(req_state.request):
            return Awaited.ADAPTER
        return None if self._kv.reserve(req_state, self._tokens_to_hold(req_state)) else Awaited.KV_BLOCKS

    def awaited_by(self, req_state: RequestState) -> Awaited | None:
        """Returns what keeps a request out of the steps. One that is receiving its KV counts as under way."""
        if req_state.status is not RequestStatus.RUNNING:
            return self._queue_awaits if req_state.status is RequestStatus.WAITING else None
        if req_state in self._short_of_room:
            return Awaited.KV_BLOCKS
        if req_state.request.adapter and not self.adapters.ready_among([req_state]):
            return Awaited.ADAPTER
        if not req_state.can_sample and _is_one_short(req_state.lead):
            return Awaited.GRAMMAR
        if req_state.crops and self._images.ready_until(req_state, end := req_state.lead.computed + 1) < end:
            return Awaited.IMAGES
        return None if req_state.has_begun else Awaited.TURN

    def batch_to_evict(self) -> RequestState | None:
        """Returns the newest batch request whose room a live one is waiting for. Call it after `admit`."""
        if not (self._admitted_batch and self._is_live_waiting()):
            return None
        lacks_slot = self._batch_slots_taken >= self._batch_slots  # a slot is free at once, and blocks after their step
        newest_first = reversed(self._admitted_batch)
        return next((each for each in newest_first if lacks_slot or Holder.STEP not in each.reservation.holders), None)

    def plan(self) -> list[ScheduledChunk]:
        """Returns the next step's chunks. Decodes get their token first, and prefills fill the rest of the budget."""
        work = [
            (req_state, s)
            for req_state in self.adapters.ready_among(self._runnable())
            if not req_state.request.images or self._images.can_go_on(req_state)
            for s in self._in_turn(req_state)
            if s.computed < len(s.tokens)
        ]
        self._backfill.on_plan()
        work, time_budget = self._with_backfill(work) if self._admitted_batch else self._in_order(work)
        if self._stages > 1:
            work = self._share_of_one_stage(work)
        chunks: list[ScheduledChunk] = []
        budget, scored_rows = self._max_num_tokens, SCORED_ROWS
        source_budget = self._max_num_tokens  # an encoder has a pass of its own, which takes each input whole
        for req_state, sequence in work:
            if not budget:
                break
            if not req_state.has_begun:
                self._begin(req_state)
            start, is_scored = sequence.computed, req_state.scores_prompt
            if start < (source := req_state.request.source_tokens):
                if (source_budget := source_budget - source) < 0:  # and no later input overtakes it
                    continue
                budget += source
            # While its grammar compiles, a sequence computes all but its last token.
            last = len(sequence.tokens) if req_state.can_sample else len(sequence.tokens) - 1
            end = min(last, start + (min(budget, scored_rows) if is_scored else budget))
            most = self._images.ready_until(req_state, end) if req_state.crops else end
            if most < end and self._images.can_encode(req_state):  # first, so that the prompt's chunks stay long
                chunks += self._encoding_chunk(req_state, budget, time_budget)
                budget = 0
                break
            end = most
            if time_budget and _is_one_short(sequence):
                time_budget.add_decode(start + 1)
            elif time_budget and start >= source and (fitting := time_budget.take(start, end)) < end:
                end, budget = fitting, fitting - start  # no later prompt overtakes it
            if req_state.crops and (whole := self._images.whole_end(req_state, start, end, most)) != end:
                end, budget = whole, max(0, whole - start)
            if end > start:
                if end == len(sequence.tokens):
                    self._queue_of(req_state).serve(req_state)
                ready = req_state.sequences if sequence is req_state.trunk else [sequence]
                samplers = [other for other in ready if len(other.tokens) == end]
                chunks.append(ScheduledChunk(req_state, sequence, start, end, samplers, is_scored))
                self._kv.of(req_state).prepare(chunks[-1])
                budget -= end - start
                if is_scored:
                    scored_rows -= end - start
        self._make_room_for_drafts(chunks, min(budget, scored_rows))
        return chunks

    def plan_ahead(self, running: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """Plans the next step while the `running` one computes. That needs every sequence to be decoding in it."""
        sequences = [sequence for req_state in self._running() for sequence in req_state.active]
        live = [
            chunk
            for chunk in running
            if chunk.req_state.status is RequestStatus.RUNNING and chunk.sequence in chunk.req_state.active
        ]
        if self._admitted_batch and (len(self._admitted) > len(self._admitted_batch) or self._is_pressed()):
            return []  # how many of them fit is decided anew for each step
        if len(live) < len(sequences) or not all(chunk.is_ahead or chunk.is_decode for chunk in live):
            return []
        chunks = []
        for chunk in live:
            req_state, sequence = chunk.req_state, chunk.sequence
            if len(sequence.tokens) < req_state.most_tokens:  # or the step under way draws its last token
                end = min(req_state.most_tokens, len(sequence.tokens) + chunk.room + 1)
                if not self._can_hold(req_state, sequence, end):
                    return []
                chunks.append(ScheduledChunk(req_state, sequence, end - 1, end, [sequence], is_ahead=True))
        for chunk in chunks:
            self._kv.of(chunk.req_state).prepare(chunk)
        self._make_room_for_drafts(chunks, min(self._max_num_tokens - len(chunks), SCORED_ROWS))
        return chunks

    def _in_order(self, work: _Work) -> tuple[_Work, StepBudget | None]:
        """Returns live work, decodes first, and the time that the step gives its prompts."""
        decodes, prompts = self._decodes_and_prompts(work)
        if not (self._pacing and prompts):
            return decodes + prompts, None
        budget = ChunkBudget(self._pacing, prompts, self._streams(decodes), self._images.cost_left)
        return decodes + budget.prompts_in_order(), budget

    def _with_backfill(self, work: _Work) -> tuple[_Work, StepBudget | None]:
        """Adds batch work to a step in which the live requests only decode, for as long as their gaps allow."""
        live = [pair for pair in work if not pair[0].request.is_batch]
        live, live_budget = self._in_order(live)
        versions = {req_state.request.weights for req_state, _ in live[:1]}
        batch = [pair for pair in work if pair[0].request.is_batch and versions <= {pair[0].request.weights}]
        if not batch or self._is_pressed() or not all(_is_one_short(sequence) for _, sequence in live):
            return live, live_budget
        batch, budget = self._backfill.fill(live, self._streams(live), *self._decodes_and_prompts(batch))
        return (live + batch)[: self._batch_slots], budget

    def _decodes_and_prompts(self, work: _Work) -> tuple[_Work, _Work]:
        work = self._of_one_version(work)[: self._batch_slots]
        decodes = [pair for pair in work if _is_one_short(pair[1])]
        prompts = [pair for pair in work if not _is_one_short(pair[1])] if len(decodes) < len(work) else []
        return decodes, sorted(prompts, key=lambda pair: pair[0].rank)

    def _streams(self, decodes: _Work) -> list[RequestState]:
        """Returns the live requests whose next token waits for this step."""
        arriving = [each for each in self._admitted if each.awaits_second_token and not each.request.is_batch]
        return [*(req_state for req_state, _ in decodes), *arriving]

    def _queue_of(self, req_state: RequestState) -> FairQueue:
        return self._batch_queue if req_state.request.is_batch else self._queue

    def _is_live_waiting(self) -> bool:
        return bool(self._queue) or any(not each.request.is_batch for each in self._short_of_room)

    def _is_pressed(self) -> bool:
        """Whether live requests want this worker's room, or the cores that it shares."""
        return self._is_live_waiting() or bool(self._pacing and self._pacing.is_pressed_nearby())

    def _of_one_version(self, work: _Work) -> _Work:
        """Keeps the work of one version of the weights. While several have requests, they take turns."""
        if len({req_state.request.weights for req_state, _ in work}) < 2:
            return work
        can_go_on = {each.request.weights for each, sequence in work if each.can_sample or not _is_one_short(sequence)}
        in_turn = sorted(can_go_on, key=lambda weights: (weights <= self._last_weights, weights))
        self._last_weights = in_turn[0] if in_turn else ""
        return [pair for pair in work if pair[0].request.weights == self._last_weights]

    def _encoding_chunk(
        self, req_state: RequestState, budget: int, time_budget: StepBudget | None
    ) -> list[ScheduledChunk]:
        """Gives the rest of a step to the images that a request is waiting for, if any of its time is left."""
        cost = time_budget.take_encoding(budget) if time_budget else budget
        if cost is None:
            return []
        encoding, position = self._images.take_slice(req_state, cost), req_state.lead.computed
        return [ScheduledChunk(req_state, req_state.lead, position, position, [], encoding=encoding)]

    def _running(self) -> list[RequestState]:
        return [req_state for req_state in self._admitted if req_state.status is RequestStatus.RUNNING]

    def _in_turn(self, req_state: RequestState) -> list[Sequence]:
        """Orders a request's sequences. If they outnumber the batch slots, the shortest go first, so all take turns."""
        if self._batch_slots_taken <= self._batch_slots:
            return req_state.active
        return sorted(req_state.active, key=lambda sequence: len(sequence.tokens))

    def _make_room_for_drafts(self, chunks: list[ScheduledChunk], rows: int) -> None:
        """Shares out the rows that prefills have left among the drafts. No request is preempted for a draft."""
        decodes = [chunk for chunk in chunks if chunk.is_decode] if self._max_draft_tokens else []
        if self._admitted_batch:  # beside live streams, the step's time has been shared out without drafts
            decodes = [chunk for chunk in decodes if not chunk.req_state.request.is_batch] or decodes
        for taken, chunk in enumerate(decodes):
            room = min(
                self._max_draft_tokens, -(-rows // (len(decodes) - taken)), chunk.req_state.most_tokens - chunk.end
            )
            if room and self._can_hold(chunk.req_state, chunk.sequence, chunk.end + room):
                self._kv.of(chunk.req_state).make_writable(chunk.sequence, chunk.end + room)
                chunk.room, rows = room, rows - room

    def _can_hold(self, req_state: RequestState, sequence: Sequence, end: int) -> bool:
        # A sliding window's reservation allows for one step's worth of tokens beyond those computed.
        if end - sequence.computed > self._max_num_tokens:
            return False
        longest = max(end, *(len(other.tokens) for other in req_state.sequences)) if self._overcommits else 0
        return not longest or req_state.reservation.grow_to(self._kv.of(req_state).blocks_needed(req_state, longest))

    def release_ended(self, req_state: RequestState, ended: list[Sequence]) -> None:
        """Frees the batch slots and blocks of choices that have ended, and that no running step writes to."""
        self._kv.of(req_state).leave_in_cache(req_state, ended)
        for sequence in ended:
            req_state.ended.remove(sequence)
            if sequence.blocks:  # it has none before it forks from the trunk
                self._kv.of(req_state).drop(req_state, sequence)
        self.shrink(req_state)

    def shrink(self, req_state: RequestState) -> None:
        """Gives back the room and batch slots that a request no longer needs."""
        held_tokens = max(map(self._kv.of(req_state).tokens_held, [*req_state.active, *req_state.ended]))
        req_state.reservation.shrink_to(
            self._kv.of(req_state).blocks_needed(req_state, max(held_tokens, self._tokens_to_hold(req_state)))
        )
        self._batch_slots_taken -= self._admitted[req_state] - req_state.width
        self._admitted[req_state] = req_state.width

    def start_over(self, req_state: RequestState) -> None:
        """Queues a request to be recomputed in fresh blocks, since a load may still write the old ones."""
        self._evict(req_state)
        req_state.start_over()
        if req_state.phase is Phase.GENERATION:
            req_state.phase = Phase.BOTH
        req_state.move_to(RequestStatus.WAITING)
        self._queue_of(req_state).add(req_state, is_preempted=True)

    def remove(self, req_state: RequestState) -> None:
        self._queue_of(req_state).remove(req_state)
        if req_state.status is not RequestStatus.WAITING:
            self._evict(req_state)
        req_state.move_to(RequestStatus.DONE)

    def _on_loaded(self, req_state: RequestState, is_intact: bool) -> None:
        if is_intact:
            req_state.move_to(RequestStatus.RUNNING)
        else:
            self.start_over(req_state)

    def _share_of_one_stage(self, work: _Work) -> _Work:
        """Keeps one stage's share of the decodes. A pipeline runs a step in each stage, each with other requests."""

        def decodes(req_state: RequestState) -> int:
            return sum(map(_is_one_short, req_state.active))

        room, kept = -(-sum(map(decodes, self._running())) // self._stages), set()
        for req_state in dict.fromkeys(req_state for req_state, _ in work):
            if room > 0 or not decodes(req_state):
                kept.add(req_state)
                if req_state.can_sample:
                    room -= decodes(req_state)
        return [pair for pair in work if pair[0] in kept]

    def _begin(self, req_state: RequestState) -> None:
        self._kv.of(req_state).reuse(req_state)
        req_state.has_begun = True
        if req_state.cached_tokens is None and req_state.is_before_first_token:
            req_state.cached_tokens = req_state.lead.computed

    def _runnable(self) -> list[RequestState]:
        """Returns the requests that can run. One that lacks room preempts the worst priority's newest, or waits."""
        running = [req_state for req_state in self._running() if Holder.STEP not in req_state.reservation.holders]
        if not self._overcommits:
            return running
        self._short_of_room.clear()
        # A context phase is never preempted: its blocks may be under a lease, and it is soon over.
        preemptible = [req_state for req_state in running if req_state.phase is not Phase.CONTEXT]
        preemptible.sort(key=lambda req_state: req_state.rank.priority)
        for kv_rank in range(len(self._kv.pools)):
            self._grow([req_state for req_state in preemptible if req_state.kv_rank == kv_rank])
        return [
            req_state
            for req_state in running
            if req_state.status is RequestStatus.RUNNING and req_state not in self._short_of_room
        ]

    def _grow(self, preemptible: list[RequestState]) -> None:
        """Gives the first requests of one pool the room that they need now, and takes it from the last."""
        while preemptible:
            req_state = preemptible.pop(0)
            needed = self._kv.of(req_state).blocks_needed(req_state, self._tokens_to_hold(req_state))
            while not req_state.reservation.grow_to(needed):
                if not preemptible:
                    self._short_of_room.add(req_state)
                    break
                self.preemptions, self._queue_awaits = self.preemptions + 1, Awaited.KV_BLOCKS
                self.start_over(preemptible.pop())

    def _tokens_to_hold(self, req_state: RequestState) -> int:
        if self._overcommits:
            return max([len(sequence.tokens) for sequence in req_state.sequences])
        return req_state.most_tokens

    def _evict(self, req_state: RequestState) -> None:
        self._batch_slots_taken -= self._admitted.pop(req_state)
        self._admitted_batch.pop(req_state, None)
        self._short_of_room.discard(req_state)
        self._kv.of(req_state).leave_in_cache(req_state, [*req_state.active, *req_state.ended])
        req_state.reservation.release(Holder.REQUEST)
        self._images.release(req_state)


def _is_one_short(sequence: Sequence) -> bool:
    return len(sequence.tokens) - sequence.computed == 1
