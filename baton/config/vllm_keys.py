"""vLLM's engine and server arguments, and what Baton has in their place."""

# The key that takes the same kind of value.
RENAMED = {
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "gpu_memory_utilization": "kv_cache_config.free_gpu_memory_fraction",
    "block_size": "kv_cache_config.tokens_per_block",
    "enable_prefix_caching": "kv_cache_config.enable_block_reuse",
    "tool_call_parser": "tool_parser",
    "async_scheduling": "enable_overlap_scheduler",
    "cudagraph_capture_sizes": "cuda_graph_config.batch_sizes",
    "cuda_graph_sizes": "cuda_graph_config.batch_sizes",
    "max_cudagraph_capture_size": "cuda_graph_config.max_batch_size",
    "device_ids": "gpus",
    "allowed_origins": "cors_origins",
    "uvicorn_log_level": "log_level",
    "max_num_queued_reqs": "max_queued_requests",
    "num_speculative_tokens": "speculative_config.max_draft_len",
    "spec_tokens": "speculative_config.max_draft_len",
    "spec_model": "speculative_config.speculative_model",
    "prompt_lookup_max": "speculative_config.max_matching_ngram_size",
    "ngram_prompt_lookup_max": "speculative_config.max_matching_ngram_size",
}

SHORT_FLAGS = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-ep": "enable_expert_parallel",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-q": "quantization",
    "-cc": "compilation_config",
    "-sc": "speculative_config",
    "-O": "optimization_level",
}


def _advice(names: str, advice: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), advice)


# What to do where no key takes the same value. Each key that these name is in backquotes.
ADVICE = {
    **_advice("enforce_eager", "set `use_cuda_graph` to false"),
    **_advice(
        "compilation_config optimization_level", "torch.compile is not used; CUDA graphs have `cuda_graph_config`"
    ),
    **_advice("enable_auto_tool_choice", "tool calls are always read, unless `tool_parser` is off"),
    **_advice("enable_reasoning", "reasoning is always read, unless `reasoning_parser` is off"),
    **_advice(
        "data_parallel_size data_parallel_size_local",
        "set a group's `num_instances` in a cluster's file, or `enable_attention_dp` within a worker",
    ),
    **_advice("enable_expert_parallel", "set `moe_expert_parallel_size` to the value of `tensor_parallel_size`"),
    **_advice(
        "distributed_executor_backend nnodes node_rank master_addr master_port headless",
        "a cluster spans hosts through `urls`, or with `launcher` set to ray, where `num_nodes` lets one worker do so",
    ),
    **_advice("kv_transfer_config", "`baton disaggregated` moves KV, by `cache_transceiver_config.backend`"),
    **_advice(
        "swap_space kv_offloading_size kv_offloading_backend",
        "`kv_cache_config.host_cache_size` keeps cached KV in host memory, and takes a size such as 4GiB",
    ),
    **_advice(
        "num_gpu_blocks_override kv_cache_memory_bytes", "`kv_cache_config.max_tokens` sizes the KV pool, in tokens"
    ),
    **_advice("cpu_offload_gb", "weights are not offloaded; `quantization` and `tensor_parallel_size` make them fit"),
    **_advice("long_prefill_token_threshold", "prefill chunks are sized by `slo.itl_ms`, up to `max_num_tokens`"),
    **_advice("no_enable_chunked_prefill", "prefill is always chunked, up to `max_num_tokens`"),
    **_advice("spec_method", "set `speculative_config.decoding_type`"),
    **_advice("structured_outputs_config", "`guided_decoding_backend` picks the grammar back end"),
    **_advice("language_model_only", "set `limit_mm_per_prompt.image` to 0"),
    **_advice("mm_processor_cache_gb", "`encoder_cache_size` keeps images' embeddings, and takes a size such as 1GiB"),
    **_advice("allowed_local_media_path", "images come in data: URLs, or from `allowed_media_domains`"),
    **_advice(
        "override_generation_config", "`generation_config` picks the sampling defaults, and a request sets its own"
    ),
    **_advice(
        "disable_log_requests enable_log_requests disable_log_stats disable_uvicorn_access_log max_log_len",
        "`log_level` sets what is logged",
    ),
    **_advice("seed", "each request has its own seed"),
    **_advice("scheduling_policy", "a request's priority always counts"),
    **_advice("default_chat_template_kwargs", "a request gives its own chat_template_kwargs"),
    **_advice("task runner convert pooler_config", "the checkpoint says whether a model generates, embeds or scores"),
    **_advice("hf_overrides rope_scaling rope_theta", "edit the model's config.json"),
    **_advice("download_dir", "set HF_HUB_CACHE in the environment"),
    **_advice("hf_token", "set HF_TOKEN in the environment"),
    **_advice("enable_prompt_tokens_details", "usage always has the cached tokens"),
    **_advice("enable_request_id_headers", "a response always has its X-Request-Id"),
    **_advice(
        """
        chat_template_content_format code_revision config_format disable_custom_all_reduce disable_sliding_window
        decode_context_parallel_size prefill_context_parallel_size enable_eplb fully_sharded_loras lora_dtype
        max_logprobs max_seq_len_to_capture model_impl prefix_caching_hash_algo response_role root_path ssl_ca_certs
        tool_parser_plugin uds
        """,
        "there is no such setting",
    ),
}
