# No split: each of two workers runs both phases of its requests.
model: HuggingFaceTB/SmolLM2-135M-Instruct
context_servers:
  num_instances: 0
generation_servers:
  num_instances: 2
