"""`baton plan`: its choices, its files and its refusals."""

import json

import msgspec
import pytest
import yaml

from baton.cli.common import read_cluster_file
from baton.config.plan import plan_only
from baton.evals.load.metrics import SLO
from baton.planner.command import open_deployment
from baton.planner.costs import Work
from baton.planner.predictions import Option
from baton.planner.roofline import CARDS
from baton.planner.sizing import Sizer
from baton.router.settings import Role
from benchmarks.plan_at_scale import LLAMA_8B
from tests.evals.harness import refusal, run, write_jsonl
from tests.planner.deployments import deployment_of, predictor_of, round_costs
from tests.support.servers import FORCED_HANDOFF

SMALL = ["--input_tokens", 100, "--output_tokens", 8, "--requests", 40, "--precision", 0.2, "--ttft_ms", 600]
STEADY = ["--itl_ms", 40, "--itl_statistic", "max"]


def write_costs(path, costs, **changes):
    path.write_text(json.dumps(msgspec.to_builtins(costs) | changes))
    return path


@pytest.fixture
def costs(tiny, tmp_path):
    return write_costs(tmp_path / "costs.json", round_costs(tiny))


@pytest.fixture
def llama(tmp_path):
    (folder := tmp_path / "llama").mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    return folder


@pytest.fixture
def fixed(tmp_path):
    """The flags for a cluster whose roles keep to their phases, so that a split has a reason to win."""
    (path := tmp_path / "fixed.yaml").write_text(yaml.safe_dump(FORCED_HANDOFF))
    return "-c", path


def figures(ran):
    return json.loads((ran.folder / "plan.json").read_text())


@pytest.mark.parametrize(
    ("lengths", "limits", "counts"),
    [
        ((200, 6), SLO(1000, 40, "max"), [3, 1]),
        ((20, 24), SLO(1000, 18, "mean"), [1, 3]),
        ((200, 6), SLO(1000, 1000), [0, 4]),
    ],
)
def test_the_ratio_follows_the_work_and_a_split_needs_a_reason(tiny, lengths, limits, counts):
    choice = Sizer(predictor_of(deployment_of(tiny), *lengths, limits), 8).for_workers(4)
    assert list(choice.layout.counts.values()) == counts


def test_a_rate_gets_the_fewest_workers_and_a_larger_one_a_multiple(tiny):
    sizer = Sizer(predictor_of(deployment_of(tiny), 100, 4, SLO(600, 40, "max"), requests=40), 4)
    choice = sizer.for_rate(11)
    assert choice.layout.workers == 3 and choice.goodput >= 11
    assert 0 < max(option.goodput for option in sizer.options.values() if option.layout.workers == 2) < 11
    large = sizer.for_rate(1000)
    assert large.simulated.layout.name == "3x1" and 1000 <= large.goodput < 1030
    assert large.layout.counts[Role.CONTEXT] / large.layout.counts[Role.GENERATION] == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize(("lengths", "batch_slots", "counts"), [((200, 6), 64, [2, 1]), ((100, 12), 1, [1, 2])])
def test_a_worker_beyond_the_simulated_ratio_goes_to_the_busier_role(tiny, lengths, batch_slots, counts):
    predictor = predictor_of(deployment_of(tiny, {"max_batch_size": batch_slots}), *lengths, SLO(1000, 40, "max"), 30)
    sizer = Sizer(predictor, 2)
    sizer.options[0, 2] = Option(predictor.deployment.layout(0, 2), None, None)  # so that 1x1 wins
    assert list(sizer.for_workers(3).layout.counts.values()) == counts


def test_the_plan_keeps_the_files_keys_and_is_a_cluster_that_can_start(tiny, costs, tmp_path):
    start = tmp_path / "start.yaml"
    joined = {"urls": ["localhost:8001", "localhost:8002"], "max_batch_size": 16}
    scaling = {"ttft_ms": 500, "itl_ms": 30, "min_context_instances": 1}
    keys = {"autoscaling": scaling | {"min_generation_instances": 2, "max_instances": 2}, "generation_servers": joined}
    start.write_text(yaml.safe_dump({"port": 8123, "api_key": "hush", **FORCED_HANDOFF, **keys}))
    ran = run("plan", tmp_path / "out", "--costs", costs.parent, "-c", start, "--workers", 3, *SMALL, *STEADY)
    assert ran.code == 0 and "Recommended: 2 context and 1 generation worker (2:1)" in ran.printed
    assert "A split is better" in ran.printed and "ESTIMATE" not in ran.printed
    plan, _ = plan_only(read_cluster_file(path := ran.folder / "cluster.yaml", set()), set())
    assert [(w.settings.name, w.settings.threads) for w in plan.launched] == [
        ("context-0", 1),
        ("context-1", 1),
        ("generation-0", 1),
    ]
    assert (plan.http.port, plan.launched[2].settings.engine.max_batch_size, plan.joined) == (8123, 16, [])
    assert yaml.safe_load(path.read_text())["autoscaling"] == scaling
    assert path.stat().st_mode & 0o077 == 0 and "hush" not in ran.printed + (ran.folder / "plan.json").read_text()
    assert (ran.folder / "plan.png").read_bytes().startswith(b"\x89PNG") and figures(ran)["version"] == 1
    assert "earlier plan" in refusal("plan", ran.folder, "--costs", costs, "--workers", 1)


def test_the_limits_and_the_clusters_targets_are_the_same_unless_both_are_given(costs, tmp_path):
    (start := tmp_path / "start.yaml").write_text("slo: {itl_ms: 45}")
    ran = run("plan", tmp_path / "out", "--costs", costs, "-c", start, "--workers", 1, *SMALL)
    assert yaml.safe_load((ran.folder / "cluster.yaml").read_text())["slo"] == {"ttft_ms": 600, "itl_ms": 45}
    assert figures(ran)["limits"] == {"ttft_ms": 600, "itl_ms": 45, "itl_statistic": "mean"}


def test_a_trace_is_planned_for_at_its_own_rate(costs, tmp_path):
    rows = [{"timestamp": 250 * n, "input_length": 600, "output_length": 3, "hash_ids": [7]} for n in range(41)]
    flags = ["--costs", costs, "--trace", write_jsonl(tmp_path / "trace.jsonl", rows), "--time_scale", 2]
    ran = run("plan", tmp_path / "out", *flags)
    (at_rate,) = figures(ran)["at_rate"]
    assert (figures(ran)["rate"], at_rate["name"]) == (2, "1 aggregated") and at_rate["cached_tokens"] >= 40 * 512


def test_named_splits_are_compared_and_a_rate_out_of_reach_is_said_to_be(costs, fixed, tmp_path):
    splits = "agg,agg:max_num_tokens=16:max_batch_size=4"
    ran = run("plan", tmp_path / "out", "--costs", costs, "--splits", splits, "--rate", 50, *fixed, *SMALL, *STEADY)
    whole, chunked = figures(ran)["layouts"]
    assert ran.code == 1 and chunked["goodput"] > whole["goodput"]
    assert "None of these layouts reaches 50 requests/s" in ran.printed and "Recommended" not in ran.printed
    assert "short of the 50 requests/s" in (ran.folder / "cluster.yaml").read_text()
    assert yaml.safe_load((ran.folder / "cluster.yaml").read_text())["max_num_tokens"] == 16


def test_limits_that_nothing_meets_give_no_file(costs, tmp_path):
    ran = run("plan", tmp_path / "out", "--costs", costs, "--rate", 1, "--simulated_workers", 2, *SMALL, "--itl_ms", 5)
    assert (
        ran.code == 1
        and "None of these layouts meets the limits" in ran.printed
        and "median ITL of 11.6 ms" in ran.printed
    )
    assert figures(ran)["recommended"] is None and not (ran.folder / "cluster.yaml").exists()


def test_many_workers_get_ray_and_enough_routers(tiny, fixed, tmp_path):
    costs = write_costs(tmp_path / "costs.json", round_costs(tiny, cores=2, router=Work(token=1e-4)))
    ran = run(
        "plan", tmp_path / "out", "--costs", costs, "--workers", 1000, "--simulated_workers", 2, *fixed, *SMALL, *STEADY
    )
    needs, config = figures(ran)["needs"], read_cluster_file(ran.folder / "cluster.yaml", set())
    assert needs["router_cores"] > needs["rate"] * 8 * 1e-4 and needs["machines"] == 500
    assert (config.launcher, config.ray.address) == ("ray", "auto")
    assert config.ray.router_replicas == needs["routers"] > needs["router_cores"] > 1
    assert [group.launched for group in config.groups.values()] == [500, 500]


def test_an_estimate_says_so_everywhere_and_stays_under_the_data_sheet(llama, tmp_path):
    flags = ["--gpu", "nvidia h100", "--model", llama, "--workers", 1, "--output_tokens", 4, "--requests", 200]
    ran = run("plan", tmp_path / "out", *flags, "--ttft_ms", 200, "--precision", 0.5)
    assert "ESTIMATE" in ran.printed and "ESTIMATE" in (ran.folder / "cluster.yaml").read_text()
    assert figures(ran)["costs"]["source"] == "estimate"
    one, two = (open_deployment({"model": str(llama), "tensor_parallel_size": ranks}, "H100") for ranks in (1, 2))
    card, weights = CARDS["H100"], 7.5e9
    assert 0.6 < 2 * weights / (1e9 * card.memory_gb_per_second) / one.costs.steps.as_costs().seconds(0, 1, 0, 0) < 0.8
    assert 0.4 < 2 * weights * 2048 / (1e12 * card.teraflops) / one.costs.steps.as_costs().seconds(2048, 0, 0, 0) < 0.6
    assert 1 < one.costs.steps.as_costs().seconds(0, 1, 0, 0) / two.costs.steps.as_costs().seconds(0, 1, 0, 0) < 2
    engine = one.layout(1, 1).engines[Role.GENERATION]
    assert engine.max_num_tokens == 2048 and 50 < engine.num_blocks * 32 * 128 * 1024 / 2**30 < 79 - 15


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--rate 1", "give either --costs"),
        ("--costs COSTS --gpu H100 --rate 1", "give either --costs"),
        ("--costs COSTS", "give the --rate"),
        ("--costs COSTS --rate nan", "not a number"),
        ("--costs COSTS --splits 1x1 --workers 2", "give --splits or --workers, not both"),
        ("--costs COSTS --rate 1 --skip 3", "--skip needs --trace"),
        ("--costs COSTS --rate 1 --input_tokens 20000", "a worker's limit is 16,384"),
        ("--costs COSTS --rate 1 --model LLAMA", "has another config"),
        ("--costs COSTS --splits 1x1:num_threads=4", "num_threads is 4, and the step costs are for 1"),
        ("--costs COSTS --splits 1xpp2", "pipeline"),
        ("--costs COSTS --workers 1 --requests 2 --output_tokens 1", "give more --requests"),
        ("--costs COSTS --rate 1e6 --simulated_workers 2 --requests 30 --output_tokens 2", "several clusters"),
        ("--gpu H100 --model LLAMA --splits tp2xtp2", "give --tp_size 2"),
        ("--gpu H100 --model LLAMA --splits 1x1 --tp_size 4", "workers of 4 ranks, but layout 1x1 gives each 1; a"),
        ("--gpu H100 --model LLAMA --splits agg -tp 4", "must name its ranks, as agg-tp4 and tp4xtp4 do"),
        ("--gpu H100 --model LLAMA --splits tp2xtp4 --tp_size 4", "roles that differ in ranks are not modelled"),
        ("--gpu H100 --model LLAMA --rate 1 --tp_size 64", "the model has only 32 attention heads"),
        ("--costs COSTS --rate 1 --tp_size 2", "--tp_size gives each worker 2 rank(s), but the step costs were meas"),
        ("--costs COSTS --splits 1x1 --tp_size 2", "--step_costs --set tensor_parallel_size=2"),
        ("--costs COSTS --splits tp2xtp2", "layout tp2xtp2 gives each worker 2 rank(s), but the step costs were"),
        ("--gpu H100 --model LLAMA --rate 1 --tp_size 2 --set tp_size=64", "tensor_parallel_size is 64"),
        ("--costs COSTS --rate 1 --tp_size 64", "attention heads"),
        ("--costs COSTS --rate 1 --set num_threads=4", "num_threads is 4, and the step costs are for 1"),
        ("--gpu H10 --rate 1", "did you mean 'h100'"),
        ("--gpu H100 --rate 1", "needs a model"),
    ],
)
def test_refusals(costs, llama, tmp_path, flags, problem):
    words = [{"COSTS": costs, "LLAMA": llama}.get(word, word) for word in flags.split()]
    assert problem in refusal("plan", tmp_path / "out", *words)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"version": 2}, "has version 2, not 1"),
        ({"request_seconds": float("nan")}, "request_seconds"),
        ({"transfer_bytes_per_second": 0}, "transfer_bytes_per_second"),
        (
            {"steps": {"prefill": [[2, 1], [1, 1]], "decode": [[1, 1], [2, 1]], "pair_seconds": 0, "key_seconds": 0}},
            "rise",
        ),
    ],
)
def test_a_spoiled_file_of_costs_is_refused(tiny, tmp_path, changes, problem):
    costs = write_costs(tmp_path / "costs.json", round_costs(tiny), **changes)
    assert problem in refusal("plan", tmp_path / "out", "--costs", costs, "--rate", 1)


def test_step_costs_need_a_file_and_take_no_workload(tmp_path):
    assert "give -c FILE" in refusal("bench", tmp_path, "--step_costs")
    assert "leave out --url" in refusal("bench", tmp_path, "--step_costs", "--url", "localhost:1")
