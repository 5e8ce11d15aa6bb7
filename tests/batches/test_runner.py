"""How a job meets a server that is busy, away or changed."""

import asyncio
import contextlib
import json

import msgspec
import pytest

from baton.api.model_facts import ModelFacts
from baton.batches import models, runner
from baton.batches.lines import JobChoices, read_line
from baton.batches.models import ModelChanged, Unavailable, check_unchanged, pins_of
from baton.batches.results import Counts, ResultWriter
from tests.support.batch_files import read_results, request_line

FACTS = ModelFacts("text", True, False, False, {"weights": "w", "tokenizer": "t"}, "f", batch_slots=3)
GOOD = 200, b'{"system_fingerprint": "f"}'


def refusal(status):
    return status, b'{"error": {"message": "no", "type": "refused"}}'


class FakeServer:
    """Gives its `replies` in turn, and then good answers."""

    def __init__(self, *replies):
        self.replies, self.facts, self.posts, self.open, self.most_open = list(replies), FACTS, 0, 0, 0

    async def call(self, path, body=None):
        if body is None:
            return 200, msgspec.json.encode({"data": [{"id": "m", "owned_by": "baton", "baton": self.facts}]})
        assert json.loads(body)["priority"] == 2**63 - 1
        self.posts, self.open, self.most_open = self.posts + 1, self.open + 1, max(self.most_open, self.open + 1)
        await asyncio.sleep(0.001)
        self.open, reply = self.open - 1, self.replies.pop(0) if self.replies else GOOD
        return reply(self) if callable(reply) else reply


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(server, count=1, patience_seconds=60):
        choices = JobChoices(0, "")
        lines = ((n, read_line(request_line(str(n), {"prompt": "x"}), "", n, n, choices)[0]) for n in range(count))
        with contextlib.closing(ResultWriter(tmp_path / "results", Counts())) as writer:
            asyncio.run(runner.JobRunner(server, pins_of({"m": FACTS}), lines, writer, patience_seconds).run())
        return read_results((tmp_path / "results").read_text())

    for module in runner, models:
        monkeypatch.setattr(module, "RETRY_SECONDS", 0)
    return run


def hang_up(server):
    raise Unavailable("gone")


def test_only_two_batches_are_open_at_a_time(run):
    assert len(run(server := FakeServer(), 100)) == server.posts == 100 and server.most_open == 6


def test_a_line_outlasts_overload_restarts_and_a_proxys_pages(run):
    server = FakeServer(*[refusal(429)] * 150, refusal(503), hang_up, (502, b"<html>"), *[refusal(502)] * 3)
    assert [result["error"] for result in run(server)] == [None] and server.posts == 157


@pytest.mark.parametrize(("status", "tries"), [(400, 1), (500, 1), (502, 4), (504, 1), (503, 100)])
def test_a_lasting_failure_is_the_lines_result(run, status, tries):
    (result,) = run(server := FakeServer(*[refusal(status)] * 200))
    assert (result["response"]["status_code"], result["error"]["code"], server.posts) == (status, "refused", tries)


@pytest.mark.parametrize("reply", [(200, b'{"system_fingerprint": "g"}'), refusal(404), refusal(503)])
def test_a_job_stops_at_a_changed_model_and_keeps_nothing_of_it(run, tmp_path, reply):
    def swap(server):
        server.facts = msgspec.structs.replace(FACTS, fingerprints={"weights": "other"}, system_fingerprint="g")
        return reply

    with pytest.raises(ModelChanged, match=r"'m' has changed since the job began, in its weights$"):
        run(FakeServer(GOOD, swap), 2)
    assert len(read_results((tmp_path / "results").read_text())) == 1


def test_a_job_gives_up_on_a_model_that_stays_away(run):
    def fail(server):
        server.facts = None
        return refusal(503)

    with pytest.raises(Unavailable, match="'m' is not ready"):
        run(FakeServer(fail), patience_seconds=0)


def test_a_job_gives_up_on_a_server_that_freezes_and_waits_for_one_that_is_only_slow(run, monkeypatch):
    class Slow(FakeServer):
        looks = 0

        async def call(self, path, body=None):
            self.looks += body is None
            while body and self.looks < 5:
                await asyncio.sleep(0)
            return await super().call(path, body)

    class Frozen(FakeServer):
        async def call(self, path, body=None):
            if body:
                self.posts += 1
                await asyncio.Future()
            return hang_up(self) if self.posts else await super().call(path)

    monkeypatch.setattr(runner, "_WATCH_SECONDS", 0)
    assert [result["error"] for result in run(Slow(), patience_seconds=0)] == [None]
    with pytest.raises(Unavailable, match="gone"):
        run(Frozen(), patience_seconds=0)


def test_other_arithmetic_is_a_change_and_a_lost_worker_of_a_mixed_cluster_is_not():
    def pins(fingerprint):
        return pins_of({"m": msgspec.structs.replace(FACTS, system_fingerprint=fingerprint)})

    check_unchanged(pins("f+g"), pins("f"))
    with pytest.raises(ModelChanged, match="in its arithmetic"):
        check_unchanged(pins("f+g"), pins("f+h"))
