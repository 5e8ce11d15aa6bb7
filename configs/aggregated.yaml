# yaml-language-server: $schema=schema.json
# Two aggregated workers: each runs both prefill and decode for its own requests.
model: HuggingFaceTB/SmolLM2-135M-Instruct
context_servers:
  num_instances: 0
generation_servers:
  num_instances: 2
