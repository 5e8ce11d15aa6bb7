# With Ray, on host A, whose Ray was started with --labels host=a; host B's has host=b.
model: HuggingFaceTB/SmolLM2-135M-Instruct
launcher: ray
hostname: localhost
port: 8000
worker_ports: 20000-20019
# On a trusted fabric, NIXL is faster than the encrypted default:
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
