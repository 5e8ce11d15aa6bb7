import sys

import pytest

from baton.models.locate import locate_model
from tests.support.servers import Server
from tests.support.tiny_model import REAL_MODEL, write_tiny_model

TRANSPORTS = [pytest.param("nixl", marks=pytest.mark.skipif(sys.platform != "linux", reason="Linux only")), "zmq"]


@pytest.fixture(scope="session", autouse=True)
def private_user_secret(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.delenv("BATON_CLUSTER_SECRET", raising=False)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real():
    return locate_model(REAL_MODEL)


@pytest.fixture(scope="session")
def plain(tiny, tmp_path_factory):
    """One worker with one thread, which prefills each prompt whole: the oracle for every cluster."""
    flags = ["--port", 0, "--num_threads", 1, "--max-num-tokens", 16384]
    with Server(tmp_path_factory.mktemp("plain"), "serve", tiny, *flags) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def split(tiny, tmp_path_factory):
    """1x1 with every default."""
    with Server.cluster(tmp_path_factory.mktemp("split"), tiny) as server:
        yield server.ready()
