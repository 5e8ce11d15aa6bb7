# yaml-language-server: $schema=schema.json
# A chat model beside an embedding model, on one port. docs/deployment.md explains how requests choose between them.
hostname: localhost
port: 8000
max_batch_size: 32  # any key that is not the port's is a default for every entry
models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    served_model_name: chat
    max_seq_len: 4096
  - model: sentence-transformers/all-MiniLM-L6-v2
    served_model_name: embed
    context_servers:
      num_instances: 0  # an encoder has one phase, so one worker is enough
