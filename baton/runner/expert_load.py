"""Counts the tokens that each expert gets, where another thread can read them without waiting for a card."""

import torch


class ExpertLoad:
    def __init__(self, layers: list[int], counters: list[torch.Tensor]) -> None:
        """`counters` are the layers' `Router.load`, which the kernels add to."""
        self._layers, self._counters = layers, counters
        self._copy = torch.zeros(0)
        if counters:
            shape, is_on_gpu = (len(counters), len(counters[0])), counters[0].is_cuda
            self._copy = torch.zeros(shape, dtype=torch.int64, pin_memory=is_on_gpu)

    def end_step(self, is_trial: bool) -> None:
        """A trial at start-up forgets all that was counted so far, which no request caused."""
        if is_trial:
            for counter in self._counters:
                counter.zero_()
        elif self._counters:
            self._copy.copy_(torch.stack(self._counters), non_blocking=True)

    def by_layer(self) -> dict[int, list[int]]:
        return dict(zip(self._layers, self._copy.tolist(), strict=True))
