"""The context phase: prefill, the first token, and KV offered under a lease."""
