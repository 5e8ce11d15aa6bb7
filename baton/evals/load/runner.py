"""Takes each target through a warm-up, and then through each load or the search for its goodput."""

import gc
import math
from dataclasses import dataclass, replace
from pathlib import Path

from baton.errors import SetupError
from baton.evals.client import Client, Json, RequestFailed
from baton.evals.launch import check_reachable, reach
from baton.evals.load import workloads
from baton.evals.load.driver import LoadDriver
from baton.evals.load.goodput import Goodput, may_miss
from baton.evals.load.metrics import REJECTED, SLO, Measured, Trial, summarize
from baton.evals.load.prompts import Form, Prompts, ordinary_ids
from baton.evals.load.stream import Timing
from baton.evals.load.workloads import STREAMS, Workload
from baton.evals.output import CLUSTER_LOG, progress, say
from baton.evals.targets import Target

_WARM_UP_INPUT_TOKENS, _WARM_UP_OUTPUT_TOKENS = 512, 16


@dataclass
class Bench:
    loads: list[Workload]  # with a `search`, one that gives the pattern of arrivals
    search: Goodput | None
    limits: SLO
    warm_up_requests: int
    prompt_seed: int
    extra_body: Json
    timeout_seconds: float
    folder: Path
    form: Form = "ids"

    async def measure(self, targets: list[Target], results: list[Measured]) -> None:
        """Measures each target. `results` grows as it goes, so that an interruption loses only the trial under way."""
        await check_reachable(targets)
        problems = []
        for number, target in enumerate(targets):
            try:
                await self._measure_one(target, number, results)
            except SetupError as error:
                problems.append(str(error))
                if target is not targets[-1]:
                    say(f"{error}; going on with the next target")
        if problems:
            raise SetupError("; ".join(problems))

    async def _measure_one(self, target: Target, number: int, results: list[Measured]) -> None:
        async with reach(target, self.folder / CLUSTER_LOG, self.timeout_seconds) as client:
            # Two URLs may lead to one server, so not even targets share prompts.
            prompts = Prompts(await ordinary_ids(client), f"{self.prompt_seed}/{number}", self.form)
            if failure := await self._smoke_test(client, prompts, "warm-up", self.warm_up_requests):
                is_refused = self.form == "ids" and not client.is_baton and failure.kind.startswith("HTTP 4")
                hint = "; if it takes no token ids, give --prompts text or --prompts chat" if is_refused else ""
                raise SetupError(f"{target.name} failed its warm-up ({failure}){hint}")
            results.append(measured := Measured(target.name, client.model))
            if self.search:
                await self._find_goodput(client, prompts, measured, self.search)
            else:
                for workload in self.loads:
                    await self._trial(client, prompts, measured, workload)

    async def _smoke_test(self, client: Client, prompts: Prompts, salt: str, requests: int) -> RequestFailed | None:
        """Sends short requests. If all fail, and not for overload, returns the first failure."""
        call = self.loads[0].sessions[0].calls[0]
        lengths = min(call.prompt_tokens, _WARM_UP_INPUT_TOKENS), min(call.output_tokens, _WARM_UP_OUTPUT_TOKENS)
        workload = Workload(workloads.synthetic(requests, *lengths))
        prompts = replace(prompts, salt=f"{prompts.salt}/{salt}")
        played = await LoadDriver(client, workload, prompts, self.extra_body).play()
        if played.timings and all(each.failure and each.failure.kind != REJECTED for each in played.timings):
            return played.timings[0].failure
        return None

    async def _find_goodput(self, client: Client, prompts: Prompts, measured: Measured, asked: Goodput) -> None:
        search, (pattern,) = Goodput(asked.first_rate, asked.precision), self.loads
        while rate := search.next_rate():
            workload = replace(pattern, sessions=workloads.at_rate(pattern.sessions, rate))
            trial, passed = await self._trial(client, prompts, measured, workload, may_miss(workload.requests))
            # A server that has died fails every rate, and the last that passed would be taken for its goodput.
            has_errors = any(group.failed > group.rejected for group in trial.groups.values())
            if has_errors and (failure := await self._smoke_test(client, prompts, f"check {rate}", 1)):
                raise SetupError(f"{measured.name} stopped answering at {trial.load}, so it has no goodput ({failure})")
            lost_a_stream = STREAMS in trial.groups and trial.groups[STREAMS].failed  # it then bore less than the load
            search.note(rate, passed and not lost_a_stream)
        measured.goodput = search

    async def _trial(
        self, client: Client, prompts: Prompts, measured: Measured, workload: Workload, misses_left: float = math.inf
    ) -> tuple[Trial, bool]:
        """Runs a trial and adds it to `measured`. It stops early, and returns False, once too many requests miss."""

        def on_end(timing: Timing) -> bool:
            nonlocal misses_left
            bar.update()
            if self.search and not self.limits.are_met(timing):
                misses_left -= 1
            return misses_left >= 0

        rate = None
        if workload.concurrency:
            load = f"{min(workload.concurrency, len(workload.sessions))} at a time"
        elif math.isinf(offered := workloads.mean_rate(workload.sessions)):
            load = "all at once"
        else:
            rate, load = float(f"{offered:.9g}"), f"{offered:.4g}/s"
        prompts = replace(prompts, salt=f"{prompts.salt}/{len(measured.trials)}")
        gc.collect()
        gc.freeze()  # or a collection would walk the whole workload, and show up as a gap
        with progress(f"{measured.name}, {load}", workload.requests, "request") as bar:
            played = await LoadDriver(client, workload, prompts, self.extra_body, on_end).play()
        measured.trials.append(summarize(played, self.limits, load, rate, workload.concurrency, workload.requests))
        return measured.trials[-1], misses_left >= 0
