# One context worker and one generation worker on NVIDIA GPUs: a card each, or both on the only one.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cuda  # refuse to start without one. `gpus: [2, 3]`, here or in a group, chooses among them
kv_cache_config:
  free_gpu_memory_fraction: 0.8
context_servers:
  max_num_tokens: 4096
  cuda_graph_config: null  # graphs are for decoding
generation_servers:
  max_batch_size: 128
