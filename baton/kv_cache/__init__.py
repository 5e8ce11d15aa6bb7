"""Cache specs, the block pool, the prefix index and the sources of KV blocks."""
