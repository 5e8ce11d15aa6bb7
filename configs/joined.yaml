# yaml-language-server: $schema=schema.json
# A router that joins workers that you start yourself, in any order. It fetches the model's config from them.
#   baton serve MODEL --port 8001 --config configs/worker.yaml
#   baton serve MODEL --port 8002 --config configs/worker.yaml
#   baton disaggregated -c configs/joined.yaml
# Or, in one command:
#   baton disaggregated -c configs/joined.yaml --model MODEL --launch
hostname: localhost
port: 8000
context_servers:
  urls:
    - localhost:8001
generation_servers:
  urls:
    - localhost:8002
