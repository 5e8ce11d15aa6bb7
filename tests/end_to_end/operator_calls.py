"""What an operator sends and reads."""

import json
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import PATIENCE_SECONDS, wait_until

API_KEY, ADMIN_KEY = "clients-key", "operators-key"


def call(server, path, body=None, method=None, **headers):
    """Returns the response's status, JSON and headers."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(server.url + path, data, server.headers | headers, method=method)
    try:
        response = urllib.request.urlopen(request, None, PATIENCE_SECONDS)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response), response.headers


def admin(server, path="", body=None, method=None, expect=200):
    method = method or ("POST" if path or body else "GET")
    status, answer, _ = call(server, f"/admin/workers{path}", body, method, Authorization=f"Bearer {ADMIN_KEY}")
    assert status == expect, answer
    return answer["error"]["message"] if status != 200 else {each["name"]: each for each in answer["workers"]}


def wait_for_state(server, name, state):
    """Waits for a worker to be in `state`, or to be gone if that is None."""
    wait_until(lambda: admin(server).get(name, {}).get("state") == state, f"{name} is {state}")


def timeline(server, request_id):
    return wait_until(lambda: call(server, f"/perf_metrics?request_id={request_id}")[1], "it has ended")[-1]


class Metrics:
    def __init__(self, server):
        families = text_string_to_metric_families(server.http("/metrics")[1])
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        found = [s.value for s in self.samples if s.name == f"baton_{name}" and labels.items() <= s.labels.items()]
        assert found, f"there is no {name} with {labels}"
        return sum(found)


def operate(server, path, body=None, expect=200, method="POST"):
    """Calls one of the trainers' routes, and returns its answer, or its error's message."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(server.url + path, data, {"X-Api-Key": ADMIN_KEY}, method=method)
    try:
        response = urllib.request.urlopen(request, None, PATIENCE_SECONDS)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text = response.read().decode()
    assert response.status == expect, text
    answer = json.loads(text) if "json" in response.headers["Content-Type"] else text
    return answer if expect == 200 else answer["error"]["message"]
