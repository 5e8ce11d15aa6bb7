"""Seeded damage to good input. `FUZZ_SECONDS=180 make test ARGS="-k fuzz"` goes on to further seeds for that long."""

import copy
import itertools
import os
import random
import reprlib
import time
import traceback
from collections import Counter

import pytest

NUMBERS = [0, 1, 2, 3, -1, -2, 17, 128, 255, 300, 65536, 2**31 - 1, 2**31, 2**53, 2**63 - 1, 2**63, -(2**63), 2**64 - 1]
NUMBERS += [0.0, -0.0, 0.5, 1.0, 1e-7, 1e-40, 5e-324, 1e38, 1e39, 1e308, -1e308]
TEXTS = ["", " ", "\n", "\0", "a\0b", "0", "-1", "1e3", "٣", "none", "auto", "é🙂", "\u2028", "\x1b[2J", "%s{0}"]
TEXTS += ["{", "[", "(", "\\", '"', "*", ".", "..", "~nobody-at-all", "{{ 1/0 }}", "{}", "[]", "a:b", "[::", "x" * 5000]
ODD = [*NUMBERS, *TEXTS, None, True, False, [], {}, [[]], [None], {"": {}}]


def _places(value):
    """Each container, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def _like(value, odd):
    """Values of its own kind get past a type check, to the code behind it."""
    kinds = next((kinds for kinds in ({int, float}, {str}) if type(value) in kinds), {type(value)})
    return [other for other in odd if type(other) in kinds] or odd


def mutate(rng, corpus, keys=(), odd=ODD):
    """One of the corpus, with a few values replaced, dropped, repeated, wrapped, added, or taken from another."""
    root = copy.deepcopy(rng.choice(corpus))
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (places := list(_places(root))):
            break
        parent, key = rng.choice(places)
        donor, donor_key = rng.choice(list(_places(rng.choice(corpus))))
        given, other = copy.deepcopy((donor[donor_key], rng.choice(odd)))
        match rng.randrange(9):
            case 0:
                del parent[key]
            case 1:
                parent[key] = other
            case 2:
                parent[key] = rng.choice([given, [parent[key]], {"type": parent[key]}])
            case 3 | 4 if isinstance(parent, list):
                parent.insert(key, copy.deepcopy(parent[key]))
            case 3:
                parent[donor_key] = given
            case 4 | 5 if keys and isinstance(parent, dict):
                parent[rng.choice(keys)] = other
            case _:
                parent[key] = copy.deepcopy(rng.choice(_like(parent[key], odd)))
    return root


def damage(rng, data, pieces=()):
    """The bytes with a few spans overwritten, dropped or repeated, or with some of `pieces` put in."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 1, 1, 2, 8, 40])
        data[start:end] = rng.choice([b"", rng.randbytes(1), data[start:end] * 2, *rng.choices(pieces or [b""], k=3)])
    return bytes(data)


def fuzz(count, make, check):
    """Counts what `check` returns. Every distinct fault is reported, with the first seed that found it."""
    results, faults, end = Counter(), {}, time.monotonic() + float(os.environ.get("FUZZ_SECONDS", 0))
    for seed in itertools.takewhile(lambda seed: seed < count or time.monotonic() < end, itertools.count()):
        case = make(random.Random(seed))
        try:
            results[check(case)] += 1
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [f"{frame.filename}:{frame.lineno}" for frame in frames if "site-packages" not in frame.filename]
            shown = reprlib.repr(case) if len(repr(case)) > 3000 else case
            said = f"seed {seed}, at {ours[-1]}: {error!r:.600}\n  {shown}"
            faults.setdefault((type(error), ours[-1], str(error)[:20] * isinstance(error, AssertionError)), said)
    print(f"{results.total()} cases: {dict(results)}")
    if faults:
        pytest.fail("\n".join(faults.values()), pytrace=False)
    return results
