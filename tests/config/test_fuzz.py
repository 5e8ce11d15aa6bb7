"""A cluster's file is planned, or refused with a message for its author."""

import socket
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub.constants
import yaml

from baton.cli.disaggregated import read_file
from baton.config.plan import plan_only
from baton.config.sections import Section
from baton.config.summary import describe_plan
from baton.config.trtllm_keys import FLATTENED, RENAMED
from baton.errors import SetupError
from tests.support.mutations import ODD, damage, fuzz, mutate

CONFIGS = Path(__file__).parents[2] / "configs"
RARE = """
advertised_address: localhost
worker_ports: 20000-20099
ucx_devices: [lo]
api_key: one
admin_key: another
cors_origins: [https://app.example]
chat_template: "{{ messages }}"
request_log: requests.jsonl
logits_processors: {ramp: "example_processors:Ramp"}
otlp_config: {otlp_traces_endpoint: "grpc://localhost:4317"}
debug_config: {output_dir: dumps, debug_tensor_names: ["*"], iterations: [1], profile_layers: true}
kv_cache_config: {max_tokens: 999, tokens_per_block: 16, dtype: fp16, free_gpu_memory_fraction: 0.5}
pytorch_backend_config: {use_cuda_graph: true, cuda_graph_batch_sizes: [1, 2]}
"""
YAML_PIECES = [b"&a ", b"*a", b"<<: ", b"? ", b"- ", b"\t", b"\r", b"---\n", b"|\n", b"[", b"{", b"'", b'"\\ud800"']
YAML_PIECES += [b"= ", b"0o9", b"1:2:3", b"2001-02-30", b"9" * 5000, b"0x" + b"f" * 5000, b"\xef\xbb\xbf", b"\xff\xfe"]
YAML_PIECES += [b" !!%s " % tag for tag in b"int float bool binary timestamp set omap pairs map seq str null".split()]


def known_keys(section=Section):
    own = {*section.model_fields, *section.unsupported}
    return own.union(*map(known_keys, section.__subclasses__()))


def test_cluster_files(tiny, registered, tmp_path, monkeypatch):
    looked_up = set()

    def no_dns(host, *args, look_up=socket.getaddrinfo, **options):
        looked_up.add(host)
        return look_up(host, *args, **options | ({} if host == "localhost" else {"flags": socket.AI_NUMERICHOST}))

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # or each odd name waits out its retries
    monkeypatch.setattr(socket, "getaddrinfo", no_dns)
    monkeypatch.chdir(tmp_path)
    for name, target in {"tiny": tiny, "adapter": registered["prompt_adapters"]["pirate"]}.items():
        Path(name).symlink_to(target)
    examples = [path for path in sorted(CONFIGS.glob("*.yaml")) if path.stem != "models"]
    named = {"tokenizer": "tiny", "prompt_adapters": {"pirate": "adapter"}, "ssl_certfile": None}
    named |= {"speculative_config": {"decoding_type": "DraftTarget", "speculative_model": "tiny", "max_draft_len": 2}}
    corpus = [*(yaml.safe_load(path.read_text()) for path in examples), yaml.safe_load(RARE), named]
    corpus, keys = (
        [{**each, "model": "tiny"} for each in corpus],
        sorted({*known_keys(), *FLATTENED, *(old.rpartition(".")[2] for old in RENAMED)}),
    )

    def make(rng):
        text = yaml.safe_dump(mutate(rng, corpus, keys, [*ODD, 10**400, "\ud800", float("inf")]), sort_keys=False)
        return damage(rng, text.encode(), YAML_PIECES) if rng.random() < 0.4 else text.encode()

    def check(text):
        (path := Path("cluster.yaml")).write_bytes(text)
        try:
            config = read_file(path, no_effect := set(), launch=False)
            assert not config.model or describe_plan(plan_only(config, no_effect)[0])
        except SetupError:
            return "refused"
        return "planned"

    assert fuzz(400, make, check).keys() == {"planned", "refused"}
    assert urlsplit(huggingface_hub.constants.ENDPOINT).hostname not in looked_up
