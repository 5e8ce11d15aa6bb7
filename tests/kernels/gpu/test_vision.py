"""Vision towers, multi-axis RoPE and attention within an image, on the Triton back end."""

import pytest
import torch

from baton.engine.engine import Engine
from baton.kernels.gpu import matmul
from baton.kernels.reference.backend import ReferenceKernels
from baton.protocol.request import ImageCrop, Request, Sampling
from tests.kernels.gpu.devices import CheckedKernels
from tests.support.in_process import engine_settings, load_executor
from tests.support.tiny_model import NUM_TOKENS, some_tokens
from tests.support.vision_models import picture, write_vision_model


def logits_after_an_image(folder, kernels, warms_up=False, **limits):
    limits |= {"num_blocks": 64, "max_seq_len": 64, "max_batch_size": 1}
    executor = load_executor(folder, kernels, **limits)
    if warms_up:
        for program in (executor.forward, *executor.runner.tower_of(0).passes):
            program.tiles.dropped = set(matmul.tiles_for(program.dtype)[1:])  # to save time
        executor.warm_up()
    rows, columns = (2, 3) if executor.vision.rope_axes else (6, 6)
    pixels = picture(*(executor.vision.token_side * count for count in (columns, rows))).tobytes()
    prompt, crop = [*some_tokens(3), *[NUM_TOKENS] * rows * columns, 7, 8], ImageCrop("a", 3, rows, columns, 100)
    engine = Engine(engine_settings(folder, **limits), executor, None)
    engine.images.on_missing = lambda state: engine.images.give_pixels(state, pixels)
    engine.add(Request("r", prompt, Sampling(2, ignore_eos=True, generation_logits=True), images=(crop,)))
    while engine.req_states:
        engine.admit(0)
        chunks = engine.plan()
        engine.apply(chunks, executor.run(chunks))
    data = b"".join(outcome.logits for outcome in engine.take_outcomes())
    return torch.frombuffer(bytearray(data), dtype=torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("gemma3", "float32", 1e-4), ("qwen3_5", "bfloat16", 0.05)])
def test_close_to_the_reference_and_the_same_in_any_slices(device, tmp_path, name, dtype, tolerance):
    folder = write_vision_model(tmp_path, name, dtype=dtype)
    expected = logits_after_an_image(folder, ReferenceKernels(device.place), max_num_tokens=100)
    whole = logits_after_an_image(folder, CheckedKernels(device, dtype), max_num_tokens=100)
    assert (whole - expected).norm() < tolerance * expected.norm()
    has_graphs = name == "qwen3_5"  # whose decode then reads its positions from a graph's fixed batch
    kernels = CheckedKernels(device, dtype, (2,) * has_graphs)
    assert torch.equal(whole, logits_after_an_image(folder, kernels, has_graphs, max_num_tokens=37))
