import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from baton.cli import common
from baton.config.overrides import Overrides
from baton.config.schema import ServingConfig, validate
from baton.errors import RequestError, SetupError
from baton.evals.targets import AGGREGATED, AS_WRITTEN, Target, split_target, url_target
from baton.frontend.parameters import Parameters
from baton.kv_cache.layout import QUANTIZED_KV_DTYPES
from baton.offline.chat_formats import CHAT_FORMATS
from baton.offline.job.folder import JobFolder
from baton.offline.job.run import JobOptions, run_job
from baton.offline.output_files import Outputs
from baton.offline.prompt_files import read_prompts, stream_prompts
from baton.offline.prompt_lines import PromptLine

MAX_GENERATIONS = 10_000_000
_DTYPES = click.Choice(["auto", "bf16", "fp16", "fp32", "bfloat16", "float16", "float32"], case_sensitive=False)
_KV_DTYPES = click.Choice([*_DTYPES.choices, *QUANTIZED_KV_DTYPES], case_sensitive=False)
_CHATS = click.Choice(["model", *CHAT_FORMATS, "0"], case_sensitive=False)
_POSITIVE = click.IntRange(min=1)
_BATCH_FLAGS = "prompt_rounds", "chat", "max_new_tokens", "max_decode_sequences", "flush_every", "metrics", "images"
_FILE_FLAGS = "revision", "tokenizer", "chat_template", "generation_config"
_KEY_FLAGS = "device", "kernels", "dtype", "quantization", "num_threads"
_WORKER_FLAGS = {*_KEY_FLAGS, "max_session_tokens", "max_decode_sequences", "prefix_cache_entries", "kv_storage_dtype"}
_WORKER_FLAGS |= {"allowed_media_domains"}
_JOB_FLAGS, _FILES_FLAGS = {"resume", "path", "url", "api_key"}, {"out_prefix", "flush_every", "prompt_rounds"}
_NO_PROMPT = "there is no prompt; give some after MODEL, or with --input"


@click.command(context_settings={"show_default": True})
@click.argument("model", required=False)
@click.argument("prompts", nargs=-1, metavar="[PROMPT]...")
@click.option(
    "--input", "inputs", multiple=True, metavar="FILE", help="Text, JSONL, CSV or OpenAI's batch lines; - is stdin."
)
@click.option("--output", metavar="FILE", help="Run a batch job, and write OpenAI's result lines to this one file.")
@click.option("--resume", is_flag=True, help="Go on with the job of --output, or start it if it has no result yet.")
@common.config_option(help="Run the job on this cluster. MODEL is then optional.")
@common.set_option
@click.option("--url", metavar="URL", help="Run the job on a cluster that is up. MODEL is then optional.")
@click.option("--api_key", envvar="OPENAI_API_KEY", help="For --url.  [default: $OPENAI_API_KEY]")
@click.option("--image", "images", multiple=True, metavar="FILE", help="Goes before each prompt. May be repeated.")
@click.option("--allowed_media_domains", multiple=True, metavar="HOST", help="Images may be downloaded from it.")
@click.option("--out_prefix", default="gen", help="Prompt n goes to <out_prefix>_<n>.txt.")
@click.option("--overwrite", is_flag=True, help="Replace --output, or all of an earlier run's files with this prefix.")
@click.option("--max_new_tokens", type=_POSITIVE, default=128)
@click.option(
    "--max_session_tokens", "--max_model_len", type=click.IntRange(min=2), default=2048, help="Prompt plus generation."
)
@click.option(
    "--max_decode_sequences",
    "--max_num_seqs",
    type=click.IntRange(1, 4096),
    default=32,
    help="Most prompts that run at once.",
)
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
def generate(model: str | None, prompts: tuple[str, ...], inputs: tuple[str, ...], **flags: Any) -> None:
    """Generate from many prompts, each into a file of its own, or run a batch job into one file."""
    sampling = common.given(**{key: flags[key] for key in ("temperature", "top_p", "top_k", "seed")})
    try:
        Parameters.checked(sampling)
    except RequestError as error:
        raise click.UsageError(f"--{error}") from None
    if flags["chat_template"] and flags["chat"] != "model":
        raise click.UsageError(f"--chat_template would not be used with --chat {flags['chat']}")
    if not (model or flags["path"] or flags["url"]):
        raise click.UsageError("Missing argument 'MODEL'.")
    if not (prompts or inputs):
        raise click.UsageError(_NO_PROMPT)
    context = click.get_current_context()
    given = {name for name in flags if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    if flags["output"] is not None:
        _refuse(given & _FILES_FLAGS, "does not go with --output")
        sys.exit(_run_job(model, prompts, inputs, flags, given, sampling))
    _refuse(given & _JOB_FLAGS, "needs --output")
    assert model
    entries = list(_gather(prompts, inputs, read_prompts))
    if not entries:
        raise click.UsageError(_NO_PROMPT)
    if all(entry.batch_line or entry.problem for entry in entries) and any(entry.batch_line for entry in entries):
        raise click.UsageError("the input is in OpenAI's batch format; give --output FILE for its results")
    if (count := len(entries) * flags["prompt_rounds"]) > MAX_GENERATIONS:
        raise SetupError(f"{count} generations are more than the limit of {MAX_GENERATIONS}")
    outputs = Outputs(flags["out_prefix"], flags["overwrite"], list(inputs))

    from baton.offline.batch import BatchOptions, run_batch  # loads torch

    options = BatchOptions(model, _settings(flags), sampling, **{key: flags[key] for key in _BATCH_FLAGS})
    try:
        sys.exit(run_batch(entries, outputs, options))
    except RequestError as error:  # the engine itself has failed
        raise SetupError(str(error)) from None


def _refuse(names: set[str], reason: str) -> None:
    if names:
        flag = {"path": "-c", "assignments": "--set"}.get(name := min(names), f"--{name}")
        raise click.UsageError(f"{flag} {reason}")


def _gather(
    prompts: tuple[str, ...], inputs: tuple[str, ...], read: Callable[[str], Iterable[PromptLine]]
) -> Iterator[PromptLine]:
    for number, prompt in enumerate(prompts, 1):
        yield from read("-") if prompt == "-" else [PromptLine(f"argument {number}", prompt)]
    for name in inputs:
        yield from read(name)


def _run_job(
    model: str | None,
    prompts: tuple[str, ...],
    inputs: tuple[str, ...],
    flags: dict[str, Any],
    given: set[str],
    sampling: dict[str, Any],
) -> int:
    if flags["resume"] and flags["overwrite"]:
        raise click.UsageError("give --resume or --overwrite, not both")
    # A job has a server's limits, unless a flag sets its own.
    flags |= dict.fromkeys({"max_session_tokens", "max_decode_sequences"} - given)
    options = JobOptions(
        _target(model, flags, given),
        flags["resume"],
        flags["overwrite"],
        sampling | ({"max_tokens": flags["max_new_tokens"]} if "max_new_tokens" in given else {}),
        *(flags[key] for key in ("chat", "images", "max_new_tokens", "max_session_tokens", "metrics")),
    )
    return run_job(_gather(prompts, inputs, stream_prompts), JobFolder(flags["output"], inputs), options)


def _target(model: str | None, flags: dict[str, Any], given: set[str]) -> Target:
    """Returns the job's cluster: the one at --url, that of -c, or one worker."""
    template = {"chat_template": CHAT_FORMATS[flags["chat"]].template} if flags["chat"] in CHAT_FORMATS else {}
    if flags["url"]:
        unused = given & {"path", "assignments", *_WORKER_FLAGS, *_FILE_FLAGS} | ({"chat"} if template else set())
        _refuse(unused, "does not go with --url, whose server has its own settings")
        return url_target(flags["url"], model, (flags["api_key"] or "").strip())
    _refuse(given & {"api_key"}, "is for --url")
    if not flags["path"]:
        return replace(split_target(AGGREGATED, {"model": model} | _settings(flags) | template), name=str(model))
    _refuse(given & _WORKER_FLAGS, "does not go with -c; set its key in the file, or with --set")
    keys = {"model": model, **{key: flags[key] for key in _FILE_FLAGS}, **template}
    common.read_cluster_file(flags["path"], set(), flags["assignments"], **keys)
    settings = common.file_settings(flags["path"], flags["assignments"], **keys)
    return replace(split_target(AS_WRITTEN, settings), name=str(flags["path"]))


def _settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys of the one worker that runs without -c or --url."""
    kept = flags["prefix_cache_entries"]
    settings = {
        **{key: flags[key] for key in (*_KEY_FLAGS, *_FILE_FLAGS)},
        **({"allowed_media_domains": list(hosts)} if (hosts := flags["allowed_media_domains"]) else {}),
        "max_seq_len": flags["max_session_tokens"],
        "max_batch_size": flags["max_decode_sequences"],
        "kv_cache_config": {
            "dtype": flags["kv_storage_dtype"],
            "enable_block_reuse": kept != 0,
            "max_cached_prompts": kept or None,
        },
    }
    overrides = Overrides.of({}, flags["assignments"])
    overrides.read(partial(validate, ServingConfig, no_effect=set()), settings, "command line")
    return overrides.over(settings, "command line")
