"""An unknown key is pointed to the key that was meant, or to none."""

import re

import pytest

from baton.config import trtllm_keys, vllm_keys
from baton.config.key_docs import key_fields
from baton.config.schema import ClusterConfig, ServerConfig, validate
from baton.config.yaml_file import parse_yaml
from baton.errors import SetupError

NO_HINT = "`baton schema` lists the keys"


def hint(text, kind=ClusterConfig):
    with pytest.raises(SetupError, match="unknown key") as raised:
        validate(kind, parse_yaml(text, "file"), "file", set())
    return str(raised.value).partition("; ")[2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prot: 1", "did you mean 'port'?"),
        ("batch_size: 1", "did you mean 'max_batch_size'?"),
        ("max_seq_length: 1", "did you mean 'max_seq_len'?"),
        ("max-batch-size: 1", "did you mean 'max_batch_size'?"),
        ("tensor_paralel: 1", "did you mean 'tensor_parallel_size'?"),
        ("tp_sise: 1", "did you mean 'tensor_parallel_size'?"),
        ("ep_size: 1", "did you mean 'moe_expert_parallel_size'?"),
        ("modles: []", "did you mean 'models'?"),
        (
            "max_tokens: 1",
            "each request limits its own output, and kv_cache_config.max_tokens is the size of the KV pool",
        ),
        ("tokens_per_blok: 1", "did you mean 'tokens_per_block', under kv_cache_config?"),
        ("num_instance: 1", "did you mean 'num_instances', under context_servers or generation_servers?"),
        ("context_servers: {log_levl: info}", "did you mean 'log_level', at the top level?"),
        ("max_model_len: 1", "that is vLLM's name, and Baton's is max_seq_len"),
        ("generation_servers: {max-num-seqs: 1}", "that is vLLM's name, and Baton's is max_batch_size"),
        ("max_modle_len: 1", "did you mean 'max_seq_len'?"),
        ("enforce_eager: true", "that is vLLM's key; here, set `use_cuda_graph` to false"),
        ("speculative_config: {decoding_type: NGram, num_speculative_tokens: 1}", "speculative_config.max_draft_len"),
        *((f"{key}: 1", NO_HINT) for key in ("default_max_tokens", "max_new_tokens", "min_batch_size", "dp_size")),
        *((f"{key}: 1", NO_HINT) for key in ("temperature", "num_gpus", "server_rol", "quant_confg", "''", "_")),
        ("autoscaling: {max_generation_instances: 1}", NO_HINT),
    ],
)
def test_a_hint(text, expected):
    assert hint(text).endswith(expected)


def test_a_servers_file_is_told_what_only_a_clusters_takes():
    assert hint("prot: 1", ServerConfig) == "did you mean 'port', at the top level of a cluster's file?"
    assert hint("server_rol: 1", ServerConfig) == "did you mean 'server_role'?"


def slipped(name):
    return f"{name[:2]}{name[1:]}"  # its second letter twice


def nested(path):
    section, _, key = path.rpartition(".")
    drafter = "decoding_type: NGram, " if section == "speculative_config" else ""
    return f"{section}: {{{drafter}{slipped(key)}: 1}}" if section else f"{slipped(key)}: 1"


def test_a_slip_in_any_key_leads_back_to_it():
    paths = key_fields().keys() - {"server_role", "speculative_config.eagle3_one_model"}
    assert [path for path in paths if f"'{path.rpartition('.')[2]}'" not in hint(nested(path))] == []


def test_a_slip_in_an_ignored_or_refused_key_leads_to_none_of_them():
    useless = {*trtllm_keys.NO_EFFECT, *trtllm_keys.UNSUPPORTED} - ClusterConfig.model_fields.keys()
    useless |= {f"kv_cache_config.{key}" for key in trtllm_keys.KV_CACHE_NO_EFFECT}
    useless |= {f"speculative_config.{key}" for key in (*trtllm_keys.SPECULATION_NO_EFFECT, "eagle3_one_model")}
    hints = {path: found for path in useless if (found := hint(nested(path))) != NO_HINT}
    # These are also the names of keys that take effect, in another section.
    assert hints.keys() == {"backend", "speculative_model"} and all("under" in each for each in hints.values())


def test_advice_on_vllms_names_leads_only_to_keys_that_exist():
    named = {key for advice in vllm_keys.ADVICE.values() for key in re.findall(r"`([\w.]+)`", advice)}
    assert named | set(vllm_keys.RENAMED.values()) <= key_fields().keys()
