"""Each way to exchange tensors, between threads that stand for ranks."""

import itertools
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from baton.distributed.collectives import Collectives
from baton.distributed.groups import LinkBroken
from baton.distributed.links import open_links
from baton.distributed.mesh import Mesh
from baton.distributed.nccl import NcclGroup, interface_of, serve_store
from baton.distributed.rank import Rank
from baton.kernels.cpu.backend import CpuKernels
from baton.kernels.interface import TokenSpan
from baton.models.forward_context import read_rows
from baton.runner.plan import StepPlan
from baton.runner.settings import DeviceSettings, NodeSettings, ParallelSettings
from tests.support.families import write_family
from tests.support.in_process import engine_settings, span_after
from tests.support.tiny_model import noise, some_tokens

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="shared memory and affinity need Linux")
NODES = NodeSettings(3, "127.0.0.1", "ab" * 32)


def collectives_of(settings):
    links = open_links(settings.parallel, range(settings.parallel.ranks))
    return [Collectives(settings, rank, own) for rank, own in links.items()]


def together(work, *each):
    with ThreadPoolExecutor(len(each[0])) as threads:
        return list(threads.map(work, *each))


def gathering(collectives, threads, widths, index, inputs):
    """Returns a pass of three all-gathers. The middle one is of the logit rows alone, of which there may be none."""

    def forward(ops):
        whole = ops.relay(read_rows(ops, inputs), sum(widths), collectives.in_stage(widths))
        ops.relay(ops.keep_logit_rows(whole), len(widths), collectives.in_stage([1] * len(widths)))
        theirs = range(sum(widths) - sum(widths[: index + 1]), sum(widths) - sum(widths[:index]))
        return ops.relay(ops.take_columns(whole, theirs), sum(widths), collectives.in_stage(widths))

    return CpuKernels(threads).prepare(forward, 40, 40)


@pytest.mark.parametrize("has_memory", [pytest.param(True, marks=on_linux), False])
def test_uneven_columns_arrive_whole_through_many_passes(tiny, monkeypatch, has_memory):
    if not has_memory:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    widths, rng = [70, 3, 17], random.Random(0)
    ranks = collectives_of(engine_settings(tiny, parallel=ParallelSettings(3), max_num_tokens=40))
    passes = [(noise(rows := rng.choice([1, 1, 9, 40]), 90, seed=at), rng.choice([0, 1, rows])) for at in range(100)]

    def run(index, collectives):
        if not has_memory:  # so with it, a socket that was used would fail the test
            collectives.connect()
        inputs = torch.zeros(40, widths[index])
        forward = gathering(collectives, 1 + index, widths, index, inputs)
        for whole, logit_rows in passes:
            inputs[: len(whole)] = whole.split(widths, 1)[index]
            found = forward([TokenSpan([0] * len(whole), 0, [0], logit_rows)])
            assert torch.equal(found, torch.cat(whole.float().split(widths[::-1], 1)[::-1], 1))

    together(run, range(3), ranks)


@on_linux
def test_an_abort_ends_the_wait_for_a_rank_that_never_comes_and_no_result_gets_out(tiny):
    first, _ = collectives_of(engine_settings(tiny, parallel=ParallelSettings(2)))
    forward = gathering(first, 2, [4, 4], 0, torch.zeros(40, 4))
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(forward, [TokenSpan([0], 0, [0], 1)])
        first.abort()
        with pytest.raises(LinkBroken):
            first.collect([4, 4], running.result(), None)


@on_linux
@pytest.mark.parametrize(
    ("family", "parallel"),
    [("qwen2_moe", ParallelSettings(4, 1, 2)), ("deepseek_v3", ParallelSettings(2, 1, 2, attention_dp=True))],
)
def test_a_pass_is_one_compiled_call_however_its_ranks_divide_it(tmp_path, monkeypatch, family, parallel):
    monkeypatch.setattr("baton.kernels.cpu.recorder.ProgramRecorder.record_relay", None)
    settings = engine_settings(write_family(tmp_path, family), parallel=parallel)
    ranks = [Rank(settings, 1, rank, each) for rank, each in enumerate(collectives_of(settings))]
    span = span_after(ranks[0].layout, some_tokens(9), 0, 9)
    foreign = TokenSpan(span.tokens, 0, [], 1, is_foreign=True)
    spans = [[foreign if at and parallel.attention_dp else span] for at in range(len(ranks))]
    logits = together(lambda rank, own: rank.run_pass(own, None), ranks, spans)
    assert torch.cat(logits, 1).shape == (1, ranks[0].config.vocab_size) and all(each.std() > 0 for each in logits)


@on_linux
def test_each_rank_loads_and_computes_on_its_numa_node_and_leaves_its_caller_free(tiny, monkeypatch):
    allowed = os.sched_getaffinity(0)
    nodes, seen = {0: {min(allowed)}, 5: {max(allowed)}}, []
    monkeypatch.setattr("baton.distributed.rank.numa_cpus", lambda: nodes)
    for method in "_load_model", "encode":
        inner = getattr(Rank, method)
        monkeypatch.setattr(
            Rank, method, lambda *args, inner=inner: seen.append(os.sched_getaffinity(0)) or inner(*args)
        )
    monkeypatch.setattr(Collectives, "fence", lambda *_: None)
    settings = engine_settings(tiny, parallel=ParallelSettings(2), device=DeviceSettings(numa_nodes=(0, 5)))
    for rank, each in enumerate(collectives_of(settings)):
        Rank(settings, 1, rank, each).prepare_step(StepPlan())(None, None)
    assert seen == [nodes[0]] * 2 + [nodes[5]] * 2 and os.sched_getaffinity(0) == allowed


def assert_exchanges(join):
    """Three ranks gather and the first two pass tensors on. One tensor is larger than any socket's buffer."""
    tensors = [[noise(rows, 600, seed=rank).float() for rank in range(3)] for rows in (1, 1000)]

    def run(rank):
        group, pair = join(rank, (0, 1, 2)), rank < 2 and join(rank, (0, 1))
        for sent in tensors:
            group.all_gather(sent[rank], pieces := torch.zeros(3, *sent[0].shape))
            assert torch.equal(pieces, torch.stack(sent))
            group.gather(sent[rank], pieces := torch.zeros(0 if rank else 3, *sent[0].shape))
            assert rank or torch.equal(pieces, torch.stack(sent))
        for sent in itertools.chain(*tensors) if pair else ():
            if rank:
                pair.receive(received := torch.zeros_like(sent))
                assert torch.equal(received, sent)
            else:
                pair.send(sent)
        group.all_gather(torch.zeros(1, 1), torch.zeros(3, 1, 1))  # or the first might close with sends under way

    together(run, range(3))


def test_a_mesh_exchanges_and_notices_a_lost_piece():
    meshes = [Mesh(NODES, rank) for rank in range(3)]
    addresses = dict(enumerate(mesh.address for mesh in meshes))
    assert_exchanges(lambda rank, ranks: meshes[rank].join(addresses, ranks))
    meshes[0]._sent[1] += 1
    meshes[0].send(1, torch.zeros(4))
    with pytest.raises(LinkBroken, match="what rank 0 sent was lost"):
        meshes[1].receive(0, torch.zeros(4))


@on_linux
@pytest.mark.parametrize("nodes", [NodeSettings(), NODES], ids=["a file", "a port"])
def test_nccls_groups_meet_and_exchange_with_gloo_in_nccls_place(monkeypatch, nodes):
    """Gloo has the same methods, so this checks the store and the calls, and nothing of NCCL itself."""

    def gloo(store, rank, size, _):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return dist.ProcessGroupGloo(store, rank, size, options)

    gloo.Options = dist.ProcessGroupGloo._Options
    monkeypatch.setattr(dist, "ProcessGroupNCCL", gloo, raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with serve_store(nodes) as place:
        assert_exchanges(partial(NcclGroup, place, nodes))


def test_nccl_leaves_loopback_only_for_a_worker_that_spans_nodes(monkeypatch):
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"eth7": [SimpleNamespace(address="10.0.0.2")]})
    assert [interface_of(NodeSettings(count, "10.0.0.2")) for count in (1, 2)] == ["=lo", "=eth7"]
