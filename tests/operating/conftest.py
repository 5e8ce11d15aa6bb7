import os

import pytest

from tests.operating.calls import ADMIN_KEY, API_KEY
from tests.operating.collector import Collector
from tests.support.servers import Server

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


@pytest.fixture(scope="session")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="session")
def watched(tiny, registered, collector, tmp_path_factory):
    """1x2, with everything that an operator can turn on, and with each worker's clock out by days."""
    keys = {**registered, "logits_processors": {**registered["logits_processors"], "slow": "skewed_clock:slow"}}
    keys |= {"api_key": API_KEY, "admin_key": ADMIN_KEY, "request_log": "requests.jsonl", "log_level": "INFO"}
    keys |= {"otlp_config": {"otlp_traces_endpoint": collector.url}, "worker_timeout_seconds": 240, "num_threads": 1}
    drafts = {"decoding_type": "NGram", "max_draft_len": 3, "adaptive_draft_len": False}
    keys["generation_servers"] = {"num_instances": 2, "speculative_config": drafts}
    with Server.cluster(tmp_path_factory.mktemp("watched"), tiny, {"OTEL_BSP_SCHEDULE_DELAY": "50"}, **keys) as server:
        yield server.ready(API_KEY)
