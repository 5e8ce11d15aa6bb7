import io
import os
import sqlite3
import time

import pytest

from baton.batches import store as store_module
from baton.batches.jobs import JobBody, moved_to, new_job
from baton.batches.settings import BatchSettings
from baton.batches.store import BatchStore
from baton.config.batch_settings import batch_settings
from baton.config.schema import ClusterConfig, validate
from baton.errors import RequestError, SetupError


@pytest.fixture
def store(tmp_path):
    return BatchStore(BatchSettings(str(tmp_path), max_bytes=100, keep_days=1))


def add_file(store, size=10, keep_seconds=None):
    return store.add_file(io.BytesIO(b"x" * size), size, "a.jsonl", keep_seconds)


def add_job(store, file):
    store.add_job(job := new_job(JobBody(input_file_id=file["id"], endpoint="/v1/completions")))
    return job


def test_nothing_is_made_until_there_is_a_file_and_then_only_its_user_can_read_any(store, tmp_path):
    store.sweep()
    assert store.open_jobs() == [] and not os.listdir(tmp_path)
    add_job(store, add_file(store))
    assert {oct(path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")} == {"0o700", "0o600"}


def test_files_and_open_jobs_share_the_limit(store):
    job = add_job(store, file := add_file(store, 40))
    for refused in lambda: add_file(store, 21), lambda: add_job(store, file):
        with pytest.raises(RequestError, match="limit of 100 bytes"):
            refused()
    store.delete("files", file["id"])
    assert store.free_bytes() == 60 and (store.path_of("batches", job["id"]) / "input.jsonl").stat().st_size == 40
    assert not os.listdir(store.root / "files")


def test_what_has_expired_or_a_crash_left_is_swept_and_an_open_job_is_not(store, monkeypatch):
    brief, kept = add_file(store, keep_seconds=60), add_file(store)
    ended, still_open = add_job(store, brief), add_job(store, kept)
    store.end_job(ended["id"], lambda job: moved_to("failed", job), {})
    store.path_of("files", "orphan").touch()
    now = time.time()

    def left_after(seconds):
        monkeypatch.setattr(time, "time", lambda: now + seconds)
        store.sweep()
        return {*os.listdir(store.root / "files"), *(job["id"] for job in store.page("batches", None, 9, True, None))}

    assert left_after(61) == {kept["id"], "orphan", ended["id"], still_open["id"]}
    assert left_after(86401) == {still_open["id"]} == set(os.listdir(store.root / "batches"))


def test_a_list_goes_on_after_a_file_that_was_deleted(store):
    ids = [add_file(store)["id"] for _ in range(3)]
    store.delete("files", ids[1])
    assert [[file["id"] for file in store.page("files", ids[1], 9, up, "batch")] for up in (True, False)] == [
        ids[2:],
        ids[:1],
    ]


def test_the_counts_of_files_and_open_jobs_are_limited(store, monkeypatch):
    add_job(store, file := add_file(store))
    for name, refused in ("MAX_OPEN_JOBS", lambda: add_job(store, file)), ("MAX_ENTRIES", lambda: add_file(store)):
        monkeypatch.setattr(store_module, name, 1)
        with pytest.raises(RequestError, match="which is the limit"):
            refused()


def test_a_later_format_is_refused_and_left_alone(store):
    add_file(store, keep_seconds=1e-9)
    (index := sqlite3.connect(store.root / "index.sqlite")).execute("PRAGMA user_version = 2")
    index.close()
    with pytest.raises(SetupError, match="format version 2, and this release reads 1"):
        store.check()
    with pytest.raises(sqlite3.Error):
        store.sweep()
    assert os.listdir(store.root / "files")


def test_each_cluster_has_a_default_folder_of_its_own():
    def settings(name="m", **keys):
        return batch_settings(validate(ClusterConfig, keys, "", set()), name)

    apart = [{}, {"name": "other/m"}, {"port": 1}, {"hostname": "::"}, {"port": 0}, {"port": 0, "api_key": "k"}]
    assert len({settings(**keys).folder for keys in apart}) == len(apart)
    assert settings(api_key="rotated").folder == settings().folder
    scattered = {"launcher": "ray", "ray": {"router_labels": {"zone": "a"}}}
    assert "need a batch_dir" in settings(**scattered).refusal and not settings(**scattered, batch_dir="/a").refusal


def test_a_job_that_cannot_end_can_be_deleted_once_it_is_cancelled(store):
    job = add_job(store, add_file(store))
    with pytest.raises(RequestError, match="cancel it first"):
        store.delete("batches", job["id"])
    store.update_job(job["id"], lambda job: moved_to("cancelling", job))
    store.delete("batches", job["id"])
    assert store.open_jobs() == os.listdir(store.root / "batches") == []
