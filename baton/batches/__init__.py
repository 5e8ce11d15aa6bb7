"""Batch jobs: many requests in one file, whose results survive any interruption."""
