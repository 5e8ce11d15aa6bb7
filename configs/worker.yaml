# yaml-language-server: $schema=schema.json
# The keys for each of the two `baton serve` workers that the router of joined.yaml joins.
max_batch_size: 32
cache_transceiver_config:
  backend: default
