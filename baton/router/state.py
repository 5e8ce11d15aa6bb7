"""The router's records of its requests and its workers. Each refers to the other, and `move_to` keeps them in step."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from typing import Any

from baton.protocol.messages import Hold, Holdings, Peer, PrefixSource, Welcome
from baton.protocol.prefix_keys import short_keys
from baton.protocol.request import Failure, Generated, PromptOutput, Request, Sampling, Token
from baton.protocol.step_costs import StepCosts, pairs_of
from baton.router.backlog import Backlog
from baton.router.cache_index import WorkerCache
from baton.router.settings import Role
from baton.router.timeline import Decision, Origin, Timeline

Deliver = Callable[[Token | PromptOutput | Failure], None]
TOKENS_PER_PROMPT = 16  # what a prompt costs even if all of it is cached
# `streams` changes with `requests`. A row may lag behind `stream_tokens` until the next heartbeat brings `costs`.
_PLACEMENT_FIELDS = {"roles", "limits", "costs", "requests", "prompt_tokens", "decoding", "last_chosen"}
_HEAD_PARAMS = Sampling(max_tokens=2, ignore_eos=True)


class RequestStage(Enum):
    WAITING = auto()  # for a worker that can take it
    PAUSED = auto()  # until its client reads again
    RESERVING = auto()  # the generation worker is finding room
    PREFILLING = auto()
    HANDING_OVER = auto()  # the generation worker may still be reading from the context worker
    STARTING = auto()  # one worker runs both phases, and has not sampled yet
    DECODING = auto()
    ENDED = auto()


class Reason(StrEnum):
    """Why a request was placed as it was. `docs/scheduling.md` explains each."""

    HANDOFF = "handoff"
    FIRST_GAP = "first_gap"
    EVEN_QUEUES = "even_queues"
    SHORT_PROMPT = "short_prompt"
    CACHED = "cached"
    PROMPTS_LATE = "prompts_late"
    STREAMS_SLOW = "streams_slow"
    RETURNED = "returned"
    LOCAL_LENGTH = "max_local_prefill_length"
    ONE_WORKER = "one_worker"
    DECLINED = "declined"
    DRAIN = "drain"
    ROLE_CHANGE = "role_change"
    BACKFILL = "backfill"


_OFF_WORKERS = {RequestStage.WAITING, RequestStage.PAUSED, RequestStage.ENDED}
_NEXT = {
    RequestStage.WAITING: {RequestStage.RESERVING, RequestStage.STARTING, RequestStage.PAUSED, RequestStage.ENDED},
    RequestStage.PAUSED: {RequestStage.WAITING, RequestStage.ENDED},
    RequestStage.RESERVING: {RequestStage.PREFILLING, *_OFF_WORKERS},
    RequestStage.PREFILLING: {RequestStage.HANDING_OVER, *_OFF_WORKERS},
    RequestStage.HANDING_OVER: {RequestStage.DECODING, *_OFF_WORKERS},
    RequestStage.STARTING: {RequestStage.DECODING, *_OFF_WORKERS},
    RequestStage.DECODING: _OFF_WORKERS,
    RequestStage.ENDED: set(),
}
_QUEUED = {RequestStage.RESERVING, RequestStage.PREFILLING, RequestStage.STARTING}
_PREFILLED = {RequestStage.HANDING_OVER, RequestStage.DECODING}
_BEFORE_DECODING = {*_QUEUED, RequestStage.HANDING_OVER}


@dataclass(eq=False, slots=True, kw_only=True)
class WorkerLoad:
    """The requests that this router has placed on one worker."""

    prompts: dict["RoutedRequest", None] = field(default_factory=dict)  # that it has yet to prefill, oldest first
    streams: dict["RoutedRequest", None] = field(default_factory=dict)  # that it is to decode
    backlog: Backlog = field(default_factory=Backlog)
    decoding: int = 0  # of `streams`, those whose prompts are prefilled
    stream_tokens: int = 0  # of `streams`, prompts and outputs so far
    requests: int = 0  # in either of `prompts` and `streams`
    prompt_tokens: int = 0  # of those requests


@dataclass(eq=False, slots=True)
class WorkerState(WorkerLoad):
    """A router's record of one worker. Its own counts are of live requests, since no batch request delays those."""

    peer: Peer
    roles: frozenset[Role]
    limits: Welcome
    batch: WorkerLoad = field(default_factory=WorkerLoad)
    cache: WorkerCache = field(init=False)
    folder: WorkerCache | None = None  # of its disk tier, which other workers may share
    costs: StepCosts | None = field(init=False)  # as it last reported them
    load_costs: dict[str, float] = field(default_factory=dict)  # likewise
    suspect: "RoutedRequest | None" = None  # a request on its last retry, which takes the blame if the worker dies
    moved_off: dict["RoutedRequest", float] = field(default_factory=dict)  # when; its step may have had them still
    awaits_ping: bool = False  # it has not answered a ping since another worker was lost
    is_draining: bool = False
    is_dismissed: bool = False  # it has drained, and was told that it may exit
    last_chosen: int = 0
    hold: Hold = field(default_factory=lambda: Hold(0, {}))  # the last that it was sent
    holdings: Holdings = field(default_factory=Holdings)  # its last answer
    weights: frozenset[str] = field(init=False)  # the versions that it can be sent requests for
    adapters: set[str] = field(init=False)  # that it has, or has been sent requests for

    def __post_init__(self) -> None:
        self.costs = self.limits.costs
        self.cache = WorkerCache(self.limits.tokens_per_block, self.limits.reuses_blocks, self.limits.has_gaps)
        self.weights, self.adapters = frozenset(self.limits.holdings.weights), set(self.limits.adapters)

    @property
    def is_encoder(self) -> bool:
        return Role.ENCODER in self.roles

    @property
    def batch_requests(self) -> list["RoutedRequest"]:
        return list(self.batch.streams | self.batch.prompts)

    def has(self, weights_id: str) -> bool:
        return not weights_id or weights_id in self.weights

    def __setattr__(self, name: str, value: object) -> None:
        """Marks this worker's row of the `WorkerTable` as stale when a field that placement compares is set."""
        object.__setattr__(self, name, value)
        if name in _PLACEMENT_FIELDS and (backlog := getattr(self, "backlog", None)) and backlog.on_change:
            backlog.on_change()


@dataclass(frozen=True)
class Route:
    context: WorkerState | None  # None where one worker runs both phases
    generation: WorkerState
    reason: Reason = Reason.HANDOFF
    is_resumed: bool = False  # it has run on another worker, so it goes first
    tail_tokens: int = 0  # at the prompt's end, which `generation` computes after the handoff
    expected_wait: float | None = None  # the predicted seconds until its prompt is computed
    prefix_source: PrefixSource | None = None  # for the worker that prefills it
    saved_tokens: int = 0  # of prefill, by what that worker will load from disk or from the source

    @property
    def prefiller(self) -> WorkerState:
        return self.context or self.generation

    @property
    def workers(self) -> list[WorkerState]:
        return [self.generation, self.context] if self.context else [self.generation]


class RoutedRequest:
    """A prompt in the router: its tokens so far, its stage and its workers. Each placement is a new attempt."""

    def __init__(self, request: Request, deliver: Deliver, now: float, origin: Origin | None = None) -> None:
        self.request = request
        self.timeline = Timeline(origin or Origin(now), now)
        self.deliver = deliver
        self.generated = request.nothing_generated()
        self.stage = RequestStage.WAITING
        self.since = now  # when it entered its stage
        self.attempt = 0
        self.route: Route  # from its first attempt on
        self.context_tokens = len(request.prompt)  # that this attempt computes, or finds cached, before it samples
        self.uncomputed_tokens = 0  # those that it has yet to compute, as far as the router can tell
        self.unencoded = 0  # likewise the encoding of its images, in tokens of prefill
        self.tokens = len(request.prompt)  # and all that its choices have generated
        self.has_offered = False
        self.crashes = 0  # how many workers were lost while they ran it
        self.refused_by: set[WorkerState] = set()
        self.order = _ChoiceOrder(deque(range(request.params.n)))
        self._keys: list[bytes] = []
        self._keyed_tokens = 0
        self._expected: list[bytes] = []
        self._counted_tokens = 0  # in its generation worker's `stream_tokens`

    @property
    def wire_id(self) -> str:
        return f"{self.request.id}.{self.attempt}"

    @property
    def wire_request(self) -> Request:
        return replace(self.request, id=self.wire_id)

    @property
    def context_request(self) -> Request:
        """What the context worker runs: the request, or the part of its prompt before the tail."""
        if not self.route.tail_tokens:
            return self.wire_request
        head = self.request.prompt[: self.context_tokens]
        return replace(self.wire_request, prompt=head, params=_HEAD_PARAMS, grammar=None)

    @property
    def sequences(self) -> int:
        return self.request.params.beam_width or self.request.params.n

    @property
    def longest_tail(self) -> int:
        """The tokens that may be left to a generation worker: never an image's, nor the one after it."""
        return len(self.request.prompt) - self.request.images_end - 1

    @property
    def can_have_tail(self) -> bool:
        """Whether the prompt can be cut in two. Scores and an encoder need all of it on one worker."""
        params, request = self.request.params, self.request
        is_whole = params.scores_prompt or request.source_tokens
        return self.longest_tail > 0 and self.sequences == 1 and not (is_whole or params.beam_width or self.has_tokens)

    @property
    def is_placed(self) -> bool:
        return self.stage not in _OFF_WORKERS

    @property
    def has_tokens(self) -> bool:
        return any(self.generated.values())

    @property
    def tokens_left(self) -> int:
        return self.request.params.max_tokens - min(map(len, self.generated.values()))

    @property
    def can_be_handed_over(self) -> bool:
        """Whether a handoff is possible: it carries one sequence's KV, and must leave a token to be sampled."""
        return self.tokens_left > 1 and (len(self.generated) == 1 or not self.has_tokens)

    def needs(self, worker: WorkerState) -> bool:
        """Whether a request that is placed still depends on the worker."""
        is_decoding = self.stage is RequestStage.DECODING
        return worker is self.route.generation or (worker is self.route.context and not is_decoding)

    def is_held_up_by(self, worker: WorkerState) -> bool:
        """Whether a request that is placed cannot get on while the worker is silent."""
        if self.stage is RequestStage.HANDING_OVER:
            return self.needs(worker)
        return worker is (self.route.prefiller if self.stage is RequestStage.PREFILLING else self.route.generation)

    def count_token(self) -> None:
        self.tokens, self._counted_tokens = self.tokens + 1, self._counted_tokens + 1
        self._load(self.route.generation).stream_tokens += 1

    def so_far(self) -> Generated:
        return {choice: list(tokens) for choice, tokens in self.generated.items()}

    def shared_tokens(self) -> list[int]:
        """Returns the tokens that all unfinished choices have in common."""
        (lone,) = self.generated.values() if len(self.generated) == 1 else [[]]
        return self.request.prompt + lone if lone else self.request.prompt

    @property
    def tokens_to_cover(self) -> int:
        """The tokens whose KV a new attempt needs: the prompt's, and those of its unfinished choices."""
        return len(self.request.prompt) + sum(map(len, self.generated.values()))

    def reusable_keys(self, worker: WorkerState) -> list[bytes]:
        needs_every_position = self.request.params.scores_prompt and not self.has_tokens
        return [] if needs_every_position else self.cache_keys(worker)

    def uncached_on(self, worker: WorkerState) -> int:
        hit_blocks = worker.cache.hit_blocks(self.reusable_keys(worker))
        return self.tokens_to_cover - hit_blocks * worker.limits.tokens_per_block

    def encoding_from(self, positions: Any) -> Any:
        """Returns what the crops that end after a position cost, in tokens of prefill. It also takes an array."""
        return sum(round(crop.cost) * (crop.end > positions) for crop in self.request.images)

    def start_over(self) -> None:
        """Forgets the generated tokens. Only a beam search may, since it delivers nothing before its end."""
        self.generated, self.order = self.request.nothing_generated(), _ChoiceOrder(deque(range(self.request.params.n)))
        self.tokens = len(self.request.prompt)

    def dispatch(self, route: Route, now: float) -> None:
        self.attempt, self.route, self.has_offered = self.attempt + 1, route, False
        names = route.context.peer.name if route.context else None, route.generation.peer.name
        self.timeline.on_dispatch(Decision(now, route.reason, *names, route.tail_tokens, route.expected_wait))
        self.context_tokens = len(self.shared_tokens()) - route.tail_tokens
        self.uncomputed_tokens = max(1, self.uncached_on(route.prefiller) - route.saved_tokens - route.tail_tokens)
        self.unencoded = self.encoding_from(self.context_tokens - self.uncomputed_tokens)
        self._expected = self.cache_keys(route.prefiller)[
            : self.context_tokens // route.prefiller.limits.tokens_per_block
        ]
        self._counted_tokens = self.tokens
        prefiller, generation = self._load(route.prefiller), self._load(route.generation)
        generation.stream_tokens += self.tokens
        prefiller.backlog.pairs += self._uncomputed_pairs()
        self._count_tail(1, now)
        self.move_to(RequestStage.RESERVING if route.context else RequestStage.STARTING, now)
        generation.streams[self] = prefiller.prompts[self] = None
        prefiller.backlog.change(self.uncomputed_tokens + self.unencoded + TOKENS_PER_PROMPT, now)
        route.prefiller.cache.expect(self._expected)
        for worker in route.workers:
            self._count_on(worker, 1)
            if self.request.adapter:
                worker.adapters.add(self.request.adapter)

    def note_offer(self, blocks: int, now: float) -> None:
        worker, self.has_offered = self._load(self.route.prefiller), True
        left = max(0, self.context_tokens - blocks * self.route.prefiller.limits.tokens_per_block)
        if left < self.uncomputed_tokens:
            unencoded = self.encoding_from(self.context_tokens - left)
            worker.backlog.change(left + unencoded - self.uncomputed_tokens - self.unencoded, now, is_progress=True)
            worker.backlog.pairs -= self._uncomputed_pairs()
            self.uncomputed_tokens, self.unencoded = left, unencoded
            worker.backlog.pairs += self._uncomputed_pairs()

    def move_to(self, stage: RequestStage, now: float) -> None:
        assert stage in _NEXT[self.stage], f"{self.stage} cannot become {stage}"
        if self.stage in _QUEUED and stage not in _QUEUED:
            prefiller = self._load(self.route.prefiller)
            del prefiller.prompts[self]
            was_computed = stage not in _OFF_WORKERS or not self.generated
            left = self.uncomputed_tokens + self.unencoded + TOKENS_PER_PROMPT
            prefiller.backlog.change(-left, now, is_progress=was_computed)
            prefiller.backlog.pairs -= self._uncomputed_pairs()
            self.route.prefiller.cache.stop_expecting(self._expected)
            if stage not in _OFF_WORKERS:
                self.timeline.attempts[-1].prefill_ended = now
            if self.route.context:
                self._count_on(self.route.context, -1)
        if (change := (stage in _PREFILLED) - (self.stage in _PREFILLED)) != 0:
            self._load(self.route.generation).decoding += change
        if self.stage in _BEFORE_DECODING and stage not in _BEFORE_DECODING:
            self._count_tail(-1, now)
        if self.is_placed and stage in _OFF_WORKERS:
            del (generation := self._load(self.route.generation)).streams[self]
            generation.stream_tokens -= self._counted_tokens
            self.timeline.attempts[-1].ended = now
            self._count_on(self.route.generation, -1)
        if self.is_placed and (stage in _OFF_WORKERS or stage is RequestStage.DECODING):
            for worker in self.route.workers:
                if worker.suspect is self:
                    worker.suspect = None
        self.stage, self.since = stage, now

    def _load(self, worker: WorkerState) -> WorkerLoad:
        return worker.batch if self.request.is_batch else worker

    def _uncomputed_pairs(self) -> int:
        return pairs_of(max(0, self.context_tokens - self.uncomputed_tokens), self.context_tokens)

    def _count_tail(self, sign: int, now: float) -> None:
        if (tokens := self.route.tail_tokens) > 1:  # a single token takes no longer than a decode
            backlog = self._load(self.route.generation).backlog
            backlog.pairs += sign * pairs_of(self.context_tokens, self.context_tokens + tokens)
            backlog.change(sign * tokens, now, is_progress=sign < 0)

    def _count_on(self, worker: WorkerState, sign: int) -> None:
        (load := self._load(worker)).requests += sign
        load.prompt_tokens += sign * len(self.request.prompt)

    def cache_keys(self, worker: WorkerState) -> list[bytes]:
        """Returns the prefix keys of `shared_tokens`. They suit every worker, since a cluster has one block size."""
        shared = len(self.request.prompt) + (sum(map(len, self.generated.values())) if len(self.generated) == 1 else 0)
        if shared != self._keyed_tokens:
            self._keys = short_keys(self.request, self.shared_tokens(), worker.limits.tokens_per_block)
            self._keyed_tokens = shared
        return self._keys


@dataclass
class _ChoiceOrder:
    """Lets choices take turns, token by token, so that a stream's bytes do not show how workers scheduled them."""

    turns: deque[int]
    held: dict[int, deque[Token]] = field(default_factory=dict)

    def add(self, token: Token) -> None:
        self.held.setdefault(token.choice, deque()).append(token)

    def release(self, generated: Generated, deliver: Deliver) -> None:
        while self.turns:
            if held := self.held.get(self.turns[0]):
                self.turns.rotate(-1)
                deliver(held.popleft())
            elif self.turns[0] in generated:
                return
            else:
                self.turns.popleft()
