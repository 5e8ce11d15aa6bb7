"""The kernel interface on NVIDIA GPUs, in Triton."""
