"""Carries the prompts of one client request through the lifecycle, for the task that answers it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from baton.errors import RequestError
from baton.frontend.output_processor import OutputEvent, OutputProcessor
from baton.protocol.request import Failure, PromptOutput, Token
from baton.router.lifecycle import Lifecycle
from baton.router.state import RoutedRequest
from baton.router.timeline import Origin

Result = TypeVar("Result")
Arrived = list[tuple[int, OutputEvent]]  # each with its prompt's index
MAX_UNREAD_TOKENS = 1024  # beyond this and a few steps' worth, a request is paused until its client catches up
_UNREAD_STEPS = 8
_MOST_AT_ONCE = 256  # outputs in one yield, after which the other streams get a turn
# The work of submitting prompts, counted in tokens that take as long.
_WORK_AT_ONCE, _WORK_PER_PROMPT, _BYTES_PER_TOKEN = 1 << 13, 256, 64
_CANCELS_AT_ONCE = 32
_TURN_SECONDS = 0.005


@dataclass(frozen=True)
class Deadline:
    began: float
    seconds: float

    @property
    def seconds_left(self) -> float:
        return self.began + self.seconds - time.monotonic()

    async def within(self, work: Awaitable[Result]) -> Result:
        try:
            async with asyncio.timeout(self.seconds_left):
                return await work
        except TimeoutError:
            raise self.error() from None

    def error(self) -> RequestError:
        return RequestError(f"the request was not finished in {self.seconds:g} s (request_timeout)", status=504)


class _Inbox:
    """Queues the outputs of one client request's prompts, and pauses the prompts if too many are unread."""

    def __init__(self, lifecycle: Lifecycle, choices: int) -> None:
        self.arrivals: asyncio.Queue[tuple[int, Token | PromptOutput | Failure]] = asyncio.Queue()
        self.routed_requests: list[RoutedRequest] = []
        self._lifecycle = lifecycle
        self._most_unread = MAX_UNREAD_TOKENS + _UNREAD_STEPS * choices
        self._is_pausing = self._is_closed = False

    async def submit(self, output_processors: list[OutputProcessor], origin: Origin | None) -> None:
        """Submits the prompts. Hashing and sending a long list takes a while, so other streams get turns between."""
        work = 0
        for index, output_processor in enumerate(output_processors):
            if work > _WORK_AT_ONCE:
                work = 0
                await asyncio.sleep(_TURN_SECONDS)
                if self._is_closed:
                    return
            request, pixels, output_processor.pixels = output_processor.request, output_processor.pixels, {}
            self._lifecycle.pixels.check_room(pixels)
            self.routed_requests.append(
                self._lifecycle.submit(request, partial(self._put, index), time.monotonic(), origin, pixels)
            )
            if self._is_pausing:
                self._lifecycle.pause(self.routed_requests[-1], time.monotonic())
            work += _WORK_PER_PROMPT + len(request.prompt) + len(request.params.logit_bias)
            work += len(request.prompt_table.data) // _BYTES_PER_TOKEN if request.prompt_table else 0
            work += len(request.grammar.tree) // _BYTES_PER_TOKEN if request.grammar else 0

    def catch_up(self) -> None:
        if self._is_pausing and self.arrivals.empty():
            self._is_pausing = False
            for routed in self.routed_requests:
                self._lifecycle.resume(routed, time.monotonic())
            self._lifecycle.tick(time.monotonic())

    def close(self, error: RequestError | None = None) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._cancel_before(len(self.routed_requests), error)
        if error:
            self.arrivals.put_nowait((0, Failure("", str(error), error.status)))

    def _cancel_before(self, end: int, error: RequestError | None) -> None:
        """Cancels the prompts before `end` in batches, last first, so that no worker begins one in the meantime."""
        start = max(0, end - _CANCELS_AT_ONCE)
        for routed in self.routed_requests[start:end]:
            self._lifecycle.cancel(routed, time.monotonic(), *(("timeout", str(error)) if error else ()))
        if start:
            asyncio.get_running_loop().call_later(_TURN_SECONDS, self._cancel_before, start, error)

    def _put(self, index: int, outcome: Token | PromptOutput | Failure) -> None:
        self.arrivals.put_nowait((index, outcome))
        if self.arrivals.qsize() > self._most_unread and not self._is_pausing:
            self._is_pausing = True
            asyncio.get_running_loop().call_soon(self._pause)  # the lifecycle is in the middle of a report

    def _pause(self) -> None:
        for routed in self.routed_requests if self._is_pausing else ():
            self._lifecycle.pause(routed, time.monotonic())


async def generate(
    lifecycle: Lifecycle,
    output_processors: list[OutputProcessor],
    validate: Callable[[str, str], Awaitable[None]],
    deadline: Deadline,
    origin: Origin | None = None,
) -> AsyncGenerator[Arrived, None]:
    """Yields the events that have arrived since it was last asked. Closing it frees the requests on the workers."""
    open_choices = sum(len(output_processor.open_choices) for output_processor in output_processors)
    inbox = _Inbox(lifecycle, open_choices)
    timer = asyncio.get_running_loop().call_later(deadline.seconds_left, lambda: inbox.close(deadline.error()))
    arrivals, events = inbox.arrivals, Arrived()
    try:
        await inbox.submit(output_processors, origin)
        while open_choices:
            if events and (arrivals.empty() or len(events) == _MOST_AT_ONCE):
                yield events
                events = []
                if not arrivals.empty():
                    await asyncio.sleep(0)
            inbox.catch_up()
            match await arrivals.get():
                case index, Token() as token if event := output_processors[index].on_token(token):
                    if event.finish_reason:
                        open_choices -= 1
                        lifecycle.end_choice(inbox.routed_requests[index], event.choice, time.monotonic())
                    for schema, answer in event.to_validate:
                        await deadline.within(validate(schema, answer))
                    events.append((index, event))
                case index, PromptOutput() as output:
                    output_processors[index].on_prompt(output)
                case _, Failure(message=message, status=status):
                    raise RequestError(message, status=status)
    except RequestError:
        inbox.close()
        if events:
            yield events
        raise
    finally:
        timer.cancel()
        inbox.close()
    yield events
