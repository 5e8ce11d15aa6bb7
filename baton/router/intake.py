"""Makes a request out of an HTTP body: template, tokens, limits, seed and grammar are all fixed here."""

import secrets
import uuid
from dataclasses import dataclass
from pathlib import Path

from baton.errors import RequestError
from baton.protocol.request import Request, SamplingParams
from baton.router.bodies import Body, ChatBody, CompletionBody
from baton.text.chat_template import ChatTemplate
from baton.text.tokenizer import Tokenizer

COMPLETION_MAX_TOKENS = 16
_SEED_BITS = 53  # a JavaScript client can send the seed back unchanged


@dataclass(frozen=True)
class Limits:
    max_seq_len: int
    vocab_size: int


class Intake:
    def __init__(self, model_name: str, folder: Path) -> None:
        self.model_name = model_name
        self.tokenizer = Tokenizer(folder)
        self._template = ChatTemplate(folder)

    def check_model(self, name: str) -> None:
        if name != self.model_name:
            message = f"the model {name[:200]!r} is not served here; this server has {self.model_name!r}"
            raise RequestError(message, "model", 404, "model_not_found")

    def request_for(self, body: Body, limits: Limits) -> Request:
        self.check_model(body.model or self.model_name)
        if isinstance(body, ChatBody):
            if body.top_logprobs and not body.logprobs:
                raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
            text = self._template.render([message.model_dump(exclude_none=True) for message in body.messages])
            prompt = self._check(self._encode(text, False, "messages", limits), "messages", limits)
            asked = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
            default, logprobs = limits.max_seq_len, body.top_logprobs if body.logprobs else None
        else:
            assert isinstance(body, CompletionBody)
            tokens = self._encode(body.prompt, True, "prompt", limits) if isinstance(body.prompt, str) else body.prompt
            prompt = self._check(tokens, "prompt", limits)
            asked, default, logprobs = body.max_tokens, COMPLETION_MAX_TOKENS, body.logprobs

        room = limits.max_seq_len - len(prompt)
        if asked is not None and asked > room:
            raise _too_long(
                f"the prompt's {len(prompt)} tokens leave room for a max_tokens of {room}", "max_tokens", limits
            )
        params = SamplingParams(
            max_tokens=min(default, room) if asked is None else asked,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=max(body.top_k, 0),
            seed=secrets.randbits(_SEED_BITS) if body.seed is None else body.seed,
            ignore_eos=body.ignore_eos,
            logprobs=logprobs,
        )
        return Request(
            uuid.uuid4().hex, prompt, params, body.response_format.grammar() if body.response_format else None
        )

    def _encode(self, text: str, add_special_tokens: bool, param: str, limits: Limits) -> list[int]:
        if len(text) > limits.max_seq_len * self.tokenizer.longest_token_bytes:  # not worth tokenizing
            raise _too_long(f"the prompt has {len(text)} characters", param, limits)
        return self.tokenizer.encode(text, add_special_tokens)

    def _check(self, prompt: list[int], param: str, limits: Limits) -> list[int]:
        if not prompt:
            raise RequestError("the prompt is empty", param)
        if len(prompt) >= limits.max_seq_len:
            raise _too_long(f"the prompt has {len(prompt)} tokens", param, limits)
        if not 0 <= min(prompt) <= max(prompt) < limits.vocab_size:
            raise RequestError(f"token ids must lie from 0 to {limits.vocab_size - 1}", param)
        return prompt


def _too_long(detail: str, param: str, limits: Limits) -> RequestError:
    message = f"prompt and output together are limited to {limits.max_seq_len} tokens, and {detail}"
    return RequestError(message, param, code="context_length_exceeded")
