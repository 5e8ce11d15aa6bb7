"""Workloads as plain data: when each request arrives, how long it is, and what it shares. No I/O, and no tokens."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

REQUESTS, STREAMS = "requests", "streams"
MAX_REQUESTS = 1_000_000
MAX_TOKENS = 1 << 21

# Part of a prompt: a name and a length. Segments with the same name begin with the same tokens; others share none.
Segment = tuple[str, int]


class Recording(NamedTuple):
    """The first `length` messages of a recorded conversation, and its tools."""

    messages: list[dict[str, Any]]
    length: int
    tools: list[dict[str, Any]]


@dataclass(frozen=True)
class Call:
    prompt: tuple[Segment, ...]  # for a recording, only an estimate of its length
    output_tokens: int
    recording: Recording | None = None

    @property
    def prompt_tokens(self) -> int:
        return sum(length for _, length in self.prompt)


@dataclass(frozen=True)
class UserSession:
    """One user's calls. The first is due at `at_seconds`, and each other once the one before it has been answered."""

    calls: tuple[Call, ...]
    at_seconds: float = 0.0


@dataclass(frozen=True)
class Workload:
    sessions: tuple[UserSession, ...]
    concurrency: int | None = None  # closed loop: this many sessions at once, whatever their times
    think_seconds: float = 0.0  # between a session's calls
    streams: tuple[Call, ...] = ()  # each begins before the first session, and is renewed until the last has ended

    @property
    def requests(self) -> int:
        return sum(len(session.calls) for session in self.sessions)


def synthetic(
    requests: int, input_tokens: int, output_tokens: int, prefix_tokens: int = 0, prefixes: int = 1, turns: int = 1
) -> tuple[UserSession, ...]:
    """Sessions that are all due at once. A prompt is a shared prefix, the conversation so far, and new tokens."""
    sessions = []
    for user, first in enumerate(range(0, requests, turns)):
        history: tuple[Segment, ...] = ((f"prefix {user % prefixes}", prefix_tokens),) if prefix_tokens else ()
        calls = []
        for turn in range(min(turns, requests - first)):
            calls.append(Call((*history, (f"question {user}.{turn}", input_tokens)), output_tokens))
            history = (*calls[-1].prompt, (f"answer {user}.{turn}", output_tokens))
        sessions.append(UserSession(tuple(calls)))
    return tuple(sessions)


def steady_streams(count: int, input_tokens: int, output_tokens: int) -> tuple[Call, ...]:
    return tuple(Call(((f"stream {number}", input_tokens),), output_tokens) for number in range(count))


def arriving(sessions: Sequence[UserSession], rate: float, variation: float, seed: int) -> tuple[UserSession, ...]:
    """The sessions with gamma-distributed gaps, whose coefficient of `variation` is 0 if even and 1 if Poisson."""
    draws = random.Random(seed)
    gaps = [draws.gammavariate(variation**-2, 1) if variation else 1 for _ in sessions[1:]]
    times = itertools.accumulate(gaps, initial=0.0)
    return at_rate([replace(session, at_seconds=time) for session, time in zip(sessions, times, strict=True)], rate)


def at_rate(sessions: Sequence[UserSession], rate: float) -> tuple[UserSession, ...]:
    """The sessions with their times scaled to a mean of exactly `rate` requests a second."""
    own = mean_rate(sessions)
    return time_scaled(sessions, 1 if math.isinf(own) else own / rate)


def mean_rate(sessions: Sequence[UserSession]) -> float:
    span = sessions[-1].at_seconds - sessions[0].at_seconds
    return sum(len(session.calls) for session in sessions[:-1]) / span if span else math.inf


def time_scaled(sessions: Sequence[UserSession], factor: float) -> tuple[UserSession, ...]:
    """The sessions with their gaps multiplied by `factor`, and the first due at 0."""
    return tuple(
        replace(session, at_seconds=(session.at_seconds - sessions[0].at_seconds) * factor) for session in sessions
    )


def length_scaled(
    sessions: Sequence[UserSession],
    input_scale: float,
    output_scale: float,
    max_input_tokens: int = MAX_TOKENS,
    max_output_tokens: int = MAX_TOKENS,
) -> tuple[UserSession, ...]:
    """The sessions with scaled lengths. Shared prefixes stay shared, and a prompt that is cut keeps its start."""

    def scaled(call: Call) -> Call:
        ends = itertools.accumulate(length for _, length in call.prompt)
        borders = [0, *(min(max(1, round(end * input_scale)), max_input_tokens) for end in ends)]
        lengths = [end - start for start, end in itertools.pairwise(borders)]
        prompt = tuple((name, length) for (name, _), length in zip(call.prompt, lengths, strict=True) if length)
        return Call(prompt, min(max(1, round(call.output_tokens * output_scale)), max_output_tokens))

    return tuple(replace(session, calls=tuple(map(scaled, session.calls))) for session in sessions)
