"""`baton generate --output`: a batch job on a cluster that the command starts, or on one that is up."""
