"""The flags for a worker's keys, each under `trtllm-serve`'s name and vLLM's."""

import re
from decimal import Decimal
from typing import Any

import click

from baton.cli import common
from baton.config import vllm_keys

_MULTIPLIERS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_OWN_LENGTH = "None"  # as a key's value, this selects its default


class TokenCount(click.ParamType):
    """A number of tokens as vLLM writes it: 32k is 32,000 and 32K is 32,768."""

    name = "tokens"

    def __init__(self, takes_auto: bool = False) -> None:
        self._takes_auto = takes_auto

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if self._takes_auto and str(value).strip().lower() in ("auto", "-1"):
            return _OWN_LENGTH
        if found := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kKmM])", str(value).strip()):
            return int(Decimal(found[1]) * _MULTIPLIERS[found[2]])
        return click.INT.convert(value, param, ctx)


def _switch(name: str, help: str) -> common.Decorator:
    return click.option(f"--{name}/--no_{name}", default=None, help=help)


options = common.together(
    click.option("--device", help="auto, cpu or cuda. Default: a GPU where there is one."),
    click.option("--dtype", help="Of the weights. Default: the checkpoint's."),
    click.option("-q", "--quantization", help="q8_0, q4_0 or fp8: quantize 16-bit weights as they load."),
    click.option("--max_batch_size", "--max_num_seqs", type=int, help="Most requests that run at once."),
    click.option("--max_num_tokens", "--max_num_batched_tokens", type=TokenCount(), help="Most tokens in one step."),
    click.option(
        "--max_seq_len",
        "--max_model_len",
        type=TokenCount(takes_auto=True),
        help="Most tokens in a request, prompt and output together. 32k is 32,000, and 32K is 32,768.",
    ),
    click.option("--num_threads", type=int, help="Kernel threads. Default: one for each core."),
    click.option(
        *("-tp", "--tp_size", "--tensor_parallel_size", "tensor_parallel_size"),
        type=int,
        help="Ranks that share each layer.",
    ),
    click.option(
        *("-pp", "--pp_size", "--pipeline_parallel_size", "pipeline_parallel_size"),
        type=int,
        help="Stages that split the layers.",
    ),
    click.option(
        *("--ep_size", "--moe_expert_parallel_size", "moe_expert_parallel_size"),
        type=int,
        help="Groups of those ranks that split the experts.",
    ),
    click.option(
        "--enable_attention_dp", is_flag=True, default=None, help="Those ranks split the requests, not the heads."
    ),
    click.option(
        *("--kv_cache_free_gpu_memory_fraction", "--free_gpu_memory_fraction", "--gpu_memory_utilization"),
        "free_gpu_memory_fraction",
        type=float,
        help="The share that the KV pool may take of the memory left after the weights; not, as in vLLM, of the card.",
    ),
    click.option("--kv_cache_dtype", help="int8 or fp8 halves the KV. Default: that of the weights."),
    click.option("--block_size", type=int, help="Tokens in a KV block: 16, 32, 64 or 128. Default: 32."),
    _switch("enable_prefix_caching", "Reuse the KV of earlier prompts. Default: on."),
    _switch("enforce_eager", "Use no CUDA graphs."),
    _switch("async_scheduling", "Plan the next step during this one. Default: on, except with one CPU thread."),
    click.option("--enable_auto_tool_choice", is_flag=True, default=None, help="Read tool calls, as is the default."),
)


def as_keys(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that were given, by the keys that they set."""
    keys = {vllm_keys.RENAMED.get(name, name): value for name, value in common.given(**flags).items()}
    if "enforce_eager" in keys:
        keys["use_cuda_graph"] = not keys.pop("enforce_eager")
    if keys.pop("enable_auto_tool_choice", False):
        keys.setdefault("tool_parser", "auto")
    return keys
