"""The kernel interface in plain torch: slow, readable, and what the tuned kernels are compared with.

The reference uses library reductions, so its last bits depend on the batch and the machine.
"""
