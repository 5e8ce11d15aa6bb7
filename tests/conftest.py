import os
import signal
import sys

import pytest
import torch

from baton import LLM, Encoder
from baton.models.locate import locate_model
from tests.support.collector import Collector
from tests.support.drafters import DEEP, write_drafters
from tests.support.servers import Server
from tests.support.tiny_encoders import FLAN, write_encoder, write_t5
from tests.support.tiny_model import CONFIG, REAL_MODEL, noise, write_adapter, write_tiny_model

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

TRANSPORTS = [pytest.param("nixl", marks=pytest.mark.skipif(sys.platform != "linux", reason="Linux only")), "zmq"]


def pytest_collection_modifyitems(items):
    """Groups the tests by file for `--dist loadgroup`, with one group for all files that use the `split` cluster.

    That cluster then starts in one xdist process only. The long groups go first, so short ones even out the end.
    """
    with_split = {item.path for item in items if "split" in item.fixturenames and not item.get_closest_marker("slow")}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("split" if item.path in with_split else item.nodeid.split("::")[0]))
    items.sort(key=lambda item: (item.path.stem != "test_ray", item.path.parent.name not in ("end_to_end", "gpu")))


@pytest.fixture(scope="session", autouse=True)
def private_user_secret(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("BATON_CLUSTER_SECRET", raising=False)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real():
    return locate_model(REAL_MODEL)


@pytest.fixture(scope="session")
def registered(tmp_path_factory):
    """The YAML keys that give a server the tests' processors and adapter."""
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), noise(7, CONFIG["hidden_size"], seed=9))
    names = {"no_repeats": "no_repeats", "ramp": "Ramp", "broken": "broken", "logged": "logged", "parrot": "parrot"}
    names |= {"sabotage": "sabotage", "poison": "poison", "gate": "gate"}
    return {
        "logits_processors": {name: f"example_processors:{attribute}" for name, attribute in names.items()},
        "prompt_adapters": {"pirate": str(adapter)},
    }


@pytest.fixture(scope="session")
def plain(tiny, registered, tmp_path_factory):
    """One worker with one thread and no prefix cache, which prefills each prompt whole: every cluster's oracle."""
    folder, flags = tmp_path_factory.mktemp("plain"), ["--num_threads", 1, "--max-num-tokens", 16384]
    with Server.serve(folder, tiny, *flags, kv_cache_config={"enable_block_reuse": False}, **registered) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def split(tiny, registered, tmp_path_factory):
    """One context and one generation worker, with every worker key at its default."""
    with Server.cluster(
        tmp_path_factory.mktemp("split"), tiny, cors_origins=["https://App.example/"], **registered
    ) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def llm(tiny, registered):
    with LLM(tiny, max_num_tokens=4096, max_seq_len=2048, prompt_adapters=registered["prompt_adapters"]) as llm:
        yield llm


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("scorer"), "BertForSequenceClassification")


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return write_t5(tmp_path_factory.mktemp("t5"), **FLAN)


@pytest.fixture(scope="session")
def alone(bert):
    """The encoders' oracle: one thread, and one input a step."""
    with Encoder(bert, num_threads=1, max_batch_size=1) as encoder:
        yield encoder


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("deep"), **DEEP)


@pytest.fixture(scope="session")
def drafters(tmp_path_factory):
    return write_drafters(tmp_path_factory.mktemp("drafters"))


@pytest.fixture(scope="session")
def collector():
    with Collector() as collector:
        yield collector
