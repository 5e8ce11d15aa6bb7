"""A worker that loads this as a logits processor has clocks that are days out, and unlike any other worker's."""

import os
import time

_SKEW_SECONDS = (-1) ** os.getpid() * (200_000 + 1000 * (os.getpid() % 1000))

for _name in ("monotonic", "time"):
    setattr(time, _name, lambda clock=getattr(time, _name): clock() + _SKEW_SECONDS)  # noqa: B008


def slow(request_id, logits, tokens):
    """Delays each token by 50 ms, and checks that its worker's clock is skewed."""
    assert abs(time.time() - time.time_ns() / 1e9) > 100_000
    time.sleep(0.05)
