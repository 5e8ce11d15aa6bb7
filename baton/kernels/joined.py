"""Projections that would be one matrix, but differ in format, as in a GGUF file whose values keep more bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from baton.kernels.activation import Activation
from baton.kernels.interface import Matrix, Rows
from baton.kernels.operations import OperationTable

_JOINED = ("joined",)


@dataclass(frozen=True, eq=False)
class JoinedMatrix(Matrix):
    parts: tuple[Matrix, ...]

    @staticmethod
    def of(parts: Sequence[Matrix]) -> "JoinedMatrix":
        size = sum(part.elements for part in parts), sum(part.nbytes for part in parts)
        return JoinedMatrix(*_JOINED, *size, tuple(parts))


def register_products(operations: OperationTable) -> None:
    """Gives the products of joined matrices to a back end that has `join_columns` and `gate`."""

    @operations.register(_JOINED)
    def linear(state: Any, x: Rows, weights: JoinedMatrix) -> Rows:
        ops = operations.bind(state)
        return reduce(ops.join_columns, [ops.linear(x, part) for part in weights.parts])

    @operations.register(_JOINED)
    def activated_linear(state: Any, x: Rows, weights: JoinedMatrix, activation: Activation) -> Rows:
        ops = operations.bind(state)
        return ops.gate(*[ops.linear(x, part) for part in weights.parts], activation)

    @operations.register(_JOINED)
    def expert_linear(state: Any, x: Rows, choices: Rows, experts: JoinedMatrix, activation: Activation) -> Rows:
        ops = operations.bind(state)
        return ops.gate(*[ops.expert_linear(x, choices, part) for part in experts.parts], activation)
