"""Makes a request out of a prompt and its parameters: template, tokens, limits, seed and grammar are fixed here."""

import bisect
import copy
import secrets
import uuid
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from baton.errors import RequestError
from baton.frontend.chat import ChatRenderer
from baton.frontend.formats import as_json
from baton.frontend.history import Message, ends_with_results
from baton.frontend.images.processor import ImageProcessor, ImagePrompt
from baton.frontend.images.sources import Downloads, ImageSettings
from baton.frontend.messages import ToolOptions
from baton.frontend.output_processor import PLAIN_TEXT, OutputProcessor
from baton.frontend.parameters import CHAT_ONLY_KEYS, Parameters, PromptOptions
from baton.frontend.prompt_tables import read_adapter
from baton.frontend.reply_grammar import ANY_TEXT, Opening, plan_reply
from baton.frontend.routed_experts import experts_reader
from baton.frontend.sampling_defaults import SamplingDefaults
from baton.grammars.tree import Node, literal, sequence
from baton.models.config import ModelConfig, Product
from baton.protocol.request import GrammarSpec, ImageCrop, Pixels, PromptTable, Request, Sampling, ThinkingBudget
from baton.text.chat_template import ChatTemplate
from baton.text.image_marks import has_marks
from baton.text.long_text import PIECE_CHARS
from baton.text.reply import ReplyShape, Thinking
from baton.text.tokenizer import Tokenizer
from baton.text.turn_cache import TurnCache

COMPLETION_MAX_TOKENS = 16
_SEED_BITS = 53  # a JavaScript client can send the seed back unchanged
_NO_TOOLS = ToolOptions()
_MOST_COUNTED_TOKENS = 1 << 16  # of the images in a prompt that is only tokenized

_WAYS_TO_ASK: dict[Product, str] = {
    "text": "/v1/completions, or baton.LLM",
    "embeddings": "/v1/embeddings, or baton.Encoder.embed",
    "scores": "/v1/rerank, or baton.Encoder.score",
}

Prompt = str | list[int] | list[dict[str, Any]]  # text, token ids, or chat messages


@dataclass(frozen=True)
class InputSettings:
    name: str
    folder: Path
    tokenizer_folder: Path
    chat_template: str | None
    adapters: dict[str, Path]
    grammar_backend: str
    is_lenient: bool
    tool_parser: str
    reasoning_parser: str
    generation_config: str = "auto"
    aliases: tuple[str, ...] = ()  # the model's other names
    lora_modules: dict[str, str] = field(default_factory=dict)  # folders by name
    images: ImageSettings = field(default_factory=ImageSettings)


@dataclass(frozen=True)
class WorkerLimits:
    """The limits of the worker that will finish a request."""

    max_seq_len: int
    pool_blocks: int
    tokens_per_block: int
    max_num_tokens: int
    max_draft_tokens: int = 0
    kv_dtype: str = ""  # by default the model's

    @property
    def longest_input(self) -> int:
        """The most tokens that an encoder can take, since it takes its input in one step."""
        return min(self.max_seq_len - 1, self.max_num_tokens)


class InputProcessor:
    def __init__(self, settings: InputSettings, model: ModelConfig) -> None:
        self.model_name = settings.name
        self.model_names = settings.name, *settings.aliases
        self.width = model.hidden_size
        self.tokenizer = Tokenizer(settings.tokenizer_folder, settings.folder)
        vision = model.vision if settings.images.max_images else None
        self.images = ImageProcessor(model, vision, settings.images, self.tokenizer) if vision else None
        self._downloads: Downloads | None = {}
        template = partial(
            ChatTemplate, settings.tokenizer_folder, placeholder=model.vision.placeholder if model.vision else ""
        )
        default = template(settings.chat_template)
        for_tools = None if settings.chat_template else template(name="tool_use")
        named = {"default": default, "tool_use": for_tools}
        self.templates = {name: template for name, template in named.items() if template and template.exists}
        self.adapters = {name: read_adapter(name, folder, self.width) for name, folder in settings.adapters.items()}
        parsers = settings.tool_parser, settings.reasoning_parser
        self._chat = ChatRenderer(default, *parsers, has_tools=False)
        self._tool_chat = ChatRenderer(self.templates.get("tool_use", default), *parsers, has_tools=True)
        self._turns = TurnCache(self.tokenizer, [template.source for template in self.templates.values()])
        self.sampling_defaults = SamplingDefaults(settings.folder if settings.generation_config == "auto" else None)
        self.settings = settings
        self.model = model

    def with_downloads(self, downloads: Downloads | None) -> Self:
        """Returns a view of this processor that also has these images. With None, any image raises `HasImages`."""
        if not self.images:
            return self
        view = copy.copy(self)
        view._downloads = downloads
        return view

    def check_model(self, name: str | None, loras: Collection[str] = ()) -> None:
        if name and name not in self.model_names and name not in loras:
            served = ", ".join(map(repr, [*self.model_names, *loras]))
            message = f"the model {name[:200]!r} is not served here; this server has {served}"
            raise RequestError(message, "model", 404, "model_not_found")

    def require(self, wanted: Product) -> None:
        if (product := self.model.product) != wanted:
            problem = f"the model {self.model_name!r} gives {product}, not {wanted}; use {_WAYS_TO_ASK[product]}"
            raise RequestError(problem, "model", code="model_not_supported")

    def tokenize(
        self, prompt: str | list[dict[str, Any]], options: PromptOptions, tools: ToolOptions
    ) -> Iterator[list[int]]:
        """Yields the prompt's tokens, in pieces."""
        text = prompt if isinstance(prompt, str) else self._render(prompt, options, tools)
        if self.images and has_marks(text):
            encode = partial(self.tokenizer.encode, add_special_tokens=_adds_special_tokens(options, True))
            return iter([self.images.expand(text, encode, self._downloads, None, _MOST_COUNTED_TOKENS).tokens])
        return self.tokenizer.encode_in_pieces(text, _adds_special_tokens(options, not isinstance(prompt, str)))

    def begin(
        self,
        prompt: Any,
        given: Parameters,
        limits: WorkerLimits,
        default_max_tokens: int | None = COMPLETION_MAX_TOKENS,
        table: PromptTable | None = None,
        tools: ToolOptions = _NO_TOOLS,
        at_most: int | None = None,
        **sampling: Any,
    ) -> OutputProcessor:
        """Makes a `Prompt`'s request, and returns the output processor that holds it.

        A `default_max_tokens` of None is the rest of the context window, up to `at_most`. `sampling` has the fields of
        `Sampling` that the caller spells in its own way.
        """
        self.require("text")
        given.check_together()
        sampling = given.sampling_fields() | self.sampling_defaults.applied_to(given) | sampling
        is_chat = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)
        wanted = given.response_format.as_tree() if given.response_format else None
        grammar, shape, budget = wanted, PLAIN_TEXT, None
        drops_space = False  # a completion continues its prompt, and a format fixes its own first character
        if is_chat:
            drops_space = self.tokenizer.drops_first_space and given.opens_turn and not wanted
            prompt, grammar, shape, budget = self._plan_chat(prompt, given, tools, wanted, drops_space)
        elif chat_only := [
            key for key in CHAT_ONLY_KEYS if getattr(given, key) != Parameters.model_fields[key].default
        ]:
            raise RequestError(f"{chat_only[0]} applies only to a chat", chat_only[0])
        table = self._choose_table(given.prompt_adapter, table)
        tokens, crops, pixels = self._tokens(prompt, is_chat, given, table.rows if table else 0, limits)
        source_tokens = 0
        if self.model.start_token is not None:
            _check_for_encoder(tokens, table, limits, sampling)
            source_tokens, tokens = len(tokens), [*tokens, self.model.start_token]
            grammar, drops_space = grammar and sequence(literal(" "), grammar), True
        if (is_lenient := given.guided_decoding_lenient) is None:
            is_lenient = self.settings.is_lenient
        backend = given.guided_decoding_backend or self.settings.grammar_backend
        marks = tuple(sorted(self.tokenizer.specials_in(shape.marks).values()))
        spec = GrammarSpec(as_json(grammar), backend, is_lenient, (), marks, budget) if grammar else None
        check_token_ids(
            sampling["allowed_token_ids"], self.model.vocab_size, "allowed_token_ids", "allowed_token_ids: "
        )
        sampling["bad_words"] = self._bad_words(given.bad_words)
        check_token_ids(given.logit_bias, self.model.vocab_size, "logit_bias", "logit_bias: ")
        check_token_ids(given.stop_token_ids, self.model.vocab_size, "stop_token_ids", "stop_token_ids: ")
        sampling["beam_width"] = (given.best_of or given.n) if given.use_beam_search else 0
        sampling["max_tokens"] = self._max_tokens(given, len(tokens), limits, default_max_tokens)
        if at_most is not None:
            if given.min_tokens > at_most:
                raise RequestError(
                    f"min_tokens is {given.min_tokens}, and the output's limit only {at_most}", "min_tokens"
                )
            sampling["max_tokens"] = min(sampling["max_tokens"], at_most)
        if sampling["seed"] is None:
            sampling["seed"] = secrets.randbits(_SEED_BITS)
        params, name = Sampling(**sampling), uuid.uuid4().hex
        label = given.request_id or name
        salt = given.cache_salt if given.cache_prompt else name  # no other request has that salt
        routing: dict[str, Any] = {"priority": given.priority, "affinity": _affinity(given.prompt_cache_key)}
        request = Request(
            name,
            tokens,
            params,
            spec,
            table,
            salt,
            label,
            source_tokens,
            is_saved=given.cache_prompt,
            images=tuple(crops),
            **routing,
        )
        short = self.model.short_context
        if short and (given.long_context or short < len(tokens) + params.max_tokens - 1):  # the last is never run
            request = replace(request, is_long_context=True)
        experts = experts_reader(self.model, params)
        output_processor = OutputProcessor(request, self.tokenizer, given, shape, wanted, drops_space, marks, experts)
        output_processor.pixels = pixels
        return output_processor

    def _plan_chat(
        self, messages: list[Message], given: Parameters, tools: ToolOptions, wanted: Node | None, drops_space: bool
    ) -> tuple[str, Node | None, ReplyShape, ThinkingBudget | None]:
        """Returns a chat's prompt, and its reply's grammar, shape and thinking budget."""
        chat = self._chat_for(tools)
        prompt, last = self._render(messages, given, tools), messages[-1]["content"]
        thinking = chat.thinking_after(prompt, given, last, bool(wanted and wanted["type"] != "json_schema"))
        opening = Opening(thinking, given.continue_final_message, drops_space, ends_with_results(messages))
        grammar, shape = plan_reply(chat, opening, wanted, tools)
        if budget := _budget_of(chat.thinking_budget(given, given.thinking_token_budget), shape):
            grammar = grammar or ANY_TEXT
        return prompt, grammar, shape, budget

    def _render(self, messages: list[Message], options: PromptOptions, tools: ToolOptions) -> str:
        if not self.images and any(has_marks(message["content"]) for message in messages):
            cause = "limit_mm_per_prompt allows none" if self.model.vision else self.model.why_no_vision
            problem = f"the model {self.model_name!r} takes no images: {cause}"
            raise RequestError(problem, "messages", code="model_not_supported")
        return self._chat_for(tools).render(messages, options, tools)

    def _chat_for(self, tools: ToolOptions) -> ChatRenderer:
        return self._tool_chat if tools.offered else self._chat

    def _bad_words(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """Returns the tokens of each word, at the start of a text and after a space."""
        spellings = (self.tokenizer.encode(space + word.lstrip(), False) for word in words for space in ("", " "))
        return tuple(dict.fromkeys(tuple(tokens) for tokens in spellings if tokens))

    def _max_tokens(self, given: Parameters, prompt_tokens: int, limits: WorkerLimits, default: int | None) -> int:
        room = limits.max_seq_len - prompt_tokens
        for param, asked in (("max_tokens", given.max_tokens), ("min_tokens", given.min_tokens)):
            if asked is not None and asked > room:
                detail = f"the prompt's {prompt_tokens} tokens leave room for a {param} of {room}"
                raise _too_long(detail, param, limits)
        if given.max_tokens is not None:
            return given.max_tokens or 1  # with 0, one token is drawn so that the prompt is run, and then dropped
        default = default or self._most_that_fit(prompt_tokens, given.best_of or given.n, limits)
        return max(given.min_tokens, min(room, default))

    def _most_that_fit(self, prompt_tokens: int, width: int, limits: WorkerLimits) -> int:
        """Returns how many new tokens each of `width` sequences can have in the KV pool."""
        layout = self.model.kv_layout(limits.tokens_per_block, limits.kv_dtype or self.model.dtype)

        def blocks(tokens: int) -> int:
            return layout.blocks_needed(tokens, limits.max_num_tokens, width, prompt_tokens, limits.max_draft_tokens)

        return max(1, bisect.bisect_right(range(prompt_tokens, limits.max_seq_len), limits.pool_blocks, key=blocks))

    def _choose_table(self, adapter: str | None, table: PromptTable | None) -> PromptTable | None:
        if adapter is None:
            return table
        if table:
            raise RequestError("give prompt_adapter or prompt_embedding_table, not both", "prompt_adapter")
        if adapter.lower() not in self.adapters:
            known = ", ".join(self.adapters) or "none"
            raise RequestError(f"no prompt adapter is named {adapter!r}; registered: {known}", "prompt_adapter")
        return self.adapters[adapter.lower()]

    def _tokens(
        self, prompt: Any, is_chat: bool, given: Parameters, table_rows: int, limits: WorkerLimits
    ) -> ImagePrompt:
        """Returns the prompt's tokens and images. A prompt table's rows go first, unless the given ids place them."""
        param, vocab_size = "messages" if is_chat else "prompt", self.model.vocab_size
        if (keep := given.truncate_prompt_tokens) == -1:
            keep = limits.max_seq_len - table_rows - (given.max_tokens or 1)
            keep = max(1, keep if self.model.kind == "decoder" else min(keep - 1, limits.longest_input))
        tokens, ids, is_whole = prompt, vocab_size + table_rows, True
        crops, pixels = list[ImageCrop](), Pixels()
        if isinstance(prompt, str):
            ids, encode = vocab_size, partial(self._encode, is_chat, given, limits)
            if self.images and has_marks(prompt):
                salt = given.cache_salt if given.cache_prompt else None
                tokens, crops, pixels = self.images.expand(prompt, encode, self._downloads, salt, limits.max_seq_len)
            elif keep and keep < limits.max_seq_len:
                tokens = self.tokenizer.encode_end(prompt, _adds_special_tokens(given, is_chat), keep)
            else:
                tokens = encode(prompt)
            is_whole = len(prompt) <= PIECE_CHARS and len(tokens) <= PIECE_CHARS
        if not tokens:
            raise RequestError("the prompt is empty", param)
        check_token_ids(tokens, ids, param)
        if keep and has_marks(prompt) and len(tokens) > keep:
            raise RequestError("a prompt that has images cannot be truncated", "truncate_prompt_tokens")
        if keep:
            tokens = tokens[-keep:]
        if max(tokens) < vocab_size:
            tokens = [*range(vocab_size, vocab_size + table_rows), *tokens]
            crops = [replace(crop, start=crop.start + table_rows) for crop in crops]
        if len(tokens) >= limits.max_seq_len:
            raise _too_long(f"the prompt has {len(tokens)} tokens{'' if is_whole else ' or more'}", param, limits)
        return ImagePrompt(tokens, crops, pixels)

    def _encode(self, is_chat: bool, given: Parameters, limits: WorkerLimits, text: str) -> list[int]:
        if (adds_special_tokens := _adds_special_tokens(given, is_chat)) or not is_chat:
            return self.tokenizer.encode(text, adds_special_tokens, most=limits.max_seq_len)
        return self._turns.encode(text, given.cache_salt, max(limits.max_seq_len, PIECE_CHARS))


def check_token_ids(ids: Collection[int], vocab_size: int, param: str, prefix: str = "") -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise RequestError(f"{prefix}token ids must lie from 0 to {vocab_size - 1}", param)


def _check_for_encoder(
    tokens: list[int], table: PromptTable | None, limits: WorkerLimits, sampling: dict[str, Any]
) -> None:
    if table:
        raise RequestError("an encoder-decoder model takes no prompt table or adapter", "prompt_adapter")
    if sampling["prompt_logprobs"] is not None or sampling.get("context_logits"):
        raise RequestError("an encoder-decoder model has no logits for its prompt", "prompt_logprobs")
    if len(tokens) > (most := min(limits.longest_input, limits.max_seq_len - 2)):
        problem = f"the prompt has {len(tokens)} tokens, and the encoder takes {most} (max_num_tokens, max_seq_len)"
        raise RequestError(problem, "prompt", code="context_length_exceeded")


def _budget_of(tokens: int | None, shape: ReplyShape) -> ThinkingBudget | None:
    if tokens is None or shape.thinking is Thinking.NEVER:
        return None
    return ThinkingBudget(
        tokens, "" if shape.thinking is Thinking.BEGUN else shape.reasoning.begin, shape.reasoning.end
    )


def _affinity(key: str | None) -> int:
    return zlib.crc32(key.encode(errors="replace")) + 1 if key else 0


def _adds_special_tokens(options: PromptOptions, is_chat: bool) -> bool:
    return not is_chat if options.add_special_tokens is None else options.add_special_tokens


def _too_long(detail: str, param: str, limits: WorkerLimits) -> RequestError:
    message = f"prompt and output together are limited to {limits.max_seq_len} tokens, and {detail}"
    return RequestError(message, param, code="context_length_exceeded")
