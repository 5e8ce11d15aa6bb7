"""Moves KV blocks between the pools of two workers."""
