import sys
from typing import Any

import click

from baton.cli import common
from baton.errors import RequestError, SetupError
from baton.frontend.parameters import Parameters
from baton.kv_cache.layout import QUANTIZED_KV_DTYPES
from baton.offline.chat_formats import CHAT_FORMATS
from baton.offline.output_files import Outputs
from baton.offline.prompt_files import PromptLine, read_prompts

MAX_GENERATIONS = 10_000_000
_DTYPES = click.Choice(["auto", "bf16", "fp16", "fp32", "bfloat16", "float16", "float32"], case_sensitive=False)
_KV_DTYPES = click.Choice([*_DTYPES.choices, *QUANTIZED_KV_DTYPES], case_sensitive=False)
_CHATS = click.Choice(["model", *CHAT_FORMATS, "0"], case_sensitive=False)
_POSITIVE = click.IntRange(min=1)
_BATCH_FLAGS = "prompt_rounds", "chat", "max_new_tokens", "max_decode_sequences", "flush_every", "metrics", "images"
_KEY_FLAGS = (
    "device",
    "kernels",
    "dtype",
    "quantization",
    "num_threads",
    "revision",
    "tokenizer",
    "chat_template",
    "generation_config",
)


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.argument("prompts", nargs=-1, metavar="[PROMPT]...")
@click.option(
    "--input", "inputs", multiple=True, metavar="FILE", help="Text with a prompt a line, or JSONL; - is stdin."
)
@click.option("--image", "images", multiple=True, metavar="FILE", help="Goes before each prompt. May be repeated.")
@click.option("--allowed_media_domains", multiple=True, metavar="HOST", help="Images may be downloaded from it.")
@click.option("--out_prefix", default="gen", help="Prompt n goes to <out_prefix>_<n>.txt.")
@click.option("--overwrite", is_flag=True, help="Replace all the files of an earlier run with this prefix.")
@click.option("--max_new_tokens", type=_POSITIVE, default=128)
@click.option("--max_session_tokens", type=click.IntRange(min=2), default=2048, help="Prompt plus generation.")
@click.option("--max_decode_sequences", type=click.IntRange(1, 4096), default=32, help="Most prompts that run at once.")
@click.option("--flush_every", type=_POSITIVE, default=8, help="Tokens between writes to a file.")
@click.option("--temperature", type=float, help="[default: the model's own, or greedy if it has no sampling defaults]")
@click.option("--top_p", type=float, help="[default: the model's own, or 1]")
@click.option("--top_k", type=int, help="0 keeps every token.  [default: the model's own, or 0]")
@click.option("--seed", type=int, help="For every prompt.  [default: 42 + n for prompt n]")
@click.option("--chat", type=_CHATS, default="model", help="The format and its stop tokens; 0 for raw text.")
@click.option("--prompt_rounds", type=_POSITIVE, default=1, help="Repeat the prompts, keeping the prefix cache.")
@click.option(
    "--prefix_cache_entries",
    type=click.IntRange(min=0),
    help="Most prompts kept for reuse; 0 turns reuse off.  [default: what the pool holds]",
)
@click.option("--kv_storage_dtype", type=_KV_DTYPES, default="auto", help="auto is the weights' dtype.")
@click.option("--dtype", type=_DTYPES, default="auto", help="Of the weights; auto is the checkpoint's.")
@click.option("--quantization", default="auto", help="q8_0, q4_0 or fp8: quantize 16-bit weights as they load.")
@click.option("--device", default="auto", help="auto, cpu or cuda.")
@click.option("--kernels", default="auto", help="auto, or reference for plain torch.")
@click.option("--num_threads", type=click.IntRange(1, 1024), help="Kernel threads.  [default: one for each core]")
@click.option("--metrics", type=bool, default=True, is_flag=False, flag_value=True, help="Print the report: on or off.")
@common.model_file_options
def generate(model: str, prompts: tuple[str, ...], inputs: tuple[str, ...], **flags: Any) -> None:
    """Generate from many prompts with no server, each into a file of its own."""
    sampling = common.given(**{key: flags[key] for key in ("temperature", "top_p", "top_k", "seed")})
    try:
        Parameters.checked(sampling)
    except RequestError as error:
        raise click.UsageError(f"--{error}") from None
    if flags["chat_template"] and flags["chat"] != "model":
        raise click.UsageError(f"--chat_template would not be used with --chat {flags['chat']}")
    entries = _gather(prompts, inputs)
    if (count := len(entries) * flags["prompt_rounds"]) > MAX_GENERATIONS:
        raise SetupError(f"{count} generations are more than the limit of {MAX_GENERATIONS}")
    outputs = Outputs(flags["out_prefix"], flags["overwrite"], list(inputs))

    from baton.offline.batch import BatchOptions, run_batch  # loads torch

    options = BatchOptions(model, _settings(flags), sampling, **{key: flags[key] for key in _BATCH_FLAGS})
    try:
        sys.exit(run_batch(entries, outputs, options))
    except RequestError as error:  # the engine itself has failed
        raise SetupError(str(error)) from None


def _gather(prompts: tuple[str, ...], inputs: tuple[str, ...]) -> list[PromptLine]:
    entries = []
    for number, prompt in enumerate(prompts, 1):
        entries += read_prompts("-") if prompt == "-" else [PromptLine(f"argument {number}", prompt)]
    for name in inputs:
        entries += read_prompts(name)
    if not entries:
        raise click.UsageError("there is no prompt; give some after MODEL, or with --input")
    return entries


def _settings(flags: dict[str, Any]) -> dict[str, Any]:
    kept = flags["prefix_cache_entries"]
    return {
        **{key: flags[key] for key in _KEY_FLAGS},
        **({"allowed_media_domains": list(hosts)} if (hosts := flags["allowed_media_domains"]) else {}),
        "max_seq_len": flags["max_session_tokens"],
        "max_batch_size": flags["max_decode_sequences"],
        "kv_cache_config": {
            "dtype": flags["kv_storage_dtype"],
            "enable_block_reuse": kept != 0,
            "max_cached_prompts": kept or None,
        },
    }
