"""Decides when a worker changes role, and when an instance is added or removed. No I/O, no clock.

A role is short of workers when it misses its target for most of a window, with work queued that another could share.
A role gives one up only if it is expected to meet its target without it, so no change calls for its own reversal.
"""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean

from baton.router.scaling.members import Change, Member
from baton.router.scaling.samples import LoadSample
from baton.router.settings import PHASES, Autoscaling, Role

_MOST_OF_A_WINDOW = 0.7
# The load that a role may be left with, where 1 is all that it can bear within its target.
_LOAD_AFTER_A_SHIFT, _LOAD_AFTER_A_REMOVAL = 0.85, 0.6
_LONGEST_BACKOFF = 16
_SOON = 4  # a reversal within this many waits shows that the expectation was wrong
_GAPS_TO_TRUST = 4
_OTHER = {Role.CONTEXT: Role.GENERATION, Role.GENERATION: Role.CONTEXT}
_MISSED = {Role.CONTEXT: "prompts wait for prefill", Role.GENERATION: "streams are slow, or wait for batch slots"}


@dataclass(frozen=True)
class _Reading:
    at: float
    is_short: dict[Role, bool]
    load_with_one_less: dict[Role, float]


class Autoscaler:
    """Turns load samples into changes. Workers that are drained or have both roles are left alone."""

    def __init__(self, settings: Autoscaling) -> None:
        self._settings = settings
        self._readings: deque[_Reading] = deque()
        self._watched_since: float | None = None  # the workers have been the same since then
        self._workers: dict[Role, list[str]] = {}
        self._slack_since: dict[Role, float] = {}
        self._quickest_gap: float | None = None  # at a batch of one, which is a step's fixed cost
        self._gap, self._gap_seen_at = 0.0, math.inf
        self._changed = -math.inf
        self._last_effect: dict[Role, int] = {}
        self._backoff = 1

    def hold(self, now: float) -> None:
        """Starts the cooldown after a change, by the autoscaler or an operator, and discards the earlier samples."""
        self._changed, self._watched_since = now, None

    def step(self, sample: LoadSample, members: dict[str, Member], now: float) -> list[Change]:
        live = {name: each for name, each in members.items() if name in sample.batch_slots and not each.is_drained}
        workers = {role: [name for name, member in live.items() if member.roles == {role}] for role in PHASES}
        if self._watched_since is None or workers != self._workers:
            self._watched_since, self._workers, self._slack_since = now, workers, {}
            self._readings.clear()
        self._readings.append(self._read(sample, now))
        window = self._settings.window_seconds
        while now - self._readings[0].at > window:
            self._readings.popleft()
        if now - self._watched_since < window:
            return []
        short = [role for role in PHASES if fmean(r.is_short[role] for r in self._readings) >= _MOST_OF_A_WINDOW]
        loads = {role: fmean(reading.load_with_one_less[role] for reading in self._readings) for role in PHASES}
        slack = [role for role in PHASES if loads[role] < _LOAD_AFTER_A_REMOVAL and not short]
        self._slack_since = {role: self._slack_since.get(role, now) for role in slack}
        if now - self._changed < self._settings.cooldown_seconds * self._backoff:
            return []
        for role in short:
            if _OTHER[role] not in short and loads[_OTHER[role]] < _LOAD_AFTER_A_SHIFT:
                shift = Change("role", self._idlest(_OTHER[role], sample), frozenset([role]), reason=_MISSED[role])
                return self._make([shift], {role: 1, _OTHER[role]: -1}, now)
        added = [name for name, member in members.items() if member.started_as and not member.is_drained]
        starting = [name for name in added if name not in live]
        if short and not starting and len(members) < (self._settings.max_instances or 0):
            role = min(short, key=lambda role: len(workers[role]))
            return self._make([Change("start", roles=frozenset([role]), reason=_MISSED[role])], {role: 1}, now)
        return self._shrink(sample, members, added, starting, now)

    def _shrink(
        self, sample: LoadSample, members: dict[str, Member], added: list[str], starting: list[str], now: float
    ) -> list[Change]:
        patience, reason = self._settings.scale_down_seconds * self._backoff, "the load has fallen"
        if starting:  # an instance that has found no room must not keep asking for a node
            is_calm = not any(any(reading.is_short.values()) for reading in self._readings)
            is_stale = is_calm and now - self._changed >= patience
            return self._make([Change("remove", starting[0], reason=reason)], {}, now) if is_stale else []
        for role, since in self._slack_since.items():
            if now - since >= patience and (removable := [name for name in added if len(members[name].roles) == 1]):
                leaving = min(removable, key=lambda name: (members[name].roles != {role}, _work(name, sample)))
                changes = [Change("remove", leaving, reason=reason)]
                if (roles := members[leaving].roles) != {role}:  # a worker that stays takes over its role
                    changes.insert(0, Change("role", self._idlest(role, sample), roles, reason=reason))
                return self._make(changes, {role: -1}, now)
        return []

    def _make(self, changes: list[Change], effect: dict[Role, int], now: float) -> list[Change]:
        is_reversal = any(self._last_effect.get(role, 0) * step < 0 for role, step in effect.items())
        settings = self._settings
        wait = max(settings.cooldown_seconds, settings.window_seconds) * self._backoff
        if changes[-1].kind == "remove":
            wait += settings.scale_down_seconds * self._backoff / _SOON
        if now - self._changed > _SOON * wait:
            self._backoff = 1
        elif is_reversal:
            self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)
        self._last_effect = effect
        self.hold(now)
        return changes

    def _idlest(self, role: Role, sample: LoadSample) -> str:
        return min(reversed(self._workers[role]), key=lambda name: _work(name, sample))

    def _gap_between_tokens(self, sample: LoadSample, now: float) -> float:
        """Returns the inter-token latency. A step may outlast several samples, whose lack of tokens means slowness."""
        if sample.gaps or sample.decoding.total() <= sample.searching:
            self._gap, self._gap_seen_at = sample.gap_seconds / max(1, sample.gaps), now
        self._gap_seen_at = min(self._gap_seen_at, now)
        return max(self._gap, now - self._gap_seen_at)

    def _read(self, sample: LoadSample, now: float) -> _Reading:
        settings, contexts, generations = self._settings, *(self._workers[role] for role in PHASES)
        gap = self._gap_between_tokens(sample, now)
        if sample.gaps >= _GAPS_TO_TRUST and max(sample.decoding.values(), default=0) <= 1:
            self._quickest_gap = min(self._quickest_gap or gap, gap)
        wait = max(sample.longest_wait, sample.first_token_seconds / max(1, sample.first_tokens))
        prompts, own_prompts = (sum(sample.prefilling[name] for name in names) for names in (contexts, generations))
        streams = sum(sample.decoding[name] for name in generations)
        queued = sum(sample.awaiting_slot[name] for name in generations)
        itl = settings.itl_seconds or sample.itl_seconds or math.inf
        is_late = wait > (settings.ttft_seconds or sample.ttft_seconds or math.inf)
        lacks_slots = queued > 0 and (queued >= prompts or prompts <= len(contexts))
        is_short = {
            Role.CONTEXT: is_late and prompts > len(contexts) > 0 and not lacks_slots,
            Role.GENERATION: (gap > itl and streams > len(generations))
            or (is_late and (lacks_slots or (not contexts and own_prompts > len(generations)))),
        }
        loads = dict.fromkeys(PHASES, math.inf)
        if (left := len(contexts) - 1) >= settings.min_context_instances:
            loads[Role.CONTEXT] = sum(sample.prefilling[name] > 0 for name in contexts) / left
        if (left := len(generations) - 1) >= settings.min_generation_instances:
            slots = sum(sorted(sample.batch_slots[name] for name in generations)[:left])
            fixed = min(gap, self._quickest_gap or 0.0)
            longer_gap = fixed + (gap - fixed) * len(generations) / left
            prefills = 0 if contexts else sum(sample.prefilling[name] > 0 for name in generations)
            loads[Role.GENERATION] = max(longer_gap / itl, (streams + queued) / slots, prefills / left)
        return _Reading(now, is_short, loads)


def _work(name: str, sample: LoadSample) -> int:
    return sample.prefilling[name] + sample.decoding[name] + sample.awaiting_slot[name]
