"""The worker process. Any worker can run either phase, or both."""
