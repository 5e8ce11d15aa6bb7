"""Reads the routed experts that a request's outcomes carry, as arrays of [positions, layers with experts, top_k]."""

import numpy as np

from baton.errors import RequestError
from baton.models.config import ModelConfig
from baton.models.experts_config import ExpertsConfig
from baton.protocol.request import PromptOutput, Sampling, Token


class ExpertsReader:
    def __init__(self, experts: ExpertsConfig) -> None:
        self._position = np.dtype((experts.id_dtype, (len(experts.layers), experts.rule.top_k)))
        self._prompt: list[bytes] = []

    @property
    def position_bytes(self) -> int:
        return self._position.itemsize

    def on_prompt(self, output: PromptOutput) -> None:
        if output.first == 0:  # the prompt may be computed again
            self._prompt = []
        self._prompt.append(output.experts)

    def before(self, token: Token) -> np.ndarray:
        """Returns the experts of the token before this one or, for a choice's first, of the whole prompt."""
        if token.index:
            return np.frombuffer(token.experts, self._position)
        self._prompt = [b"".join(self._prompt)]  # one copy serves all the choices
        return np.frombuffer(self._prompt[0], self._position)


def experts_reader(model: ModelConfig, params: Sampling) -> ExpertsReader | None:
    """Returns a reader if the request asks for routed experts."""
    if not params.return_routed_experts:
        return None
    if not (model.experts and model.experts.layers):
        problem = "return_routed_experts needs a mixture of experts, and this model is dense"
        raise RequestError(problem, "return_routed_experts")
    return ExpertsReader(model.experts)
