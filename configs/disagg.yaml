# yaml-language-server: $schema=schema.json
# One context worker and one generation worker on this machine.
model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder
hostname: localhost
port: 8000
cache_transceiver_config:
  backend: default  # NIXL within a host if it loads, and otherwise ZMQ
context_servers:
  num_instances: 1
  max_num_tokens: 512
generation_servers:
  num_instances: 1
  max_batch_size: 64
