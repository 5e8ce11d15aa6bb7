"""Sends one streamed request and notes when its tokens arrive. It shares cores with the server, so it does little."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp
import msgspec

from baton.evals.client import MAX_ANSWER_BYTES, Client, RequestFailed, error_message
from baton.evals.load.workloads import Call


@dataclass
class Timing:
    """The times of one request, in seconds of `time.perf_counter`."""

    call: Call
    group: str
    due: float  # latencies count from here, so a client that falls behind hides no wait
    sent: float = 0.0
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # of each token
    prompt_tokens: int | None = None  # as the server counts them
    cached_tokens: int | None = None
    failure: RequestFailed | None = None
    may_end_early: bool = False  # a finished tool call can end an answer, whatever `ignore_eos` says


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class _EventChoice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        delta = self.delta
        return bool(self.text or (delta and (delta.content or delta.reasoning_content or delta.tool_calls)))


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _EventUsage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_EventChoice] | None = None
    usage: _EventUsage | None = None
    error: object = None


_decode = msgspec.json.Decoder(_Event).decode


async def send(
    client: Client, path: str, body: bytes, timing: Timing, leaves: Callable[[], bool] | None = None
) -> None:
    """Sends a request and fills in `timing`. After each token, `leaves` may ask to hang up, which is no failure."""
    timing.sent = time.perf_counter()
    timing.due = min(timing.due, timing.sent)  # a timer may fire early
    try:
        async with client.open(path, body) as response:
            await _read(response.content, timing, leaves)
    except RequestFailed as failure:
        timing.failure = failure.with_traceback(None)
    timing.ended = time.perf_counter()


async def _read(content: aiohttp.StreamReader, timing: Timing, leaves: Callable[[], bool] | None) -> None:
    arrivals, unfinished_line = timing.arrivals, b""
    usage, last, empty_openers, is_done = _EventUsage(), None, 0, False
    while not is_done and (data := await content.readany()):
        now = time.perf_counter()
        *lines, unfinished_line = (unfinished_line + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            if is_done := line[5:12].lstrip().startswith(b"[DONE]"):
                break
            event = _decode(line[5:])
            if event.error:
                raise RequestFailed("error in stream", error_message(line[5:]))
            if event.choices:  # with no text it is still a token: part of a character, or a special one
                last = event.choices[0]
                if empty_openers == len(arrivals) and not last.has_text:
                    empty_openers += 1
                arrivals.append(now)
            usage = event.usage or usage
        if len(unfinished_line) > MAX_ANSWER_BYTES:
            raise RequestFailed("bad answer", f"a line is longer than the limit of {MAX_ANSWER_BYTES >> 20} MiB")
        if leaves and arrivals and leaves():
            return
    if not (last and last.finish_reason):
        raise RequestFailed("cut short", "the stream ended without a finish_reason")
    timing.prompt_tokens = usage.prompt_tokens
    timing.cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    wanted, count = timing.call.output_tokens, usage.completion_tokens
    if count is None:  # a server that stopped at the limit has written that many, in however few chunks
        count = wanted if last.finish_reason == "length" else len(arrivals)
    if count != wanted and not (timing.may_end_early and 0 < count < wanted):
        raise RequestFailed("wrong length", f"{count} tokens for a max_tokens of {wanted}; is ignore_eos supported?")
    # Surplus chunks only opened or closed the stream. If there are too few, some tokens shared a chunk, with no gap.
    empty_closers = 0 if last.has_text else 1
    del arrivals[: max(0, min(empty_openers, len(arrivals) - count - empty_closers))]
    arrivals[count:] = arrivals[-1:] * (count - len(arrivals))
