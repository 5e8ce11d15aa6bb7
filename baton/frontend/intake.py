"""Makes a request out of a prompt and its parameters: template, tokens, limits, seed and grammar are fixed here."""

import secrets
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.errors import RequestError
from baton.frontend.parameters import Parameters
from baton.frontend.prompt_tables import read_adapter
from baton.models.config import ModelConfig
from baton.protocol.request import PromptTable, Request, Sampling
from baton.text.chat_template import ChatTemplate
from baton.text.tokenizer import Tokenizer

COMPLETION_MAX_TOKENS = 16
_SEED_BITS = 53  # a JavaScript client can send the seed back unchanged

Prompt = str | list[int] | list[dict[str, Any]]  # text, token ids, or chat messages


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    tokenizer_folder: Path
    chat_template: str | None
    adapters: dict[str, Path]


@dataclass(frozen=True)
class Limits:
    max_seq_len: int
    pool_tokens: int
    tokens_per_block: int

    def room_in_pool(self, prompt_tokens: int, width: int) -> int:
        """For each of several sequences, with a block to spare at both ends of its own tokens."""
        return max(1, (self.pool_tokens - prompt_tokens) // width - 2 * self.tokens_per_block)


class Intake:
    def __init__(self, files: ModelFiles, model: ModelConfig) -> None:
        self.model_name = files.name
        self.width = model.hidden_size
        self.tokenizer = Tokenizer(files.tokenizer_folder, files.folder)
        self.template = ChatTemplate(files.tokenizer_folder, files.chat_template)
        self.adapters = {name: read_adapter(name, folder, self.width) for name, folder in files.adapters.items()}
        self._vocab_size = model.vocab_size

    def check_model(self, name: str) -> None:
        if name != self.model_name:
            message = f"the model {name[:200]!r} is not served here; this server has {self.model_name!r}"
            raise RequestError(message, "model", 404, "model_not_found")

    def request_for(
        self,
        prompt: Prompt,
        given: Parameters,
        limits: Limits,
        table: PromptTable | None,
        default_max_tokens: int,
        **sampling: Any,
    ) -> Request:
        """`sampling` holds the fields that HTTP and Python spell differently."""
        given.check_together()
        table = self._choose_table(given.prompt_adapter, table)
        tokens = self._tokens(prompt, table.rows if table else 0, limits)
        beam_width = (given.best_of or given.n) * given.use_beam_search
        room, width = limits.max_seq_len - len(tokens), beam_width or given.n
        if given.max_tokens is not None and given.max_tokens > room:
            detail = f"the prompt's {len(tokens)} tokens leave room for a max_tokens of {room}"
            raise _too_long(detail, "max_tokens", limits)
        default = min(default_max_tokens, room, limits.room_in_pool(len(tokens), width) if width > 1 else room)
        params = Sampling(
            max_tokens=default if given.max_tokens is None else given.max_tokens,
            temperature=given.temperature,
            top_p=given.top_p,
            top_k=max(given.top_k, 0),
            seed=secrets.randbits(_SEED_BITS) if given.seed is None else given.seed,
            ignore_eos=given.ignore_eos,
            prompt_logprobs=given.prompt_logprobs,
            stop_token_ids=tuple(given.stop_token_ids),
            n=given.n,
            beam_width=beam_width,
            length_penalty=given.length_penalty,
            **sampling,
        )
        grammar = given.response_format.grammar() if given.response_format else None
        return Request(uuid.uuid4().hex, tokens, params, grammar, table, given.cache_salt)

    def _choose_table(self, adapter: str | None, table: PromptTable | None) -> PromptTable | None:
        if adapter is None:
            return table
        if table:
            raise RequestError("give prompt_adapter or prompt_embedding_table, not both", "prompt_adapter")
        if adapter.lower() not in self.adapters:
            known = ", ".join(self.adapters) or "none"
            raise RequestError(f"no prompt adapter is named {adapter!r}; registered: {known}", "prompt_adapter")
        return self.adapters[adapter.lower()]

    def _tokens(self, prompt: Any, table_rows: int, limits: Limits) -> list[int]:
        """A table's rows go before the prompt, unless its token ids place them."""
        is_chat = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)
        param, ids = "messages" if is_chat else "prompt", self._vocab_size
        if is_chat or isinstance(prompt, str):
            tokens = self._encode(self.template.render(prompt) if is_chat else prompt, not is_chat, param, limits)
        else:
            tokens, ids = prompt, ids + table_rows
        if not tokens:
            raise RequestError("the prompt is empty", param)
        if not 0 <= min(tokens) <= max(tokens) < ids:
            raise RequestError(f"token ids must lie from 0 to {ids - 1}", param)
        if max(tokens) < self._vocab_size:
            tokens = [*range(self._vocab_size, self._vocab_size + table_rows), *tokens]
        if len(tokens) >= limits.max_seq_len:
            raise _too_long(f"the prompt has {len(tokens)} tokens", param, limits)
        return tokens

    def _encode(self, text: str, add_special_tokens: bool, param: str, limits: Limits) -> list[int]:
        if len(text) > limits.max_seq_len * self.tokenizer.longest_token_bytes:  # not worth tokenizing
            raise _too_long(f"the prompt has {len(text)} characters", param, limits)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("the prompt is not UTF-8 text", param) from None
        return self.tokenizer.encode(text, add_special_tokens)


def _too_long(detail: str, param: str, limits: Limits) -> RequestError:
    message = f"prompt and output together are limited to {limits.max_seq_len} tokens, and {detail}"
    return RequestError(message, param, code="context_length_exceeded")
