"""Works out step costs from the timings of requests, so it needs nothing of a worker but its answers.

The cluster has one worker of each role. Each figure is a median over rounds, in which the probes take turns.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import numpy as np

from baton.errors import SetupError
from baton.evals.load.stream import Timing
from baton.evals.load.workloads import Call, UserSession, Workload
from baton.models.config import ModelConfig
from baton.planner.costs import Costs, Crowding, Curve, Steps, Work, keys_seen

LONG_CHUNKS, MOST_OUTPUT_TOKENS = 3, 512
_LONG_PROMPTS = 4
_SHORT_TOKENS = 2
# A lone stream sets the median gap, and follows the memory's speed, which drifts within seconds. So it is timed often.
_DOUBLINGS_PER_LONE_DECODE = 3
_STEPS, _LONE_STEPS = 16, 48  # that are timed in one probe
_FASTEST_BYTES_PER_SECOND = 1e11  # where a handoff's bytes are too few for their time to show


@dataclass
class Probed:
    timings: list[Timing]
    router_cpu_seconds: float = 0.0
    client_cpu_seconds: float = 0.0


# Plays a workload, in which equal names give equal tokens. With the flag, a second cluster gets the same beside it.
Play = Callable[[Workload, bool], Awaitable[Probed]]


@dataclass
class Prober:
    play: Play
    model: ModelConfig
    chunk_tokens: int  # the context worker's max_num_tokens
    batch_slots: int
    token_bytes: float  # of KV
    has_neighbour: bool
    spare_cores: int  # that are idle while both clusters step
    on_probe: Callable[[], object] = lambda: None
    _samples: dict[tuple[str, int], list[float]] = field(default_factory=lambda: defaultdict(list))
    _work: list[tuple[list[float], Probed]] = field(default_factory=list)
    _names: itertools.count = field(default_factory=itertools.count)
    _output_tokens: dict[tuple[str, int], int] = field(default_factory=dict)

    def probes(self, rounds: int) -> int:
        each = len(_doublings(self.chunk_tokens)) + len(_doublings(self.batch_slots)) + (4 if self.has_neighbour else 2)
        return _LONG_PROMPTS + rounds * each

    async def measure(self, rounds: int, make_costs: Callable[..., Costs]) -> Costs:
        """Runs the probes. `make_costs` is `Costs` with the fields before `steps` already given."""
        long = [self._new(LONG_CHUNKS * self.chunk_tokens) for _ in range(min(_LONG_PROMPTS, self.batch_slots))]
        warm_up = [self._new(self.chunk_tokens), *(self._new(1) for _ in range(self.batch_slots - 1))]
        await self._run(warm_up, 4)
        for round_number in range(rounds):
            for rows in _doublings(self.chunk_tokens):
                await self._prefill("prefill", rows, repeats=5 if rows == 1 else 3 if rows <= 32 else 1)
                if rows.bit_length() % _DOUBLINGS_PER_LONE_DECODE == 0:
                    await self._decode("decode", [self._new(_SHORT_TOKENS)], counts=False)
            # Spread over the rounds, so that a change in the machine's speed is not taken for attention.
            for prompt in long[round_number::rounds]:
                await self._hand_off("long", prompt)
            await self._hand_off("short", self._new(_SHORT_TOKENS))
            for rows in _doublings(self.batch_slots):
                await self._decode("decode", [self._new(_SHORT_TOKENS) for _ in range(rows)])
            if self.has_neighbour:
                await self._prefill("crowded prefill", self.chunk_tokens, is_crowded=True)
                await self._decode("crowded decode", [self._new(_SHORT_TOKENS)], is_crowded=True)
        for _ in range(rounds):
            short = await self._decode("decode", [self._new(_SHORT_TOKENS) for _ in long], counts=False)
            self._samples["keys", len(long)].append(await self._decode("long decode", long) - short)  # cached by now
        return self._fit(len(long), make_costs)

    def _new(self, tokens: int) -> tuple[str, int]:
        return f"probe {next(self._names)}", tokens

    async def _run(
        self, prompts: list[tuple[str, int]], output_tokens: int, in_turn: bool = False, is_crowded: bool = False
    ) -> list[Timing]:
        sessions = tuple(UserSession((Call((prompt,), output_tokens),)) for prompt in prompts)
        probed = await self.play(Workload(sessions, 1 if in_turn else len(sessions)), is_crowded)
        if failure := next((timing.failure for timing in probed.timings if timing.failure), None):
            raise SetupError(f"a request failed while the step costs were measured ({failure})")
        if not is_crowded:
            reports = output_tokens * (len(prompts) if in_turn else 1)
            counts = len(prompts), sum(tokens for _, tokens in prompts), reports, len(prompts) * output_tokens
            self._work.append(([float(count) for count in counts], probed))
        return probed.timings

    async def _prefill(self, kind: str, rows: int, repeats: int = 1, is_crowded: bool = False) -> None:
        timings = await self._run([self._new(rows) for _ in range(repeats)], 1, True, is_crowded)
        self._samples[kind, rows] += [timing.arrivals[0] - timing.sent for timing in timings]
        self.on_probe()

    async def _hand_off(self, kind: str, prompt: tuple[str, int]) -> None:
        (timing,) = await self._run([prompt], 8)
        gaps = np.diff(timing.arrivals)
        self._samples[f"{kind} prefill", 0].append(timing.arrivals[0] - timing.sent)
        self._samples[f"{kind} handoff", 0].append(float(gaps[0] - np.median(gaps[1:])))
        self.on_probe()

    async def _decode(
        self, kind: str, prompts: list[tuple[str, int]], is_crowded: bool = False, counts: bool = True
    ) -> float:
        """Returns the mean gap while all of the prompts decode, with answers long enough for that to last."""
        key = kind, len(prompts)
        while True:
            tokens = self._output_tokens.setdefault(key, (_LONE_STEPS if len(prompts) == 1 else _STEPS) + 4)
            timings = await self._run(prompts, tokens, is_crowded=is_crowded)
            start, end = max(each.arrivals[1] for each in timings), min(each.arrivals[-1] for each in timings)
            shared = [[moment for moment in each.arrivals if start <= moment <= end] for each in timings]
            if min(len(set(moments)) for moments in shared) < _STEPS // 2:  # tokens in one read share a moment
                if 2 * tokens <= MOST_OUTPUT_TOKENS:
                    self._output_tokens[key] = 2 * tokens
                    continue
                shared = [_paced(each) for each in timings]  # steps are so quick that the client sets the pace
            seconds = statistics.fmean((moments[-1] - moments[0]) / (len(moments) - 1) for moments in shared)
            self._samples[key].append(seconds)
            if counts:
                self.on_probe()
            return seconds

    def _median(self, kind: str, rows: int = 0) -> float:
        return statistics.median(self._samples[kind, rows])

    def _fit(self, long_prompts: int, make_costs: Callable[..., Costs]) -> Costs:
        model, chunk, long = self.model, self.chunk_tokens, LONG_CHUNKS * self.chunk_tokens
        counts = np.array([counts for counts, _ in self._work])
        router = Work(*_least_squares(counts, [probed.router_cpu_seconds for _, probed in self._work]))
        client = Work(*_least_squares(counts, [probed.client_cpu_seconds for _, probed in self._work]))

        def keys(kind: str, rows: int, prompt_tokens: int) -> float:
            middle = prompt_tokens + self._output_tokens[kind, rows] // 2
            return rows * keys_seen(model, middle, middle + 1, by_bytes=True)

        more_keys = keys("long decode", long_prompts, long) - keys("decode", long_prompts, _SHORT_TOKENS)
        key_seconds = max(0.0, self._median("keys", long_prompts) / max(1.0, more_keys))
        decode = {
            rows: self._median("decode", rows) - key_seconds * keys("decode", rows, _SHORT_TOKENS)
            for rows in _doublings(self.batch_slots)
        }
        # A prompt of one token takes one decode's step. The rest of its time is every request's.
        request_seconds = max(0.0, self._median("prefill", 1) - decode[1])

        def computing(kind: str, rows: int, tokens: int) -> float:
            return self._median(kind, rows) - request_seconds - router.prompt_token * tokens

        more_pairs = keys_seen(model, 0, long) - LONG_CHUNKS * keys_seen(model, 0, chunk)
        more_seconds = computing("long prefill", 0, long) - LONG_CHUNKS * computing("prefill", chunk, chunk)
        pair_seconds = max(0.0, more_seconds / max(1.0, more_pairs))
        prefill = {
            rows: computing("prefill", rows, rows) - pair_seconds * keys_seen(model, 0, rows)
            for rows in _doublings(chunk)
        }
        # The earlier chunks are pulled while later ones compute.
        handoff_seconds, last_bytes = max(0.0, self._median("short handoff")), chunk * self.token_bytes
        moving = max(self._median("long handoff") - handoff_seconds, last_bytes / _FASTEST_BYTES_PER_SECOND)
        steps = Steps(_rising(prefill | {1: decode[1]}), _rising(decode), pair_seconds, key_seconds)
        crowding = self._crowding(router, client) if self.has_neighbour else Crowding()
        return make_costs(steps, request_seconds, handoff_seconds, last_bytes / moving, router, client, crowding)

    def _crowding(self, router: Work, client: Work) -> Crowding:
        """Returns the slowdowns without the CPU that routers and the client took, which a simulation counts itself."""
        taken = 0.0 if self.spare_cores else sum(work.report + work.token for work in (router, client))
        prefill = self._median("crowded prefill", self.chunk_tokens) / self._median("prefill", self.chunk_tokens)
        decode = (self._median("crowded decode", 1) - taken) / self._median("decode", 1)
        return Crowding(max(0.0, prefill - 1), max(0.0, decode - 1))


def _paced(timing: Timing) -> list[float]:
    """Returns the arrivals after the handoff. If they all came in one read, the whole request's time bounds them."""
    arrivals = timing.arrivals
    return arrivals[1:] if arrivals[1] < arrivals[-1] else [timing.sent, *arrivals]


def _doublings(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def _rising(seconds: dict[int, float]) -> Curve:
    """Returns a curve that never falls: neighbouring points that do are replaced by their mean."""
    runs: list[list[float]] = []
    for value in seconds.values():
        runs.append([max(1e-6, value)])
        while len(runs) > 1 and statistics.fmean(runs[-2]) > statistics.fmean(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    return list(zip(seconds, [statistics.fmean(run) for run in runs for _ in run], strict=True))


def _least_squares(counts: np.ndarray, seconds: list[float]) -> list[float]:
    """Returns the least-squares costs of the counts, with none below 0."""
    kept, costs = np.ones(counts.shape[1], bool), np.zeros(counts.shape[1])
    while True:
        costs[:] = 0
        costs[kept] = np.linalg.lstsq(counts[:, kept], np.array(seconds), rcond=None)[0]
        if costs.min() >= 0:
            return costs.tolist()
        kept[costs.argmin()] = False
