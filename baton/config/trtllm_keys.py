"""TensorRT-LLM's keys, over its releases: those that are renamed, those with no effect, and those refused.

`translate` renames them before validation, so that the rest of Baton sees one name for each key.
"""

from typing import Any

from baton.config.sections import Unsupported, as_name, is_null
from baton.errors import SetupError

GROUPS = ("context_servers", "generation_servers")
ALL_GROUPS = (*GROUPS, "encoder_servers")
FLATTENED = ("pytorch_backend_config", "build_config", "plugin_config")  # their keys belong one level up
RENAMED = {
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "hf_revision": "revision",
    "otlp_traces_endpoint": "otlp_config.otlp_traces_endpoint",
    "plugin_config.tokens_per_block": "kv_cache_config.tokens_per_block",
    "max_loras": "lora_config.max_loras",
    "max_lora_rank": "lora_config.max_lora_rank",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "kv_cache_free_gpu_memory_fraction": "free_gpu_memory_fraction",
    "cuda_graph_batch_sizes": "cuda_graph_config.batch_sizes",
    "cuda_graph_max_batch_size": "cuda_graph_config.max_batch_size",
    "cuda_graph_padding_enabled": "cuda_graph_config.enable_padding",
    "cuda_graph_config.padding_enabled": "cuda_graph_config.enable_padding",
    "speculative_config.prompt_lookup_num_tokens": "speculative_config.max_draft_len",
    "speculative_config.speculative_model_dir": "speculative_config.speculative_model",
    "speculative_config.pytorch_weights_path": "speculative_config.speculative_model",
    "speculative_config.pytorch_eagle_weights_path": "speculative_config.speculative_model",
}
_RENAMED_AT_TOP = {"multimodal_config.encoder_cache_max_bytes": "encoder_cache_size"}


def translate(settings: dict[str, Any], source: str) -> dict[str, Any]:
    """A copy of a file's settings under Baton's names. `source` names the file in an error."""
    ours = _translate_level(settings, source, is_top=True)
    for group in ALL_GROUPS:
        if isinstance(ours.get(group), dict):
            ours[group] = _translate_level(ours[group], f"{source}: {group}")
    return ours


def our_name(key: str) -> str:
    """Baton's name for a dotted key of the top level or of a group."""
    section, _, rest = key.partition(".")
    if key not in RENAMED and section in FLATTENED and rest:
        return our_name(rest)
    return RENAMED.get(key, key)


def _translate_level(settings: dict[str, Any], source: str, is_top: bool = False) -> dict[str, Any]:
    """Translates the top level or one group. Pydantic's aliases cannot move a key into another section."""
    ours = dict(settings)

    def copy_of(section: str) -> dict[str, Any]:
        if not isinstance(keys := {} if is_null(ours.get(section)) else ours[section], dict):
            raise SetupError(f"{source}: {section} must be a section of `key: value` lines")
        return dict(keys)

    def put(old: str, new: str, value: Any) -> None:
        if is_null(value):
            return
        section, _, key = new.rpartition(".")
        home = copy_of(section) if section else ours
        if not (is_null(home.get(key)) or _are_equal(home[key], value)):
            raise SetupError(f"{source}: {old} is another name for {key}, and the two differ; give one")
        home[key] = value
        if section:
            ours[section] = home

    for section in FLATTENED:
        inner = copy_of(section)
        ours.pop(section, None)
        for key, value in inner.items():
            put(f"{section}.{key}", RENAMED.get(f"{section}.{key}", str(key)), value)
    # In a group, this key says that other workers encode. There it has no effect: any worker may have to stand in.
    if is_top and _are_equal(ours.get("disable_mm_encoder"), True):
        del ours["disable_mm_encoder"]
        put("disable_mm_encoder", "limit_mm_per_prompt.image", 0)
    for old, new in (RENAMED | _RENAMED_AT_TOP if is_top else RENAMED).items():
        section, _, key = old.rpartition(".")
        if not section:
            put(old, new, ours.pop(key, None))
        elif isinstance(ours.get(section), dict):
            ours[section] = copy_of(section)
            put(old, new, ours[section].pop(key, None))
    return ours


def _are_equal(one: Any, other: Any) -> bool:
    """Whether two values are spellings of the same. Nested values never are: YAML's aliases can make them vast."""
    ones, others = (value if isinstance(value, list) else [value] for value in (one, other))
    is_flat = all(isinstance(item, str | int | float) for item in [*ones, *others])
    return is_flat and [as_name(str(item)) for item in ones] == [as_name(str(item)) for item in others]


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _refused(keys: str, why: str, *harmless: str) -> dict[str, Unsupported]:
    return dict.fromkeys(keys.split(), Unsupported(why, harmless))


NO_EFFECT = (
    # Back ends, kernels and samplers.
    *_words("""
        backend attn_backend allreduce_strategy enable_autotuner autotuner_enabled enable_min_latency sampler_type
        enable_trtllm_sampler enable_trtllm_decoder use_torch_sampler enable_mixed_sampler mixed_sampler mixed_decoder
        disable_flashinfer_sampling sampler_force_async_worker torch_compile_config torch_compile_enabled
        torch_compile_fullgraph torch_compile_inductor_enabled torch_compile_piecewise_cuda_graph
        torch_compile_enable_userbuffers nvfp4_gemm_config use_cute_dsl_blockscaling_mm use_cute_dsl_blockscaling_bmm
        enable_locality_domains extended_runtime_perf_knob_config use_paged_context_fmha enable_build_cache fast_build
        workspace opt_batch_size opt_num_tokens embedding_parallel_mode garbage_collection_gen0_threshold env_overrides
        use_cute_dsl_bf16_bmm use_cute_dsl_bf16_gemm use_fine_grained_sync enable_in_graph_sampling
        enable_speculative_beam_history_d2h enable_low_latency_host_dispatch prefill_cuda_graph_backend
        prefill_capture_num_tokens enable_mla_skip_correction mla_skip_correction_threshold checkpoint_io_policy
        mx_config gms_config encoder_cuda_graph_config enable_encoder_decoder_mixed_cuda_graph disable_mm_encoder
    """),
    # Scheduling. Baton always prefills in chunks, and sizes nothing by the beam width or the prompt's length.
    *_words("""
        enable_chunked_prefill batching_type batch_wait_timeout_ms
        batch_wait_timeout_iters batch_wait_max_tokens_ratio max_beam_width max_input_len stream_interval
        use_kv_cache gather_generation_logits gather_context_logits agent_percentage agent_types schedule_style
        enable_early_first_token_response reorder_policy_config enable_resource_governor encoder_max_batch_size
        encoder_max_num_tokens encode_only
    """),
    # Spreading a model over ranks.
    *_words("""
        attention_dp_config use_attention_dp_config attention_dp_time_out_iters
        attention_dp_batching_wait_iters enable_lm_head_tp_in_adp context_parallel_size cp_config pp_partition
        gpus_per_node auto_parallel auto_parallel_world_size moe_config moe_backend moe_max_num_tokens
        moe_load_balancer moe_cluster_parallel_size dwdp_config
        orchestrator_type ray_placement_config ray_worker_nsight_options
    """),
    # Server processes.
    *_words("""
        num_postprocess_workers postprocess_tokenizer_dir num_serve_frontends num_input_processor_workers
        num_media_load_workers num_workers node_id gen_strip_message_history gen_tokids_ctxbytes tokenizer_mode
        trust_remote_code internal_request_auth_key fail_fast_on_attention_window_too_large peft_cache_config
        max_cpu_loras enable_sleep enable_sleep_mode sleep_config media_io_kwargs video_pruning_rate multimodal_config
    """),
    # Logs and statistics.
    *_words("""
        log_level print_iter_log enable_tqdm enable_iter_perf_stats enable_iter_req_stats iter_stats_max_iterations
        request_stats_max_iterations max_stats_len return_perf_metrics perf_metrics_max_requests
        perf_metrics_output_dir metrics_log_interval enable_energy_metrics enable_layerwise_nvtx_marker
        layer_wise_benchmarks_config otlp_config telemetry telemetry_config prometheus_metrics_config
    """),
)

UNSUPPORTED = {
    **_refused(
        "quant_config calib_config force_dynamic_quantization", "serve a quantized checkpoint, or set `quantization`"
    ),
    **_refused("enable_prompt_adapter max_prompt_adapter_token", "name the adapters under prompt_adapters"),
    **_refused("sparse_attention_config kv_cache_compression_config", "attention is exact"),
    **_refused("model_kwargs", "edit the model's config.json"),
    **_refused("load_format", "weights come from the checkpoint", "auto"),
    **_refused("checkpoint_format checkpoint_loader", "checkpoints are in Hugging Face's format", "hf"),
    **_refused("custom_tokenizer tokenizer_revision skip_tokenizer_init", "choose a folder with `tokenizer`"),
    **_refused("allow_request_chat_template", "choose one template with chat_template"),
    **_refused("normalize_log_probs", "log-probabilities are given for each token"),
    **_refused("decoding_config speculative_model", "use speculative_config"),
    **_refused("batched_logits_processor", "use logits_processors"),
    **_refused(
        "post_processor_hook custom_module_dirs middleware kv_connector_config ray_worker_extension_cls",
        "TensorRT-LLM's plug-ins are not loaded",
    ),
    **_refused("mm_encoder_only", "use encoder_servers"),
    **_refused("enable_visual_gen visual_gen_args", "only text is generated"),
    **_refused("grpc", "the API is HTTP"),
    **_refused(
        "disagg_cluster disagg_cluster_uri disagg_coordinator_url metadata_server_config_file",
        "list the workers under urls",
    ),
}

KV_CACHE_NO_EFFECT = _words("""
    event_buffer_max_size kv_cache_event_hash_algo attention_dp_events_gather_period_ms iteration_stats_interval
    onboard_blocks secondary_offload_min_priority cold_tier_offload_min_priority host_cache_bind_to_gpu_numa_node
    disk_io_threads disk_keep_copy_after_restore disk_write_through disk_protected_copy_fraction
    disk_prefetch_num_reqs copy_on_partial_reuse block_reuse_config use_uvm max_gpu_total_bytes cross_kv_cache_fraction
    use_kv_cache_manager_v2 max_util_for_resume enable_swa_scratch_reuse enable_kv_pool_rebalance pool_ratio avg_seq_len
    kv_pool_rebalance_min_sampled_kv_caches kv_pool_rebalance_cooldown_secs kv_pool_rebalance_ratio_threshold
    kv_pool_rebalance_target_ratio_update_interval kv_pool_rebalance_moving_average_decay
    kv_pool_rebalance_check_interval fp8_context_mla_kv_len_cap mamba_ssm_cache_dtype mamba_ssm_stochastic_rounding
    mamba_ssm_philox_rounds mamba_state_config
""")
KV_CACHE_UNSUPPORTED = _refused("max_attention_window sink_token_length", "the model's own attention windows are used")

TRANSCEIVER_NO_EFFECT = _words("""
    enable_cache_transceiver max_tokens_in_buffer max_num_tokens transceiver_runtime kv_transfer_poll_interval_ms
    kv_transfer_sender_future_timeout_ms kv_cache_bounce_size_mb enable_pipelined_transfer
""")

SCHEDULER_NO_EFFECT = _words("context_chunking_policy dynamic_batch_config waiting_queue_policy")

# How TensorRT-LLM drafts cannot change what is served here, since every draft is verified exactly.
SPECULATION_NO_EFFECT = _words("""
    is_keep_all is_use_oldest is_public_pool max_total_draft_tokens max_concurrency draft_len_schedule
    acceptance_window acceptance_length_threshold allow_advanced_sampling eagle_choices use_dynamic_tree
    dynamic_tree_max_topk num_eagle_layers max_non_leaves_per_layer use_mtp_vanilla mtp_eagle_one_model
    relaxed_topk relaxed_delta num_nextn_predict_layers_from_model_config begin_thinking_phase_token
    end_thinking_phase_token
""")
SPECULATION_UNSUPPORTED = {
    **_refused("posterior_threshold use_relaxed_acceptance_for_thinking", "drafts are verified exactly"),
    **_refused("greedy_sampling", "drafts are verified exactly", "true"),
    **_refused("eagle3_layers_to_capture", "a head reads the three usual layers"),
    **_refused("eagle3_model_arch", "a head is one Llama layer", "llama3"),
    **_refused("load_format", "weights come from the checkpoint", "auto"),
}
