# yaml-language-server: $schema=schema.json
# Each worker has two ranks. The two groups may have different layouts: KV is re-sliced during the transfer.
model: HuggingFaceTB/SmolLM2-135M-Instruct
context_servers:
  pipeline_parallel_size: 2  # each rank has half of the layers
generation_servers:
  tensor_parallel_size: 2  # each rank has half of every layer
