from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import ValidatorFunctionWrapHandler, field_validator

from baton.api.adapters import serves
from baton.api.bodies import Json, Prompts
from baton.api.generating import finite, token_name
from baton.api.openai_text import TextAdapter, TextBody
from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputEvent, OutputProcessor
from baton.frontend.parameters import TopLogprobs
from baton.protocol.request import Request, Token
from baton.text.detokenizer import Detokenizer
from baton.text.tokenizer import Tokenizer

MAX_CHOICES_IN_ALL = 2048  # prompts times n
MAX_REPEATED_BYTES = 256 << 20  # prompts times what travels to the workers with each: grammar and prompt table


class CompletionBody(TextBody):
    prompt: Prompts
    logprobs: TopLogprobs | None = None
    echo: bool = False

    @field_validator("seed", mode="wrap")
    @classmethod
    def _one_or_many_seeds(cls, given: Any, check: ValidatorFunctionWrapHandler) -> Any:
        return list(map(check, given[: MAX_CHOICES_IN_ALL + 1])) if isinstance(given, list) else check(given)

    def seeds(self) -> list[int | None]:
        """Returns each prompt's seed. A prompt whose seed is None gets a random one of its own."""
        given: Any = self.seed
        seeds = given if isinstance(given, list) else [given] * len(self.prompt)
        if len(seeds) != len(self.prompt):
            problem = f"seed must be one number, or a list with one for each of the {len(self.prompt)} prompts"
            raise RequestError(problem, "seed")
        return seeds


@serves("/v1/completions")
class CompletionAdapter(TextAdapter):
    body_type = CompletionBody
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def begin(
        self, body: CompletionBody, input_processor: InputProcessor, limits: WorkerLimits
    ) -> list[OutputProcessor]:
        if len(body.prompt) * body.n > MAX_CHOICES_IN_ALL:
            raise RequestError(f"prompts times n is above the limit of {MAX_CHOICES_IN_ALL}", "prompt")
        arguments = body.http_arguments(input_processor.width)
        arguments["logprobs"] = body.logprobs
        if body.echo and body.logprobs is not None:
            arguments["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        output_processors, self._echoes, self.writes_prompts = [], [], body.echo
        for prompt, seed in zip(body.prompt, body.seeds(), strict=True):
            output_processors.append(input_processor.begin(prompt, body, limits, seed=seed, **arguments))
            _check_repeated_bytes(request := output_processors[-1].request, len(body.prompt))
            if body.echo:
                adds_special = body.add_special_tokens is not False
                self._echoes.append(_echo(prompt, request, input_processor.tokenizer, adds_special))
        return output_processors

    def choice_fields(self, prompt: int, index: int, event: OutputEvent, is_first: bool) -> Json:
        output_processor = self.output_processors[prompt]
        echoed, echoed_offsets = self._echoes[prompt] if self._echoes else ("", [])
        text = echoed + event.text if is_first else event.text
        if (count := output_processor.request.params.logprobs) is None:
            return {"text": text, "logprobs": None}
        tokens, offsets = event.tokens, [len(echoed) + offset for offset in event.offsets]
        if self._echoes and is_first:
            tokens = [Token("", 0, output_processor.request.prompt[0]), *output_processor.prompt_scores, *tokens]
            offsets = echoed_offsets + offsets
        name = partial(token_name, output_processor.tokenizer, as_id=self.names_tokens_by_id)
        return {"text": text, "logprobs": _logprobs(name, tokens, offsets, count)}


def _check_repeated_bytes(request: Request, prompts: int) -> None:
    size = len(request.grammar.tree if request.grammar else "")
    size += len(request.prompt_table.data if request.prompt_table else b"")
    if prompts * size > MAX_REPEATED_BYTES:
        problem = f"prompts times the size of the format and the prompt table is above {MAX_REPEATED_BYTES >> 20} MiB"
        raise RequestError(f"{problem}; send fewer prompts at once", "prompt")


def _echo(prompt: str | list[int], request: Request, tokenizer: Tokenizer, adds_special: bool) -> tuple[str, list[int]]:
    """Returns the prompt's text as it was sent, less what was truncated, and where each of its tokens begins."""
    tokens = request.given_prompt
    if isinstance(prompt, str):
        virtual = request.prompt_table.rows if request.prompt_table else 0
        kept, is_truncated = tokenizer.offsets(prompt, adds_special, len(tokens) - virtual)
        start = kept[0] if is_truncated else 0
        return prompt[start:], [0] * virtual + [offset - start for offset in kept]
    detokenizer, parts, offsets = Detokenizer([]), [], []
    for position, token in enumerate(tokens, 1):
        offsets.append(detokenizer.decoded_chars)
        parts.append(detokenizer.push(tokenizer.decode_token(token, False), position == len(tokens)))
    return "".join(parts), offsets


def _logprobs(name: Callable[[int], str], tokens: list[Token], offsets: list[int], count: int) -> Json:
    """Returns a choice's `logprobs`. A prompt's first token has none, and nor has a virtual token."""

    def alternatives(token: Token) -> Json:
        listed = [*token.top_logprobs[:count], (token.id, token.logprob)]
        return {name(other): finite(value) for other, value in listed}

    return {
        "tokens": [name(token.id) for token in tokens],
        "token_logprobs": [None if token.logprob is None else finite(token.logprob) for token in tokens],
        "top_logprobs": [None if token.logprob is None else alternatives(token) for token in tokens],
        "text_offset": offsets,
    }
