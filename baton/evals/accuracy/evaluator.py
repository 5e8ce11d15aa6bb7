"""Turns a sample into requests, and their answers into marks and the bits that the exact verdict compares."""

from dataclasses import dataclass
from typing import Any

import msgspec

from baton.errors import first_line
from baton.evals.accuracy import scoring
from baton.evals.accuracy.samples import Cloze, Document, Lettered, Prompt, Sample, Written
from baton.evals.client import Client, Json, RequestFailed

WINDOW_TOKENS = 2048
TOP_LOGPROBS = 20
KL_TOKENS = 512  # at the start of each document; their likeliest tokens take 600 bytes each in the journal
# A request that ends with its first token never reaches a generation worker. So even one that only scores its prompt
# asks for two tokens: the second tests the KV that was handed off.
EXTRA_TOKENS = 2
# A score is that of plain decoding, whatever sampling defaults the checkpoint has.
_NEUTRAL = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}


class Completion(msgspec.Struct, omit_defaults=True):
    """The tokens of one request's answer, and those of its prompt if that was echoed."""

    tokens: list[str]
    logprobs: list[float | None]
    text: str = ""
    token_ids: list[int] = []  # of the generated ones, where the server tells: two ids may be spelled alike
    finish_reason: str | None = None
    fingerprint: str | None = None
    likeliest: list[dict[str, float]] = []  # after each token of the prompt, where KL divergence is measured


@dataclass
class _ParsedAnswer:
    reply: Completion
    offsets: list[int]
    likeliest: list[dict[str, float]]  # for each token
    generated: int


@dataclass
class SampleEvaluator:
    client: Client
    uses_chat: bool
    seed: int
    keeps_likeliest: bool = False

    async def answer(self, sample: Sample) -> tuple[list[Completion], scoring.Marks]:
        try:
            match sample:
                case Written():
                    return await self._written(sample)
                case Cloze():
                    return await self._cloze(sample)
                case Lettered():
                    return await self._lettered(sample)
                case Document():
                    return await self._document(sample)
        except (LookupError, TypeError, AttributeError, msgspec.ValidationError) as error:
            raise RequestFailed("bad answer", f"not in OpenAI's shape ({first_line(error)})") from None

    async def _written(self, sample: Written) -> tuple[list[Completion], scoring.Marks]:
        body = dict(sample.sampling)
        if sample.schema is not None:
            named_schema = {"name": "answer", "schema": sample.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named_schema}
            body |= self._for_baton(guided_decoding_backend=sample.grammar_backend, guided_decoding_lenient=True)
        reply = (await self._generate(sample.prompt, 1, body)).reply
        return [reply], scoring.mark_written(sample, reply.text)

    async def _lettered(self, sample: Lettered) -> tuple[list[Completion], scoring.Marks]:
        body = {"max_tokens": EXTRA_TOKENS, **self._for_baton(ignore_eos=True)}
        parsed = await self._generate(sample.prompt, TOP_LOGPROBS, body)
        if not (parsed.likeliest and parsed.likeliest[0]):
            raise RequestFailed("unsupported", "this task needs top log-probabilities, and the server gave none")
        return [parsed.reply], scoring.mark_lettered(sample, parsed.likeliest[0])

    async def _cloze(self, sample: Cloze) -> tuple[list[Completion], scoring.Marks]:
        context, space, options = sample.prompt.as_text(), " ", {}
        if self._is_chat(sample.prompt):
            tokens = (await self.client.ask("/tokenize", {"messages": sample.prompt.as_messages()}))["tokens"]
            context = (await self.client.ask("/detokenize", {"tokens": tokens}))["prompt"]
            space, options = "", {"add_special_tokens": False}
        replies, totals = [], []
        for choice in sample.choices:
            parsed, logprobs = await self._score(context + space + choice, options)
            starts = parsed.offsets[: len(logprobs)]
            first = sum(start < len(context) for start in starts)
            if starts[first : first + 1] != [len(context)]:  # a token that straddles the border counts as the choice's
                first -= 1
            replies.append(parsed.reply)
            totals.append(sum(logprobs[first:]))
        return replies, scoring.mark_cloze(sample, totals)

    async def _document(self, sample: Document) -> tuple[list[Completion], scoring.Marks]:
        tokenized = await self.client.ask("/tokenize", {"prompt": sample.text})
        window = min(WINDOW_TOKENS, (tokenized.get("max_model_len") or 2 * WINDOW_TOKENS) - EXTRA_TOKENS)
        replies, scored = [], []
        for tokens in windows(tokenized["tokens"], window):
            parsed, logprobs = await self._score(tokens, {})
            replies.append(parsed.reply)
            scored += logprobs[1:]
        if not scored:
            raise RequestFailed("unsupported", "/tokenize gave fewer than two tokens for this text")
        if self.keeps_likeliest:
            parsed, logprobs = await self._score(
                tokenized["tokens"][: min(window, KL_TOKENS)], {"logprobs": TOP_LOGPROBS}
            )
            parsed.reply.likeliest = msgspec.convert(parsed.likeliest[1 : len(logprobs)], list[dict[str, float]])
            replies.append(parsed.reply)
        return replies, scoring.mark_document(sample.text, scored)

    async def _score(self, prompt: str | list[int], options: Json) -> tuple[_ParsedAnswer, list[float]]:
        """Echoes a prompt. Returns the answer, and each prompt token's log-probability, with 0 for the first."""
        body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": EXTRA_TOKENS, **options}
        parsed = await self._complete("/v1/completions", body | self._for_baton(ignore_eos=True))
        count = len(parsed.reply.logprobs) - parsed.generated
        if count < 1 or len(parsed.offsets) < count:
            raise RequestFailed("unsupported", "this task needs the prompt's log-probabilities (echo), and got none")
        if None in parsed.reply.logprobs[1:count]:  # as 0, it would be a perfect score
            raise RequestFailed("bad answer", "a log-probability of the prompt is null, as a NaN is in JSON")
        parsed.reply.text = ""
        return parsed, [logprob or 0.0 for logprob in parsed.reply.logprobs[:count]]

    async def _generate(self, prompt: Prompt, top: int, body: Json) -> _ParsedAnswer:
        if self._is_chat(prompt):
            body = {"messages": prompt.as_messages(), "logprobs": True, "top_logprobs": top, **body}
            return await self._complete("/v1/chat/completions", body)
        return await self._complete("/v1/completions", {"prompt": prompt.as_text(), "logprobs": top, **body})

    async def _complete(self, path: str, body: Json) -> _ParsedAnswer:
        defaults = {"temperature": 0, "seed": self.seed, **self._for_baton(return_token_ids=True, **_NEUTRAL)}
        return _parse(await self.client.ask(path, defaults | body), self.client.is_baton)

    def _is_chat(self, prompt: Prompt) -> bool:
        return self.uses_chat or prompt.conversation is not None

    def _for_baton(self, **parameters: Any) -> Json:
        """The parameters if the server is Baton, and otherwise none: another server may refuse them."""
        return parameters if self.client.is_baton else {}


def windows(tokens: list[int], size: int) -> list[list[int]]:
    """Cuts tokens into windows that overlap by one, so that every token but the first is scored once."""
    return [tokens[start : start + size] for start in range(0, len(tokens) - 1, max(1, size - 1))]


def _parse(answer: Json, is_baton: bool) -> _ParsedAnswer:
    choice = answer["choices"][0]
    listed = choice.get("logprobs") or {}
    if entries := listed.get("content"):  # chat's form, which llama-server uses for completions too
        tokens, logprobs = [entry["token"] for entry in entries], [entry["logprob"] for entry in entries]
        likeliest = [{other["token"]: other["logprob"] for other in each.get("top_logprobs") or []} for each in entries]
    else:
        tokens, logprobs = listed.get("tokens") or [], listed.get("token_logprobs") or []
        likeliest = [each or {} for each in listed.get("top_logprobs") or []]
    reply = {
        "tokens": tokens,
        "logprobs": logprobs,
        "text": choice["text"] if "text" in choice else choice["message"]["content"] or "",
        "token_ids": choice.get("token_ids") or [],
        "finish_reason": choice.get("finish_reason"),
        "fingerprint": answer.get("system_fingerprint") if is_baton else None,  # only Baton's is a promise
    }
    generated = (answer.get("usage") or {}).get("completion_tokens", EXTRA_TOKENS)
    return _ParsedAnswer(msgspec.convert(reply, Completion), listed.get("text_offset") or [], likeliest, generated)
