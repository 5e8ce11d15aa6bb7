# Each worker is two ranks. The roles may differ in layout: the KV is re-sliced on its way.
model: HuggingFaceTB/SmolLM2-135M-Instruct
context_servers:
  pipeline_parallel_size: 2  # each rank has half of the layers
generation_servers:
  tensor_parallel_size: 2  # each rank has half of every layer
