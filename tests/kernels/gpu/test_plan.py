"""How a launcher shares out GPUs, on made-up machines."""

import msgspec
import pytest
import torch

from baton.config import gpus
from baton.config.gpus import Gpu
from baton.config.plan import make_plan
from baton.config.schema import ClusterConfig, WorkerConfig, validate
from baton.errors import SetupError
from baton.gpu_check.engines import LLAMA_8B, settings_for
from baton.host import Host
from baton.kernels.gpu.attention import TILE_FIELDS, AttentionTile
from baton.kernels.gpu.batch import BatchLayout
from baton.kernels.interface import TokenSpan
from baton.models.config import read_model_config
from baton.models.parts import divide
from baton.worker.settings import WorkerSettings

GIB = 1 << 30
TWO = [Gpu(0, "H100", 79 * GIB), Gpu(1, "H100", 79 * GIB)]


@pytest.fixture
def plan(tmp_path, monkeypatch):
    settings_for(tmp_path, LLAMA_8B, "bfloat16")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def make(cards, **keys):
        monkeypatch.setattr(gpus, "find_gpus", lambda: cards)
        config = validate(ClusterConfig, {"model": "m", **keys}, "file", set())
        return make_plan(config, tmp_path, Host(8, 100 * GIB), set())

    return make


def engines(made):
    return [worker.settings.engine for worker in made.launched]


@pytest.mark.parametrize(
    ("cards", "keys", "expected"),
    [
        ([], {}, [None, None]),
        (TWO, {}, [0, 1]),
        (TWO[:1], {"device": "CUDA"}, [0, 0]),
        (TWO, {"device": "cpu"}, [None, None]),
        (TWO, {"context_servers": {"num_instances": 3}}, [0, 1, 0, 1]),
        (TWO, {"generation_servers": {"gpus": 0}}, [1, 0]),
        (TWO, {"gpus": [1]}, [1, 1]),
        (TWO, {"context_servers": {"device": "cpu"}}, [None, 0]),
        ([Gpu(0, "H100", 20 * GIB), TWO[1]], {"context_servers": {"num_instances": 0}}, [1]),
        ([Gpu(0, problem="too old"), TWO[1]], {}, [1, 1]),
    ],
)
def test_who_gets_which_gpu(plan, cards, keys, expected):
    made = plan(cards, **keys)
    assert [engine.device.gpu for engine in engines(made)] == expected
    settings = made.launched[0].settings
    assert msgspec.json.decode(msgspec.json.encode(settings), type=WorkerSettings) == settings


def test_pools_take_their_fraction_of_what_the_weights_leave(plan):
    def pools(cards, **keys):
        return [engine.num_blocks * (4 << 20) / GIB for engine in engines(plan(cards, **keys))]

    alone, shared = pools(TWO), pools(TWO[:1])
    assert all(0.9 * (79 - 15 - 3) < pool < 0.9 * (79 - 15 - 1) for pool in alone)
    assert 0.9 * (79 - 2 * 18) < sum(shared) < 0.9 * (79 - 2 * 16)
    assert pools(TWO, kv_cache_config={"free_gpu_memory_fraction": 0.3})[0] == pytest.approx(alone[0] / 3, abs=0.01)


@pytest.mark.parametrize(
    ("keys", "sizes"),
    [
        ({"max_batch_size": 20}, (1, 2, 4, 8, 16, 20)),
        ({"cuda_graph_config": {"max_batch_size": 6}}, (1, 2, 4, 6)),
        ({"cuda_graph_config": {"batch_sizes": [3000, 1], "enable_padding": True}}, (1, 64)),
        ({"cuda_graph_config": None}, ()),
        ({"generation_servers": {"cuda_graph_config": None}, "cuda_graph_config": {"batch_sizes": [2]}}, ()),
        ({"use_cuda_graph": False}, ()),
        ({"kernels": "reference"}, ()),
    ],
)
def test_graph_sizes(plan, keys, sizes):
    assert engines(plan(TWO, **keys))[1].device.graph_sizes == sizes


@pytest.mark.parametrize(
    ("cards", "keys", "message"),
    [
        ([], {"device": "cuda"}, "no NVIDIA driver.*device: cpu"),
        ([Gpu(0, problem="torch was built without CUDA")], {"gpus": [0]}, "built without CUDA"),
        (TWO, {"gpus": [2]}, "gpus lists 2, but the visible GPUs are 0 to 1"),
        (TWO, {"gpus": [-1]}, "gpus.0 should be greater"),
        (TWO, {"device": "tpu"}, "device should be 'auto', 'cpu' or 'cuda'"),
        (TWO, {"cuda_graph_config": {"batch_sizes": [0]}}, "batch_sizes.0 should be greater"),
        ([Gpu(0, "L4", 22 * GIB)], {}, r"too little memory on GPU 0 \(L4\): 2 worker"),
    ],
)
def test_refusals(plan, cards, keys, message):
    with pytest.raises(SetupError, match=message):
        plan(cards, **keys)


@pytest.mark.parametrize("tokens", [1, 9, 16, 17, 22, 65, 66])
def test_ranks_with_uneven_heads_or_other_tiles_agree_on_a_graph(tokens):
    spans = [TokenSpan([0] * tokens, 300, range(20), 1), TokenSpan([0], 7, [0], 1)]
    whole, split = AttentionTile(64, 4, 2), AttentionTile(64, 4, 5, is_split=True)
    layouts = [BatchLayout(spans, shapes, heads) for heads in (1, 3, 4, 7) for shapes in ([whole, split], [whole])]
    assert {layout.suits_a_graph for layout in layouts} == {tokens <= 65}
    for layout in layouts if tokens <= 65 else ():  # a graph has one kind of tile, which must cover every row
        words = torch.from_numpy(layout.padded(72)[0])
        (tiles,) = layout.graph_batch(72, words, 2).tiles.values()
        assert tiles.view(-1, TILE_FIELDS)[:, 1].sum() == tokens + 1


def test_notes(plan):
    assert "GPU 0 is not used: too old" in plan([Gpu(0, problem="too old")]).notes
    assert "these keys have no effect: cuda_graph_config" in plan([], cuda_graph_config=None).notes
    assert any("different kinds" in note for note in plan([TWO[0], Gpu(1, "A100", 79 * GIB)]).notes)


def test_the_probe_says_why_it_finds_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (found,) = gpus.probe_gpus()
    assert "without CUDA" in found.problem or "finds no GPU" in found.problem


def test_a_ranks_memory_allows_for_attentions_splits_of_its_own_heads(tmp_path, plan):
    worker, model = WorkerConfig(max_batch_size=8, max_num_tokens=64), read_model_config(tmp_path)
    whole, half = (gpus.overhead_bytes(worker, model, divide(model, ranks)[0]) for ranks in (1, 2))
    assert whole - half == 64 << 20  # of 16 heads of 128 floats, in 4,096 slots, twice
