"""The editors' schema accepts what Baton accepts, and marks unknown keys and wrong values."""

import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from baton.config import trtllm_keys
from baton.config.json_schema import json_schema
from baton.config.key_docs import key_fields
from baton.config.model_list import read_model_list
from baton.config.schema import ClusterConfig, validate
from baton.config.yaml_file import parse_yaml
from baton.errors import SetupError
from tests.config.test_model_list import MERGED
from tests.config.test_trtllm_keys import SPELLINGS
from tests.end_to_end.test_drop_in import WINDOWS_FILE

ROOT = Path(__file__).parents[2]
FILES = sorted(path for path in ROOT.glob("configs/**/*.yaml") if path.parent.name != "ray-serve")


@pytest.fixture(scope="module")
def marks():
    """Returns what an editor would mark in a text. It reads plain YAML, without Baton's loader."""
    Draft7Validator.check_schema(schema := json.loads(json.dumps(json_schema())))
    return lambda text: [error.message[:200] for error in Draft7Validator(schema).iter_errors(yaml.safe_load(text))]


def read(text):
    keys = parse_yaml(text, "file")
    return read_model_list(keys, "file") if "models" in keys else validate(ClusterConfig, keys, "file", set())


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_each_example_points_to_the_schema_and_fits_it(marks, path):
    named = re.match(r"# yaml-language-server: \$schema=(.*)", text := path.read_text())
    assert (path.parent / named[1]).resolve() == (ROOT / "configs/schema.json").resolve() and marks(text) == []


def test_the_manuals_examples_fit(marks):
    texts = [text for page in ROOT.glob("docs/*.md") for text in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())]
    ours = [text for text in texts if not parse_yaml(text, "").keys() & {"applications", "apiversion"}]
    assert len(ours) > 5 and [mark for text in ours for mark in marks(text)] == []


@pytest.mark.parametrize(
    "text",
    [
        WINDOWS_FILE,
        MERGED,
        *(theirs for theirs, _ in SPELLINGS),
        *(f"kv_cache_config: {{host_cache_size: {size}}}" for size in ("20GB", "1.5 TB", "512MiB", "1e9", 9, 2.5)),
        "scheduler_config: {capacity_scheduler_policy: GUARANTEED_NO_EVICT, context_chunking_policy: EQUAL_PROGRESS}",
        "{device: GPU, dtype: BF16, log_level: WARN}",
        "{generation_config: vllm, tool_parser: off, reasoning_parser: none}",
        "{gpus: 1, cors_origins: '*', served_model_name: [a, 3], worker_ports: [1, 2], ucx_devices: [eth0]}",
        "{lora_modules: {Pirate: a}, max_loras: 2, enable_lora: 'yes', lora_config: {lora_ckpt_source: HF}}",
        "lora_modules: [a=b, {name: c, path: d}]",
        "ray: {direct_ingress_ports: 8001-8004, context_labels: {zone: 1, spot: true}}",
        "{otlp_traces_endpoint: 'grpc://localhost:4317', grpc: false, middleware: [], autoscaling: {}}",
        "{context_servers: null, encoder_servers: {urls: 'localhost:1', log_level: info}}",
        "",
    ],
    ids=lambda text: text[:40],
)
def test_what_baton_accepts_is_not_marked(marks, text):
    assert read(text) and marks(text) == []


def test_every_key_takes_null_and_its_own_default(marks):
    for path, field in key_fields().items():
        for value in [] if field.is_required() else [None, field.default]:
            keys = value.model_dump(exclude_unset=True) if hasattr(value, "model_dump") else value
            for name in reversed(path.split(".")):
                keys = {name: keys}
            if path.startswith("speculative_config."):
                keys["speculative_config"]["decoding_type"] = "NGram"
            assert marks(json.dumps({"context_servers": keys} if path in ("urls", "num_instances") else keys)) == []


def test_every_key_without_effect_is_accepted_but_not_offered(marks):
    ignored = dict.fromkeys(set(trtllm_keys.NO_EFFECT) - ClusterConfig.model_fields.keys(), 1)
    assert marks(json.dumps(ignored | {"context_servers": ignored})) == []
    assert not ignored.keys() & json_schema()["properties"].keys()


@pytest.mark.parametrize(
    "text",
    [
        "default_max_tokens: 1",
        "kv_cache_config: {tokens_per_block: 33}",
        "max_model_len: 1",
        "generation_servers: {kv_cache_config: {max_tokenz: 4}}",
        "generation_servers: {port: 1}",
        "num_instances: 2",
        "pytorch_backend_config: {use_cuda_grpah: true}",
        "max_batch_size: many",
        "max_batch_size: 0",
        "max_batch_size: 1.5",
        "max_batch_size: true",
        "max_seq_len: [1]",
        "use_cuda_graph: maybe",
        "device: tpu",
        "gpus: [a]",
        "hostname: 1",
        "kv_cache_config: 3",
        "kv_cache_config: {host_cache_size: lots}",
        "kv_cache_config: {free_gpu_memory_fraction: 90}",
        "tp_size: two",
        "tool_parser: mine",
        "worker_ports: 20000",
        "speculative_config: {max_draft_len: 3}",
        "speculative_config: {decoding_type: Medusa}",
        "quant_config: {quant_algo: FP8}",
        "load_format: dummy",
        "models: a",
        "models: [{served_model_name: a}]",
        "models: [{model: a, port: 1}]",
        "models: [{model: a, max_batchsize: 1}]",
    ],
)
def test_what_baton_refuses_is_marked(marks, text):
    with pytest.raises(SetupError):
        read(text)
    assert marks(text)
