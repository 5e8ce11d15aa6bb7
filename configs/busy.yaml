# yaml-language-server: $schema=schema.json
# A cluster that stays responsive under more load than it can serve. docs/operating.md explains the keys.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_queue_seconds: 1
request_timeout: 120
conditional_disagg_config:
  max_local_prefill_length: 32
context_servers:
  router:
    type: kv_cache_aware
generation_servers:
  max_batch_size: 16
  router:
    type: load_balancing
