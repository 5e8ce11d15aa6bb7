import base64
from typing import Any, Literal

import msgspec
import numpy as np
from pydantic import Field, field_validator

from baton.api.adapter import MAX_ENCODER_INPUTS, EncoderAdapter, ModelBody
from baton.api.adapters import serves
from baton.api.bodies import Json, Prompts
from baton.frontend.encoding import EncoderInputs, InputOptions
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputProcessor
from baton.protocol.request import PoolingParams


class EmbeddingBody(ModelBody, InputOptions):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)

    @field_validator("input")
    @classmethod
    def _check_inputs(cls, inputs: list[Any]) -> list[Any]:
        if len(inputs) > MAX_ENCODER_INPUTS:
            raise ValueError(f"there are {len(inputs)}, and the limit is {MAX_ENCODER_INPUTS}")
        if not all(inputs):
            raise ValueError(f"item {[bool(each) for each in inputs].index(False)} is empty")
        return inputs


@serves("/v1/embeddings")
class EmbeddingAdapter(EncoderAdapter):
    body_type, product, id_prefix = EmbeddingBody, "embeddings", "embd-"

    def begin(
        self, body: EmbeddingBody, input_processor: InputProcessor, limits: WorkerLimits
    ) -> list[OutputProcessor]:
        self._is_base64 = body.encoding_format == "base64"
        asked = PoolingParams(dimensions=body.dimensions or 0)
        return EncoderInputs(input_processor, body, limits).embeddings(body.input, asked)

    def answer_fields(self, answers: list[bytes]) -> Json:
        def written(vector: bytes) -> Any:
            if self._is_base64:
                return base64.b64encode(vector).decode()
            # One at a time, since the encoder holds the GIL.
            return msgspec.Raw(msgspec.json.encode(np.frombuffer(vector, np.float32).tolist()))

        data = [{"object": "embedding", "index": at, "embedding": written(each)} for at, each in enumerate(answers)]
        return {"object": "list", "data": data}
