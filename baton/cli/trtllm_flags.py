"""`trtllm-serve`'s remaining flags. Each becomes the key of the same name, and is validated as that key."""

import click

from baton.cli import common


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
        backend hf_revision max_beam_width gpus_per_node context_parallel_size|cp_size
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
    *_OF_BOTH, *_hidden("schedule_style|s metrics_log_interval metadata_server_config_file|m")
)
