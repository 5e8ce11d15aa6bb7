"""Grammar bitmasks, penalties, draws and log-probabilities. Nothing is sorted.

Order: there is none. Every reduction is a maximum, a minimum or a sum of integers.

The draw is the CPU's race: token i arrives at -log(1 - u_i) / p_i, and the first one wins. Top-p needs no threshold.
If the winner is outside the nucleus, so is every token that ranks below it, and the race is judged again without them.
"""

import triton
import triton.language as tl

from baton.kernels import noise
from baton.kernels.gpu.elementary import INFINITY, LOG2_E, divide, log, log_of_ratio

# A draw's record, in int64 words. Fractions are the bits of a float64.
DRAW_FIELDS = 11
_RAW, _PROCESSED, _MASK, _KEY, _TOP_K, _GIVEN, _WANTED, _LISTS, _SHARPNESS, _TOP_P, _MIN_P, _FIELDS = (
    tl.constexpr(index) for index in range(DRAW_FIELDS + 1)
)
_MASS_UNIT = tl.constexpr(2.0**40)  # the likeliest token's weight as an integer; one that rounds to 0 is never drawn
_LAST_ID = tl.constexpr(2**30 - 1)
_NO_RANK = tl.constexpr(-(2**62))
_GAMMA, _FIRST, _SECOND = (tl.constexpr(c) for c in (noise.GOLDEN_GAMMA, noise.MIX_FIRST, noise.MIX_SECOND))


@triton.jit
def _floats(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.pointer_type(tl.float32))


@triton.jit
def _fraction(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float64, bitcast=True)


@triton.jit
def _rank(score: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Returns an integer that orders tokens by score, and equal scores by lower id. NaN and -inf have none."""
    bits = tl.where(score == 0.0, 0, score.to(tl.int32, bitcast=True))
    rank = (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) << 30) + (token ^ _LAST_ID)
    return tl.where(score > -INFINITY, rank, _NO_RANK)


@triton.jit
def _token_of(rank: tl.tensor) -> tl.tensor:
    return ((rank & _LAST_ID) ^ _LAST_ID).to(tl.int32)


@triton.jit
def _score_of(rank: tl.tensor) -> tl.tensor:
    bits = (rank >> 30).to(tl.int32)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.float32, bitcast=True)


@triton.jit
def _weight(score: tl.tensor, peak: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return tl.where(score > -INFINITY, tl.exp2((score - peak) * sharpness * LOG2_E), 0.0)


@triton.jit
def _best(bests: tl.tensor, draw: tl.tensor, CHUNKS: tl.constexpr, SPREAD: tl.constexpr) -> tl.tensor:
    chunk = tl.arange(0, SPREAD)
    return tl.max(tl.load(bests + draw * CHUNKS + chunk, chunk < CHUNKS, _NO_RANK), 0)


@triton.jit(do_not_specialize=["count"])
def penalize(logits: tl.tensor, entries: tl.tensor, count: tl.int32, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> None:
    """Applies `entries`, [6, count]: row, token, then as fp32 bits what to divide by, subtract, subtract and add."""
    index = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    live, field = index < count, entries + index
    place = logits + tl.load(field, live, 0).to(tl.int64) * WIDTH + tl.load(field + count, live, 0)
    x, repetition = tl.load(place, live, 0.0), tl.load(field + 2 * count, live, 0).to(tl.float32, bitcast=True)
    x = tl.where(x > 0, divide(x, repetition), x * repetition)
    x -= tl.load(field + 3 * count, live, 0).to(tl.float32, bitcast=True)
    x -= tl.load(field + 4 * count, live, 0).to(tl.float32, bitcast=True)
    tl.store(place, x + tl.load(field + 5 * count, live, 0).to(tl.float32, bitcast=True), live)


@triton.jit
def apply_bitmask(
    draws: tl.tensor,
    masks: tl.tensor,
    scores: tl.tensor,
    bests: tl.tensor,
    TOKENS: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Writes a chunk's scores, with -inf for padding and for what the grammar forbids, and its best rank."""
    draw, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    mask = tl.load(draws + draw * _FIELDS + _MASK)
    word = tl.load(masks + mask + token // 32, (token < TOKENS) & (mask >= 0), -1)
    score = tl.load(_floats(draws + draw * _FIELDS + _PROCESSED) + token, token < TOKENS, -INFINITY)
    score = tl.where((word >> (token % 32)) & 1 != 0, score, -INFINITY)
    tl.store(scores + draw * (CHUNKS * CHUNK) + token, score)
    tl.store(bests + draw * CHUNKS + tl.program_id(1), tl.max(_rank(score, token), 0))


@triton.jit
def run_race(
    draws: tl.tensor,
    scores: tl.tensor,
    bests: tl.tensor,
    arrivals: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPREAD: tl.constexpr,
) -> None:
    """Writes when each token of a chunk arrives: never, if it is too unlikely for min-p or for an integer weight."""
    draw, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    record, at = draws + draw * _FIELDS, draw * (CHUNKS * CHUNK) + token
    sharpness = _fraction(record + _SHARPNESS).to(tl.float32)
    if sharpness >= 0:
        weight = _weight(tl.load(scores + at), _score_of(_best(bests, draw, CHUNKS, SPREAD)), sharpness)
        bits = tl.load(record + _KEY).to(tl.uint64, bitcast=True) + (token + 1).to(tl.uint64) * _GAMMA
        bits = (bits ^ (bits >> 30)) * _FIRST
        bits = (bits ^ (bits >> 27)) * _SECOND
        whole = ((bits ^ (bits >> 31)) >> 12).to(tl.int64, bitcast=True)
        # Each end of (0, 1) is measured from that end, so that fp32 loses none of a small distance.
        u, rest = (2 * whole + 1).to(tl.float32) * 2.0**-53, (2**53 - 1 - 2 * whole).to(tl.float32) * 2.0**-53
        wait = tl.where(u < 0.25, log_of_ratio(divide(u, 2.0 - u)), -log(rest))
        takes_part = (weight * _MASS_UNIT >= 1.0) & (weight >= _fraction(record + _MIN_P).to(tl.float32))
        tl.store(arrivals + at, tl.where(takes_part, divide(wait, tl.where(takes_part, weight, 1.0)), INFINITY))


@triton.jit
def _count_from(floor: tl.tensor, scores: tl.tensor, CHUNK: tl.constexpr, CHUNKS: tl.constexpr) -> tl.tensor:
    counts = tl.full([CHUNK], 0, tl.int32)
    for chunk in tl.range(CHUNKS, num_stages=3):
        token = chunk * CHUNK + tl.arange(0, CHUNK)
        counts += (_rank(tl.load(scores + token), token) >= floor).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit
def _mass_from(
    floor: tl.tensor,
    scores: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    masses = tl.full([CHUNK], 0, tl.int64)
    for chunk in tl.range(CHUNKS, num_stages=3):
        token = chunk * CHUNK + tl.arange(0, CHUNK)
        score = tl.load(scores + token)
        masses += tl.where(_rank(score, token) >= floor, (_weight(score, peak, sharpness) * _MASS_UNIT).to(tl.int64), 0)
    return tl.sum(masses, 0)


@triton.jit
def _winner_from(
    floor: tl.tensor, scores: tl.tensor, arrivals: tl.tensor, CHUNK: tl.constexpr, CHUNKS: tl.constexpr
) -> tl.tensor:
    """Returns the rank of the token that arrives first, among those from rank `floor` up."""
    earliest = tl.full([CHUNK], _NO_RANK, tl.int64)
    for chunk in tl.range(CHUNKS, num_stages=3):
        token = chunk * CHUNK + tl.arange(0, CHUNK)
        promptness = _rank(-tl.load(arrivals + token), token)
        earliest = tl.maximum(earliest, tl.where(_rank(tl.load(scores + token), token) >= floor, promptness, _NO_RANK))
    ranked = tl.max(earliest, 0)
    winner = tl.where(ranked == _NO_RANK, 0, _token_of(ranked))
    return _rank(tl.load(scores + winner), winner)


@triton.jit(do_not_specialize=["result_width"])
def choose(
    draws: tl.tensor,
    all_scores: tl.tensor,
    bests: tl.tensor,
    all_arrivals: tl.tensor,
    results: tl.tensor,
    result_width: tl.int32,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPREAD: tl.constexpr,
) -> None:
    """Writes a result's first word: the token, or -1."""
    draw = tl.program_id(0).to(tl.int64)
    record = draws + draw * _FIELDS
    scores, arrivals = all_scores + draw * (CHUNKS * CHUNK), all_arrivals + draw * (CHUNKS * CHUNK)
    best, sharpness = _best(bests, draw, CHUNKS, SPREAD), _fraction(record + _SHARPNESS).to(tl.float32)
    peak, winner = _score_of(best), best
    is_possible = (best != _NO_RANK) & (peak < INFINITY)
    if is_possible & (sharpness >= 0):
        floor, top_k = tl.full([], _NO_RANK + 1, tl.int64), tl.load(record + _TOP_K)
        if top_k > 0:  # bisects for a rank that just this many tokens reach
            ceiling = best
            while floor < ceiling:
                middle = floor + (ceiling - floor + 1) // 2
                count = _count_from(middle, scores, CHUNK, CHUNKS)
                floor = tl.where(count >= top_k, middle, floor)
                ceiling = tl.where(count > top_k, ceiling, tl.where(count == top_k, middle, middle - 1))
        winner, top_p = _winner_from(floor, scores, arrivals, CHUNK, CHUNKS), _fraction(record + _TOP_P)
        if top_p < 1:
            nucleus = top_p * _mass_from(floor, scores, peak, sharpness, CHUNK, CHUNKS).to(tl.float64)
            above = _mass_from(winner + 1, scores, peak, sharpness, CHUNK, CHUNKS)
            while (above > 0) & (above.to(tl.float64) >= nucleus):
                winner = _winner_from(winner + 1, scores, arrivals, CHUNK, CHUNKS)
                above = _mass_from(winner + 1, scores, peak, sharpness, CHUNK, CHUNKS)
    given = tl.load(record + _GIVEN).to(tl.int32)
    tl.store(results + draw * result_width, tl.where(given >= 0, given, tl.where(is_possible, _token_of(winner), -1)))


@triton.jit
def _best_below(
    ceiling: tl.tensor, scores: tl.tensor, chunk: tl.tensor, TOKENS: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    rank = _rank(tl.load(scores + token, token < TOKENS, -INFINITY), token)
    return tl.max(tl.where(rank < ceiling, rank, _NO_RANK), 0)


@triton.jit(do_not_specialize=["result_width"])
def write_logprobs(
    draws: tl.tensor,
    all_scores: tl.tensor,
    results: tl.tensor,
    result_width: tl.int32,
    VOCABULARY: tl.constexpr,
    TOKENS: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPREAD: tl.constexpr,
) -> None:
    """Writes raw log-probabilities as pairs of token and fp32 bits: the drawn token's, the likeliest, then -1s."""
    draw = tl.program_id(0).to(tl.int64)
    record, result = draws + draw * _FIELDS, results + draw * result_width
    raw, wanted, own = _floats(record + _RAW), tl.load(record + _WANTED).to(tl.int32), tl.load(result)
    if (wanted >= 0) & (own >= 0):
        peaks, masses = tl.full([CHUNK], -INFINITY, tl.float32), tl.full([CHUNK], 0, tl.int64)
        for first in tl.range(0, VOCABULARY, CHUNK, num_stages=3):
            token = first + tl.arange(0, CHUNK)
            logit = tl.load(raw + token, token < VOCABULARY, -INFINITY)
            peaks = tl.where(logit > peaks, logit, peaks)
        peak = tl.max(peaks, 0)
        for first in tl.range(0, VOCABULARY, CHUNK, num_stages=3):
            token = first + tl.arange(0, CHUNK)
            logit = tl.load(raw + token, token < VOCABULARY, -INFINITY)
            masses += (_weight(logit, peak, 1.0) * _MASS_UNIT).to(tl.int64)
        log_total = log(tl.sum(masses, 0).to(tl.float32) * (1 / _MASS_UNIT))
        tl.store(result + 1, (tl.load(raw + own) - peak - log_total).to(tl.int32, bitcast=True))
        if wanted > 0:
            ranked = raw
            if tl.load(record + _LISTS) != 0:
                ranked = all_scores + draw * (CHUNKS * CHUNK)
            # Each chunk's best that is not listed yet. Listing one takes another look at its chunk alone.
            chunks, tops = tl.arange(0, SPREAD), tl.full([SPREAD], _NO_RANK, tl.int64)
            for chunk in range(CHUNKS):
                tops = tl.where(chunks == chunk, _best_below(-_NO_RANK, ranked, chunk, TOKENS, CHUNK), tops)
            for place in range(wanted):
                top = tl.max(tops, 0)
                listed = tl.where(top == _NO_RANK, 0, _token_of(top))
                tl.store(result + 2 * place + 2, tl.where(top == _NO_RANK, -1, listed))
                tl.store(result + 2 * place + 3, (tl.load(raw + listed) - peak - log_total).to(tl.int32, bitcast=True))
                tops = tl.where(
                    chunks == listed // CHUNK, _best_below(top, ranked, listed // CHUNK, TOKENS, CHUNK), tops
                )
