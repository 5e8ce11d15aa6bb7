# yaml-language-server: $schema=../schema.json
# Without Ray, on host B (10.0.0.2): baton serve MODEL --host 10.0.0.2 --port 8001 --config worker.yaml
cluster_secret_file: ~/baton-secret
worker_ports: 20000-20019
# On a trusted network, NIXL is faster than the encrypted default. Set both keys on both hosts:
# cache_transceiver_config: {backend: nixl}
# ucx_devices: eth0
