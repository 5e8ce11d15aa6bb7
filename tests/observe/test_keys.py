"""The operator's keys, and the parts that they turn on."""

import errno
import json
import os
from types import SimpleNamespace

import pytest
import yaml

from baton.api.adapters.chat import ChatAdapter
from baton.cluster.on_ray.demands import Node, make_demands
from baton.config.plan import make_plan, plan_only
from baton.config.schema import ClusterConfig, validate
from baton.errors import RequestError, SetupError
from baton.frontend.input_processor import WorkerLimits
from baton.host import Host
from baton.observe import request_log
from baton.observe.observer import Observer
from baton.observe.request_log import RequestLog
from baton.protocol.request import Request, Sampling
from baton.router.lifecycle import Lifecycle
from baton.router.serving import Binding
from baton.router.settings import RouterSettings
from baton.router.state import RoutedRequest
from tests.support.collector import attributes
from tests.support.requests import HELLO

TARGETS = "ttft_ms: 500, itl_ms: 50"


def read(tiny, text):
    return validate(ClusterConfig, {"model": str(tiny), **yaml.safe_load(text)}, "file", set())


def plan_of(tiny, text):
    return make_plan(read(tiny, text), tiny, Host(4, 16 << 30), set())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("slo: {itl_ms: -1}", "itl_ms should be greater than 0"),
        ("autoscaling: {ttft_ms: 0, itl_ms: 1}", "ttft_ms should be greater than 0"),
        (f"autoscaling: {{{TARGETS}, max_instance: 3}}", "did you mean 'max_instances'"),
        (f"autoscaling: {{{TARGETS}, max_instances: 1}}", "starts with 2 workers"),
        (f"autoscaling: {{{TARGETS}, min_context_instances: 2}}", "context_servers has 1"),
        ("itl_ms: 5", "it belongs under slo or autoscaling"),
        ("otlp_config: {otlp_traces_endpoint: collector}", "should be like grpc://"),
        ("otlp_traces_endpoint: 'ftp://collector:21'", "should be like grpc://"),
        ("log_level: loud", "log_level should be"),
        ("{api_key: same, admin_key: same}", "must differ"),
        ("admin_key: two words", "admin_key must be 1 to 1024 ASCII"),
    ],
)
def test_a_bad_key_is_named(tiny, text, words):
    with pytest.raises(SetupError, match=words):
        plan_of(tiny, text)


def test_limits_that_cannot_act_are_noted(tiny):
    notes = plan_of(tiny, f"autoscaling: {{{TARGETS}, max_instances: 4}}").notes
    assert "without `launcher: ray`" in notes[0] and "no worker to shift" in notes[1]


def test_an_admin_key_alone_opens_no_worker_to_the_network(tiny):
    text = "hostname: 0.0.0.0\nadmin_key: key\n"
    assert plan_of(tiny, text).launched[0].settings.host == "127.0.0.1"
    assert plan_of(tiny, text + "advertised_address: 127.0.0.2").launched[0].settings.host == "0.0.0.0"


def test_workers_under_ray_leave_room_for_those_to_come(tiny):
    text = f"launcher: ray\nautoscaling: {{{TARGETS}, max_instances: 4}}"
    demands = make_demands(read(tiny, text), plan_of(tiny, text), [Node(8)])
    assert [(demand.name, demand.cpus) for demand in demands] == [("context-0", 2), ("generation-0", 2)]


@pytest.mark.parametrize(
    ("endpoint", "protocol"),
    [("c:4317", "grpc"), ("http://c:4317/", "grpc"), ("c:4318", "http/protobuf"), ("https://c/v1/x", "http/protobuf")],
)
def test_the_endpoint_tells_the_protocol(tiny, endpoint, protocol):
    assert read(tiny, f"otlp_traces_endpoint: {endpoint}").observing().traces_protocol == protocol


def test_a_failure_is_traced_over_grpc_and_sent_before_the_exit(tiny, collector):
    settings = read(tiny, f"otlp_traces_endpoint: {collector.listen_to_grpc()}").observing()
    observer = Observer(settings, "m", Lifecycle(RouterSettings(), print))
    routed = RoutedRequest(Request("over grpc", [1], Sampling(1)), print, 0)
    routed.timeline.error = "no worker"
    observer.on_end(routed, 2)
    observer.close()
    (span,) = [span for span in collector.spans if attributes(span).get("gen_ai.request.id") == "over grpc"]
    assert span.status.message == "no worker" and span.end_time_unix_nano - span.start_time_unix_nano == 2e9


def test_the_request_log_holds_the_time_that_a_template_tells_and_survives_its_disk(tiny, tmp_path):
    _, input_processor = plan_only(read(tiny, """chat_template: '{{ strftime_now("%j %S.%f") }}'"""), set())

    def begin(fields):
        prepared = ChatAdapter.prepare(
            WorkerLimits(99, 99, 32, 99),
            Binding("", "", {}),
            True,
            "",
            input_processor,
            json.dumps(fields).encode("utf-16"),
        )
        return prepared.logged_body, prepared.output_processors[0].request

    with pytest.raises(SetupError, match=r"cannot write the request_log .*No such file"):
        RequestLog(str(tmp_path / "absent/log"))
    log = RequestLog(str(tmp_path / "log"))
    first = begin({"messages": HELLO})
    log.add("/v1/chat/completions", "r", "", first[0], {})
    log.close()
    again = begin(json.loads((tmp_path / "log").read_text())["body"])[1]
    assert (again.prompt, again.params) == (first[1].prompt, first[1].params)
    assert begin({"messages": HELLO})[1].prompt != again.prompt
    with pytest.raises(RequestError, match="must be a time"):
        begin({"messages": HELLO, "chat_template_kwargs": {"strftime_now": 5}})

    full = RequestLog("/dev/full")
    full.add("/", "r", "", first[0], {})
    full.close()
    assert full.lost_lines == 1


def test_the_request_logs_lines_are_json_after_a_full_disk_and_with_a_number_beyond_floats(tmp_path, monkeypatch):
    def write(file, data):
        if not (most := next(room, len(data))):
            raise OSError(errno.ENOSPC, "full")
        return os.write(file, data[:most])

    room, raw = iter([9, 0, 0]), rb'{"prompt": "\"Infinity", "metadata": [1e999, -1e999]}'
    monkeypatch.setattr(request_log, "os", SimpleNamespace(**vars(os) | {"write": write}))
    log = RequestLog(str(tmp_path / "log"))
    for _ in range(3):
        log.add("/", "r", "", request_log.compact_json(json.loads(raw)).encode(), {"late": 1})
    log.close()
    torn, whole = (tmp_path / "log").read_text().splitlines()
    assert (len(torn), log.lost_lines) == (9, 2)
    assert json.loads(whole, parse_constant=pytest.fail)["body"] == {**json.loads(raw), "late": 1}
