"""Baton: a disaggregated LLM serving cluster whose answers do not depend on the cluster."""

__version__ = "0.1.0"
