"""How a host's cores are divided, and that kernel threads obey it."""

import os
import threading

import pytest

from baton import core_board
from baton.core_board import MAX_THREADS, Claim, CoreBoard, Kind, board_name, can_share_cores, divide_cores
from baton.engine.step_times import StepTimes
from baton.worker.step_pacer import StepPacer
from tests.engine.test_invariance import by_choice, each_alone, family_requests
from tests.engine.test_scheduling_order import COSTS
from tests.support.in_process import run_engine

IDLE, PREFILL = Claim(), Claim(Kind.FLEXIBLE)
on_linux = pytest.mark.skipif(not can_share_cores(), reason="needs Linux")


def decode(cores, load=0.5, **fields):
    return Claim(Kind.RESERVED, cores, load, **{"reserved_until": float("inf"), **fields})


@pytest.fixture
def clock(monkeypatch):
    moment = [core_board.now() + 1e6]  # so far ahead that no kernel sees a gate's time come
    monkeypatch.setattr(core_board, "now", lambda: moment[0])
    return moment


@pytest.fixture
def boards(tmp_path):
    return lambda cores, count=2: [CoreBoard(tmp_path, "board", cores) for _ in range(count)]


@pytest.mark.parametrize(
    ("claims", "cores", "threads"),
    [
        ([PREFILL, IDLE], 8, [8, MAX_THREADS]),
        ([IDLE, decode(2)], 8, [MAX_THREADS, 8]),
        ([PREFILL, decode(2)], 8, [6, 2]),
        ([PREFILL, PREFILL, decode(1)], 8, [3, 4, 1]),
        ([PREFILL, decode(2, load=1.2)], 2, [0, 2]),  # and the prefill has both while the decode rests
        ([PREFILL, decode(2, load=1.9)], 2, [1, 1]),  # it would hardly rest
        ([PREFILL, decode(2), decode(1)], 2, [1, 1, 1]),
        ([PREFILL, Claim(Kind.FIXED, 3)], 8, [5, MAX_THREADS]),
        ([PREFILL, Claim(Kind.FIXED, 9)], 8, [1, MAX_THREADS]),
    ],
)
def test_decodes_get_what_they_need_and_prefills_the_rest(claims, cores, threads):
    assert divide_cores(claims, cores) == threads


@on_linux
def test_a_claim_shuts_gates_and_its_release_or_expiry_opens_them(boards, clock):
    prefill, other = boards(4)
    assert not prefill.claim(PREFILL) and prefill.open_gates == 4
    assert other.claim(decode(3, reserved_until=clock[0] + 0.1)) and (prefill.open_gates, other.open_gates) == (1, 3)
    for seconds, gates in (0.2, 2), (1, 2), (1, 4):  # it overruns, and then is taken for frozen
        clock[0] += seconds
        prefill.renew()
        assert prefill.open_gates == gates
    other.claim(decode(1))
    other.release()
    assert prefill.open_gates == other.open_gates == 4 and not prefill.others()


@on_linux
def test_a_resting_decode_leaves_its_cores_until_its_time(boards, clock):
    prefill, other = boards(3)
    prefill.claim(PREFILL)
    other.claim(decode(1, starts_at=clock[0] + 0.01))
    assert prefill.gates.tolist() == [0, 0, int((clock[0] + 0.01) * 1e9)] and prefill.open_gates == 3
    clock[0] += 0.02
    prefill.wait_at_gate(2)
    assert (prefill.open_gates, other.open_gates) == (2, 1)


@on_linux
def test_workers_with_other_cores_have_another_board(monkeypatch):
    name = board_name(2)
    assert name == board_name(2) != board_name(1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1000})
    assert board_name(2) != name


@on_linux
def test_cores_that_come_and_go_between_tiles_change_no_bit(tiny, boards, monkeypatch):
    monkeypatch.setattr(core_board, "CLAIM_SECONDS", 1000)
    (ours, theirs), requests, done, waits = boards(3), family_requests(), threading.Event(), []
    wait = ours.wait_at_gate
    monkeypatch.setattr(ours, "wait_at_gate", lambda thread: waits.append(thread) or wait(thread))

    def take_cores():
        while 0 not in waits and not done.wait(0.001):  # until the first pass has been stopped
            pass
        while not done.wait(0.0002):
            for claim in decode(3), decode(1), IDLE, decode(2, starts_at=core_board.now() + 0.0001):
                theirs.claim(claim)

    def join_board(executor):
        assert executor.kernels.share_cores(ours)
        ours.claim(PREFILL)
        theirs.claim(decode(3))
        thief.start()

    thief = threading.Thread(target=take_cores)
    try:
        got, _ = run_engine(tiny, [requests], 3, prepare=join_board)
    finally:
        done.set()
        thief.join()
        theirs.release()
    assert by_choice(got) == each_alone(tiny, requests) and 0 in waits


@on_linux
@pytest.mark.parametrize(("claim", "is_pressed"), [(PREFILL, True), (decode(1), True), (Claim(Kind.BACKFILL), False)])
def test_batch_work_waits_for_a_neighbours_live_step_and_not_for_its_batch_work(boards, claim, is_pressed):
    own, other = boards(2)
    other.claim(claim)
    assert StepPacer(StepTimes(COSTS), board=own).pacing.is_pressed_nearby() == is_pressed
