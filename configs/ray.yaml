# yaml-language-server: $schema=schema.json
# One context worker and one generation worker as Ray actors, behind Ray Serve. docs/deployment.md explains the keys.
model: HuggingFaceTB/SmolLM2-135M-Instruct
launcher: ray
hostname: localhost
port: 8000
ray:
  address: local  # starts a private Ray; `auto` or host:port joins a running Ray cluster
  router_replicas: 1
context_servers:
  num_instances: 1
generation_servers:
  num_instances: 1
