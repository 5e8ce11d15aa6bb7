"""`baton eval`: the same samples on each target, and two verdicts on their answers."""
