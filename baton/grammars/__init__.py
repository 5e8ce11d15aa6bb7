"""Guided decoding: what a grammar is, which back end enforces it, and the check of a finished answer."""
