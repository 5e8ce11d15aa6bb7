"""`trtllm-serve`'s remaining flags. Each becomes the key of the same name, and is validated as that key."""

import os

import click

from baton.cli import common


class ServeByDefault(click.Group):
    """A group that reads `baton MODEL` as `baton serve MODEL`, if MODEL is a folder, is a file or has a slash."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first = args[0] if args else "-"
        is_model = first not in self.commands and first[:1] != "-" and ("/" in first or os.path.exists(first))
        return super().parse_args(ctx, _with_one_value_a_flag(["serve", *args] if is_model else args))


def _with_one_value_a_flag(args: list[str]) -> list[str]:
    """vLLM's `--lora-modules` takes any number of values, and click's flags a fixed number, so the flag is repeated."""
    spread: list[str] = []
    for arg in args:
        follows_a_value = len(spread) > 1 and spread[-2].replace("_", "-") == "--lora-modules"
        is_another = follows_a_value and not arg.startswith("-") and ("=" in arg or arg.startswith("{"))
        spread += [spread[-2], arg] if is_another else [arg]
    return spread


def _hidden(names: str, is_flag: bool = False) -> list[common.Decorator]:
    """A hidden flag for each word in `names`. `|` separates a flag's spellings, of which the first is its key."""
    return [
        click.option(
            *(f"-{name}" if len(name) == 1 else f"--{name}" for name in word.split("|")),
            word.split("|")[0],
            is_flag=is_flag,
            default=None,
            hidden=True,
        )
        for word in names.split()
    ]


_OF_BOTH = [
    click.option("--report_addr", metavar="FILE", help="Gets host:port once the port is open; of use with port 0."),
    click.option("--telemetry/--no_telemetry", default=None, hidden=True),
]

of_serve = common.together(
    *_OF_BOTH,
    *_hidden("""
        backend log_level hf_revision max_beam_width gpus_per_node context_parallel_size|cp_size
        moe_cluster_parallel_size|cluster_size num_postprocess_workers
        num_serve_frontends num_input_processor_workers num_media_load_workers otlp_traces_endpoint media_io_kwargs
        video_pruning_rate agent_percentage agent_types custom_tokenizer post_processor_hook
        custom_module_dirs middleware metadata_server_config_file disagg_cluster_uri visual_gen_args
    """),
    *_hidden(
        """
        trust_remote_code enable_chunked_prefill enable_locality_domains
        fail_fast_on_attention_window_too_large allow_request_chat_template grpc enable_visual_gen enable_sleep_mode
        """,
        is_flag=True,
    ),
)

of_disaggregated = common.together(
    *_OF_BOTH, *_hidden("log_level|l schedule_style|s metrics_log_interval metadata_server_config_file|m")
)
