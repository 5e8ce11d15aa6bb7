# One of two `baton serve` on a machine, for the router of joined.yaml.
max_batch_size: 32
cache_transceiver_config:
  backend: default
