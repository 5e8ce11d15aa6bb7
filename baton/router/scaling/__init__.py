"""A cluster's membership (its workers and their roles), which an operator or the autoscaler changes."""
