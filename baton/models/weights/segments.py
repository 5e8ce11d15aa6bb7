"""Says which rows of a checkpoint's matrices make up one that a rank packs. It imports no torch."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple


class Segment(NamedTuple):
    """One projection's rows in a module, which may hold other projections too."""

    module: str
    height: int  # of the module's matrix
    own: list[range]  # the rows that this rank holds
    outputs: int  # how many the projection has on all ranks together


class HeadRows(NamedTuple):
    """A projection whose heads need not be neighbours in its module."""

    module: str
    height: int
    starts: list[int]  # each head's first row
    width: int

    @staticmethod
    def stacked(module: str, *parts: tuple[int, int], groups: int = 1) -> list["HeadRows"]:
        """Finds the projections of a module that holds `groups` runs, each with every part's (heads, width) in turn."""
        *firsts, run = itertools.accumulate((heads * width for heads, width in parts), initial=0)
        found = []
        for first, (heads, width) in zip(firsts, parts, strict=True):
            starts = [group * run + first + head * width for group in range(groups) for head in range(heads)]
            found.append(HeadRows(module, groups * run, starts, width))
        return found

    def of(self, heads: Iterable[int]) -> Segment:
        own: list[range] = []
        for start in map(self.starts.__getitem__, heads):
            first = own.pop().start if own and own[-1].stop == start else start
            own.append(range(first, start + self.width))
        return Segment(self.module, self.height, own, len(self.starts) * self.width)
