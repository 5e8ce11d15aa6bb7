"""Sends every task's samples to each target in turn."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from baton.evals.accuracy.evaluator import SampleEvaluator
from baton.evals.accuracy.journal import VERSION, Journal, SampleRecord, digest
from baton.evals.accuracy.samples import Task
from baton.evals.accuracy.verdicts import numerics_ids
from baton.evals.client import RequestFailed
from baton.evals.launch import check_reachable, reach
from baton.evals.output import CLUSTER_LOG, progress
from baton.evals.targets import Target, with_handoffs


@dataclass
class EvalRun:
    tasks: list[Task]
    journal: Journal
    folder: Path
    uses_chat: bool
    seed: int
    concurrency: int
    timeout_seconds: float
    measures_kl: bool = False

    async def evaluate(self, targets: list[Target]) -> None:
        """Gets the answers that the journal lacks. A target that has them all is not started."""
        targets = [target for target in targets if any(self._missing(target, task) for task in self.tasks)]
        await check_reachable(targets)
        for target in targets:
            async with reach(with_handoffs(target), self.folder / CLUSTER_LOG, self.timeout_seconds) as client:
                await self._answer_all(target, SampleEvaluator(client, self.uses_chat, self.seed, self.measures_kl))

    def answers(self, target: Target, task: Task) -> list[SampleRecord]:
        return [self.journal.records[key] for key in self._keys(target, task).values()]

    async def _answer_all(self, target: Target, evaluator: SampleEvaluator) -> None:
        """Gets a target's missing answers, and replaces those that an earlier run got under another numerics id."""
        records = self.journal.records
        keys = [key for task in self.tasks for key in self._keys(target, task).values()]
        earlier = {key for key in keys if key in records}
        for task in self.tasks:
            await self._answer_task(target, task, evaluator)
        current = numerics_ids([records[key] for key in keys if key not in earlier])
        for key in earlier if current else ():
            if not numerics_ids([records[key]]) <= current:
                del records[key]
        for task in self.tasks:
            if self._missing(target, task):
                await self._answer_task(target, task, evaluator)

    def _keys(self, target: Target, task: Task) -> dict[str, str]:
        """Each sample's journal key, by name. A resumed run keeps an answer only for the same target and request."""
        common = digest(target, task.name, self.uses_chat, self.seed, *(["kl"] if self.measures_kl else []))
        return {name: digest(common, name, sample) for name, sample in task.samples.items()}

    def _missing(self, target: Target, task: Task) -> list[tuple[str, str]]:
        return [(name, key) for name, key in self._keys(target, task).items() if key not in self.journal.records]

    async def _answer_task(self, target: Target, task: Task, evaluator: SampleEvaluator) -> None:
        missing, total = self._missing(target, task), len(task.samples)

        async def work(queue: Iterator[tuple[str, str]]) -> None:
            for name, key in queue:
                record = SampleRecord(VERSION, target.name, task.name, name, key, evaluator.client.model)
                try:
                    record.replies, record.marks = await evaluator.answer(task.samples[name])
                except RequestFailed as failure:
                    record.error = str(failure)
                self.journal.add(record)
                bar.update()

        with progress(f"{target.name} {task.name}", total, "sample", total - len(missing)) as bar:
            queue = iter(missing)
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(self.concurrency, len(missing))):
                    workers.create_task(work(queue))
