from collections.abc import Iterable, Mapping
from typing import Any

import torch

from baton.errors import RequestError
from baton.frontend.encoding import EncoderInputs, InputOptions
from baton.frontend.output_processor import OutputProcessor
from baton.offline.local_model import Loaded, as_batch, text_or_ids
from baton.offline.request import OfflineRequest
from baton.protocol.request import PoolingParams

Inputs = str | Iterable[int] | Iterable[str | Iterable[int]]  # one text or list of token ids, or many


class Encoder(Loaded):
    """A BERT or RoBERTa in this process. It is opened and closed as an `LLM` is, and threads share its batches.

    `options` are those of the routes: `truncate`, `truncate_prompt_tokens` and `add_special_tokens`.
    """

    _is_encoder = True

    def embed(self, inputs: Inputs, dimensions: int | None = None, **options: Any) -> torch.Tensor:
        """Returns the vectors as [inputs, width], pooled and normalised as the model's files say."""
        if dimensions is not None and (type(dimensions) is not int or dimensions < 1):
            raise RequestError(f"dimensions must be a whole number from 1 up, not {dimensions!r}", "dimensions")
        vectors = self._encode(inputs, PoolingParams(dimensions=dimensions or 0), options)
        return torch.stack(vectors) if vectors else torch.empty(0, dimensions or self._opened().input_processor.width)

    def hidden_states(self, inputs: Inputs, **options: Any) -> list[torch.Tensor]:
        """Returns the last layer's [tokens, width] for each input."""
        width = self._opened().input_processor.width
        return [rows.view(-1, width) for rows in self._encode(inputs, PoolingParams(is_raw=True), options)]

    def score(self, query: str, documents: str | Iterable[str], **options: Any) -> list[float]:
        """Returns a cross-encoder's score of each document, in their order. Higher is more relevant."""
        is_one = isinstance(documents, str | bytes | Mapping) or not isinstance(documents, Iterable)
        listed: list[Any] = [documents] if is_one else list(documents)
        if not all(isinstance(text, str) for text in [query, *listed]):
            raise RequestError("the query and each document must be text", "documents")
        return [score.item() for score in self._answers(self._inputs(options).scores(query, listed))]

    def _inputs(self, options: dict[str, Any]) -> EncoderInputs:
        local = self._opened()
        return EncoderInputs(local.input_processor, InputOptions.checked(options), local.limits)

    def _encode(self, inputs: Inputs, asked: PoolingParams, options: dict[str, Any]) -> list[torch.Tensor]:
        try:
            listed = list(map(text_or_ids, as_batch(inputs)))
        except TypeError:
            raise RequestError("an input must be text or a list of token ids", "input") from None
        return self._answers(self._inputs(options).embeddings(listed, asked))

    def _answers(self, output_processors: list[OutputProcessor]) -> list[torch.Tensor]:
        driver, requests = self._opened().driver, [OfflineRequest(1, None, each) for each in output_processors]
        driver.submit(requests)
        try:
            for request in requests:
                request.has_ended.wait()
                if request.error:
                    raise request.error
        finally:
            driver.cancel(requests)
        return [torch.frombuffer(bytearray(each.events[0].tokens[0].logits), dtype=torch.float32) for each in requests]
