"""The bodies and answers of an encoder's routes: OpenAI's embeddings, and reranking as Jina and Cohere spell it."""

import base64
from typing import Any, Literal

import msgspec
import numpy as np
from pydantic import Field, field_validator

from baton.api.bodies import WorkBody, as_prompts
from baton.frontend.encoding import InputOptions, begin_embeddings, begin_scores
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputProcessor
from baton.protocol.request import Encoding
from baton.router.generation import Arrived

MAX_INPUTS = 2048
_QUICK_ANSWERS = 32


class EncoderBody(WorkBody, InputOptions):
    def listed(self, answers: list[bytes]) -> dict[str, Any]:
        """What is particular to this route, from each input's fp32 values."""
        raise NotImplementedError


class EmbeddingBody(EncoderBody):
    product = "embeddings"
    input_fields = ("input",)
    input: list[str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)

    @field_validator("input", mode="plain")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        if len(inputs := as_prompts(given)) > MAX_INPUTS:
            raise ValueError(f"there are {len(inputs)}, and the limit is {MAX_INPUTS}")
        if not all(inputs):
            raise ValueError(f"item {[bool(each) for each in inputs].index(False)} is empty")
        return inputs

    def begin(self, input_processor: InputProcessor, limits: WorkerLimits) -> list[OutputProcessor]:
        input_processor.check_model(self.model)
        return begin_embeddings(input_processor, self.input, self, limits, Encoding(dimensions=self.dimensions or 0))

    def listed(self, answers: list[bytes]) -> dict[str, Any]:
        def written(vector: bytes) -> Any:
            if self.encoding_format == "base64":
                return base64.b64encode(vector).decode()
            # One at a time, since the encoder holds the GIL.
            return msgspec.Raw(msgspec.json.encode(np.frombuffer(vector, np.float32).tolist()))

        data = [{"object": "embedding", "index": at, "embedding": written(each)} for at, each in enumerate(answers)]
        return {"object": "list", "data": data}


class RerankBody(EncoderBody):
    product = "scores"
    input_fields = ("query",)
    query: str = Field(min_length=1)
    documents: list[str] = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True

    @field_validator("documents", mode="before")
    @classmethod
    def _texts(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        return [each["text"] if isinstance(each, dict) and "text" in each else each for each in given]

    def begin(self, input_processor: InputProcessor, limits: WorkerLimits) -> list[OutputProcessor]:
        input_processor.check_model(self.model)
        return begin_scores(input_processor, self.query, self.documents, self, limits)

    def listed(self, answers: list[bytes]) -> dict[str, Any]:
        scores = np.frombuffer(b"".join(answers), np.float32).tolist()
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        results = [{"index": index, "relevance_score": scores[index]} for index in best]
        for result in results if self.return_documents else ():
            result["document"] = {"text": self.documents[result["index"]]}
        return {"results": results}


class EncoderFormatter:
    def __init__(
        self, body: EncoderBody, output_processors: list[OutputProcessor], model_name: str, numerics_id: str
    ) -> None:
        tokens = sum(len(output_processor.request.prompt) for output_processor in output_processors)
        self._body = body
        self._head = {
            "id": f"{'embd' if isinstance(body, EmbeddingBody) else 'rerank'}-{output_processors[0].request.label}",
            "model": model_name,
            "system_fingerprint": numerics_id,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def is_slow_to_write(self, arrived: Arrived) -> bool:
        return len(arrived) > _QUICK_ANSWERS

    def whole(self, arrived: Arrived) -> bytes:
        answers = [piece.tokens[0].logits for _, piece in sorted(arrived, key=lambda pair: pair[0])]
        return msgspec.json.encode(self._head | self._body.listed(answers))
