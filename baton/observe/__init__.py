"""What an operator sees of a router: metrics, timelines, traces, logs and the dashboard."""
