"""What the embeddings and rerank formats share: one fp32 answer for each input, under a common head."""

from abc import abstractmethod

import msgspec

from baton.api.adapter import ModelAdapter
from baton.api.bodies import Json
from baton.router.generation import Arrived

MAX_INPUTS = 2048


class EncoderAdapter(ModelAdapter):
    @abstractmethod
    def answer_fields(self, answers: list[bytes]) -> Json:
        """Returns the fields that are particular to the format, from each input's fp32 values."""

    def is_slow_to_write(self, arrived: Arrived) -> bool:
        return len(arrived) > 32

    def write_whole(self, arrived: Arrived) -> bytes:
        answers = [event.tokens[0].logits for _, event in sorted(arrived, key=lambda pair: pair[0])]
        head = {
            "id": self.id_prefix + self.request_id,
            "model": self.model_name,
            "system_fingerprint": self.numerics_id,
            "usage": {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens},
        }
        return msgspec.json.encode(head | self.answer_fields(answers))
