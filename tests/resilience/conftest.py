import pytest

from tests.resilience.sabotage import BODIES, stream


@pytest.fixture(scope="session")
def expected(plain):
    streams = {name: list(stream(plain, name)) for name in BODIES}
    assert all(len(events) >= 300 for events in streams.values()) and b"tool_calls" in streams["tools"][-2]
    return streams
