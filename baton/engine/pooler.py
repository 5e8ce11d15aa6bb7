"""Turns an encoder's output rows into each request's embedding or score, in place of the sampler.

Reduction order: a column is summed row after row, in fp64. A vector's length is the root of an exact sum.
"""

import math
from collections.abc import Callable
from decimal import Context, Decimal

import numpy as np
import torch

from baton.engine.sampling_batch import RunningChunk
from baton.models.config import ModelConfig
from baton.protocol.request import Failure, Outcome, PoolingParams, Request, Token

_LEAST_LENGTH = 1e-12
_EXACT = Context(prec=30)  # its exp is correctly rounded, which libm's is not
_SATURATED = 200.0


class Pooler:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config

    def rows_for(self, request: Request) -> int:
        """Returns how many of the request's first rows the last layer has to finish."""
        assert request.encoding
        pooling = self._config.pooling
        return len(request.prompt) if pooling and (request.encoding.is_raw or pooling.modes != ("cls",)) else 1

    def sample(self, chunks: list[RunningChunk], forward: Callable[[None], torch.Tensor]) -> list[list[Outcome]]:
        rows, results = forward(None).cpu().numpy(), list[list[Outcome]]()
        for request in (chunk.req_state.request for chunk in chunks):
            assert request.encoding
            own, rows = np.split(rows, [self.rows_for(request)])
            with np.errstate(all="ignore"):
                answer = self._answer(own, request.encoding).astype(np.float32)
            if np.isfinite(answer).all():
                results.append([Token(request.id, 0, 0, "stop", logits=answer.tobytes())])
            else:
                results.append([Failure(request.id, "the model's output is not finite; try `dtype: float32`", 500)])
        return results

    def _answer(self, rows: np.ndarray, encoding: PoolingParams) -> np.ndarray:
        if not (pooling := self._config.pooling):
            return np.array([_sigmoid(rows.item())]) if self._config.squashes_scores else rows
        if encoding.is_raw:
            return rows
        vector = np.concatenate([_pool(rows, mode) for mode in pooling.modes], dtype=np.float64)
        vector = vector[: encoding.dimensions or None]
        if pooling.normalizes and np.isfinite(vector).all():
            vector /= max(_LEAST_LENGTH, math.sqrt(math.fsum((vector * vector).tolist())))
        return vector


def _pool(rows: np.ndarray, mode: str) -> np.ndarray:
    count = len(rows)
    if mode in ("cls", "lasttoken"):
        return rows[0 if mode == "cls" else -1]
    if mode == "max":
        return rows.max(axis=0)
    if mode == "weightedmean":
        return np.add.reduce(rows * np.arange(1.0, count + 1)[:, None]) / (count * (count + 1) / 2)
    # Along the slow axis NumPy adds row after row, with no tree.
    return np.add.reduce(rows, dtype=np.float64) / (count if mode == "mean" else math.sqrt(count))


def _sigmoid(x: float) -> float:
    return x if math.isnan(x) else 1 / (1 + float(_EXACT.exp(Decimal(-max(-_SATURATED, min(x, _SATURATED))))))
