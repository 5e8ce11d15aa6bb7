"""The disk tier's real files, index and threads, under every fault of a file system."""

import contextlib
import errno
import logging
import os
import queue
import random
import resource
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from baton.kv_cache import disk_folder
from baton.kv_cache.block_files import HEADER_BYTES, BlockFiles, Section, section_bytes
from baton.kv_cache.copier import PoolCopier
from baton.kv_cache.disk_folder import DiskFolder
from baton.kv_cache.disk_tier import DiskStore
from baton.kv_cache.pool_memory import HostPool
from baton.kv_cache.store import Copy, block_name
from baton.protocol.request import DISK
from tests.support.servers import PATIENCE_SECONDS

BLOCK_BYTES, FILE_BYTES = 8192, 8192 + 4096 + 512
NOBODY = 65534


def name_of(number):
    return block_name(random.Random(number).randbytes(32), 0)


def content_of(number):
    return np.frombuffer(random.Random(-number).randbytes(BLOCK_BYTES), np.uint8)


class Disk:
    """One worker's side of a folder. Blocks are known by number, and the test's thread is the engine's loop."""

    def __init__(self, path, files=100, layout_id=b"layout 1", numerics_id="numerics 1"):
        self.calls, self.data = queue.Queue(), np.zeros((64, BLOCK_BYTES), np.uint8)
        self.folder = DiskFolder(str(path), files * FILE_BYTES, layout_id, section_bytes(BLOCK_BYTES))
        self.store = DiskStore(self.folder, lambda *call: self.calls.put(call))
        self.medium = BlockFiles(Section(numerics_id, layout_id, 0), BLOCK_BYTES)
        self.copier = PoolCopier(HostPool(self.data), {DISK: self.medium})
        self.refresh()

    def ask(self, start):
        """Returns the arguments with which `start` calls back."""
        answers = []
        start(lambda *answer: self.calls.put((answers.append, answer)))
        while not answers:
            call, *args = self.calls.get(timeout=PATIENCE_SECONDS)
            call(*args)
        return answers[0]

    def refresh(self):
        self.ask(partial(self.store.touch, {}))

    def write(self, numbers):
        by_name = {name_of(number): number for number in numbers}
        (places,) = self.ask(partial(self.store.claim, dict.fromkeys(by_name, False)))
        for block, name in enumerate(places):
            self.data[block] = content_of(by_name[name])
        copy = Copy(DISK, False, list(range(len(places))), [*places], [*places.values()])
        return places, self.ask(partial(self.copier.start_copy, copy))[0] if places else {}

    def save(self, numbers):
        places, faults = self.write(numbers)
        self.ask(
            partial(self.store.commit, places, {name: False for at, name in enumerate(places) if at not in faults})
        )
        return {kind for kind, _ in faults.values()}

    def load(self, numbers):
        """Returns the kind of each fault by its block's number, and checks the other blocks."""
        names = [name_of(number) for number in numbers]
        copy = Copy(DISK, True, list(range(len(names))), names, [*map(self.store.place_of, names)])
        (faults,) = self.ask(partial(self.copier.start_copy, copy))
        assert all(at in faults or (self.data[at] == content_of(number)).all() for at, number in enumerate(numbers))
        return {numbers[at]: kind for at, (kind, _) in faults.items()}

    def held(self, numbers=range(300)):
        self.refresh()
        return [number for number in numbers if name_of(number) in self.store.held]

    def path(self, number):
        return Path(self.store.place_of(name_of(number)))


@pytest.fixture
def disk(tmp_path):
    opened = []
    yield lambda *args, **options: opened.append(Disk(tmp_path, *args, **options)) or opened[-1]
    for each in opened:
        each.store.close()
        each.copier.close()


def block_files(path):
    return sorted(each for each in path.rglob("*") if each.suffix in (".kv", ".tmp"))


def test_blocks_outlive_their_worker_in_private_files_and_are_not_another_models(disk, tmp_path):
    umask = os.umask(0)
    try:
        assert not disk().save(range(40))
    finally:
        os.umask(umask)
    later = disk()
    assert later.held() == list(range(40)) and not later.load(range(40))
    assert not [each for each in tmp_path.rglob("*") if stat.S_IMODE(each.stat().st_mode) & 0o077]
    other = disk(layout_id=b"layout 2")
    assert not other.held() and other.store.identity != later.store.identity == disk().store.identity


def test_a_damaged_file_is_a_miss_of_its_own_kind(disk):
    (own := disk()).save(range(12))
    whole = own.path(0).read_bytes()
    own.path(0).write_bytes(whole[:-1])
    own.path(1).write_bytes(b"")
    own.path(2).write_bytes(own.path(2).read_bytes()[:-5000] + b"?" * 5000)
    own.path(3).write_bytes(whole)
    own.path(4).write_bytes(b"Dear diary" * 1000)
    own.path(5).write_bytes(own.path(5).read_bytes().replace(b"BATON-KV\x01", b"BATON-KV\x02"))
    for number, make in {6: lambda _: None, 7: Path.mkdir, 8: os.mkfifo, 9: partial(os.symlink, own.path(10))}.items():
        own.path(number).unlink()
        make(own.path(number))
    kinds = ["cut", "cut", "corrupt", "foreign", "foreign", "foreign", "missing", "io", "io", "io"]
    assert own.load(range(12)) == dict(enumerate(kinds))
    assert disk(numerics_id="numerics 2").load([10]) == {10: "foreign"}
    own.store.drop([name_of(number) for number in range(10)])
    assert not own.save([*range(7), 8, 9]) and not own.load([*range(7), *range(8, 12)])


@pytest.mark.parametrize("seed", range(3))
def test_no_changed_byte_of_a_file_goes_unnoticed(disk, seed):
    (own := disk()).save([1])
    rng, whole = random.Random(seed), own.path(1).read_bytes()
    for at in [*range(HEADER_BYTES), *rng.sample(range(len(whole)), 20)]:
        own.path(1).write_bytes(whole[:at] + bytes([whole[at] ^ rng.randint(1, 255)]) + whole[at + 1 :])
        assert own.load([1]), at


def test_workers_share_one_limit_and_evict_what_was_used_longest_ago(disk, tmp_path):
    one, other = disk(60), disk(60)
    one.save(range(30))
    other.save(range(30, 60))
    one.ask(partial(one.store.touch, {name_of(number): number == 3 for number in range(10)}))
    other.save(range(60, 80))
    assert one.held() == other.held() == [*range(10), *range(30, 80)]
    assert other.store.routing_keys() == [name_of(3)[:8]]
    assert sum(each.stat().st_blocks * 512 for each in tmp_path.rglob("*") if each.is_file()) < 1.05 * 60 * FILE_BYTES
    assert len(disk(20).held()) == len(block_files(tmp_path)) == 20


def test_a_worker_that_has_fallen_far_behind_lists_the_folder_again(disk):
    behind, busy = DiskFolder(str(disk().folder.root.parent), 1 << 30, b"layout 1", 0), disk(4)
    behind.changes()
    for first in range(0, 200, 4):
        busy.save(range(first, first + 4))
    assert behind.changes() == (dict.fromkeys(map(name_of, range(196, 200)), False), True)


def test_a_block_is_written_once_and_is_read_only_after_its_commit(disk, monkeypatch, tmp_path):
    slow, quick = disk(), disk()
    places, _ = slow.write([1, 2])
    assert list(quick.write([2, 3])[0]) == [name_of(3)] and not quick.held()
    monkeypatch.setattr(disk_folder, "_CLAIM_NANOSECONDS", 0)
    quick.save([2, 3])
    slow.ask(partial(slow.store.commit, places, {name_of(2): False}))
    assert slow.held() == [2, 3] and not slow.load([2, 3]) and len(block_files(tmp_path)) == 2


def test_a_clear_removes_every_models_files_and_no_one_elses(disk, tmp_path):
    own, other = disk(), disk(layout_id=b"layout 2")
    own.save(range(20))
    other.save(range(20))
    lookalike = own.path(0).with_name(own.path(0).name[:2] + "0" * 62 + ".kv")
    theirs = [tmp_path / "notes.kv", own.folder.root / "notes.txt", own.path(0).with_name("notes.kv"), lookalike]
    for path in theirs:
        path.write_text("Dear diary")
    assert own.ask(own.store.clear) == (None,)
    assert not own.held() and not other.held()
    assert {each for each in tmp_path.rglob("*") if each.is_file()} == {*theirs, own.folder.index}
    assert name_of(5) not in own.folder.index.read_bytes()


@pytest.mark.parametrize("damage", ["folder deleted", "index deleted", "index cut", "index of text", *range(12)])
def test_a_lost_or_damaged_index_leaves_a_tier_that_works_within_its_limit(disk, tmp_path, damage):
    (own := disk(40)).save(range(40))
    index, rng = own.folder.index, random.Random(damage)
    whole = bytearray(index.read_bytes())
    if damage == "folder deleted":
        shutil.rmtree(own.folder.root)
    elif damage == "index deleted":
        index.unlink()
    elif isinstance(damage, str):
        index.write_bytes(whole[:5000] if damage == "index cut" else b"Dear diary" * 1000)
    else:
        for at in rng.sample([at for at in range(100, len(whole)) if whole[at]], 30):
            whole[at] = rng.randrange(256)
        index.write_bytes(whole)
    for first in range(40, 240, 20):
        own.save(range(first, first + 20))
    assert own.held(range(220, 240)) == list(range(220, 240)) and not own.load(range(220, 240))
    own.ask(own.store.clear)
    assert own.ask(own.store.clear) == (None,) and not block_files(tmp_path)


def test_what_a_failed_clear_left_is_found_again(disk, monkeypatch):
    monkeypatch.setattr(disk_folder, "_LOCK_SECONDS", 0.01)
    (own := disk()).save(range(5))
    with contextlib.closing(sqlite3.connect(own.folder.index, isolation_level=None)) as frozen:
        frozen.execute("BEGIN IMMEDIATE")
        assert "locked" in own.ask(own.store.clear)[0]
    assert own.held() == list(range(5)) and not own.load(range(5))


def test_a_file_that_cannot_be_made_or_removed_stops_no_other(disk, monkeypatch):
    own, unlink = disk(10), os.unlink
    own.path(2).mkdir(parents=True)
    own.save(range(5))
    assert own.held() == [0, 1, 3, 4] and own.store.faults.counts == {"io": 1}

    def refusing(path, **options):
        if str(path) == str(own.path(0)):
            raise PermissionError(errno.EPERM, "immutable", path)
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", refusing)
    own.save(range(10, 20))
    assert own.held() == list(range(10, 20))
    assert "immutable" in own.ask(own.store.clear)[0] and not own.held() and not own.path(10).exists()


def test_on_a_small_disk_it_evicts_early_and_leaves_some_room(disk, tmp_path, monkeypatch):
    def usage(_):
        return SimpleNamespace(total=50 * FILE_BYTES, free=(room - len(block_files(tmp_path))) * FILE_BYTES)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    own, room = disk(1000), 21
    for first in range(0, 50, 10):
        own.save(range(first, first + 10))
    assert own.held() == list(range(30, 50)) and not own.store.faults.counts
    room = 0
    own.save([50])
    assert not own.held() and own.store.faults.counts == {"full": 1}


def in_a_child(tmp_path, script):
    code = f"from tests.kv_cache.test_disk_tier import *\npath = Path({str(tmp_path)!r})\n{script.__name__}(path)"
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def write_for_ever(path):
    own, rng = Disk(path, 30), random.Random()
    while True:
        own.save(rng.sample(range(300), 10))
        print(flush=True)


def test_writers_that_are_killed_at_any_point_leave_only_whole_blocks_within_the_limit(disk, tmp_path):
    for writer, saves in [(in_a_child(tmp_path, write_for_ever), saves) for saves in (3, 8, 20)]:
        with writer:
            assert [writer.stdout.readline() for _ in range(saves)] == ["\n"] * saves
            writer.kill()
    own = disk(30)
    assert set(own.load(own.held() or [0]).values()) <= {"missing"} and len(block_files(tmp_path)) <= 30
    own.save(range(300, 330))
    assert block_files(tmp_path) == sorted(map(own.path, range(300, 330)))


def fill_the_disk(path):
    logging.basicConfig()
    (own := Disk(path)).save([1])
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    places, _ = own.write([2])
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    copy = Copy(DISK, False, [0], [*places], [*places.values()])
    assert own.ask(partial(own.copier.start_copy, copy))[0][0][0] == "full"
    own.ask(partial(own.store.commit, places, {}))
    for number in range(3, 9):
        own.save([number])
    assert block_files(path) == [own.path(1)] and not own.load([1]) and own.store.faults.counts.total() > 5
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert not own.save([9]) and own.held() == [1, 9]


def lose_the_right_to_write(path):
    logging.basicConfig()
    if os.getuid() == 0:  # whom no permission stops
        os.setuid(NOBODY)
        reachable = tempfile.TemporaryDirectory()
        path = reachable.name
    (own := Disk(path)).save([1])
    for each in [own.folder.root, *own.folder.root.rglob("*")]:
        each.chmod(0o500)
    for number in range(3, 9):
        own.save([number])
    assert own.store.faults.counts["denied"] > 5 and own.held() == [1] and not own.load([1])
    assert own.ask(own.store.clear)[0] and own.held() == [1]


@pytest.mark.parametrize("script", [fill_the_disk, lose_the_right_to_write])
def test_a_full_or_read_only_disk_is_logged_once_and_what_it_holds_still_loads(tmp_path, script):
    child = in_a_child(tmp_path, script)
    output = child.communicate(timeout=PATIENCE_SECONDS)[0]
    assert child.returncode == 0 and output.count("disk cache fault") == 1, output


def test_a_folder_that_is_a_link_or_a_file_is_not_used(disk, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (tmp_path / f"baton-kv-{os.getuid()}").symlink_to(elsewhere)
    (own := disk()).save([1])
    assert own.store.faults.counts.keys() == {"denied"} and not own.store.identity and not list(elsewhere.iterdir())


def test_a_load_that_hangs_in_the_disk_ends_when_it_is_abandoned_and_then_writes_nothing(disk, monkeypatch):
    (own := disk()).save([1])
    own.data[:] = 0
    has_begun, may_go_on, read = threading.Event(), threading.Event(), own.medium.read
    monkeypatch.setattr(own.medium, "read", lambda *args: (has_begun.set(), may_go_on.wait(), read(*args))[-1])
    copy, ends = Copy(DISK, True, [0], [name_of(1)], [str(own.path(1))]), []
    own.copier.start_copy(copy, ends.append)
    has_begun.wait()
    own.copier.abandon_copy(copy)
    assert ends == [{}]
    threads = [each for each in threading.enumerate() if getattr(each._target, "__self__", None) is own.copier]
    may_go_on.set()
    own.copier.close()
    for thread in threads:
        thread.join()
    assert threads and ends == [{}] and not own.data.any()
