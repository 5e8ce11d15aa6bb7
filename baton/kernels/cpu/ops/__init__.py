"""The CPU's operations. Each has a function that records it, and a kernel that runs one task of it."""
