"""Swaps weights, pauses and sleeps at random, as `ServingControl` would for an operator."""

import random
from collections import Counter

from tests.support.fake_weights import FakeAdapter

ADAPTERS = "ab", "cde", "f"


class Operator:
    def __init__(self, world):
        self.counts = Counter()
        self._world, self._lifecycle, self._versions = world, world.lifecycle, world.lifecycle.versions
        self._rng = random.Random(world.rng.getstate()[1][0])  # its own, so that the other draws stay as they are
        self._files = {name: FakeAdapter(name) for name in ADAPTERS}
        self._lifecycle.adapter_files.update(self._files)

    def some_adapter(self):
        return self._rng.choice(["", *ADAPTERS])

    def act(self):
        faults, rng = self._world.faults, self._rng
        if "swaps" in faults and not self._versions.trial and rng.random() < 0.15:
            path = f"step {len(self._world.checkpoints)}"
            self._world.checkpoints[path] = rng.choice([None, "first", "second", path, path])
            self._follow(self._versions.begin_trial(path))
        if "pauses" in faults and not self._lifecycle.is_held and rng.random() < 0.05:
            self._lifecycle.hold(True, self._world.now)
            self._lifecycle.set_weights(None, rng.choice([0, 1, 1, 2]))
            self._world.after(rng.uniform(0, 2), self._resume)

    def wait_until_done(self):
        for _ in range(30):
            if self._versions.trial:
                self._world.run_for(1)
        assert not self._versions.trial, "a swap never ended"

    def _resume(self):
        self._lifecycle.set_weights(None, 0)
        self._lifecycle.hold(False, self._world.now)

    def _follow(self, trial):
        if not trial.has_ended:
            self._world.after(0.05, self._follow, trial)
            return
        if trial.weights:
            assert trial.weights.id == self._world.checkpoints[trial.source], "took up a bad checkpoint"
            self.counts["swaps beside open requests"] += self._versions.users > 0
            self._lifecycle.set_weights(trial.weights, self._versions.sleep_level)
        self.counts["swaps" if trial.weights else "refused swaps"] += 1
        self._versions.end_trial()
