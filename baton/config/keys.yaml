# What each key means, by topic. After a change here or to a field, `make keys` writes docs/keys.md and
# configs/schema.json again.
#
# An entry is the key's meaning: Markdown with no last full stop, whose links start from docs/. The default is the
# field's own. Only where that is settled later, such as from the model, does an entry give a `default` in words.

- title: The cluster
  about: "[Commands and configuration](configuration.md#the-clusters-file) shows how these go together."
  keys:
    model:
      default: The joined workers' model
      meaning: A hub id or a folder. `--model` overrides it
    models: >-
      In place of `model`: a list of [several models](deployment.md#several-models), each with the keys of a file for
      one
    served_model_name:
      default: "`model`"
      meaning: >-
        The model's name in the API, or a list of up to 256 names. Metrics use the first. Repeat the flag for several
    hostname: The name or address at which the router listens
    port: The router's port. 0 picks a free one
    report_addr: A file to which `host:port` is written once the port is open
    context_servers:
      default: One worker
      meaning: The group of workers that run prefill
    generation_servers:
      default: One worker
      meaning: The group of workers that run decode
    num_instances:
      default: "1"
      meaning: The group's number of workers, up to 1,024. With no context workers, generation workers run both phases
    urls: Running workers to [join](deployment.md#joining-workers), instead of starting any

- title: Model files
  about: Each is also a flag. [Models](models.md#choosing-files) says how files are found.
  keys:
    revision:
      default: The cached commit, or else the hub's latest
      meaning: A branch, tag or commit on the hub
    tokenizer:
      default: The model's
      meaning: A hub id or folder to take the tokenizer and chat template from
    chat_template:
      default: The tokenizer's
      meaning: A Jinja file, or the template's text
    generation_config: "`auto` uses the checkpoint's sampling defaults. `trtllm` uses [OpenAI's](api.md#parameters)"

- title: Workers
  about: "[Tuning a worker](engine.md) explains their effects."
  keys:
    device: "`cpu`, `cuda`, or `auto`, which uses a [GPU](gpu.md) if one is usable"
    kernels: "`reference` selects plain torch, which is slow and does not promise [the same bits](numerics.md)"
    dtype:
      default: The checkpoint's
      meaning: "`bfloat16`, `float16` or `float32`"
    quantization: >-
      `q8_0`, `q4_0` or `fp8` [quantizes 16-bit weights as they load](quantization.md#quantizing-on-load). `auto` leaves
      them as the files are
    num_threads:
      default: "[Every core that is free](scheduling.md#sharing-cores); for several ranks, an even share"
      meaning: A fixed number of kernel threads for each rank
    max_batch_size:
      default: 64, or [fewer](engine.md#a-step) if other limits are low
      meaning: "The most sequences that run at once: the number of *batch slots*"
    max_num_tokens:
      default: 512 (2,048 on a GPU), or four times the batch size if that is more
      meaning: >-
        The most tokens in a step. Longer prompts are prefilled in chunks, which are [sized by
        time](scheduling.md#inside-a-worker)
    max_seq_len:
      default: The model's
      meaning: The most tokens in a request, prompt and output together
    scheduler_config: How a worker admits requests
    scheduler_config.capacity_scheduler_policy: >-
      `max_utilization` or `guaranteed_no_evict`, which [never preempts](engine.md#admission)
    disable_overlap_scheduler:
      default: Overlap is on, except with one CPU thread
      meaning: With true, the next step is not [planned during the current one](engine.md#a-step)
    enable_overlap_scheduler:
      default: As for `disable_overlap_scheduler`
      meaning: The older name of `disable_overlap_scheduler`, and its opposite
    server_role: >-
      The one role that a router will give this worker: `context`, `generation` or
      [`encoder`](images.md#encoder-workers). With this key or a `cache_transceiver_config`, the worker is sized for one
      phase, so `max_num_tokens` need not exceed `max_batch_size`

- title: Parallel layouts
  about: A worker may be divided into [ranks](engine.md#parallel-layouts).
  keys:
    tensor_parallel_size: The [ranks](engine.md#parallel-layouts) of a worker that share each layer
    pipeline_parallel_size: The [stages](engine.md#parallel-layouts) that a worker's layers are divided into
    num_nodes: Under Ray, the [machines](deployment.md#a-worker-on-several-nodes) that each worker's ranks are spread over
    moe_expert_parallel_size:
      default: 1, or what the other two sizes leave
      meaning: >-
        The groups of tensor-parallel ranks that [divide the experts](engine.md#dividing-experts), if the model has any.
        Its flag is `--ep_size`
    moe_tensor_parallel_size:
      default: "`tensor_parallel_size`, divided by `moe_expert_parallel_size`"
      meaning: The ranks of each such group, which share each of its experts
    enable_attention_dp: >-
      The ranks hold [different requests' KV](engine.md#attention-data-parallelism), in place of different heads

- title: The KV pool
  about: The pool is also [the prefix cache](cache.md).
  keys:
    kv_cache_config: The KV pool, the prefix cache and its tiers
    kv_cache_config.dtype:
      default: "`dtype`"
      meaning: >-
        The dtype of cached keys and values: `bfloat16`, `float16`, `float32`, or [`int8` or
        `fp8`](quantization.md#kv-cache), which halve them
    kv_cache_config.tokens_per_block: "The tokens in a KV block: 16, 32, 64 or 128"
    kv_cache_config.max_tokens:
      default: The model's context length times 64, or times `max_batch_size` if that is more
      meaning: The size of the KV pool, if memory allows. Room for `max_batch_size` recurrent states is added
    kv_cache_config.free_gpu_memory_fraction:
      default: "`free_gpu_memory_fraction`"
      meaning: The most of the worker's [share of memory](engine.md#memory) that the pool takes, on a CPU too
    free_gpu_memory_fraction: Another name for `kv_cache_config.free_gpu_memory_fraction`
    kv_cache_config.enable_block_reuse: Turns [the prefix cache](cache.md) on
    kv_cache_config.enable_partial_reuse: Also reuses a block whose first tokens alone match
    kv_cache_config.max_cached_prompts:
      default: What the pool holds
      meaning: The most finished prompts that are kept for reuse
    kv_cache_config.state_snapshot_fraction: >-
      The most of the pool that [snapshots of recurrent state](cache.md#snapshots-of-recurrent-state) take
    kv_cache_config.mamba_state_cache_interval: >-
      The tokens between a prompt's regular snapshots, rounded up to whole blocks. 0 takes none of those

- title: Cache tiers
  about: "[Caching prompts](cache.md) describes the tiers."
  keys:
    kv_cache_config.host_cache_size: Host memory for each worker, with all its ranks together
    kv_cache_config.disk_cache_path: A folder for the disk tier, which is off without it
    kv_cache_config.disk_cache_size: The limit of that folder, for all the workers that use it
    kv_cache_config.enable_peer_reuse: The worker pulls prefixes from other workers, and offers its own
    kv_cache_config.load_policy: "`always` loads a prefix even where computing it would be faster"

- title: KV transfer
  about: These keys say how a prompt's KV gets from one worker to another.
  keys:
    cache_transceiver_config: How KV moves between workers
    cache_transceiver_config.backend: >-
      How KV moves. `default` uses NIXL within a host, and encrypted ZMQ between hosts. `zmq` and `nixl` use one
      everywhere; `nixl` needs [a trusted network](security.md#what-you-choose-to-trust)
    cache_transceiver_config.kv_transfer_timeout_ms: >-
      How long a KV read may take, and how long the sender holds the blocks unless that lease is renewed. Values above
      240,000 count as 240,000

- title: GPUs
  about: See [NVIDIA GPUs](gpu.md).
  keys:
    gpus:
      default: All visible cards
      meaning: >-
        The cards to use, such as `[2, 3]`, counted within `CUDA_VISIBLE_DEVICES`. Each rank takes the card with the
        fewest ranks
    cuda_graph_config: The CUDA graphs of decode steps. Null turns them off
    cuda_graph_config.batch_sizes:
      default: 1, 2, 4, every 8 to 128, every 32 to 512
      meaning: "The batch sizes that get a decode graph: up to 128 sizes, capped at `max_batch_size`"
    cuda_graph_config.max_batch_size:
      default: "`max_batch_size`"
      meaning: The largest batch size that gets a graph
    cuda_graph_config.enable_padding: Lets a batch use the next larger graph
    use_cuda_graph: "false turns graphs off, as `cuda_graph_config: null` does"

- title: Speculative decoding
  about: "[Tuning a worker](engine.md#speculative-decoding) describes the drafters."
  keys:
    speculative_config: Speculative decoding. A group's section replaces the top level's whole
    speculative_config.decoding_type: >-
      [The drafter](engine.md#speculative-decoding): `NGram`, `DraftTarget`, `Eagle3` or `MTP`
    speculative_config.speculative_model: >-
      The draft model or head, as a hub id or a folder. Also spelled `speculative_model_dir`
    speculative_config.max_draft_len:
      default: 8, or 3 if the length is not adaptive
      meaning: >-
        The longest draft, up to 64. A step verifies at most 128 draft tokens. Also spelled `prompt_lookup_num_tokens`
    speculative_config.num_nextn_predict_layers: For `MTP`, another name for `max_draft_len`
    speculative_config.max_matching_ngram_size:
      default: "4"
      meaning: The longest n-gram to match, up to 64
    speculative_config.adaptive_draft_len: false makes every draft as long as it can be
    speculative_config.eagle3_one_model: Accepted from TensorRT-LLM's files; true and false behave alike

- title: LoRA adapters
  about: See [LoRA adapters](lora.md).
  keys:
    lora_modules: >-
      Each adapter's name, with its folder or hub id. vLLM's list form and its flag, `--lora-modules NAME=PATH ...`,
      work too
    enable_lora:
      default: true if another key for adapters is set
      meaning: The workers take adapters. Set it to load all of them at run time
    lora_config: The workers' room for LoRA adapters
    lora_config.max_loras: The adapters that a worker holds at once, up to 256
    lora_config.max_lora_rank: The highest rank that an adapter may have, up to 512
    lora_config.lora_dir: TensorRT-LLM's list of folders. Each adapter gets the last part of its path as its name

- title: Images
  about: See [images](images.md).
  keys:
    limit_mm_per_prompt: The limit on a request's images
    limit_mm_per_prompt.image: The most images in a request, up to 1,024. With 0, the workers load no tower
    allowed_media_domains: The hosts that images may be [downloaded](images.md#downloads) from
    mm_processor_kwargs:
      default: The model's
      meaning: >-
        For SmolVLM, `size: {longest_edge: N}` and `do_image_splitting`. For Qwen3.5, `min_pixels`, and a `max_pixels`
        below the model's own. Fewer pixels are faster
    encoder_cache_size: Each worker's memory for the embeddings of recent crops
    encoder_servers: A group of [workers that only encode](images.md#encoder-workers)

- title: Tools and reasoning
  about: See [tools and reasoning](tools.md).
  keys:
    tool_parser: >-
      The [format of tool calls](tools.md#tool-formats). With `off` or `none`, calls stay in the content unless
      `tool_choice` requires one
    reasoning_parser: >-
      The [format of reasoning](tools.md#reasoning). With `off` or `none`, reasoning stays in the content

- title: Guided decoding
  about: A request may set these too. See [the back ends](guided.md#back-ends).
  keys:
    guided_decoding_backend: >-
      `llguidance` or `xgrammar`. `auto` picks llguidance if it can enforce the whole grammar, and otherwise xgrammar
    guided_decoding_lenient: true skips the schema keywords that cannot be enforced, and leaves the answer unvalidated

- title: Processors and prompt tuning
  about: See [processors and prompt tuning](steering.md).
  keys:
    logits_processors: >-
      Names, each with a processor's import path, as in `{fresh: "my_module:never_twice"}`
    prompt_adapters: >-
      Names, each with the folder or hub id of a PEFT prompt-tuning adapter, as in `{pirate: ./adapters/pirate}`
    max_prompt_embedding_table_size:
      default: No limit
      meaning: The most [prompt-table](steering.md#prompt-tuning) rows in a whole batch

- title: Stored responses
  about: See [stored responses](agents.md#stored-responses).
  keys:
    response_store_bytes: >-
      The oldest responses are dropped beyond this size. An item that several responses share counts once. 0 stores
      nothing
    response_store_seconds: How long a response is kept, up to a week

- title: Batch jobs
  about: See [batch jobs over HTTP](batches.md#over-http).
  keys:
    enable_batches: With false, nothing is stored and no job runs. `baton generate --url` still works
    batch_dir:
      default: A folder in `~/.local/state/baton/batches`, or under `XDG_STATE_HOME`
      meaning: >-
        Holds the files and jobs. The default is named after the model's name, host and port, so set it if those may
        change. Give each cluster its own
    batch_dir_size: >-
      The limit on the stored files, and each open job's results and copy of its input. At the limit, uploads get a 413
      and jobs wait. Jobs look twice a second, so they may pass it a little, and one that ends early always gets its
      error file. A job's results take twice their room while it ends
    batch_keep_days: How long a file, or the record of an ended job, is kept

- title: Latency targets
  about: See [latency targets](scheduling.md#targets).
  keys:
    slo: The latency targets
    slo.ttft_ms:
      default: 200 times a lone stream's gap, and at least 2,000
      meaning: The target for the time to first token
    slo.itl_ms:
      default: 3 times a lone stream's gap, and at least 15
      meaning: The target for each gap between tokens. Steps aim for 80% of it

- title: Routing and placement
  about: See [routing](operating.md#routing), and [where a request runs](scheduling.md#where-a-request-runs).
  keys:
    router: How the router picks a worker
    router.type: >-
      How the router picks a group's worker: [`kv_cache_aware`, `load_balancing` or `round_robin`](operating.md#routing)
    router.use_tokens: Measures a worker's load by its requests' prompt tokens, not by their number
    lend_idle_workers:
      default: Requests are [placed by latency](scheduling.md#where-a-request-runs)
      meaning: >-
        With false, each role keeps to its phase, and every prompt is handed off whole. With true, a worker takes the
        other role's work whenever that is quicker, even if no target is at risk
    conditional_disagg_config: A fixed rule for when a generation worker prefills
    conditional_disagg_config.max_local_prefill_length: >-
      A generation worker prefills a prompt if at most this many of its tokens are not cached there. It prefills nothing
      else, unless `lend_idle_workers` is true

- title: Overload and failures
  about: See [overload](operating.md#overload) and [failures](operating.md#failures).
  keys:
    max_queued_requests: The most prompts that may await their first token. Further requests get a 429
    max_queue_seconds:
      default: No limit
      meaning: A prompt that is expected to wait longer for its prefill gets a 429
    request_timeout: >-
      A request that takes more seconds than this gets a 504, or an error event in a stream. A request may set a shorter
      timeout
    worker_timeout_seconds: How long a worker may be silent, or make no progress inside a step
    max_retries: >-
      How often a request may lose its worker. After that it gets a 502, which OpenAI's clients are told not to retry
    drain_timeout_seconds: How long a [drain](operating.md#draining) waits for requests that cannot move

- title: Autoscaling
  about: See [the autoscaler](operating.md#the-autoscaler).
  keys:
    autoscaling: Turns the autoscaler on
    autoscaling.ttft_ms:
      default: "`slo.ttft_ms`"
      meaning: >-
        The autoscaler's target for the time to first token. It acts only after a target is missed, so set this below
        your limit. It also stands in for `slo.ttft_ms`, if that is not set
    autoscaling.itl_ms:
      default: "`slo.itl_ms`"
      meaning: >-
        The autoscaler's target for the mean gap between tokens. Set it below your limit too. It also stands in for
        `slo.itl_ms`, if that is not set
    autoscaling.min_context_instances: The fewest context workers that the autoscaler keeps
    autoscaling.min_generation_instances: The fewest generation workers that the autoscaler keeps
    autoscaling.max_instances:
      default: The number at start
      meaning: Under Ray, the most workers in all
    autoscaling.window_seconds: How long the autoscaler watches the load before it acts
    autoscaling.cooldown_seconds: The least time between two changes
    autoscaling.scale_down_seconds: How long an added worker must be unneeded before it is removed

- title: Security
  about: See [the HTTP port](security.md#the-http-port) and [admin routes](operating.md#admin-routes).
  keys:
    api_key:
      default: "`BATON_API_KEY`"
      meaning: >-
        The key that clients must send, as `Authorization: Bearer`, `X-Api-Key`, or the password in a URL. `--api_key`
        overrides the file and the variable, but shows in the process list
    admin_key:
      default: "`BATON_ADMIN_KEY`"
      meaning: Turns the admin routes on, and is the key that they require. It must differ from the API key
    allow_unauthenticated: Allows listening beyond loopback with no API key
    ssl_certfile: A PEM certificate, which turns HTTPS on. The file may hold its key too
    ssl_keyfile: The PEM key of `ssl_certfile`, if that is in a file of its own
    cors_origins: The origins whose pages may call the API, or `"*"`

- title: Several hosts
  about: Each is also a flag. See [two hosts](deployment.md#two-hosts).
  keys:
    cluster_secret_file:
      default: "[The user's own secret](security.md#between-routers-and-workers)"
      meaning: A file with the same secret on both hosts. With it, the router needs no worker's API key
    advertised_address:
      default: The address at which the router reached the worker
      meaning: >-
        The address at which other workers reach this host's workers. A cluster's workers listen there, even if
        `hostname` is loopback
    worker_ports:
      default: Any free ports
      meaning: >-
        A range that a host's workers share. Each worker takes one port. Each rank takes one more for KV, or with
        `backend: nixl` one for each TCP device
    ucx_devices:
      default: All
      meaning: "The network devices that `backend: nixl` uses, such as `eth0` or `mlx5_0:1`"

- title: Ray
  about: See [Ray](deployment.md#ray).
  keys:
    launcher: "`ray` runs the cluster under Ray"
    ray: Where and how the cluster runs under Ray
    ray.address: >-
      `local` starts a private Ray on loopback. `host:port` or `auto` joins your own Ray: run the command on its head
      node, where Serve must not be running yet
    ray.router_replicas: >-
      The number of routers, up to 256. Each has its own queue, limits and metrics, and uses every worker
    ray.direct_ingress_ports: A range like `8001-8004`. Each router takes a port from it, which bypasses Serve's proxy
    ray.context_labels:
      default: Any node
      meaning: The labels that a node must have to run context workers, with keys in lower case
    ray.generation_labels:
      default: Any node
      meaning: The labels that a node must have to run generation workers, with keys in lower case
    ray.encoder_labels:
      default: Any node
      meaning: The labels that a node must have to run encoder workers, with keys in lower case
    ray.router_labels:
      default: The head node
      meaning: The labels that a node must have to run routers, with keys in lower case
    ray.oversubscribe: >-
      If the workers do not fit the Ray cluster, each reserves less. Set it to false if Ray's autoscaler should add
      nodes instead

- title: Monitoring
  about: See [monitoring](observability.md).
  keys:
    log_level: "The least severe lines of [the log](troubleshooting.md#the-log): `debug`, `info`, `warning` or `error`"
    log_format: "`text`, or `json` for one object on each line"
    perf_metrics_max_requests: How many finished requests' timelines are kept, up to 100,000. As many refused ones are kept beside them
    request_log: The path of [the request log](observability.md#the-request-log)
    otlp_config: OpenTelemetry traces
    otlp_config.otlp_traces_endpoint: The collector that gets [traces](observability.md#traces)
    otlp_config.protocol: "`grpc` or `http/protobuf`. `auto` guesses it from the endpoint"

- title: Debugging
  about: These keys look [inside a model](observability.md#inside-a-model).
  keys:
    debug_config: Dumps and timings of a model's layers
    debug_config.output_dir: >-
      Gets a folder for each worker, by its name. Every `baton serve` is named `worker` and every `LLM` `generation-0`,
      so give two of those different directories
    debug_config.profile_layers: >-
      Writes each layer's time, GFLOP/s and GB/s to `profile.txt` and `profile.json` (`version` 1)
    debug_config.debug_tensor_names: >-
      The tensors to dump, as up to 1,024 names or globs: `embedding`, `layers.N.qkv` (before RoPE),
      `layers.N.attention` (before its projection), `layers.N.mlp` (after the activation; in a mixture of experts, only
      of a shared one), `layers.N.router` (the chosen experts, then their weights), `layers.N` and `output`. Latent
      attention has `layers.N.latent` in place of `qkv`, and a recurrent layer has `layers.N.state_inputs` and
      `layers.N.state_output`. T5 also has `encoder.*`, `layers.N.cross_kv` and `layers.N.cross_attention`
    debug_config.iterations:
      default: All steps are timed
      meaning: Up to 1,024 steps to time and dump, counted from 0
    debug_config.debug_tensors_max_iterations:
      default: "4"
      meaning: "In place of `iterations`: dumps this many steps from the start"
