"""Workloads, traces and the goodput search, with no server."""

import itertools
import operator
import statistics

import pytest

from baton.errors import SetupError
from baton.evals.client import RequestFailed
from baton.evals.load import workloads
from baton.evals.load.driver import PlayedWorkload
from baton.evals.load.goodput import Goodput
from baton.evals.load.metrics import SLO, summarize
from baton.evals.load.prompts import Prompts
from baton.evals.load.stream import Timing
from baton.evals.load.traces import read_trace
from baton.evals.load.workloads import Call
from tests.evals.harness import write_jsonl

PROMPTS = Prompts(range(10, 50000), "salt")


def prompts_of(sessions):
    return [PROMPTS.tokens(call) for session in sessions for call in session.calls]


def shared(one, other):
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


@pytest.mark.parametrize("variation", [0, 1, 3])
def test_arrivals_have_the_asked_rate_and_burstiness(variation):
    sessions = workloads.synthetic(5001, 1, 1)
    times, again, other = (
        [v.at_seconds for v in workloads.arriving(sessions, 4, variation, seed)] for seed in (0, 0, 1)
    )
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert times[0] == 0 and times[-1] == pytest.approx(1250)
    assert statistics.pstdev(gaps) / 0.25 == pytest.approx(variation, rel=0.1, abs=1e-9)
    assert times == again and (times == other) == (variation == 0)


def test_prompts_share_what_the_workload_says_and_no_more():
    first, second_turn, other_prefix, _, same_prefix = prompts_of(workloads.synthetic(5, 10, 4, 30, 2, turns=2))
    assert (len(first), len(second_turn)) == (40, 54) and min(first) >= 10
    assert [shared(first, each) for each in (second_turn, other_prefix, same_prefix)] == [40, 0, 30]


@pytest.mark.parametrize("scale", [1, 0.1, 0.013])
def test_mooncakes_shared_prefixes_are_scaled_with_its_lengths(tmp_path, scale):
    rows = [(0, 1300, [0, 1, 2]), (500, 1100, [0, 1, 3]), (2000, 600, [0, 4]), (2000, 512, [5]), (3000, 700, [0, 1])]
    keys = ("timestamp", "input_length", "hash_ids")
    trace = write_jsonl(tmp_path / "t.jsonl", [dict(zip(keys, row, strict=True), output_length=200) for row in rows])
    sessions = workloads.length_scaled(read_trace(trace), scale, 0.1, max_output_tokens=15)
    first, *others = prompts = prompts_of(sessions)
    assert [len(prompt) for prompt in prompts] == [round(length * scale) for _, length, _ in rows]
    assert [shared(first, other) for other in others] == [round(length * scale) for length in (1024, 512, 0, 700)]
    assert [session.at_seconds for session in workloads.at_rate(sessions, 4 / 6)] == [0, 1, 4, 4, 6]
    assert {session.calls[0].output_tokens for session in sessions} == {15}


def test_azures_trace_is_read_as_people_save_it(tmp_path):
    text = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.5000000,374,44\n\n2023-11-17 00:00:01,9,0\n"
    (path := tmp_path / "trace.CSV").write_text("\ufeff" + text, newline="\r\n")
    found = [(each.at_seconds, each.calls[0].prompt_tokens, each.calls[0].output_tokens) for each in read_trace(path)]
    assert found == [(0, 374, 44), (1.5, 9, 1)]
    path.write_text(text + "yesterday,1,1\n")
    with pytest.raises(SetupError, match=r"trace\.CSV, line 5: timestamp should be a date and time, like"):
        read_trace(path)


@pytest.mark.parametrize(("capacity", "said"), [(0.3, "("), (37, "("), (0.01, "none"), (1e9, "at least")])
def test_the_search_brackets_the_highest_good_rate(capacity, said):
    search = Goodput(1, 0.1)
    while rate := search.next_rate():
        search.note(rate, rate <= capacity)
    assert said in search.describe() and search.passed_rate <= capacity
    assert said != "(" or capacity < search.failed_rate <= 1.1 * search.passed_rate


@pytest.mark.parametrize(("statistic", "good_share"), [("mean", 0.5), ("max", 0.25)])
def test_figures_from_known_times(statistic, good_share):
    call = Call((("p", 10),), 3)
    timings = [
        Timing(call, "requests", 10, 10, 11, [10.1, 10.2, 10.3]),
        Timing(call, "requests", 10, 10, 11, [10.2, 10.2, 10.5]),
        Timing(call, "requests", 10.5, 11.3, 12, [11.4, 11.5, 11.6]),  # sent late, which must not hide its wait
        Timing(call, "requests", 11, 11, 11, failure=RequestFailed("HTTP 429", "busy")),
        Timing(call, "streams", 0, 0, 13, [1, 9, 11, 11.5, 12.5]),
    ]
    trial = summarize(PlayedWorkload(timings, 10, 12), SLO(500, 200, statistic), "", None, None, 4)
    requests, streams = trial.groups.values()
    assert (requests.ttft_ms.mean, requests.ttft_ms.p50, requests.ttft_ms.p99) == (400, 200, 886)
    assert (requests.itl_ms.p50, requests.itl_ms.max, requests.tpot_ms.max) == (100, 300, 150)
    assert (requests.output_tokens_per_second, requests.requests_per_second) == (4.5, 1.5)
    assert (requests.failed, requests.rejected, trial.good_share) == (1, 1, good_share)
    assert (streams.itl_ms.max, streams.itl_ms.p50, streams.output_tokens) == (2000, 1000, 2)
