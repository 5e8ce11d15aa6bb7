"""The limits on uploads, with small values."""

import os

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from baton.api.exchange import error_response
from baton.batches import routes
from baton.batches.service import BatchService
from baton.batches.settings import BatchSettings
from baton.errors import RequestError


def client_of(folder, **settings):
    own = routes.BatchRoutes(BatchService(BatchSettings(str(folder), **settings))).routes()
    return TestClient(Starlette(routes=own, exception_handlers={RequestError: error_response}))


def upload(client, size):
    return client.post("/v1/files", data={"purpose": "batch"}, files={"file": b"x" * size})


@pytest.mark.parametrize(("size", "status"), [(1 << 20, 200), ((1 << 20) + 1, 413), (2 << 20, 413)])
def test_a_file_has_a_largest_size(tmp_path, monkeypatch, size, status):
    monkeypatch.setattr(routes, "MAX_FILE_BYTES", 1 << 20)
    assert upload(client_of(tmp_path), size).status_code == status
    assert bool(os.listdir(tmp_path)) == (status == 200)


def test_uploads_at_once_are_limited_and_each_gives_its_place_back(tmp_path, monkeypatch):
    monkeypatch.setattr(routes, "MAX_UPLOADS", 1)
    client = client_of(tmp_path, max_bytes=2)
    assert [upload(client, size).status_code for size in (1, 9, 1)] == [200, 413, 200]
    monkeypatch.setattr(routes, "MAX_UPLOADS", 0)
    assert upload(client, 0).status_code == 429


def test_routes_that_are_off_say_why_and_store_nothing(tmp_path):
    answer = upload(client_of(tmp_path, refusal="they are off", is_folder_given=True), 1)
    assert (answer.status_code, answer.json()["error"]["message"]) == (403, "they are off") and not os.listdir(tmp_path)
