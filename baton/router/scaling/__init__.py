"""Which workers a cluster has and in which roles, as an operator or the autoscaler changes that."""
