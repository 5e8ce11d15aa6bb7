"""Model architectures, written against the kernel interface, and their checkpoints."""
