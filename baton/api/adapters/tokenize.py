"""vLLM's /tokenize and /detokenize."""

from collections.abc import Collection

import msgspec
from pydantic import Field

from baton.api.adapter import LocalAdapter, not_ready
from baton.api.adapters import serves
from baton.api.bodies import parse_body
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits, check_token_ids
from baton.frontend.messages import Messages, ToolOptions
from baton.frontend.parameters import PromptOptions, TokenId
from baton.frontend.strict import StrictObject


class TokenizeBody(PromptOptions, ToolOptions):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None


class DetokenizeBody(StrictObject):
    model: str | None = None
    tokens: list[TokenId] = Field(fail_fast=True)
    skip_special_tokens: bool = False


@serves("/tokenize")
class TokenizeAdapter(LocalAdapter):
    @staticmethod
    def answer(
        limits: WorkerLimits | None, loras: Collection[str], input_processor: InputProcessor, raw: bytes
    ) -> bytes:
        if limits is None:
            raise not_ready()
        body = parse_body(TokenizeBody, raw)
        input_processor.check_model(body.model, loras)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("give either prompt or messages", "prompt")
        prompt = [message.for_template() for message in body.messages] if body.messages else body.prompt or ""
        # Written piece by piece, since a list takes several times the memory of its text.
        written, count = [], 0
        for piece in filter(None, input_processor.tokenize(prompt, body, body)):
            written.append(msgspec.json.encode(piece)[1:-1])
            count += len(piece)
        longest = limits.max_seq_len if input_processor.model.kind == "decoder" else limits.longest_input
        return b'{"tokens":[%b],"count":%d,"max_model_len":%d}' % (b",".join(written), count, longest)


@serves("/detokenize")
class DetokenizeAdapter(LocalAdapter):
    @staticmethod
    def answer(
        limits: WorkerLimits | None, loras: Collection[str], input_processor: InputProcessor, raw: bytes
    ) -> bytes:
        body, tokenizer = parse_body(DetokenizeBody, raw), input_processor.tokenizer
        input_processor.check_model(body.model, loras)
        check_token_ids(body.tokens, len(tokenizer.token_bytes), "tokens")
        spell = tokenizer.token_bytes.__getitem__ if body.skip_special_tokens else tokenizer.spelling
        return msgspec.json.encode({"prompt": b"".join(map(spell, body.tokens)).decode(errors="replace")})
