"""`baton bench`'s workloads, for the other benchmarks to play against a URL."""

import secrets

import uvloop

from baton.evals.client import connect
from baton.evals.load.driver import LoadDriver
from baton.evals.load.metrics import SLO, summarize
from baton.evals.load.prompts import Prompts, ordinary_ids
from baton.evals.load.workloads import Workload, synthetic


def at_once(requests, input_tokens, output_tokens):
    return Workload(synthetic(requests, input_tokens, output_tokens))


def measure(url, workload):
    """The figures of each group of requests, by its name. No prompt has been seen before, and none may fail."""

    async def run():
        async with connect(url, None, None, 1800) as client:
            prompts = Prompts(await ordinary_ids(client), secrets.token_hex())
            return await LoadDriver(client, workload, prompts).play()

    groups = summarize(uvloop.run(run()), SLO(1, 1), "", None, None, workload.requests).groups
    assert not any(group.failed for group in groups.values()), groups
    return groups
