"""Makes an encoder's requests out of texts, token ids and pairs."""

import uuid
from collections.abc import Iterable, Sequence

from pydantic import Field

from baton.errors import RequestError
from baton.frontend.input_processor import InputProcessor, WorkerLimits
from baton.frontend.output_processor import OutputProcessor
from baton.frontend.parameters import Name, Parameters
from baton.frontend.strict import StrictObject
from baton.protocol.request import Encoding, Request, Sampling

MAX_INPUT_CHARS = 1 << 20  # of one text; truncation drops the rest unread
_ONE_TOKEN, _NO_PARAMETERS = Sampling(max_tokens=1), Parameters.model_validate({})


class InputOptions(StrictObject):
    """How an encoder's inputs become tokens, under the same names over HTTP and in Python."""

    truncate: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # vLLM's name; -1 is the model's limit
    add_special_tokens: bool = True
    request_id: Name | None = None


def begin_embeddings(
    input_processor: InputProcessor,
    inputs: Sequence[str | list[int]],
    given: InputOptions,
    limits: WorkerLimits,
    asked: Encoding,
) -> list[OutputProcessor]:
    """Returns an output processor for each input. Its vector arrives as the `logits` of one token."""
    input_processor.require("embeddings")
    config = input_processor.model
    assert config.pooling
    if asked.dimensions > (width := config.hidden_size * len(config.pooling.modes)):
        raise RequestError(f"dimensions is {asked.dimensions}, and the model's vectors have {width}", "dimensions")
    keep, prompt = _tokens_to_keep(input_processor, given, limits, False), config.pooling.prompt
    texts = [prompt + _readable(each, keep, "input") for each in inputs if isinstance(each, str)]
    texts = [text.lower() for text in texts] if config.pooling.lowers_case else texts
    encoded = input_processor.tokenizer.encode_inputs(texts, given.add_special_tokens, keep)
    tokens = (next(encoded)[0] if isinstance(each, str) else each[:keep] for each in inputs)
    return _output_processors(input_processor, ((each, asked) for each in tokens), given, limits, "input")


def begin_scores(
    input_processor: InputProcessor, query: str, documents: Sequence[str], given: InputOptions, limits: WorkerLimits
) -> list[OutputProcessor]:
    input_processor.require("scores")
    keep = _tokens_to_keep(input_processor, given, limits, True)
    query = _readable(query, keep, "query")
    texts = [_readable(document, keep, "documents") for document in documents]
    encoded = input_processor.tokenizer.encode_inputs(texts, given.add_special_tokens, keep, query)
    pairs = ((tokens, Encoding(second)) for tokens, second in encoded)
    return _output_processors(input_processor, pairs, given, limits, "documents")


def _tokens_to_keep(
    input_processor: InputProcessor, given: InputOptions, limits: WorkerLimits, is_pair: bool
) -> int | None:
    asked, most = given.truncate_prompt_tokens, limits.longest_input
    least = 2 if is_pair else 1
    if given.add_special_tokens:
        least += input_processor.tokenizer.count_special_tokens(is_pair)
    if asked is None or asked == -1:
        return most if asked or given.truncate else None
    if not least <= asked <= most:
        raise RequestError(f"truncate_prompt_tokens must be from {least} to {most}, or -1", "truncate_prompt_tokens")
    return asked


def _readable(text: str, keep: int | None, param: str) -> str:
    if len(text) > MAX_INPUT_CHARS and not keep:
        raise _too_long(f"{param}: a text has {len(text)} characters, and the limit is {MAX_INPUT_CHARS}", param)
    return text[:MAX_INPUT_CHARS]


def _output_processors(
    input_processor: InputProcessor,
    inputs: Iterable[tuple[list[int], Encoding]],
    given: InputOptions,
    limits: WorkerLimits,
    param: str,
) -> list[OutputProcessor]:
    name, ids, output_processors = uuid.uuid4().hex, input_processor.model.vocab_size, []
    label = given.request_id or name
    for index, (tokens, asked) in enumerate(inputs):
        where = f"{param}[{index}] with the query" if param == "documents" else f"{param}[{index}]"
        if not tokens:
            raise RequestError(f"{where} has no tokens", param)
        if not 0 <= min(tokens) <= max(tokens) < ids:
            raise RequestError(f"{where}: token ids must lie from 0 to {ids - 1}", param)
        if len(tokens) > limits.longest_input:
            raise _too_long(f"{where} has {len(tokens)} tokens, and the limit is {limits.longest_input}", param)
        request = Request(f"{name}-{index}", tokens, _ONE_TOKEN, label=label, source_tokens=len(tokens), encoding=asked)
        output_processors.append(OutputProcessor(request, input_processor.tokenizer, _NO_PARAMETERS))
    return output_processors


def _too_long(problem: str, param: str) -> RequestError:
    return RequestError(f"{problem}; shorten it, or set truncate to true", param, code="context_length_exceeded")
