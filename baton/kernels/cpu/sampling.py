"""Draws tokens. One task is one draw, and nothing is sorted.

Order: the softmax total is 16 chains by token id % 16, then a fixed tree. Top-p adds integer weights, so it has no
order. The draw is Gumbel-max written as a race: token i arrives at time -log(1 - u_i) / p_i and the first one wins.
"""

from typing import Any

import numpy as np

from baton.kernels.cpu import threads as pool
from baton.kernels.cpu.elementary import exp, float_bits, log
from baton.kernels.cpu.jit import entry_point, inline_kernel, kernel
from baton.kernels.cpu.vectors import (
    LANES,
    chosen_lanes,
    first_lanes,
    floats_at,
    integers_at,
    lane_max,
    lane_sum,
    larger,
    load,
    round_up,
    splat,
    store,
    words_at,
)
from baton.kernels.noise import GOLDEN_GAMMA, MIX_FIRST, MIX_SECOND

_MASS_UNIT = 2.0**40  # the likeliest token's weight as an integer; a token that rounds to 0 is never drawn
_BUCKETS = 2048
_BUCKETS_PER_NAT = 64
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_GAMMA, _FIRST, _SECOND = np.uint64(GOLDEN_GAMMA), np.uint64(MIX_FIRST), np.uint64(MIX_SECOND)


def sampling_scratch_floats(vocab_size: int) -> int:
    return 2 * _BUCKETS + 7 * (vocab_size + LANES)


@inline_kernel
def _uniform(key: int, token: int) -> float:
    """Returns `noise.mix` as a number strictly between 0 and 1."""
    bits = np.uint64(key) + np.uint64(token + 1) * _GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    bits ^= bits >> np.uint64(31)
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@inline_kernel
def _rank(score: float, token: int) -> Any:
    """Returns an integer that orders tokens by score, and equal scores by lower id."""
    bits = np.int64(float_bits(score + np.float32(0.0)))
    return ((bits ^ 0x7FFFFFFF if bits < 0 else bits) << 30) - token


@inline_kernel
def _bucket(score: float, peak: float, sharpness: float) -> Any:
    return np.int64(min((peak - score) * sharpness * np.float32(_BUCKETS_PER_NAT), np.float32(_BUCKETS - 1)))


@inline_kernel
def _mass(weight: float, by_weight: bool) -> Any:
    return np.int64(weight * np.float32(_MASS_UNIT)) if by_weight else 1


@kernel
def _keep_best(race: Any, count: int, by_weight: bool, limit: float, spare: int) -> int:
    """Keeps the fewest best candidates that reach `limit`: a count, or by weight a share of the whole.

    A histogram finds the bucket where the limit falls, and bisection finds the last rank to keep in it.
    """
    candidates, scores, weights, peak, sharpness = race
    histogram = integers_at(spare)
    ranks, masses = integers_at(spare + 8 * _BUCKETS), integers_at(spare + 8 * (_BUCKETS + count))
    for bucket in range(_BUCKETS):
        histogram[bucket] = 0
    total = 0
    for i in range(count):
        mass = _mass(weights[candidates[i]], by_weight)
        histogram[_bucket(scores[candidates[i]], peak, sharpness)] += mass
        total += mass
    wanted: Any = max(1, min(total, np.int64(np.ceil(limit * total if by_weight else limit))))
    edge = 0
    while histogram[edge] < wanted:
        wanted -= histogram[edge]
        edge += 1

    kept, tied = 0, 0
    low, high = 1 << 62, -(1 << 62)
    for i in range(count):
        token = candidates[i]
        bucket = _bucket(scores[token], peak, sharpness)
        if bucket <= edge:
            candidates[kept] = token
            kept += 1
            if bucket == edge:
                ranks[tied], masses[tied] = _rank(scores[token], token), _mass(weights[token], by_weight)
                low, high = min(low, ranks[tied]), max(high, ranks[tied])
                tied += 1
    while low < high:
        middle, reached = low + (high - low + 1) // 2, 0
        for i in range(tied):
            reached += masses[i] if ranks[i] >= middle else 0
        low, high = (middle, high) if reached >= wanted else (low, middle - 1)

    count, kept = kept, 0
    for i in range(count):
        token = candidates[i]
        candidates[kept] = token
        kept += _rank(scores[token], token) >= low
    return kept


@kernel
def _choose(draw: Any, num_tokens: int, scratch: int) -> int:
    padded = round_up(num_tokens, LANES)
    logits, scores, weights = floats_at(draw.processed), floats_at(scratch), floats_at(scratch + 4 * padded)
    highest = splat(-np.inf)
    for i in range(0, num_tokens, LANES):
        lanes = first_lanes(load(logits + i), num_tokens - i, -np.inf)
        if draw.allowed:
            lanes = chosen_lanes(lanes, words_at(draw.allowed)[i // 32] >> (i % 32), -np.inf)
        store(scores + i, lanes)
        highest = larger(lanes, highest)
    peak = lane_max(highest)
    if not -np.inf < peak < np.inf:
        return -1
    if draw.temperature == 0:
        token = 0
        while lane_max(larger(load(scores + token), splat(-np.inf))) != peak:
            token += LANES
        while scores[token] != peak:
            token += 1
        return token

    sharpness = np.float32(min(1.0 / draw.temperature, _LARGEST_FLOAT))
    for i in range(0, num_tokens, LANES):
        store(weights + i, exp((load(scores + i) - splat(peak)) * splat(sharpness)))
    candidates, count = words_at(scratch + 8 * padded), np.int64(0)
    for token in range(num_tokens):
        candidates[count] = token
        count += weights[token] >= np.float32(1 / _MASS_UNIT)
    race = (candidates, scores, weights, peak, sharpness)
    for by_weight in (False, True):
        if draw.top_p < 1 if by_weight else 0 < draw.top_k < count:
            limit = draw.top_p if by_weight else np.float64(draw.top_k)
            count = _keep_best(race, count, by_weight, limit, scratch + 12 * padded)

    winner, earliest = -1, np.inf
    for i in range(count):
        token = candidates[i]
        u = _uniform(draw.noise_key, token)
        # -log(1 - u) is at least u, so most tokens need no logarithm.
        if u < earliest * weights[token] and weights[token] >= draw.min_p:
            arrival = -log(1.0 - u) / weights[token]
            if arrival < earliest:
                winner, earliest = token, arrival
    return winner


@kernel
def _write_logprobs(draw: Any, vocab_size: int, num_tokens: int, scratch: int, top_ids: Any, top_logprobs: Any) -> None:
    """Writes log-probabilities of the raw logits, before any processor, grammar, temperature or truncation."""
    logits = floats_at(draw.logits)
    highest, totals = splat(-np.inf), splat(0.0)
    for i in range(0, vocab_size, LANES):
        highest = larger(first_lanes(load(logits + i), vocab_size - i, -np.inf), highest)
    peak = lane_max(highest)
    for i in range(0, vocab_size, LANES):
        totals = totals + exp(first_lanes(load(logits + i), vocab_size - i, -np.inf) - splat(peak))
    log_total = log(np.float64(lane_sum(totals)))
    draw.logprob = np.float32(np.float64(logits[draw.token] - peak) - log_total)

    wanted, found = draw.logprobs, 0
    ranked = floats_at(scratch if draw.lists_candidates else draw.logits)  # `_choose` left its scores in the scratch
    for token in range(num_tokens if wanted else 0):
        if ranked[token] > (ranked[top_ids[wanted - 1]] if found == wanted else np.float32(-np.inf)):
            found = min(found + 1, wanted)
            place = found - 1
            while place > 0 and ranked[token] > ranked[top_ids[place - 1]]:
                top_ids[place] = top_ids[place - 1]
                place -= 1
            top_ids[place] = token
    draw.logprobs = found
    for place in range(found):
        top_logprobs[place] = np.float64(logits[top_ids[place]] - peak) - log_total


@entry_point
def run_sampling(
    thread: int,
    threads: int,
    counters: Any,
    draws: Any,
    vocab_size: int,
    num_tokens: int,
    scratches: Any,
    top_ids: Any,
    top_logprobs: Any,
) -> None:
    mode = pool.flush_denormals()
    stage, mine = pool.stage_counters(counters, 0, threads), np.int64(0)
    while True:
        row = pool.take_task(stage, len(draws), thread, threads)
        if row < 0:
            break
        mine += 1
        draw = draws[row]
        if draw.token < 0:
            draw.token = _choose(draw, num_tokens, scratches[thread])
        if draw.token >= 0 and draw.logprobs >= 0:
            _write_logprobs(draw, vocab_size, num_tokens, scratches[thread], top_ids[row], top_logprobs[row])
    pool.report_tasks(stage, mine)
    pool.wait_for(stage, len(draws))
    pool.restore_float_mode(mode)
