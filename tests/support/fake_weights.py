"""Checkpoints and adapters for the fake model. A version is a word, which is its own id."""

from dataclasses import dataclass

from baton.protocol.messages import PIECE_BYTES

FIRST_WEIGHTS = "first"


@dataclass(eq=False)
class FakeAdapter:
    """Stands in for a `LoraFile`. Its bytes are its id, one a piece."""

    id: str

    @property
    def size(self):
        return len(self.id)

    def read(self, offset, size):
        assert size == PIECE_BYTES
        return self.id[offset : offset + 1].encode()


class FakeLoader:
    """A worker's `ModelLoader`. It reads `world.checkpoints`, where None is a bad file."""

    def __init__(self, worker):
        self._worker, self._world, self._model = worker, worker.world, worker.model

    def load_weights(self, source, then):
        def end(_):
            if found := self._world.checkpoints.get(source) if source else FIRST_WEIGHTS:
                self._model.weights.add(found)
            then(found or "", None if found else "bad checkpoint")

        self._world.after(self._world.rng.uniform(0, 1), self._worker.handle, end)

    def drop_weights(self, weights_id):
        self._model.weights.remove(weights_id)

    def load_adapter(self, slot, adapter_id, data, then):
        def end(_):
            self._model.adapters[slot] = data.decode()
            then(None)

        self._model.adapters[slot] = "garbage"
        self._world.after(self._world.rng.uniform(0, 0.1), self._worker.handle, end)

    def keep_pool(self, is_kept):
        self._model.is_asleep = not is_kept
        self._model.sleeps += not is_kept
        self._model.memory.clear()
