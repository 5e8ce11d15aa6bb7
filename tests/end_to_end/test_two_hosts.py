"""The example of a cluster on two hosts."""

import sys
from pathlib import Path

import psutil
import pytest
import yaml

from tests.conftest import TRANSPORTS
from tests.support.requests import EXACT, bits
from tests.support.servers import Server, free_port_range, listening
from tests.support.tiny_model import some_tokens

EXAMPLES = Path(__file__).parents[2] / "configs/two-hosts"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems have one loopback address")
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_two_host_example_and_a_wrong_address_in_it(tiny, plain, tmp_path, transport):
    """The hosts are two loopback addresses here."""
    first = free_port_range(21)
    (tmp_path / "baton-secret").write_text("the same on both hosts\n")

    def example(name, **changes):
        text = (EXAMPLES / name).read_text().replace("10.0.0.", "127.0.0.")
        text = text.replace("20000-20019", f"{first}-{first + 19}").replace(":8001", f":{first + 20}")
        text = text.replace("~/", f"{tmp_path}/")
        return {**yaml.safe_load(text), "cache_transceiver_config": {"backend": transport}, **changes}

    (tmp_path / "worker.yaml").write_text(yaml.safe_dump(example("worker.yaml", tensor_parallel_size=2)))
    flags = ["--host", "127.0.0.2", "--port", first + 20, "--config", tmp_path / "worker.yaml"]
    body = {**EXACT, "prompt": some_tokens(100), "seed": 1}

    def router(**changes):
        keys = example("router.yaml", port=0, **changes)
        del keys["model"]
        return Server.cluster(tmp_path / "a", tiny, **keys)

    with Server(tmp_path / "b", "serve", tiny, *flags):
        with router() as server:
            assert bits(server.ready().complete(**body)) == bits(plain.complete(**body))
            assert server.router_info()["failed_links"] == [] and server.total("blocks_received") == 4
            whole, divided = (listening([psutil.Process(worker["pid"])]) for worker in server.workers())
            in_range = {(host, port) for host, port in whole | divided if first <= port < first + 20}
            assert len(in_range) >= 4 and whole <= in_range
            assert divided <= in_range
        if transport == "zmq":  # its worker listens on 127.0.0.1
            with router(advertised_address="127.0.0.3") as server:
                (link,) = server.ready().router_info()["failed_links"]
                assert (link["reader"], link["source"]) == (f"127.0.0.2:{first + 20}", "context-0")
                assert "cannot read KV from context-0 at 127.0.0.3: no answer" in server.output.split("Ready at")[0]
