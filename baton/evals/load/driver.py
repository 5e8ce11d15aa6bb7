"""Sends a workload's requests to one server, each when it is due."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import msgspec

from baton.evals.client import Client, Json, RequestFailed
from baton.evals.load.prompts import Prompts
from baton.evals.load.stream import Timing, send
from baton.evals.load.workloads import REQUESTS, STREAMS, Call, UserSession, Workload

_LEAD_SECONDS = 0.1  # a body is built this long before it is due


@dataclass
class PlayedWorkload:
    timings: list[Timing] = field(default_factory=list)
    start: float = 0.0  # when the first session was due
    end: float = 0.0  # when the last one ended
    client_cpu_seconds: float = 0.0


@dataclass
class LoadDriver:
    client: Client
    workload: Workload
    prompts: Prompts
    extra_body: Json = field(default_factory=dict)
    goes_on: Callable[[Timing], bool] = lambda _: True  # sees each request end; after a False, no session begins
    played: PlayedWorkload = field(default_factory=PlayedWorkload)
    is_stopped: bool = False

    async def play(self) -> PlayedWorkload:
        played = self.played
        async with asyncio.TaskGroup() as streams:
            under_way = [asyncio.Event() for _ in self.workload.streams]
            for call, event in zip(self.workload.streams, under_way, strict=True):
                streams.create_task(self._keep_streaming(call, event))
            for event in under_way:
                await event.wait()
            cpu_before = time.process_time()
            played.start = time.perf_counter() + (0 if self.workload.concurrency else _LEAD_SECONDS)
            async with asyncio.TaskGroup() as sessions:
                if self.workload.concurrency:
                    queue = iter(self.workload.sessions)
                    for _ in range(self.workload.concurrency):
                        sessions.create_task(self._session_in_turn(queue))
                else:
                    await self._let_arrive(sessions)
            played.end = time.perf_counter()
            played.client_cpu_seconds = time.process_time() - cpu_before
        return played

    async def _let_arrive(self, sessions: asyncio.TaskGroup) -> None:
        """Starts each session at its own time, whatever is still unanswered: an open loop."""
        for session in self.workload.sessions:
            due = self.played.start + session.at_seconds
            await _sleep_until(due - _LEAD_SECONDS)
            if self.is_stopped:
                return
            sessions.create_task(self._session(session, due))

    async def _session_in_turn(self, queue: Iterator[UserSession]) -> None:
        while not self.is_stopped and (session := next(queue, None)):
            await self._session(session, time.perf_counter())

    async def _session(self, session: UserSession, due: float) -> None:
        has_failed = False
        for call in session.calls:
            timing = Timing(call, REQUESTS, due, sent=due, ended=due, may_end_early=self.prompts.offers_tools)
            if has_failed:
                timing.failure = RequestFailed("not sent", "an earlier turn of its conversation failed")
            else:
                body = self._body(call, self.prompts)
                await _sleep_until(due)
                await send(self.client, self.prompts.path, body, timing)
                has_failed, due = bool(timing.failure), timing.ended + self.workload.think_seconds
            self.played.timings.append(timing)
            if not self.goes_on(timing):
                self.is_stopped = True

    async def _keep_streaming(self, call: Call, under_way: asyncio.Event) -> None:
        """Renews a steady stream until its first token after the run's end, so that the gap then open is counted."""

        def leaves() -> bool:
            under_way.set()
            return bool(self.played.end)

        for renewal in itertools.count():
            body = self._body(call, replace(self.prompts, salt=f"{self.prompts.salt}/{renewal}"))
            timing = Timing(call, STREAMS, time.perf_counter(), may_end_early=self.prompts.offers_tools)
            await send(self.client, self.prompts.path, body, timing, leaves)
            self.played.timings.append(timing)
            if leaves() or timing.failure:
                return

    def _body(self, call: Call, prompts: Prompts) -> bytes:
        options = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}, **self.extra_body}
        request = {**prompts.fields(call), "max_tokens": call.output_tokens, "stream": True}
        return msgspec.json.encode({"model": self.client.model, **options, **request})


async def _sleep_until(moment: float) -> None:
    if (seconds := moment - time.perf_counter()) > 0:
        await asyncio.sleep(seconds)
