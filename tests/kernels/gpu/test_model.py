"""Whole tiny models on the Triton back end: accuracy, graphs, waits, and the check at start-up."""

import hashlib
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from triton.runtime.build import compile_module_from_src
from triton.runtime.errors import OutOfResources

from baton.engine.processors import LogitsProcessor
from baton.errors import SetupError
from baton.gpu_check.engines import TINY, Driven, load, settings_for
from baton.kernels.gpu import attention, matmul, sampling, self_check
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.gpu.ops import norms, rope
from baton.kernels.interface import NUMERICS_VERSION, TokenSpan
from baton.kernels.reference.backend import ReferenceKernels
from baton.protocol.request import Request, Sampling
from baton.runner.model_runner import open_kernels
from baton.runner.settings import DeviceSettings
from tests.kernels.gpu.devices import CheckedKernels
from tests.support.in_process import engine_settings, last_logits, load_executor
from tests.support.tiny_model import FAMILIES, some_tokens, write_tiny_model

LIMITS = {"num_blocks": 8, "max_seq_len": 20, "max_batch_size": 4, "max_num_tokens": 16}


def smallest(device, folder, graph_sizes=(), pads=True):
    settings = settings_for(folder, TINY, "bfloat16", **LIMITS)
    return settings, load(settings, CheckedKernels(device, "bfloat16", graph_sizes, pads), device.place)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({}, 0.02),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ({**FAMILIES["gemma3"], "dtype": "float32"}, 1e-5),
                ({**FAMILIES["qwen2"], "dtype": "float16"}, 0.003),
                ({**FAMILIES["mistral"], "kv_dtype": "float32"}, 0.02),
            ]
        ),
    ],
)
def test_a_model_is_close_to_the_reference_and_the_same_in_chunks(device, tmp_path, changes, tolerance):
    folder, tokens = write_tiny_model(tmp_path, **changes), some_tokens(45)
    keys = {key: changes[key] for key in changes.keys() & {"kv_dtype"}}
    runner = load_executor(folder, CheckedKernels(device, changes.get("dtype", "bfloat16")), **keys)
    whole = last_logits(runner, tokens).cpu()
    expected = last_logits(load_executor(folder, ReferenceKernels(), **keys), tokens)
    assert (whole - expected).norm() < tolerance * expected.norm()
    assert torch.equal(last_logits(runner, tokens, chunk=44).cpu(), whole)


def test_the_order_of_operations_has_not_changed(device, tmp_path):
    """A change here is a change to users' answers on a card: raise NUMERICS_VERSION with it."""
    if device.place.type != "cpu":
        pytest.skip("the hash is of the interpreter's bits")
    shape = {"hidden_size": 32, "intermediate_size": 1024, "num_attention_heads": 1, "num_key_value_heads": 1}
    runner = load_executor(write_tiny_model(tmp_path, num_hidden_layers=1, **shape), TritonKernels(device, "bfloat16"))
    logits = runner.forward([TokenSpan(some_tokens(270), 0, range(9), 20)])
    assert hashlib.sha256(logits.numpy().tobytes()).hexdigest()[:16] == {1: "a0fea981f20ea503"}[NUMERICS_VERSION]


def test_tuning_runs_each_tile_and_keeps_the_one_reported_fastest(device, tmp_path, monkeypatch):
    """The launches are real, and the times are made up."""
    program, tiles = smallest(device, tmp_path)[1].forward, matmul.tiles_for(torch.bfloat16)
    program.tiles.dropped = set(tiles[3:])

    def seconds(work):
        assert work().isfinite().all()
        return {tiles[3]: 0, tiles[2]: 1}.get(work.args[-1], 2)

    monkeypatch.setattr(device, "seconds", seconds)
    program.tune()
    chosen = {
        program.tiles.for_product(matrix, program.dtype, how, 3) for matrix, how, _ in program.survey.products.values()
    }
    assert chosen == {tiles[2]}


def test_a_padded_replay_equals_plain_launches_and_writes_nothing_else(device, tmp_path):
    _, runner = smallest(device, tmp_path)
    program, pool = runner.forward, runner.cache.data.zero_()
    steps = [
        [TokenSpan([1], 0, [3], 1), TokenSpan([2], 0, [5], 1), TokenSpan([3], 0, [6], 1)],
        [TokenSpan([4, 5], 1, [5], 2), TokenSpan([6], 1, [3], 0)],  # a draft to verify, and a chunk that draws nothing
        [TokenSpan([7], 3, [5], 1)],
    ]
    expected, written = [program(spans).clone() for spans in steps], pool.clone()
    pool.zero_()
    program.capture([4], pads=True)
    assert not pool.any()
    for spans, logits in zip(steps, expected, strict=True):
        assert torch.equal(program(spans), logits)
    assert program.replays == 3 and torch.equal(pool, written)
    program([TokenSpan([1] * 5, 0, [0], 1)])
    program.capture([4], pads=False)
    program(steps[0])
    assert program.replays == 3


def test_a_step_waits_for_the_card_only_after_its_last_launch(device, tmp_path, monkeypatch):
    driven, waits = Driven(*smallest(device, tmp_path)), []
    wait = device.wait
    monkeypatch.setattr(device, "wait", lambda: (waits.append(device.launches), wait()))
    params = Sampling(1, 1.0, logprobs=1, repetition_penalty=1.2, min_tokens=1, logit_bias=((3, 1.0),))
    driven.engine.add(Request("long", [1] * 17, params))
    driven.engine.add(Request("scored", [2, 3], replace(params, prompt_logprobs=1)))
    for _ in range(2):  # the first draws nothing, and must wait all the same: its blocks may be offered
        waits.clear()
        driven.step()
        assert set(waits) == {device.launches}
    assert len(driven.tokens) == 2


def spoil(device, monkeypatch, kernel, where, how):
    """Lets `how(args)` run after each launch of `kernel` for which `where(args, options)`."""
    run = device._run

    def spoiled(launched, grid, args, options):
        run(launched, grid, args, options)
        if launched is kernel and where(args, options):
            how(args)

    monkeypatch.setattr(device, "_run", spoiled)


def last_bit_of(index):
    return lambda args: args[index].view(torch.int16).view(-1)[:1].bitwise_xor_(1)


def too_large(args):
    raise OutOfResources(2, 1, "shared memory")


def test_tiles_that_differ_or_do_not_fit_are_dropped(device, tmp_path, monkeypatch, caplog):
    _, runner = smallest(device, tmp_path, [2])
    before, products = last_logits(runner, [1, 2, 3]), matmul.tiles_for(torch.bfloat16)
    runner.forward.tiles.dropped = set(products[3:])  # to save time
    spoil(device, monkeypatch, matmul.product, lambda args, _: args[-3:] == products[1][:3], last_bit_of(3))
    spoil(
        device,
        monkeypatch,
        attention.attend,
        lambda args, options: options["num_stages"] == 5 and args[6] is None,
        too_large,
    )
    spoil(device, monkeypatch, attention.merge_splits, lambda *_: True, last_bit_of(3))
    runner.warm_up()
    assert runner.forward.tiles.dropped == {products[1], *products[3:], *attention.tiles_for(runner.layout)[1:]}
    assert caplog.text.count("gives other bits") == 2
    replays = runner.forward.replays
    assert torch.equal(last_logits(runner, [1, 2, 3], chunk=2), before)
    assert runner.forward.replays == replays + 2


@pytest.mark.parametrize(
    ("kernel", "output", "named"),
    [
        (norms.add_and_norm, 5, "rms_norm"),
        (matmul.product, 3, "linear"),
        (rope.rotate_and_store, 8, "the KV cache"),
        (attention.attend, 5, "attend"),
        (sampling.choose, 4, "sampling"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_worker_refuses_to_serve_with_a_wrong_kernel(device, tmp_path, monkeypatch, kernel, output, named):
    _, runner = smallest(device, tmp_path)
    runner.forward.tiles.dropped = set(matmul.tiles_for(torch.bfloat16)[1:])
    if named == "sampling":
        monkeypatch.setattr(self_check, "check_operations", lambda *_: None)
    spoil(device, monkeypatch, kernel, lambda *_: True, lambda args: args[output].zero_())
    with pytest.raises(SetupError, match=f"{named} disagrees with the reference; set `kernels: reference`"):
        runner.warm_up()


@pytest.mark.parametrize("gpu", [None, 0])
def test_the_reference_kernels_can_be_selected(tiny, gpu):
    kernels = open_kernels(engine_settings(tiny, device=DeviceSettings(gpu, uses_reference=True)), 1)
    runner = load_executor(tiny, kernels)
    runner.warm_up()
    assert kernels.family == "reference" and last_logits(runner, [1, 2]).isfinite().all()


def test_a_worker_refuses_to_serve_if_a_replay_leaves_out_a_launch(device, tmp_path, monkeypatch):
    _, runner = smallest(device, tmp_path)
    program, capture = runner.forward, device.capture

    def lossy(work):
        with monkeypatch.context() as patch:
            patch.setattr(device, "_run", partial(all_but, rope.rotate_and_store, device._run))
            return capture(work)

    def all_but(lost, run, kernel, *rest):
        if kernel is not lost:
            run(kernel, *rest)

    monkeypatch.setattr(device, "capture", lossy)
    program.capture([1], pads=True)
    with pytest.raises(SetupError, match="a CUDA graph gives other bits"):
        self_check.check_graphs(program, runner.cache, 1)


def test_torchs_out_of_memory_error_is_turned_into_advice(device, tmp_path, monkeypatch):
    monkeypatch.setattr(CheckedKernels, "allocate_cache", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA")))
    with pytest.raises(SetupError, match="lower free_gpu_memory_fraction"):
        smallest(device, tmp_path)


@pytest.mark.parametrize(("cache", "named"), [("cache", "Python's headers"), ("file/cache", "file/cache")])
def test_a_box_that_cannot_compile_says_why(device, tmp_path, monkeypatch, cache, named):
    """On a card, the first launch builds Triton's C stub. Here that real build meets a failing compiler or cache."""
    _, runner = smallest(device, tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / cache))
    monkeypatch.setattr(device, "_run", lambda *_: compile_module_from_src("int unused;", "stub"))
    with pytest.raises(SetupError, match=f"{named}.*set `kernels: reference`"):
        runner.warm_up()


def test_processors_are_called_inside_torchs_guard_for_the_device_of_the_logits(device, tmp_path, monkeypatch):
    """The guard is a mock, since without a second card it has no effect to observe."""
    driven, calls = Driven(*smallest(device, tmp_path)), mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "device_of", calls.card)
    calls.process.return_value = None
    req_state = driven.engine.add(Request("steered", [1], Sampling(1)))
    req_state.processors = [LogitsProcessor("own", calls.process)]
    driven.step()
    assert [call[0] for call in calls.mock_calls] == ["card", "card().__enter__", "process", "card().__exit__"]
    assert calls.card.call_args.args[0].device == device.place


def test_each_attention_layer_queues_a_progress_mark(device, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "mark", marked := mock.Mock(wraps=device.mark))
    last_logits(smallest(device, tmp_path)[1], [1])
    assert marked.call_count == TINY["num_hidden_layers"]
