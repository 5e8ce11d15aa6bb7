"""Generation with no server: the Python API, and the batches of `baton generate`."""
