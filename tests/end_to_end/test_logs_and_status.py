"""What the log and `baton status` tell of a real cluster."""

import contextlib
import http.client
import json
import re

import pytest

from tests.end_to_end.commands import assert_one_line, run_here
from tests.end_to_end.operator_calls import call, timeline
from tests.support.requests import HELLO, scripted
from tests.support.servers import free_port_range

HEAD = r"(?m)^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d "
CANARY_TAG = {"begin": "canary", "schema": {}, "end": ">"}


def line_of(server, request_id):
    """Returns the level and the rest of a request's only line."""
    pattern = rf"{HEAD}(\w+) router: request {re.escape(request_id)} (.*)"
    server.wait_for_output(pattern)
    (found,) = re.findall(pattern, server.output)
    return " ".join(found)


def found(server, query):
    return call(server, f"/requests?{query}")[1]["requests"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["a", "b", "c"]}),
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/v1/messages", {"messages": HELLO}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 3}),
    ],
)
def test_a_request_gets_one_line_with_the_id_that_it_came_with(split, path, body):
    own = f"Root=1;{path.replace('/', ':')}"
    limit = {} if "input" in body else {"max_tokens": 3}
    status, answer, headers = call(split, path, {**body, **limit, "ignore_eos": True}, **{"X-Request-Id": own})
    assert (status, headers.get_all("x-request-id")) == (200, [own])
    assert own not in answer["id"]  # a client may repeat its header, and tell answers apart by their ids
    line = line_of(split, timeline(split, own)["request_id"])
    expected = rf"INFO ended \(200, length, X-Request-Id {own}\): POST {path} in .*, first token .*, longest gap .*; "
    assert re.match(rf"{expected}.* output tokens on context-0 then generation-0; it spent", line)
    assert timeline(split, own)["status"] == 200


def test_an_id_in_the_body_wins_and_the_header_is_kept_beside_it(split):
    body = {"prompt": "a", "max_tokens": 1, "request_id": "Inner"}
    _, answer, headers = call(split, "/v1/completions", body, **{"X-Request-Id": "outer"})
    assert headers["x-request-id"] == "Inner" and "X-Request-Id outer" in line_of(split, "Inner")
    for text in ("OUTER", "inner", answer["id"]):
        assert [record["request_id"] for record in found(split, f"search={text}")] == ["Inner"]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"max_tokens": 10**7}, r"INFO refused \(400\): .*max_tokens"),
        ({"model": "other"}, r"INFO refused \(404\): .*'other'"),
        ({"guided_regex": "canary("}, r"INFO refused \(400\): the format cannot be enforced;"),
        (
            {"response_format": {"type": "structural_tag", "structures": [CANARY_TAG], "triggers": ["<"]}},
            r"INFO refused \(400\): structural_tag is not valid;",
        ),
        ({"logits_processors": ["broken"]}, r"ERROR failed \(500\): .*'broken' failed"),
        ({"request_timeout": 1e-9}, r"WARNING failed \(504\): .*request_timeout"),
    ],
)
def test_a_failure_is_logged_and_listed_with_its_cause_and_none_of_its_text(split, body, said):
    own = f"failing-{next(iter(body))}"
    status, answer, headers = call(split, "/v1/completions", {"prompt": "the canary sings", "request_id": own, **body})
    assert re.match(said, line_of(split, own)) and headers["x-request-id"] == own
    (record,) = found(split, f"show=failed&search={own}")
    assert record["status"] == status and answer["error"]["message"].startswith(record["error"])
    assert "canary" not in split.output + json.dumps(record)


def test_an_answer_that_breaks_its_format_is_a_failure_that_only_the_client_sees_quoted(split):
    schema = {"type": "object", "additionalProperties": {"type": "null"}, "minProperties": 2}
    body = scripted(split, {"prompt": "x", "guided_json": schema}, '{"canary":null,"canary":null}')
    status, answer, _ = call(split, "/v1/completions", body, **{"X-Request-Id": "violation"})
    (record,) = found(split, "show=failed&search=violation")
    assert status == record["status"] == 422 and "canary" in answer["error"]["message"]
    assert "the answer does not satisfy its format; POST" in line_of(split, record["request_id"])
    assert "canary" not in split.output + json.dumps(record)


def test_a_request_that_reaches_no_route_or_is_no_json_has_an_id_and_a_line_and_a_poll_has_none(split):
    for path, said in ("/absent", "refused (404)"), ("/v1/completions", "refused (400): the body must be"):
        assert said in line_of(split, call(split, path, [])[2]["x-request-id"])
    polls = [call(split, path)[2]["x-request-id"] for path in ("/health", "/status", "/requests", "/v1/models")]
    line_of(split, call(split, "/requests?show=nothing")[2]["x-request-id"])
    assert not any(each in split.output for each in polls)


def test_a_stream_that_fails_or_is_left_is_not_logged_as_a_success(split):
    body = {"prompt": [5], "max_tokens": 900, "ignore_eos": True}
    assert b"error" in list(split.events(**body, logits_processors=["broken"], request_id="broken stream"))[-1]
    assert line_of(split, "broken stream").startswith("ERROR failed (500): ")

    (gate := split.folder / "gate-9").touch()
    try:
        with contextlib.closing(http.client.HTTPConnection(split.url.removeprefix("http://"))) as client:
            held = body | {"stream": True, "logits_processors": ["gate"], "request_id": "left"}
            client.request("POST", "/v1/completions", json.dumps(held))
            with client.getresponse() as response:
                assert response.readline().startswith(b"data: ")
        assert re.match(r"INFO cancelled \(499\): its client hung up; .* on context-0", line_of(split, "left"))
    finally:
        gate.unlink()


def test_status_shows_the_workers_and_the_dashboards_sentence(split):
    split.wait_until_idle()
    done = run_here("status", split.url.removeprefix("http://") + "/v1/")
    head, sentence, *rest = done.stdout.splitlines()
    assert (done.returncode, head, sentence) == (0, f"{split.model}: ready", call(split, "/status")[1]["limit"])
    for role in ("context", "generation"):
        assert any(line.split()[:4] == [f"{role}-0", role, "active", "0/64"] for line in rest)
    assert json.loads(run_here("status", split.url, "--json").stdout)["version"] == 1


def test_status_names_what_keeps_it_from_asking(split):
    assert_one_line(run_here("status", f"127.0.0.1:{free_port_range(1)}"), "Cannot connect to host")
    assert_one_line(run_here("status", split.url, "--model", "other"), "not 'other'")
    assert_one_line(run_here("status", f"{split.url}/elsewhere"), "404")
    assert_one_line(run_here("status", "http://[bad"), "cannot get the status")
