"""From a YAML file to a plan, and from the plan to running processes."""
