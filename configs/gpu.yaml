# yaml-language-server: $schema=schema.json
# One context worker and one generation worker on NVIDIA GPUs: a card each, or both on one card if need be.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cuda  # refuse to start without a GPU. `gpus: [2, 3]`, here or in a group, picks the cards
kv_cache_config:
  free_gpu_memory_fraction: 0.8
context_servers:
  max_num_tokens: 4096
  cuda_graph_config: null  # only decode steps use CUDA graphs
generation_servers:
  max_batch_size: 128
