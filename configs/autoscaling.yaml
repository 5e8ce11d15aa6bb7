# yaml-language-server: $schema=schema.json
# Three workers, whose roles the autoscaler changes to suit the load. docs/operating.md explains the keys.
model: HuggingFaceTB/SmolLM2-135M-Instruct
autoscaling:
  ttft_ms: 2000
  itl_ms: 150
context_servers:
  num_instances: 1
generation_servers:
  num_instances: 2
