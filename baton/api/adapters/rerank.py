"""Reranking, as Jina and Cohere spell it."""

from typing import Any

import numpy as np
from pydantic import Field, field_validator

from baton.api.adapter import MAX_ENCODER_INPUTS, EncoderAdapter, ModelBody
from baton.api.adapters import serves
from baton.api.bodies import Json
from baton.frontend.encoding import EncoderInputs, InputOptions
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputProcessor


class RerankBody(ModelBody, InputOptions):
    query: str = Field(min_length=1)
    documents: list[str] = Field(min_length=1, max_length=MAX_ENCODER_INPUTS, fail_fast=True)
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True

    @field_validator("documents", mode="before")
    @classmethod
    def _texts(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        return [each["text"] if isinstance(each, dict) and "text" in each else each for each in given]


@serves("/v1/rerank", "/v2/rerank", "/rerank")
class RerankAdapter(EncoderAdapter):
    body_type, product, id_prefix = RerankBody, "scores", "rerank-"

    def begin(self, body: RerankBody, input_processor: InputProcessor, limits: WorkerLimits) -> list[OutputProcessor]:
        self._top_n, self._documents = body.top_n, body.documents if body.return_documents else None
        return EncoderInputs(input_processor, body, limits).scores(body.query, body.documents)

    def answer_fields(self, answers: list[bytes]) -> Json:
        scores = np.frombuffer(b"".join(answers), np.float32).tolist()
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._top_n or None]
        results = [{"index": index, "relevance_score": scores[index]} for index in best]
        if self._documents:
            for result in results:
                result["document"] = {"text": self._documents[result["index"]]}
        return {"results": results}
