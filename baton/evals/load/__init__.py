"""`baton bench`: workloads as plain data, a driver that sends them, and statistics of their timings."""
