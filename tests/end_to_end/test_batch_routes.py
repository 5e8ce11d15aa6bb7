"""`/v1/files` and `/v1/batches`, through OpenAI's client. The routers join the shared plain worker."""

import resource

import openai
import psutil
import pytest
from openai.types import Batch, FileObject

from tests.end_to_end.operator_calls import ADMIN_KEY, API_KEY, call, operate
from tests.support.batch_files import answers_of, bodies_of, request_line, results_in, submit, wait_for_job
from tests.support.requests import bits
from tests.support.servers import Server

SHORT = [{"prompt": f"Line {index}", "max_tokens": 8} for index in range(40)]
ENDLESS = {"prompt": "x", "max_tokens": 16000, "n": 32, "ignore_eos": True, "priority": 1}


def router(folder, worker, model, **keys):
    return Server.router(folder, model, worker.url, worker.url, worker_timeout_seconds=240, **keys)


@pytest.fixture(scope="module")
def server(plain, tiny, tmp_path_factory):
    with router(tmp_path_factory.mktemp("batches"), plain, tiny, api_key=API_KEY, batch_dir="jobs") as server:
        yield server.ready(API_KEY)


def test_a_job_from_its_upload_to_its_deletion(server, plain):
    client, lines = server.client, [*SHORT, {"prompt": ""}, request_line("chat", {"messages": []})]
    job = submit(server, lines, metadata={"a": "b"}, output_expires_after={"anchor": "created_at", "seconds": 3600})
    assert job.status == "validating"
    job = wait_for_job(server, job)
    Batch.model_validate(call(server, f"/v1/batches/{job.id}")[1], strict=True)
    assert (job.status, job.metadata, job.errors, job.model) == ("completed", {"a": "b"}, None, server.model)
    assert job.request_counts.model_dump() == {"total": 42, "completed": 40, "failed": 2}
    assert job.created_at <= job.in_progress_at <= job.finalizing_at <= job.completed_at < job.expires_at
    answers = bodies_of(results_in(server, job.output_file_id))
    assert list(map(bits, answers)) == [bits(plain.complete(**b, seed=job.seed + n)) for n, b in enumerate(SHORT)]
    assert job.usage.total_tokens == sum(answer["usage"]["total_tokens"] for answer in answers)
    assert [result["error"]["message"] for result in results_in(server, job.error_file_id)] == [
        "line 41: the prompt is empty",
        "line 42: url is /v1/chat/completions, and the batch's endpoint is /v1/completions",
    ]
    output = FileObject.model_validate(call(server, f"/v1/files/{job.output_file_id}")[1], strict=True)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 3600)
    assert job.id in [each.id for each in client.batches.list(limit=1)]
    assert job.input_file_id in [each.id for each in client.files.list(purpose="batch", limit=1)]
    with pytest.raises(openai.ConflictError, match="since it is completed"):
        client.batches.cancel(job.id)
    assert all(client.files.delete(file.id).deleted for file in client.files.list(limit=2))
    assert call(server, f"/v1/batches/{job.id}", method="DELETE")[1]["deleted"]
    assert [call(server, path)[0] for path in (f"/v1/batches/{job.id}", f"/v1/files/{output.id}/content")] == [404] * 2
    assert [path.name for path in (server.folder / "jobs").rglob("*") if path.is_file()] == ["index.sqlite"]


def test_an_input_of_which_nothing_can_run_fails_the_job(server):
    for lines, code, line in [
        ([request_line("a", SHORT[0])] * 2, "duplicate_custom_id", 2),
        ([], "empty_file", None),
        ([request_line("chat", {"messages": []})], "invalid_request", 1),
        ([{"model": "gpt-4o", "prompt": "x"}], "model_not_found", None),
    ]:
        job = wait_for_job(server, submit(server, lines))
        assert (job.status, job.errors.data[0].code, job.errors.data[0].line) == ("failed", code, line)
        assert job.output_file_id is job.error_file_id is job.in_progress_at is None


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_job_that_ends_early_accounts_for_every_line(server, plain, ending):
    job = submit(server, [*SHORT, ENDLESS], completion_window="3s" if ending == "expired" else "7d")
    if ending == "cancelled":
        wait_for_job(server, job, lambda job: job.status == "in_progress")
        assert call(server, f"/v1/batches/{job.id}", method="DELETE")[0] == 409
        assert server.client.batches.cancel(job.id).status == "cancelling"
    job = wait_for_job(server, job)
    assert job.status == ending
    if job.in_progress_at:  # a slow machine may let it expire unread
        done, left = (results_in(server, each) if each else [] for each in (job.output_file_id, job.error_file_id))
        assert sorted(result["custom_id"] for result in done + left) == sorted(f"r{n}" for n in range(41))
        assert {result["error"]["code"] for result in left} == {f"batch_{ending}"}
    plain.wait_until_idle()


def test_a_job_waits_out_a_pause_whatever_the_servers_timeout(plain, tiny, tmp_path):
    with router(tmp_path, plain, tiny, batch_dir="jobs", admin_key=ADMIN_KEY, request_timeout=0.01) as server:
        operate(server.ready(), "/pause?mode=keep")
        job = wait_for_job(server, submit(server, SHORT), lambda job: job.status == "in_progress")
        assert server.http("/v1/completions", SHORT[0])[0] == 504
        operate(server, "/resume")
        assert wait_for_job(server, job).request_counts.completed == len(SHORT)


def test_refusals(server):
    file = server.client.files.create(file=('../"a\n.jsonl', b"x"), purpose="batch")
    assert server.client.files.content(file.id).content == b"x"
    job = {"input_file_id": file.id, "endpoint": "/v1/completions"}
    for path, body, status, problem in [
        ("/v1/batches", job | {"input_file_id": "../index.sqlite"}, 404, "no file has the id"),
        ("/v1/batches", job | {"endpoint": "/tokenize"}, 400, "endpoint should be one of"),
        ("/v1/batches", job | {"completion_window": "31d"}, 400, "at most 30d"),
        ("/v1/batches?limit=101", None, 400, "from 1 to 100"),
        ("/v1/batches/absent/cancel", {}, 404, "no batch has the id"),
        ("/v1/files", {}, 400, "multipart/form-data"),
    ]:
        got, answer, _ = call(server, path, body)
        assert got == status and problem in answer["error"]["message"]
    assert call(server, "/v1/files", {}, **{"Content-Type": "multipart/form-data; boundary=x"})[0] == 400
    assert call(server, "/v1/files", Authorization="Bearer wrong")[0] == 401
    with pytest.raises(openai.BadRequestError, match="purpose must be batch"):
        server.client.files.create(file=("a", b"x"), purpose="fine-tune")


@pytest.mark.slow
def test_a_job_outlives_a_full_disk_and_its_routers_and_no_model_but_its_own_ends_it(server, plain, tiny, tmp_path):
    bodies, keys = SHORT * 25, {"batch_dir": str(tmp_path / "jobs")}
    expected = wait_for_job(server, submit(server, bodies, extra_body={"seed": 1}))
    with router(tmp_path / "first", plain, tiny, **keys) as first:
        limits = psutil.Process(first.ready().process.pid).rlimit
        limits(resource.RLIMIT_FSIZE, (400_000, resource.RLIM_INFINITY))  # room for the input, not for the results
        job = wait_for_job(first, submit(first, bodies, extra_body={"seed": 1}), lambda job: job.errors)
        assert job.status == "in_progress" and "batch_dir cannot be used" in job.errors.data[0].message
        with router(tmp_path / "second", plain, tiny, **keys) as second:
            first.process.kill()
            job = wait_for_job(second.ready(), job)
            assert (job.status, job.errors, job.request_counts.completed) == ("completed", None, len(bodies))
            outputs = results_in(second, job.output_file_id), results_in(server, expected.output_file_id)
            assert answers_of(outputs[0]) == answers_of(outputs[1])
            job = wait_for_job(second, submit(second, [ENDLESS] * 9), lambda job: job.status == "in_progress")
            second.process.terminate()
            assert second.process.wait() == 0  # it waits for no batch request
    with router(tmp_path / "third", plain, tiny, chat_template="{{ messages }}", **keys) as third:
        job = wait_for_job(third.ready(), job)
        assert job.status == "failed" and job.errors.data[0].message.endswith("in its chat template")
        assert results_in(third, job.error_file_id)[0]["error"]["code"] == "batch_failed"
