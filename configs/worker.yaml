# One of two `baton serve` on a machine, for the router of joined.yaml.
max_batch_size: 32
kv_cache_config:
  free_gpu_memory_fraction: 0.45  # neither knows of the other
cache_transceiver_config:
  backend: default
