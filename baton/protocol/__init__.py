"""The typed messages between processes, and their authenticated transport."""
