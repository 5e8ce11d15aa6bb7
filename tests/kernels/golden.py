"""Hashes of the bits that the kernels return."""

import hashlib
import tempfile
from dataclasses import astuple
from functools import partial
from pathlib import Path

from baton.kernels.interface import NUMERICS_VERSION, SampleSpec
from baton.kernels.noise import noise_key
from baton.kv_cache.block_files import BlockFiles, Section
from baton.runner.settings import LoraSettings
from tests.support.adapters import fill_slots, write_lora
from tests.support.families import write_family
from tests.support.in_process import load_executor, span_after
from tests.support.tiny_model import NUM_TOKENS, some_tokens, write_tiny_model

# A change here is a change to users' answers: raise NUMERICS_VERSION with it.
GOLDEN = {1: {"bfloat16": "f383a75fda405962", "float16": "40e3e95a5ccb973b", "float32": "e6e0cddfa65b7c13"}}
GOLDEN_FAMILIES = {
    1: {"qwen3_5": "02b7b506fe3402f9", "granite_hybrid": "5e25d8a8a8ef176f", "deepseek_v3": "78c112b27ed461b4"}
}
GOLDEN_KV = {
    1: {
        "int8": "5b824227ccce12e0",
        "fp8": "31136024dba6b10d",
        "int8 latent": "72dfbdf7aafd107a",
        "fp8 latent": "1bbbe8da30a4b9aa",
    }
}
GOLDEN_LORA = {1: {"adapter": "240e5b09f24dfa31", "adapter on q4_0": "2a76e533a89d25ad"}}
# By the numerics version and the version of the disk tier's format. Old files must not be read in a new layout.
GOLDEN_FILES = {(1, 1): {"bfloat16": "c449d3acb67ffe74", "int8": "4178e065b1434976"}}
_HASHED_FORM = "Drawn(token={}, logprob={}, top_logprobs={})"  # spelled out, so that a rename changes no hash


def family_fingerprints():
    return {name: _fingerprint(partial(write_family, name=name)) for name in GOLDEN_FAMILIES[NUMERICS_VERSION]}


def kv_fingerprints():
    models = {"": write_tiny_model, " latent": partial(write_family, name="deepseek_v3")}
    return {
        dtype + name: _fingerprint(write, kv_dtype=dtype) for name, write in models.items() for dtype in ("int8", "fp8")
    }


def lora_fingerprints():
    write = partial(write_tiny_model, hidden_size=96, intermediate_size=352, head_dim=16)
    bases = {"adapter": {}, "adapter on q4_0": {"quantization": "q4_0"}}
    return {name: _fingerprint(write, lora=LoraSettings(1, 64), **keys) for name, keys in bases.items()}


def fingerprint(dtype):
    return _fingerprint(partial(write_tiny_model, dtype=dtype, intermediate_size=333, attention_bias=True))


def _fingerprint(write, **settings):
    with tempfile.TemporaryDirectory() as folder:
        runner = load_executor(model := write(Path(folder)), threads=2, **settings)
        if slot := int("lora" in settings):
            fill_slots(runner.runner, [write_lora(model, model / "adapter", rank=19)])
    digest, tokens, start = hashlib.sha256(), some_tokens(200), 0
    for count in (1, 2, 3, 4, 5, 6, 7, 60, 60, 1, 50, 1):  # every tile height, on both sides of a key tile's edge
        span = span_after(runner.layout, tokens[start : start + count], start, len(tokens), count, adapter_slot=slot)
        logits = runner.forward([span])
        draws = [SampleSpec(row, 0.8, 50, 0.9, noise_key(1, 0, start + row), 3) for row in range(count)]
        digest.update(logits.contiguous().numpy().tobytes())
        drawn = runner.kernels.sample(logits, draws, NUM_TOKENS)
        digest.update(f"[{', '.join(_HASHED_FORM.format(*astuple(each)) for each in drawn)}]".encode())
        start += count
    return digest.hexdigest()[:16]


def block_file_fingerprint(kv_dtype):
    """Hashes the disk tier's file of a block, whose bytes a later release must read as this one meant them."""
    with tempfile.TemporaryDirectory() as folder:
        runner = load_executor(write_tiny_model(Path(folder)), kv_dtype=kv_dtype)
        runner.forward([span_after(runner.layout, some_tokens(32), 0, 32)])
        pool, path = runner.kernels.pool_memory(runner.cache), f"{folder}/block"
        files = BlockFiles(Section("a numerics id", b"a layout", 0), pool.block_bytes)
        (spare,) = pool.host_buffers(1, files.spare_bytes)
        pool.copy_out([0], [files.buffer_for(path, spare)])
        files.write(b"a name", path, spare)
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
