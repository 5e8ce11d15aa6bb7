# yaml-language-server: $schema=../schema.json
# Without Ray, on host A (10.0.0.1): the router and a context worker. docs/deployment.md has the commands.
model: HuggingFaceTB/SmolLM2-135M-Instruct
hostname: localhost  # where the router's HTTP port listens
port: 8000
cluster_secret_file: ~/baton-secret
advertised_address: 10.0.0.1  # where host B's worker reaches this host's worker
worker_ports: 20000-20019
# On a trusted network, NIXL is faster than the encrypted default. Set both keys on both hosts:
# cache_transceiver_config: {backend: nixl}
# ucx_devices: eth0
context_servers:
  num_instances: 1
generation_servers:
  urls:
    - 10.0.0.2:8001
