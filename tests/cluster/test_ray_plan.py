"""What the Ray launcher decides without Ray: its keys, what workers reserve, and how chunks are merged."""

import asyncio
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from baton.cli.common import launch, read_cluster_file
from baton.cli.disaggregated import read_file
from baton.cluster.on_ray import worker as actors
from baton.cluster.on_ray.demands import Node, make_demands
from baton.cluster.on_ray.driver import with_absolute_paths
from baton.cluster.on_ray.node_plan import plan_on_node
from baton.cluster.on_ray.router import MergingSend
from baton.config import gpus
from baton.config.plan import make_plan
from baton.config.schema import ClusterConfig, validate
from baton.config.summary import describe_plan
from baton.errors import SetupError
from baton.host import Host
from baton.protocol.sockets import NetworkSettings
from baton.runner.settings import ParallelSettings
from tests.support.servers import free_port_range

CONFIGS = Path(__file__).parents[2] / "configs"
HOST = Host(4, 64 << 30)


def outline_of(model, **keys):
    config = validate(ClusterConfig, {"model": str(model), "launcher": "Ray", **keys}, "file", set())
    return config, make_plan(config, model, HOST, set())


def asked(model, nodes, ranks=1, **keys):
    config, outline = outline_of(model, **keys)
    launched = [
        replace(w, settings=replace(w.settings, engine=replace(w.settings.engine, parallel=ParallelSettings(ranks))))
        for w in outline.launched
    ]
    return [(d.threads, d.cpus, d.gpus) for d in make_demands(config, replace(outline, launched=launched), nodes)]


THREE = {"context_servers": {"num_instances": 2}}


@pytest.mark.parametrize(
    ("nodes", "ranks", "keys", "expected"),
    [
        ([Node(8), Node(8)], 1, {}, [(8, 8, 0)] * 2),
        ([Node(8), Node(8)], 1, THREE, [(4, 4, 0)] * 3),
        ([Node(8), Node(0)], 2, {}, [(2, 4, 0)] * 2),
        ([Node(8)], 1, {"context_servers": {"num_threads": 6}}, [(6, 6, 0), (2, 2, 0)]),
        ([Node(2)], 1, THREE, [(1, 0.5, 0)] * 3),
        ([Node(2)], 4, {"num_threads": 2}, [(2, 1, 0)] * 2),
        ([Node(2)], 4, {"ray": {"oversubscribe": False}}, [(1, 4, 0)] * 2),
        ([Node(0)], 2, {"device": "cuda"}, [(1, 2, 2)] * 2),  # an autoscaler has yet to add its nodes
        ([Node(8), Node(8, 4)], 2, {}, [(1, 2, 2)] * 2),
        ([Node(8, 1)], 1, THREE, [(1, 1, 0.3333)] * 3),
        ([Node(8, 1)], 1, {"context_servers": {"device": "cpu"}}, [(7, 7, 0), (1, 1, 1)]),
        (
            [Node(8, 1, {"host": "1"}), Node(2, 0, {"host": "2"})],
            1,
            {"ray": {"generation_labels": {"host": 2}}},
            [(1, 1, 1), (2, 2, 0)],
        ),
    ],
)
def test_what_each_worker_reserves(tiny, nodes, ranks, keys, expected):
    assert asked(tiny, nodes, ranks, **keys) == expected


def test_a_worker_is_sized_on_its_node_and_agrees_with_the_other_group(tiny, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(gpus, "find_gpus", lambda: [gpus.Gpu(0, "card", 8 << 30)])
    keys = {"kv_cache_config": {"max_tokens": 10**9}, "context_servers": {"kv_cache_config": {"tokens_per_block": 16}}}
    config, outline = outline_of(tiny, **keys)
    demand = make_demands(config, outline, [Node(6)])[1]

    def settings(sharers=1, cards=0):
        (worker,) = plan_on_node(config, replace(demand, gpus=cards), HOST, "10.0.0.2", sharers).launched
        return worker.settings

    alone = settings()
    assert (alone.name, alone.host, alone.threads, alone.engine.device.gpu) == ("generation-0", "10.0.0.2", 3, None)
    assert alone.engine.tokens_per_block == 16
    assert settings(sharers=2).engine.num_blocks / alone.engine.num_blocks == pytest.approx(0.5, abs=0.02)
    whole, half = settings(cards=1).engine, settings(cards=0.5).engine
    assert whole.device.gpu == 0 and half.num_blocks / whole.num_blocks == pytest.approx(0.5, abs=0.01)


SPREAD = {"ray": {"address": "auto"}, "num_nodes": 2, "context_servers": {"num_instances": 0}}


@pytest.mark.parametrize(
    ("nodes", "keys", "expected"),
    [
        ([Node(8), Node(6)], {}, (3, 6, 0)),
        ([Node(8)], {}, (1, 2, 0)),  # it waits for a second node
        ([Node(8, 2), Node(8, 2)], {}, (1, 2, 2)),
        ([Node(8, 2)] * 3, {"generation_servers": {"num_instances": 2}}, (1, 2, 1)),
    ],
)
def test_a_worker_on_two_nodes_reserves_half_its_ranks_on_each(tiny, nodes, keys, expected):
    config, outline = outline_of(tiny, tp_size=2, pp_size=2, **SPREAD, **keys)
    assert "a Ray actor, tp2pp2 over 2 nodes" in describe_plan(outline)
    demand = make_demands(config, outline, nodes)[0]
    assert (demand.threads, demand.cpus, demand.gpus, demand.nodes, demand.leader_node) == (*expected, 2, 1)


def test_each_node_plans_for_its_own_ranks(tiny, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(gpus, "find_gpus", lambda: [gpus.Gpu(0, "card", 8 << 30)])

    def engine(nodes):
        config, outline = outline_of(tiny, tp_size=2, kv_cache_config={"max_tokens": 10**9}, **SPREAD | nodes)
        (demand,) = make_demands(config, outline, [Node(6, 1)] * 2)
        return plan_on_node(config, demand, HOST, "10.0.0.2", 1).launched[0].settings.engine

    spread, crowded = engine({}), engine({"num_nodes": 1})
    assert spread.uses_nccl and spread.device.graph_sizes and spread.nodes.address == "10.0.0.2"
    assert not crowded.uses_nccl and spread.num_blocks > 2 * crowded.num_blocks


def test_a_worker_on_a_crowded_node_sets_aside_its_weights_as_they_are_held(tiny):
    def blocks(**keys):
        cache = {"max_tokens": 10**9, "dtype": "float16"}
        config, outline = outline_of(tiny, kv_cache_config=cache, **keys)
        demand = make_demands(config, outline, [Node(6)])[1]
        return plan_on_node(config, demand, HOST, "10.0.0.2", 10**9).launched[0].settings.engine.num_blocks

    assert blocks(dtype="float32") == blocks(dtype="float16") == blocks(dtype="float16", quantization="q4_0")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"ray": {"adress": "auto"}}, "did you mean 'address'"),
        ({"ray": {"address": "ray://head:10001"}}, "ray.address should be local, auto, or"),
        ({"ray": {"address": "head"}}, "ray.address should be"),
        ({"ray": {"router_replicas": 0}}, "router_replicas"),
        ({"ray": {"direct_ingress_ports": "8000-8010"}}, "includes port"),
        ({"ray": {"direct_ingress_ports": "9000-9000", "router_replicas": 2}}, r"1 port\(s\) for 2 routers"),
        ({"generation_servers": {"gpus": [1]}}, "CUDA_VISIBLE_DEVICES"),
        ({"num_nodes": 2, "tp_size": 2}, "needs `launcher: ray` and the `ray.address` of a running Ray"),
        ({**SPREAD, "tp_size": 3}, "num_nodes is 2, which must divide .* generation_servers, that is 3"),
        ({**SPREAD, "tp_size": 2, "kv_cache_config": {"disk_cache_path": "kv"}}, "disk_cache_path does not go with"),
        ({"advertised_address": "10.0.0.1"}, "--node-ip-address"),
        ({"advertised_address": "0.0.0.0"}, "as others see it"),
        ({"advertised_address": "10.0.0.1:80"}, "no scheme or port"),
        ({"worker_ports": "9-1"}, "worker_ports should be a first and a last"),
        ({"worker_ports": "1-70000"}, "worker_ports should be a first and a last"),
        ({"worker_ports": 20000}, "worker_ports should be a first and a last"),
        ({"ucx_devices": "eth0; ls"}, "ucx_devices should name"),
    ],
)
def test_bad_keys_are_named(tiny, keys, named):
    with pytest.raises(SetupError, match=named):
        outline_of(tiny, **keys)


def test_a_drafters_folder_reaches_actors_in_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "draft").mkdir()

    def drafter(place):
        return {"speculative_config": {"decoding_type": "DraftTarget", "speculative_model_dir": place}}

    def places(**keys):
        config = with_absolute_paths(validate(ClusterConfig, {"model": "m", **keys}, "file", set()))
        return [group.over(config).speculative_config.speculative_model for group in config.groups.values()]

    assert places(**drafter("draft")) == [str(tmp_path / "draft")] * 2
    assert places(**drafter("hub/id"), generation_servers=drafter("draft")) == ["hub/id", str(tmp_path / "draft")]


def test_launch_is_refused():
    with pytest.raises(SetupError, match="--launch does not go with `launcher: ray`"):
        read_file(CONFIGS / "ray.yaml", set(), launch=True)


def test_an_address_where_no_ray_answers(tiny, monkeypatch):
    monkeypatch.setattr("os.environ", variables := {})  # the launcher sets Ray's
    config, _ = outline_of(tiny, port=0, ray={"address": f"127.0.0.1:{free_port_range(1)}"})
    with pytest.raises(SetupError, match="no Ray answers at"):
        launch(config, set(), 1)
    assert variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"  # or joining looks up a route to a public address


def test_the_two_host_examples(tiny):
    def plan(name):
        config = read_cluster_file(CONFIGS / "two-hosts" / name, set(), model=str(tiny))
        return make_plan(config, tiny, HOST, set())

    (context,) = plan("router.yaml").launched
    assert context.settings.host == "10.0.0.1"
    assert context.settings.network == NetworkSettings("10.0.0.1", (20000, 20019))
    assert [worker.settings.network.ports for worker in plan("ray.yaml").launched] == [(20000, 20019)] * 2


def test_chunks_that_wait_are_merged_and_none_is_held_back():
    async def run():
        sent, streams = [], set()

        async def send(message):
            sent.append((message.get("body"), message.get("more_body", False)))

        async def write(*chunks):
            for chunk in chunks:
                await merging({"type": "http.response.body", "body": chunk, "more_body": True})

        merging = MergingSend(send, streams)
        await write(b"a", b"b", b"c")
        assert sent == [(b"a", True)]
        while len(sent) < 2:  # with no further chunk to push them out
            await asyncio.sleep(0)
        await write(b"d")
        await merging({"type": "http.response.body", "body": b"e"})
        assert sent == [(b"a", True), (b"bc", True), (b"de", False)] and not streams

    asyncio.run(run())


def test_an_added_worker_whose_start_failed_or_that_lost_a_node_is_started_again(monkeypatch):
    outcomes, stopped = [SetupError("the disk is full"), None, None], []

    class Monitor:
        async def start(self, *orders):
            if problem := outcomes.pop(0):
                raise problem

        async def locate(self):
            return "its address"

        async def check_health(self):
            if self in lost:
                raise SetupError("added-0 has lost one of its nodes")

        async def stop(self):
            stopped.append(self)

    async def ask():
        assert await added.locate() is None
        await asyncio.sleep(0)
        return await added.locate()

    async def scenario():
        with pytest.raises(SetupError, match="the disk is full"):
            await ask()
        assert len(stopped) == 1 and len(outcomes) == 2
        clock.monotonic = lambda: actors.RETRY_SECONDS
        assert await ask() == "its address"
        lost.append(added._monitor)
        assert await ask() == "its address" and stopped[1:] == lost and not outcomes

    lost = []
    monkeypatch.setattr(actors, "_WorkerMonitor", Monitor)
    monkeypatch.setattr(actors, "time", clock := SimpleNamespace(monotonic=lambda: 0.0))
    added = actors.AddedWorker(None, None, 1, "", "added-0")
    asyncio.run(scenario())
