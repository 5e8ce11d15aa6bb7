"""Every prepared pass is checked and tuned, and tile choices last from one start to the next."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from filelock import FileLock, Timeout

from baton.cluster.supervisor import restart_seconds
from baton.errors import SetupError
from baton.kernels.gpu import disk_cache, matmul, precompile
from baton.kernels.gpu.backend import TritonKernels
from baton.kernels.interface import TokenSpan
from baton.kernels.reference.backend import ReferenceKernels
from baton.kv_cache.layout import KVLayout
from baton.kv_cache.spec import attention_spec
from baton.runner.settings import DeviceSettings, SpeculationSettings
from tests.kernels.gpu.devices import CheckedKernels
from tests.kernels.gpu.test_model import spoil
from tests.support.in_process import engine_settings, load_executor
from tests.support.prediction import write_predicting
from tests.support.tiny_encoders import write_encoder
from tests.support.tiny_model import noise
from tests.support.vision_models import write_vision_model

FIRST, SECOND = matmul.tiles_for(torch.float32)[:2]


class Listing(ReferenceKernels):
    def __init__(self):
        super().__init__()
        self.prepared, self.warmed_up = [], []

    def prepare(self, *args):
        self.prepared.append(super().prepare(*args))
        return self.prepared[-1]

    def warm_up(self, forward, *_):
        self.warmed_up.append(forward)


@pytest.mark.parametrize("part", ["Eagle3", "DraftTarget", "MTP", "tower", "encoder"])
def test_every_prepared_pass_is_warmed_up(deep, drafters, tmp_path, part):
    writers = {
        "MTP": lambda: write_predicting(tmp_path, "deepseek_v3"),
        "tower": lambda: write_vision_model(tmp_path, "gemma3"),
        "encoder": lambda: write_encoder(tmp_path),
    }
    drafts = (
        None if part in ("tower", "encoder") else SpeculationSettings(part, 2, drafters.get(part, ""), adapts=False)
    )
    load_executor(writers.get(part, lambda: deep)(), kernels := Listing(), speculation=drafts).warm_up()
    assert kernels.prepared and set(map(id, kernels.warmed_up)) == set(map(id, kernels.prepared))


@pytest.mark.slow
@pytest.mark.parametrize("head", ["Eagle3", "MTP"])
def test_a_head_passes_its_check_unless_a_kernel_is_wrong(device, deep, drafters, tmp_path, monkeypatch, head):
    folder = write_predicting(tmp_path, "deepseek_v3") if head == "MTP" else deep
    drafts = SpeculationSettings(head, 2, drafters.get(head, ""), adapts=False)
    limits = {"num_blocks": 8, "max_seq_len": 20, "max_batch_size": 2, "max_num_tokens": 16}
    drafter = load_executor(folder, CheckedKernels(device, "bfloat16"), speculation=drafts, **limits).speculator.drafter
    for program in (drafter._project, drafter._forward):
        program.tiles.dropped = set(matmul.tiles_for(torch.bfloat16)[1:])  # to save time
    drafter.warm_up(False)
    spoil(device, monkeypatch, matmul.product, lambda *_: True, lambda args: args[3].zero_())
    with pytest.raises(SetupError, match="linear disagrees with the reference"):
        drafter.warm_up(False)


class Start:
    """A worker's start, on one product behind a collective. The times are made up, and the second tile wins."""

    def __init__(self, device, monkeypatch, outputs=16):
        self.timed = self.collectives = 0
        monkeypatch.setattr(device, "can_time", True)
        monkeypatch.setattr(device, "can_compile", True)
        monkeypatch.setattr(device, "seconds", self._seconds)
        self.kernels = TritonKernels(device, "float32")
        self.program = self.prepare(outputs)
        cache = self.kernels.allocate_cache(KVLayout((attention_spec(1, 4),), 16, "float32"), 1)
        self.kernels.warm_up(self.program, cache, 0)
        self.chosen = set(self.program.tiles.chosen.values())

    def prepare(self, outputs):
        matrix = self.kernels.pack(noise(outputs, 16))
        return self.kernels.prepare(lambda ops: ops.linear(ops.relay(None, 16, self._gather), matrix), 20, 20)

    def _seconds(self, work):
        self.timed += 1
        return work.args[-1] != SECOND

    def _gather(self, _, rows):
        self.collectives += 1
        rows.fill_(1)


@pytest.fixture
def start(device, monkeypatch, tmp_path):
    monkeypatch.setattr(disk_cache, "cache_folder", lambda: tmp_path / "cache")
    return lambda **changes: Start(device, monkeypatch, **changes)


def test_a_second_start_times_nothing_and_neither_calls_a_collective(start):
    cold, warm = start(), start()
    assert cold.timed and not warm.timed and cold.chosen == warm.chosen == {SECOND}
    assert len(warm.program.tiles.chosen) == len(cold.program.tiles.chosen) == 2
    assert cold.collectives == warm.collectives == 0
    warm.program([TokenSpan([0], 0, [0], 0)])
    assert warm.collectives == 1


def test_choices_are_not_shared_between_shapes_cards_or_versions(start, device, monkeypatch):
    start()
    assert start(outputs=32).timed
    for owner, name in (device, "name"), (device, "family"), (torch, "__version__"):
        monkeypatch.setattr(owner, name, "another")
        assert start().timed


def test_a_damaged_file_of_choices_only_costs_time(start, tmp_path):
    start()
    (path,) = tmp_path.glob("cache/gpu-v1/tiles/*")
    good = json.loads(path.read_text())
    for damaged in "{", [], good | {"version": 0}, good | {"tiles": {"16": "Tile()"}}, good | {"tiles": {"16": []}}:
        path.write_text(damaged if damaged == "{" else json.dumps(damaged))
        assert start().timed and json.loads(path.read_text()) == good


def test_a_cache_that_cannot_be_written_only_costs_time(start, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert start().chosen == {SECOND} and "cannot keep tile choices" in caplog.text


@pytest.mark.parametrize("fault", ["bits", "compiler"])
def test_a_stored_tile_that_fails_this_starts_check_is_not_used(start, device, monkeypatch, fault):
    def fail(args):
        if fault == "compiler":
            raise RuntimeError("PassManager::run failed")
        args[3].add_(1)

    start()
    spoil(device, monkeypatch, matmul.product, lambda args, _: args[-3:] == SECOND[:3], fail)
    assert start().chosen == {FIRST}


def test_new_weights_are_checked_and_tuned_only_if_they_need_other_kernels(start, device, monkeypatch):
    first = start()
    kernels, tuning, launches = first.kernels, first.kernels.tuning_of(first.program), device.launches
    kernels.retune(first.prepare(16), tuning)
    assert device.launches == launches
    timed = first.timed
    kernels.retune(first.prepare(32), tuning)
    assert first.timed > timed
    spoil(device, monkeypatch, matmul.product, lambda *_: True, lambda args: args[3].zero_())
    with pytest.raises(SetupError, match="linear disagrees with the reference"):
        kernels.retune(first.prepare(48), tuning)


def test_a_worker_waits_for_another_but_not_for_ever(start, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(disk_cache, "_BRIEF_WAIT_SECONDS", 0)
    monkeypatch.setattr(disk_cache, "_LONGEST_WAIT_SECONDS", 0)
    with disk_cache.taking_turns("compiling"):
        (path,) = tmp_path.glob("cache/gpu-v1/locks/*")
        with pytest.raises(Timeout):
            FileLock(path).acquire(0)
        with ThreadPoolExecutor(1) as other:
            other.submit(disk_cache.taking_turns("compiling")(lambda: None)).result()
    assert caplog.text.count("waiting for another worker, which is compiling") == 1


def test_a_restart_has_time_to_compile_though_the_first_start_was_quick():
    assert restart_seconds(engine_settings(), 5) < 600 < restart_seconds(engine_settings(device=DeviceSettings(0)), 5)


def test_a_long_compile_is_logged(monkeypatch, caplog):
    caplog.set_level("INFO", "baton")
    monkeypatch.setattr(precompile, "wait", lambda left, _: mock.Mock(not_done=left[1:]))
    precompile._wait_and_report([1, 2, 3], 2)
    assert "compiling 3 kernels on 2 thread(s)" in caplog.text and "compiled 2 of 3 kernels" in caplog.text


def test_the_watchdog_sees_progress_while_a_pass_is_set_up_but_not_for_ever(device, monkeypatch):
    kernels = TritonKernels(device, "float16")
    with kernels._setting_up():
        assert kernels.progress < kernels.progress
    assert kernels.progress == kernels.progress
    monkeypatch.setattr("baton.kernels.gpu.backend._LONGEST_SET_UP_SECONDS", 0)
    with kernels._setting_up():
        assert kernels.progress == kernels.progress
