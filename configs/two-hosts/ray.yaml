# yaml-language-server: $schema=../schema.json
# Two hosts under Ray. Start Ray with --labels host=a on host A and host=b on host B, then run this file on host A.
model: HuggingFaceTB/SmolLM2-135M-Instruct
launcher: ray
hostname: localhost
port: 8000
worker_ports: 20000-20019
# On a trusted network, NIXL is faster than the encrypted default:
# cache_transceiver_config: {backend: nixl}
# ucx_devices: eth0
ray:
  address: 10.0.0.1:6379
  context_labels: {host: a}
  generation_labels: {host: b}
context_servers:
  num_instances: 1
generation_servers:
  num_instances: 1
