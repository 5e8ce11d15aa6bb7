"""Load: workloads as plain data, a driver that sends them, and what their timings say."""
