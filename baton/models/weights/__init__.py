"""Reads checkpoints, with one file for each weight format."""
