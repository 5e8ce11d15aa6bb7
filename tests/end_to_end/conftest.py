import pytest

from tests.end_to_end.cases import answered_cases
from tests.end_to_end.operator_calls import ADMIN_KEY, API_KEY
from tests.end_to_end.sabotage import BODIES, stream
from tests.support.adapters import PROJECTIONS, write_lora
from tests.support.servers import Server
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="session")
def cases(plain):
    return answered_cases(plain)


@pytest.fixture(scope="session")
def expected(plain):
    """The plain worker's events for each of the streams that the tests sabotage."""
    streams = {name: list(stream(plain, name)) for name in BODIES}
    assert all(len(events) >= 300 for events in streams.values()) and b"tool_calls" in streams["tools"][-2]
    return streams


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Other weights for the tiny model."""
    return write_tiny_model(tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture(scope="session")
def loras(tiny, tmp_path_factory):
    """The folders of three adapters by name, each with its own rank and modules."""
    shapes = {"small": (2, ["q_proj", "v_proj"]), "whole": (16, PROJECTIONS), "tall": (40, ["k_proj", "up_proj"])}
    return {
        name: str(write_lora(tiny, tmp_path_factory.mktemp(name), seed, *shape))
        for seed, (name, shape) in enumerate(shapes.items())
    }


@pytest.fixture(scope="session")
def retrained(trained, loras, registered, tmp_path_factory):
    """The oracle after a swap: a plain worker that started on the other weights, and runs one adapter at a time."""
    flags = [
        "--num_threads",
        1,
        "--max-loras",
        1,
        "--lora-modules",
        *(f"{name}={path}" for name, path in loras.items()),
    ]
    keys = {"kv_cache_config": {"enable_block_reuse": False}, **registered}
    with Server.serve(tmp_path_factory.mktemp("retrained"), trained, *flags, **keys) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def watched(tiny, registered, collector, tmp_path_factory):
    """A 1x2 cluster with everything that an operator can turn on, and with each worker's clock out by days."""
    keys = {**registered, "logits_processors": {**registered["logits_processors"], "slow": "skewed_clock:slow"}}
    keys |= {"api_key": API_KEY, "admin_key": ADMIN_KEY, "request_log": "requests.jsonl", "log_level": "INFO"}
    keys |= {"otlp_config": {"otlp_traces_endpoint": collector.url}, "worker_timeout_seconds": 240, "num_threads": 1}
    drafts = {"decoding_type": "NGram", "max_draft_len": 3, "adaptive_draft_len": False}
    keys["generation_servers"] = {"num_instances": 2, "speculative_config": drafts}
    with Server.cluster(tmp_path_factory.mktemp("watched"), tiny, {"OTEL_BSP_SCHEDULE_DELAY": "50"}, **keys) as server:
        yield server.ready(API_KEY)
