"""A learned bias on attention scores, by the bucket of the distance from a query to a key."""

from dataclasses import dataclass

from baton.models.interface import Loader


@dataclass
class RelativeBias:
    module: str
    heads: int
    buckets: int
    reach: int  # tokens further apart than this share one bias
    sees_ahead: bool

    def load_weights(self, load: Loader) -> None:
        stored = load.read(f"{self.module}.weight", self.buckets, self.heads).float()
        by_distance = stored[relative_buckets(self.buckets, self.reach, self.sees_ahead)]
        self.table = load.place(by_distance.T[list(load.part.heads)].contiguous())


def relative_buckets(buckets: int, reach: int, sees_ahead: bool) -> list[int]:
    """Returns the bucket of each key from `reach` before its query to `reach` after it.

    Whole numbers stand in for the usual logarithms, which may round differently between machines.
    """
    count = buckets // 2 if sees_ahead else buckets
    exact, behind = count // 2, []
    wide, bucket = count - exact, 0
    for distance in range(reach + 1):
        while bucket < wide - 1 and distance**wide * exact ** (bucket + 1) >= reach ** (bucket + 1) * exact**wide:
            bucket += 1
        behind.append(distance if distance < exact else exact + bucket)
    return [*reversed(behind), *(count + bucket if sees_ahead else 0 for bucket in behind[1:])]
